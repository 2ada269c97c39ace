"""One call of a pool: the order in which it tries the members, and what all its attempts cost.

`failover.py` decides whether another member follows a failed one.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs

from ..chunks import Chunk, Done
from ..context import CallContext
from ..errors import (
    CancelledError,
    ReasonixError,
    StreamInterruptedError,
)
from ..ledger import Ledger
from ..messages import Message
from ..providers.provider import Provider
from ..request import Request
from ..results import Usage
from ..transport.call import Sink
from .breaker import CircuitBreaker, InFlight
from .failover import POOL, Attempt, Failover, Member

T = TypeVar("T")


class Balancer:
    """A pool's members in one process, and the order in which a request prefers them."""

    def __init__(self, providers: Sequence[Provider], cooldown: float, balance: bool) -> None:
        self.members = [Member(each, CircuitBreaker(cooldown, cooldown)) for each in providers]
        #: Makes ranking and admitting one step. A signal handler may call the pool meanwhile.
        self.lock = threading.RLock()
        self._balance = balance
        self._picks = itertools.count(1)
        self._last_picked = dict.fromkeys(self.members, 0)
        #: Whose signatures each accepts. Behind a broker or a user's class, only its answers tell.
        self._vendors = {
            member: {each._vendor() for each in member.provider._serving_providers()}
            for member in self.members
        }

    def ranked(self, candidates: Sequence[Member], request: Request | None) -> list[Member]:
        """Sort by who accepts the history's signatures and then, with `balance`, by load."""
        history = reversed(request.messages) if request else ()
        signer = next(filter(None, map(_signer, history)), None)

        def rank(member: Member) -> tuple[bool, int, int]:
            foreign = signer not in self._vendors[member]
            if self._balance:
                return foreign, member.breaker.busy, self._last_picked[member]
            return foreign, 0, 0

        return sorted(candidates, key=rank)

    def note_pick(self, member: Member) -> None:
        self._last_picked[member] = next(self._picks)

    def note_answer(self, member: Member, answer: Message) -> None:
        if vendor := _signer(answer):
            self._vendors[member].add(vendor)


def _signer(message: Message) -> str | None:
    vendor = (message.state or {}).get("vendor")
    return vendor if isinstance(vendor, str) else None


class PoolCall(Failover):
    """One call of a pool: a failover in the balancer's order, with a ledger for each attempt."""

    def __init__(
        self,
        balancer: Balancer,
        members: Sequence[Member],
        request: Request | None,
        context: CallContext,
    ) -> None:
        super().__init__(members, POOL, request, context)
        self.balancer = balancer
        self.ledgers: dict[Attempt, _AttemptLedger] = {}
        self._ledger = Ledger(parent=context.ledger)
        self._reservations = contextlib.ExitStack()

    def first_success(self, work: Callable[[Attempt], T]) -> tuple[Attempt, T]:
        """Return the first attempt for which `work` returns, and its result. The caller ends it."""
        while (attempt := self.next()) is not None:
            try:
                return attempt, work(attempt)
            except ReasonixError as error:
                self.failed(attempt, error)
            except BaseException:
                attempt.end()
                raise
        raise self.error()

    def error(self) -> ReasonixError:
        error = super().error()
        error.usage = self.total(self._decisive_attempt(), error.usage)
        return error

    def total(self, attempt: Attempt, usage: Usage | None) -> Usage | None:
        """Return the `usage` of `attempt`, plus whatever the other attempts have cost."""
        others = [self.ledgers[each].charged for each in self.attempts if each is not attempt]
        costs = [cost for cost in others if cost is not None]
        return sum(costs, usage or self.ledgers[attempt].usage) if costs else usage

    def close(self) -> None:
        """Give back what the attempts have reserved under a cap."""
        self._reservations.close()

    def _pick(self, candidates: Sequence[Member]) -> tuple[Member, InFlight | None]:
        with self.balancer.lock:
            member, admitted = super()._pick(self.balancer.ranked(candidates, self.request))
            if admitted is not None:
                self.balancer.note_pick(member)
            return member, admitted

    def _begin(self, attempt: Attempt, hedge: bool) -> None:
        attempt.context.ledger = self.ledgers[attempt] = _AttemptLedger(self._ledger)
        # Our caller has admitted one request under its cap. That covers any that cost nothing.
        if self.request is not None and (hedge or self._ledger.usage_by_model):
            try:
                self._reservations.enter_context(self._ledger.admit(attempt.provider, self.request))
            except ReasonixError as error:
                error.usage = self._ledger.usage
                raise


class _AttemptLedger(Ledger):
    """What one attempt has cost. A hedge's loser has its ledger closed while it still runs."""

    def __init__(self, parent: Ledger) -> None:
        super().__init__(parent=parent)
        self._closing = threading.Lock()  # Guards the two below. No charge is made under it.
        self._closed = self._was_charged = False

    @property
    def charged(self) -> Usage | None:
        return self.usage if self.usage_by_model else None

    def charge(self, name: str, usage: Usage, *, attempt: bool = True) -> None:
        with self._closing:
            if self._closed:
                return
            self._was_charged = True
        super().charge(name, usage, attempt=attempt)

    def close(self, name: str, estimated: Usage | None) -> None:
        """Take no more charges. If none has come, charge `estimated` in their place."""
        with self._closing:
            self._closed = True
        if estimated is not None and not self._was_charged:
            super().charge(name, estimated)


class Started(NamedTuple):
    """A member's stream, whose first chunk has been read."""

    first: Chunk
    rest: Generator[Chunk, None, None]


def start_stream(attempt: Attempt, request: Request, sink: Sink | None) -> Started:
    """Send the request to the attempt's member, and wait for its first chunk."""
    chunks = attempt.provider._stream_to(sink, request, attempt.context)
    return Started(next(chunks), chunks)


def forward_stream(
    call: PoolCall, attempt: Attempt, started: Started
) -> Generator[Any, None, None]:
    """Yield None, and then the member's chunks. Tell its breaker how they end."""
    chunk, chunks = started
    attempt.serving = True
    try:
        attempt.in_flight.answered()
        try:
            yield None
            while not isinstance(chunk, Done):
                yield chunk
                chunk = next(chunks)
        except CancelledError as error:
            chunks.throw(error)  # If it was thrown in, the member has yet to add what it cost.
            raise
        attempt.completed()
    except ReasonixError as error:
        if isinstance(error, StreamInterruptedError):
            attempt.in_flight.cut(error)
        elif POOL.blames_provider(error):
            attempt.in_flight.failed(error)
        error.usage = call.total(attempt, error.usage or call.ledgers[attempt].charged)
        raise
    finally:
        attempt.end()
        chunks.close()
    call.balancer.note_answer(attempt.member, chunk.reply.message)
    yield Done(attrs.evolve(chunk.reply, usage=call.total(attempt, chunk.reply.usage)))
