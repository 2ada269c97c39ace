"""What the rows of a batch share: each provider's rate and health, and a broker's room."""

from __future__ import annotations

import collections
import math
import threading
import time
from collections.abc import Callable

from ..context import CallContext
from ..errors import NO_QUOTA, USER_BUDGET, APIError, RateLimitError, ReasonixError
from ..providers.provider import Provider
from ..threads import longest_sleep
from ..transport.policy import MAX_RETRY_AFTER
from .breaker import CircuitBreaker, refusal_in

#: Seconds that all rows wait after one has given up on a 429 that named no delay.
RATE_LIMIT_PAUSE = 1.0
#: Seconds that rows avoid a provider that was given up on: at first, and after many probes.
FIRST_REST, LONGEST_REST = 2.0, 60.0
#: Seconds between a waiting row's checks of whether another provider could serve it.
_LEAVE_POLL = 1.0
#: Seconds between the first waiting row's checks for a free slot.
_SLOT_POLL = 0.01
#: The codes with which a broker refuses a token for as long as its other requests are under way.
_NO_ROOM = ("broker_budget_reserved", "broker_stream_limit")

#: Is called for each retry, replay and fallback, with the provider's name, the error and the wait.
Notify = Callable[[str, ReasonixError, float], object]


class Pacer:
    """The limits that one batch puts on all its runs. `per_minute` is for each provider apart."""

    def __init__(self, per_minute: float | None = None, notify: Notify | None = None) -> None:
        self.slots = ConcurrencyLimit()
        self._interval = 60 / per_minute if per_minute else 0.0
        self._notify = notify
        # By the provider's id: two may have one name, and yet their own keys and limits. Each entry
        # keeps its provider alive, so that the id is not used again.
        self._known: dict[int, tuple[RateLimiter, CircuitBreaker, Provider]] = {}

    def limiter(self, provider: Provider) -> RateLimiter:
        """Return the queue in which all rows wait for `provider`."""
        return self._entry(provider)[0]

    def breaker(self, provider: Provider) -> CircuitBreaker:
        """Return what all rows know of the health of `provider`."""
        return self._entry(provider)[1]

    def report(self, provider: Provider, error: ReasonixError, seconds: float) -> None:
        """Tell `notify` that a row goes on after a failure, in `seconds`."""
        if self._notify is not None:
            self._notify(provider.name, error, seconds)

    def _entry(self, provider: Provider) -> tuple[RateLimiter, CircuitBreaker, Provider]:
        if id(provider) not in self._known:
            limiter = RateLimiter(self._interval, self.slots)
            breaker = CircuitBreaker(FIRST_REST, LONGEST_REST)
            self._known.setdefault(id(provider), (limiter, breaker, provider))
        return self._known[id(provider)]


class ConcurrencyLimit:
    """How many of a batch's requests may be in flight: any number, until a broker has no room.

    A broker refuses a token whose other requests have reserved its budget or taken its streams.
    The limit then drops to the number that were in flight, and grows by one for each time that so
    many complete. It spans the batch's providers, since several may use one token.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the three below; `release` alone does without it.
        self._limit = math.inf
        self._completed = 0
        #: Those who have a slot, each with the value of `_completed` when it was taken.
        self._holders: dict[object, int] = {}

    def take(self, holder: object) -> bool:
        """Give `holder` a slot, and return whether one was free."""
        with self._lock:
            if free := len(self._holders) + 1 <= self._limit:
                self._holders[holder] = self._completed
            return free

    def release(self, holder: object) -> None:
        """Free the slot of `holder`, if it has one. A finalizer may call this."""
        self._holders.pop(holder, None)

    def completed(self, holder: object) -> None:
        """Free the slot of a request that was answered whole."""
        with self._lock:
            self.release(holder)
            self._completed += 1
            self._limit += 1 / self._limit

    def failed(self, holder: object, error: ReasonixError) -> bool:
        """Free the slot of a request that failed. Return whether our own requests crowded it out.

        With none of ours in flight meanwhile, the room is someone else's, and the refusal counts.
        """
        with self._lock:
            if (completed_before := self._holders.pop(holder, None)) is None:
                return False  # This failure has been judged already.
            overlapped = bool(self._holders) or self._completed > completed_before
            if not (overlapped and isinstance(error, APIError) and error.code in _NO_ROOM):
                return False
            self._limit = max(1, len(self._holders))
            return True


class RateLimiter:
    """Spaces one provider's requests `interval` seconds apart, in the order that they came.

    Only the first in the queue watches the clock, the slots and the cancel event. It wakes the next
    as it leaves, so a cancel runs down the whole queue.
    """

    def __init__(self, interval: float, slots: ConcurrencyLimit) -> None:
        self._interval = interval
        self._slots = slots
        self._lock = threading.Lock()  # Guards the two below.
        self._next_start = 0.0
        self._queue: collections.deque[threading.Event] = collections.deque()

    def wait(self, holder: object, context: CallContext, leave: Callable[[], bool]) -> bool:
        """Wait for a turn and a slot for `holder`, and return whether it got them.

        It gives up when `context` is set or `leave()` holds, and the turn then goes to the next.
        The wait counts for none of the deadlines of `context`.
        """
        is_first = threading.Event()
        self._slots.release(holder)  # Else it might hold the slot for which those ahead wait.
        try:
            with self._lock:
                self._queue.append(is_first)
            with context.clock_stopped():
                while not context.is_set():
                    early = self._take_turn(is_first, holder)
                    if early is not None and early <= 0:
                        return True
                    if leave():
                        break
                    if early is None:
                        is_first.wait(min(_LEAVE_POLL, longest_sleep()))
                    else:
                        context.wait(min(early, _LEAVE_POLL))
            return False
        finally:
            with self._lock:
                self._queue.remove(is_first)
                if self._queue:
                    self._queue[0].set()

    def hold_for(self, error: ReasonixError, seconds: float | None) -> None:
        """If `error` is a 429, hold every row back for `seconds`, or else as long as it asks."""
        refusal = refusal_in(error)
        if not isinstance(refusal, RateLimitError) or refusal.code in (NO_QUOTA, USER_BUDGET):
            return
        if seconds is None:
            seconds = min(refusal.retry_after or RATE_LIMIT_PAUSE, MAX_RETRY_AFTER)
        with self._lock:
            self._next_start = max(self._next_start, time.monotonic() + seconds)

    def _take_turn(self, place: threading.Event, holder: object) -> float | None:
        """Take the turn if it is due. Return the seconds left to wait, or None behind others."""
        with self._lock:
            if self._queue[0] is not place:
                return None
            now = time.monotonic()
            if now < self._next_start:
                return self._next_start - now
            if not self._slots.take(holder):
                return _SLOT_POLL
            self._next_start = now + self._interval
            return 0.0
