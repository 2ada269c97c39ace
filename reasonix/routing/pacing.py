"""What the rows of a batch share: for each provider, its pace and whether it is down."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable

from ..errors import NO_QUOTA, RateLimitError, ReasonixError
from ..providers.provider import Provider
from ..transport.cancel import clock_stopped
from ..transport.retry import MAX_RETRY_AFTER
from ..transport.terms import terms_of, with_terms
from .health import Health, refusal_in

#: Seconds that all rows wait after one has given up on a 429 that named no delay.
RATE_LIMIT_PAUSE = 1.0
#: Seconds that rows avoid a provider that was given up on: at first, and after many probes.
FIRST_REST, LONGEST_REST = 2.0, 60.0
#: Seconds between a waiting row's looks at whether another provider could serve it.
_LOOK_AROUND = 1.0

#: Hears of each retry, replay and fallback: who failed, how, and the wait that follows.
Notify = Callable[[str, ReasonixError, float], object]


class Pacer:
    """Runs that are given the event which `carry` returns take their turns here."""

    def __init__(self, per_minute: float | None = None, notify: Notify | None = None) -> None:
        self._interval = 60 / per_minute if per_minute else 0.0
        self._notify = notify
        self._lanes: dict[int, Lane] = {}

    @classmethod
    def of(cls, cancel: threading.Event) -> Pacer | None:
        pacer = terms_of(cancel).pacer
        return pacer if isinstance(pacer, cls) else None

    def carry(self, cancel: threading.Event) -> threading.Event:
        return with_terms(cancel, pacer=self)

    def lane(self, provider: Provider) -> Lane:
        """Two providers may have one name, and yet their own keys and limits."""
        known = self._lanes.get(id(provider))
        return known or self._lanes.setdefault(id(provider), Lane(provider, self._interval))

    def tell(self, provider: Provider, error: ReasonixError, seconds: float) -> None:
        if self._notify is not None:
            self._notify(provider.name, error, seconds)


class Lane:
    """Spaces one provider's requests evenly, in the order that they came.

    Only the first in the queue watches the clock and the cancel event. It wakes the next as it
    leaves, so a cancel runs down the whole queue.
    """

    def __init__(self, provider: Provider, interval: float) -> None:
        self.provider = provider
        self.health = Health(FIRST_REST, LONGEST_REST)
        self._interval = interval
        self._lock = threading.Lock()  # Guards the two below.
        self._next = 0.0
        self._queue: collections.deque[threading.Event] = collections.deque()

    def wait(self, cancel: threading.Event, leave: Callable[[], bool]) -> bool:
        """Take a turn, unless `cancel` is set or `leave()` holds first. That wastes no turn."""
        called = threading.Event()
        try:
            with self._lock:
                self._queue.append(called)
            with clock_stopped(cancel):
                while not cancel.is_set():
                    early = self._take_turn(called)
                    if early is not None and early <= 0:
                        return True
                    if leave():
                        break
                    if early is None:
                        called.wait(_LOOK_AROUND)
                    else:
                        cancel.wait(min(early, _LOOK_AROUND))
            return False
        finally:
            with self._lock:
                self._queue.remove(called)
                if self._queue:
                    self._queue[0].set()

    def hold_for(self, error: ReasonixError, seconds: float | None) -> None:
        """After a 429, hold every row back for `seconds`, or as long as the server asked."""
        refusal = refusal_in(error)
        if not isinstance(refusal, RateLimitError) or refusal.code == NO_QUOTA:
            return
        if seconds is None:
            seconds = min(refusal.retry_after or RATE_LIMIT_PAUSE, MAX_RETRY_AFTER)
        with self._lock:
            self._next = max(self._next, time.monotonic() + seconds)

    def _take_turn(self, called: threading.Event) -> float | None:
        """Return how many seconds too early it is, or None if others are ahead."""
        with self._lock:
            if self._queue[0] is not called:
                return None
            now = time.monotonic()
            early = self._next - now
            if early <= 0:
                self._next = now + self._interval
            return early
