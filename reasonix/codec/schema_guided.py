"""Walking a value beside its schema, to see which kinds of JSON may stand in each place.

Where a schema is not plain about a place, anything may stand there: a repair needs one reading.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ..formats import jsontext
from .validation import kind_of
from .validation_rules import KINDS, Rules, item_rules

_ANY = frozenset(KINDS)


def with_strings_decoded(value: Any, schema: dict[str, Any]) -> Any:
    """Return `value` with each list or object that came as JSON text where no string may be."""
    return _Guide(schema).decoded(value, [schema], jsontext.MAX_DEPTH)


def mistyped(value: Any, schema: dict[str, Any]) -> list[Any]:
    """Return the strings, numbers and booleans in `value` that stand where their kind may not."""
    return list(_Guide(schema).mistyped(value, [schema]))


class _Guide:
    """Each method takes the `nodes` of which a value must fit at least one."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._targets = Rules(root, patterns=False).targets
        self._known: dict[int, frozenset[str]] = {}

    def decoded(self, value: Any, nodes: list[Any], depth: int) -> Any:
        if isinstance(value, str) and "string" not in (kinds := self._kinds_of_any(nodes)):
            with contextlib.suppress(ValueError):
                inner = jsontext.parse(value, depth)
                value = inner if kind_of(inner) in kinds & {"array", "object"} else value
        if not isinstance(value, (dict, list)):
            return value
        items = {k: self.decoded(value[k], at, depth - 1) for k, at in self._places(value, nodes)}
        return items if isinstance(value, dict) else list(items.values())

    def mistyped(self, value: Any, nodes: list[Any]) -> Iterator[Any]:
        if isinstance(value, (dict, list)):
            for key, inner in self._places(value, nodes):
                yield from self.mistyped(value[key], inner)
        elif value is not None and kind_of(value) not in self._kinds_of_any(nodes):
            yield value

    def _places(self, value: Any, nodes: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
        """Yield each key or index of `value`, with the nodes for what stands there."""
        fitting = self._fitting(nodes, kind_of(value))
        for key in value if isinstance(value, dict) else range(len(value)):
            yield key, [rule for node, alone in fitting for rule in _rules_at(node, key, alone)]

    def _fitting(self, nodes: list[Any], kind: str) -> list[tuple[dict[str, Any], bool]]:
        """Return the nodes that may describe such a value, and whether each does so alone."""
        found: dict[tuple[int, bool], tuple[dict[str, Any], bool]] = {}
        todo, seen = [(node, True) for node in nodes], set()
        while todo:
            node, alone = todo.pop()
            if (id(node), alone) in seen or kind not in self._kinds(node):
                continue
            seen.add((id(node), alone))
            plain = {} if node is True else node
            parts, options = self._parts(plain), [*plain.get("anyOf", ()), *plain.get("oneOf", ())]
            found[id(node), alone] = plain, alone and not (parts or options)
            speakers = len(parts) + bool(options) + ("properties" in plain)
            todo += [(child, alone and speakers == 1) for child in (*parts, *options)]
        return list(found.values())

    def _kinds_of_any(self, nodes: list[Any]) -> frozenset[str]:
        return frozenset().union(*map(self._kinds, nodes)) if nodes else _ANY

    def _kinds(self, node: Any) -> frozenset[str]:
        if isinstance(node, bool):
            return _ANY if node else frozenset()
        if id(node) not in self._known:
            named = node.get("type", KINDS)
            names = [named] if isinstance(named, str) else named
            kinds = frozenset("number" if name == "integer" else name for name in names)
            if "enum" in node or "const" in node:
                kinds &= {kind_of(option) for option in node.get("enum", [node.get("const")])}
            for part in self._parts(node):
                kinds &= self._kinds(part)
            for keyword in ("anyOf", "oneOf"):
                kinds &= self._kinds_of_any(node.get(keyword, []))
            self._known[id(node)] = kinds
        return self._known[id(node)]

    def _parts(self, node: dict[str, Any]) -> list[Any]:
        referred = [self._targets[id(node)]] if "$ref" in node else []
        return [*referred, *node.get("allOf", ())]


def _rules_at(node: dict[str, Any], key: str | int, alone: bool) -> list[Any]:
    """A node that says nothing of a place allows anything there, if no other node has a say."""
    if isinstance(key, int):
        first, rest = item_rules(node)
        rule = first[key] if key < len(first) else rest
    elif key in node.get("properties", ()):
        rule = node["properties"][key]
    else:
        rule = True if "patternProperties" in node else node.get("additionalProperties")
    if rule is None:
        return [True] if alone else []
    return [rule]
