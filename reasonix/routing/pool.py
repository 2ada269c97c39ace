"""Several providers that act as one, and route around those that fail."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import attrs

from ..checks import check_number
from ..chunks import Chunk, Done
from ..errors import CancelledError, ConfigError, ReasonixError, StreamInterruptedError
from ..observe import log, summary
from ..prices import Price
from ..providers.facts import price_of, window_of
from ..providers.provider import Provider
from ..request import Request
from ..results import Embeddings
from .hedge import Begun, Race, begin
from .lineup import Attempt, Lineup, is_members_fault
from .members import Members


class Pool(Provider):
    """Tries ``providers`` in order or, with ``balance``, the least busy first.

    It moves on at once from a member that is unreachable, overloaded, limited, out of quota,
    refuses its key or is cut before its first chunk. That member then rests for ``cooldown``
    seconds, or its ``Retry-After``. With ``hedge`` seconds and no first chunk yet, one more member
    starts, and the first to speak wins. ``stream`` returns at the first chunk, and from then on the
    pool never switches. The default ``name`` is the first member's.
    """

    _only_delegates = True

    def __init__(
        self,
        providers: Iterable[Provider],
        *,
        balance: bool = False,
        cooldown: float = 30.0,
        hedge: float | None = None,
        name: str | None = None,
    ) -> None:
        members = tuple(providers) if isinstance(providers, Iterable) else ()
        if not members or not all(isinstance(member, Provider) for member in members):
            raise ConfigError(
                "a Pool takes a list of one or more providers, as reasonix.connect() returns them"
            )
        if not isinstance(balance, bool):
            raise ConfigError(f"balance is true or false, not {balance!r:.40}")
        check_number("cooldown", cooldown)
        if hedge is not None:
            check_number("hedge", hedge)
        if name is not None and not (isinstance(name, str) and name):
            raise ConfigError(f"a pool's name is text that is not empty; not {name!r:.40}")
        #: The providers, in the order given.
        self.members = members
        self.name = name or members[0].name
        self._balance = balance
        self._cooldown = cooldown
        self._hedge = hedge
        self._by_process: dict[int, Members] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_by_process": {}}

    @property
    def price(self) -> Price | None:  # type: ignore[override]
        """The dearest member's, if every member has one."""
        prices = [price for member in self.members if (price := price_of(member)) is not None]
        if len(prices) < len(self.members):
            return None
        return max(prices, key=lambda price: price.input + price.output)

    @property
    def context_window(self) -> int | None:  # type: ignore[override]
        """The smallest that is known."""
        return min(filter(None, (window_of(member) for member in self.members)), default=None)

    def open(self, request: Request, cancel: threading.Event) -> Iterator[Chunk]:
        members = self._members()
        with Lineup(members, members.all, request, cancel) as lineup:
            if self._hedge is None or len(self.members) == 1:
                attempt, begun = lineup.in_turn(lambda attempt: begin(attempt, request))
            else:
                attempt, begun = Race(lineup, request, self._hedge).winner()
        chunks = _passed_on(lineup, attempt, begun)
        next(chunks)  # Started at once, so that closing it closes the member's.
        return chunks

    def models(self) -> list[str]:
        """Return the names that any member offers, of those members that answer."""
        members = self._members().all
        names: dict[str, None] = {}
        errors = []
        asked = [member for member in members if not member.health.resting] or members
        for member in asked:
            try:
                names.update(dict.fromkeys(member.provider.models()))
            except ReasonixError as error:
                errors.append(error)
        if len(errors) == len(asked):
            raise errors[-1]
        return list(names)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for member in self.members:
                stack.callback(member.close)

    def _serving_providers(self) -> list[Provider]:
        return [each for member in self.members for each in member._serving_providers()]

    def _learn(self, cancel: threading.Event) -> None:
        for member in self._members().all:
            try:
                if not member.health.resting:
                    member.provider._learn(cancel)
            except ReasonixError as error:
                if not is_members_fault(error):
                    raise
                log.warning("cannot ask %s its price (%s)", member.provider.name, summary(error))

    def _count_tokens(self, request: Request, cancel: threading.Event) -> int:
        # Vendors limit this route apart, so its failures and answers tell nothing of a member.
        known = self._members()
        ranked = sorted(known.ranked(known.all, request), key=lambda member: member.health.resting)
        members = Members([member.provider for member in ranked], self._cooldown, balance=False)

        def count(attempt: Attempt) -> int:
            return attempt.member.provider.count_tokens(request, cancel=attempt.cancel)

        return Lineup(members, members.all, None, cancel).in_turn(count)[1]

    def _embed(
        self, texts: list[str], dimensions: int | None, purpose: str | None, cancel: threading.Event
    ) -> Embeddings:
        def embed(attempt: Attempt) -> Embeddings:
            return attempt.member.provider.embed(
                texts, dimensions=dimensions, purpose=purpose, cancel=attempt.cancel
            )

        # Another model's vectors would fit the caller's index, and mean nothing in it.
        members, model = self._members(), self.members[0].name
        same = [member for member in members.all if member.provider.name == model]
        lineup = Lineup(members, same, None, cancel)
        attempt, made = lineup.in_turn(embed)
        attempt.visit.completed()
        attempt.visit.end()
        return attrs.evolve(made, usage=lineup.total(attempt, made.usage) or made.usage)

    def _members(self) -> Members:
        """A forked child starts afresh: its parent's streams and probes will never end in it."""
        pid = os.getpid()
        return self._by_process.get(pid) or self._by_process.setdefault(
            pid, Members(self.members, self._cooldown, self._balance)
        )


def rests(provider: Provider) -> list[tuple[str, bool]]:
    """Return the name of each member of a pool and the pools in it, and whether it is at rest."""
    if not isinstance(provider, Pool):
        return []
    found = []
    for member in provider._members().all:
        inner = rests(member.provider) or [(member.provider.name, False)]
        found += [(name, resting or member.health.resting) for name, resting in inner]
    return found


def _passed_on(lineup: Lineup, attempt: Attempt, begun: Begun) -> Generator[Any, None, None]:
    """Yield None, and then the member's chunks. Note how they end."""
    chunk, chunks = begun
    visit, attempt.serving = attempt.visit, True
    try:
        visit.answered()
        try:
            yield None
            while not isinstance(chunk, Done):
                yield chunk
                chunk = next(chunks)
        except CancelledError as error:
            chunks.throw(error)  # If it was thrown in, the member has yet to add what it cost.
            raise
        visit.completed()
    except ReasonixError as error:
        if isinstance(error, StreamInterruptedError):
            visit.cut(error)
        elif is_members_fault(error):
            visit.failed(error)
        # A member that is a pool or a cache adds no cost to a cancel that is thrown into it.
        error.usage = lineup.total(attempt, error.usage or attempt.ledger.charged)
        raise
    finally:
        visit.end()
        chunks.close()
    attempt.member.learn_from(chunk.reply.message)
    yield Done(attrs.evolve(chunk.reply, usage=lineup.total(attempt, chunk.reply.usage)))
