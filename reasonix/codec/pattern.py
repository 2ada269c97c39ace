"""Matching a schema's ``pattern`` in time linear in the text.

`re` backtracks, and holds the GIL while it does: one model's answer could freeze every thread.
Here a pattern is an automaton whose states are all followed at once (Thompson's construction), and
each move from one set of states to the next is remembered. A lookaround is a pass of its own over
the text, which marks the places where it holds.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import pattern_syntax as syntax

MAX_STATES = 50_000
#: How many states the patterns of one value may visit, in moves that they had not made before.
MAX_WORK = 1_000_000

_END = 0


class Budget:
    """The work that is left for one value, and the moves that it has paid for."""

    def __init__(self) -> None:
        self.left = MAX_WORK
        self.moves: dict[object, dict[object, tuple[bool, frozenset[int]]]] = {}

    def spend(self, work: int) -> None:
        self.left -= work
        if self.left < 0:
            raise OverflowError


class Pattern:
    """Making one raises ValueError if the pattern cannot be matched so. Threads may share it."""

    def __init__(self, pattern: str) -> None:
        self._automaton = _Automaton(syntax.parse(pattern), False, _Size())

    def search(self, text: str, budget: Budget) -> bool:
        """Tell whether it matches somewhere in `text`. Raise OverflowError if `budget` runs out."""
        return next(self._automaton.ends(text, budget), None) is not None


class _State(NamedTuple):
    following: list[int]
    #: It takes a character that passes `test`, or else none, where the bit `condition` is set.
    test: syntax.Test | None = None
    condition: int = 0


class _Size:
    def __init__(self) -> None:
        self._states = 0

    def grow(self) -> None:
        self._states += 1
        if self._states > MAX_STATES:
            raise ValueError("its repeats are too large")


class _Automaton:
    def __init__(self, tree: syntax.Node, backward: bool, size: _Size) -> None:
        self._backward = backward
        self._size = size
        self._states = [_State([])]
        self._bits: dict[str | syntax.Look, int] = {}
        self._looks: dict[syntax.Look, _Automaton] = {}
        self._start = self._build(tree, _END)

    def ends(self, text: str, budget: Budget) -> Iterator[int]:
        """Yield each place where a match ends or, if this runs backward, begins."""
        conditions = self._conditions(text, budget)
        moves = budget.moves.setdefault(self, {})
        places: Sequence[int] = range(len(text) + 1)
        if self._backward:
            places, text = places[::-1], text[::-1]
        states: frozenset[int] = frozenset()
        for step, place in enumerate(places):
            key = states, conditions[place], text[step : step + 1]
            if key not in moves:
                moves[key] = self._move(*key, budget)
            matched, states = moves[key]
            if matched:
                yield place

    def _conditions(self, text: str, budget: Budget) -> list[int]:
        """Return, for each place, the bits of the anchors and lookarounds that hold there."""
        conditions = [0] * (len(text) + 1)
        for condition, bit in self._bits.items():
            if isinstance(condition, str):
                places = {found.start() for found in re.finditer(condition, text)}
            else:
                places = set(self._looks[condition].ends(text, budget))
                if condition.negated:
                    places = set(range(len(text) + 1)) - places
            for place in places:
                conditions[place] |= bit
        return conditions

    def _move(
        self, states: frozenset[int], conditions: int, character: str, budget: Budget
    ) -> tuple[bool, frozenset[int]]:
        """Return whether a match ends here, and the states after `character`."""
        todo, seen, after = [self._start, *states], set(), set()
        while todo:
            if (number := todo.pop()) in seen:
                continue
            seen.add(number)
            following, test, condition = self._states[number]
            if test is not None:
                if character and test(character):
                    after.update(following)
            elif conditions & condition == condition:
                todo += following
        budget.spend(len(seen))
        return _END in seen, frozenset(after)

    def _build(self, node: syntax.Node, then: int) -> int:
        """Add the states of `node`, which lead to the state `then`, and return the first."""
        self._size.grow()
        if isinstance(node, syntax.Character):
            return self._add(_State([then], node.test))
        if isinstance(node, syntax.Series):
            for part in node.parts if self._backward else reversed(node.parts):
                then = self._build(part, then)
            return then
        if isinstance(node, syntax.Alternatives):
            return self._add(_State([self._build(option, then) for option in node.options]))
        if isinstance(node, syntax.Repeat):
            return self._repeat(node, then)
        if isinstance(node, syntax.Look) and node not in self._looks:
            self._looks[node] = _Automaton(node.body, node.ahead, self._size)
        condition = node.finder if isinstance(node, syntax.Anchor) else node
        bit = self._bits.setdefault(condition, 1 << len(self._bits))
        return self._add(_State([then], condition=bit))

    def _repeat(self, node: syntax.Repeat, then: int) -> int:
        first = then
        if node.most is None:
            first = self._add(_State([then]))
            self._states[first].following.append(self._build(node.body, first))
        else:
            for _ in range(node.most - node.least):
                first = self._add(_State([then, self._build(node.body, first)]))
        for _ in range(node.least):
            first = self._build(node.body, first)
        return first

    def _add(self, state: _State) -> int:
        self._states.append(state)
        return len(self._states) - 1
