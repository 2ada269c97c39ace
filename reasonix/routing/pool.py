"""`Pool`: several providers that act as one, and route around those that fail.

What happens within one call is in `pool_call.py` and `hedging.py`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from .. import observe
from ..checks import check_number
from ..chunks import Chunk
from ..context import CallContext
from ..errors import (
    ConfigError,
    ReasonixError,
    add_paid_vectors,
    paid_vectors,
)
from ..prices import Price
from ..providers.provider import Provider, Wrapper
from ..request import Request
from ..results import Embeddings
from ..transport.call import Sink
from .failover import POOL, Attempt
from .hedging import Race
from .pool_call import Balancer, PoolCall, forward_stream, start_stream


class Pool(Wrapper):
    """Tries ``providers`` in order or, with ``balance``, the least busy first.

    It moves on at once from a member that is unreachable, overloaded, limited, out of quota,
    refuses its key, has lost its model or is cut before its first chunk. That member then rests for
    ``cooldown`` seconds, or its ``Retry-After``. With ``hedge`` seconds and no first chunk yet, one
    more member starts, and the first to speak wins. ``stream`` returns at the first chunk, and from
    then on the pool never switches. The default ``name`` is the first member's.
    """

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
        super().__init__(members[0])
        #: The providers, in the order given.
        self.members = members
        self.name = name or members[0].name
        self._balance = balance
        self._cooldown = cooldown
        self._hedge = hedge
        self._by_process: dict[int, Balancer] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_by_process": {}}

    @property
    def price(self) -> Price | None:  # type: ignore[override]
        """The dearest member's, if every member has one."""
        return _dearest([member.price for member in self.members])

    @property
    def context_window(self) -> int | None:  # type: ignore[override]
        """The smallest that is known."""
        return _least(member.context_window for member in self.members)

    @property
    def input_limit(self) -> int | None:  # type: ignore[override]
        """The most input that every member takes, if that is under `context_window`."""
        limit = _least(member.input_limit for member in self.members)
        return limit if limit and limit < (self.context_window or limit + 1) else None

    def open(self, request: Request, cancel: threading.Event) -> Iterator[Chunk]:
        """Return the chunks of the first member that yields one."""
        return self._open(None, request, CallContext.of(cancel))

    def models(self) -> list[str]:
        """Return the names that any member offers, of those members that answer."""
        members = self._balancer().members
        names: dict[str, None] = {}
        errors = []
        asked = [member for member in members if not member.breaker.resting] or members
        for member in asked:
            try:
                names.update(dict.fromkeys(member.provider.models()))
            except ReasonixError as error:
                errors.append(error)
        if len(errors) == len(asked):
            raise errors[-1]
        return list(names)

    def _open_to(self, sink: Sink, request: Request, context: CallContext) -> Iterable[Chunk]:
        if type(self).open is not Pool.open:
            return self.open(request, context)
        return self._open(sink, request, context)

    def _open(self, sink: Sink | None, request: Request, context: CallContext) -> Iterator[Chunk]:
        balancer = self._balancer()
        with contextlib.closing(PoolCall(balancer, balancer.members, request, context)) as call:
            if self._hedge is None or len(self.members) == 1:
                attempt, started = call.first_success(
                    lambda each: start_stream(each, request, sink)
                )
            else:
                attempt, started = Race(call, request, self._hedge).winner()
        chunks = forward_stream(call, attempt, started)
        next(chunks)  # Started at once, so that closing it closes the member's.
        return chunks

    def _inner_providers(self) -> Sequence[Provider]:
        return self.members

    def _known_price(self) -> Price | None:
        if type(self).price is not Pool.price:
            return super()._known_price()
        return _dearest([member._known_price() for member in self.members])

    def _learn(self, cancel: threading.Event) -> None:
        for member in self._balancer().members:
            try:
                if not member.breaker.resting:
                    member.provider._learn(cancel)
            except ReasonixError as error:
                if not POOL.blames_provider(error):
                    raise
                why = observe.summary(error)
                observe.log.warning("cannot ask %s its price (%s)", member.provider.name, why)

    def _count_tokens(self, request: Request, context: CallContext) -> int:
        # Vendors limit this route apart, so what happens on it must not reach the pool's breakers.
        known = self._balancer()
        ranked = sorted(known.ranked(known.members, request), key=lambda m: m.breaker.resting)
        fresh = Balancer([member.provider for member in ranked], self._cooldown, balance=False)
        call = PoolCall(fresh, fresh.members, None, context)
        return call.first_success(lambda a: a.provider.count_tokens(request, cancel=a.context))[1]

    def _embed(
        self, texts: list[str], dimensions: int | None, purpose: str | None, context: CallContext
    ) -> Embeddings:
        paid: dict[str, list[float]] = {}

        def embed_the_rest(attempt: Attempt) -> Embeddings:
            rest = [text for text in texts if text not in paid]
            try:
                made = attempt.provider.embed(
                    rest, dimensions=dimensions, purpose=purpose, cancel=attempt.context
                )
            except BaseException as error:
                paid.update(paid_vectors(error))
                raise
            new = iter(made.vectors)
            return attrs.evolve(made, vectors=[paid.get(text) or next(new) for text in texts])

        # Another model's vectors would fit the caller's index, and mean nothing in it.
        balancer, model = self._balancer(), self.members[0].name
        same = [member for member in balancer.members if member.provider.name == model]
        call = PoolCall(balancer, same, None, context)
        try:
            attempt, made = call.first_success(embed_the_rest)
        except BaseException as error:
            add_paid_vectors(error, paid.items())
            raise
        attempt.completed()
        attempt.end()
        return attrs.evolve(made, usage=call.total(attempt, made.usage) or made.usage)

    def _balancer(self) -> Balancer:
        """Return this process's: in a forked child, the parent's requests would never end."""
        pid = os.getpid()
        return self._by_process.get(pid) or self._by_process.setdefault(
            pid, Balancer(self.members, self._cooldown, self._balance)
        )


class MemberState(NamedTuple):
    """What this process knows of one member of a pool."""

    name: str
    resting: bool
    #: How many of the pool's requests are under way at it.
    in_flight: int


@functools.singledispatch
def member_states(provider: Provider) -> list[MemberState]:
    """Return the state of each pool member behind `provider`, through wrappers and nested pools."""
    return [state for inner in provider._inner_providers() for state in member_states(inner)]


@member_states.register(Pool)
def _states_in_pool(pool: Pool) -> list[MemberState]:
    states = []
    for member in pool._balancer().members:
        own = MemberState(member.provider.name, member.breaker.resting, member.breaker.busy)
        inner = member_states(member.provider) or [own]
        states += [state._replace(resting=state.resting or own.resting) for state in inner]
    return states


def _dearest(prices: Sequence[object]) -> Price | None:
    known = [price for price in prices if isinstance(price, Price)]
    if len(known) < len(prices):
        return None
    return max(known, key=lambda price: price.input + price.output)


def _least(limits: Iterable[int | None]) -> int | None:
    return min(filter(None, limits), default=None)
