"""Whether a provider is well: what a pool and a batch remember from one request to the next.

=========  ==========================================  =========================================
State      Takes                                       Until
=========  ==========================================  =========================================
well       any request                                 one fails, or two running are cut
resting    only a request that has nowhere else to go  its time is up
due        one request, the probe                      that is answered (well) or fails (resting)
=========  ==========================================  =========================================

A dropped stream ends its visit from a finalizer, so nothing here waits for a lock.
"""

from __future__ import annotations

import threading
import time

from ..errors import (
    APIError,
    ConnectError,
    RateLimitError,
    ReasonixError,
    StreamInterruptedError,
    is_shortage,
    is_transient,
)

#: A server that asks for a longer rest is probed after this many seconds all the same.
MAX_REST = 3600.0
#: So many cut streams, with no whole one between, are no accident.
MAX_CUTS = 2


def is_unavailable(error: ReasonixError) -> bool:
    """Tell whether the provider is unreachable, overloaded, limited or out of quota, or cut us."""
    kinds = (ConnectError, RateLimitError, StreamInterruptedError)
    return isinstance(error, kinds) or is_transient(error)


def refusal_in(error: ReasonixError) -> APIError | None:
    """Return what the server said, by status or inside the stream."""
    said = error.__cause__ if isinstance(error.__cause__, APIError) else error
    return said if isinstance(said, APIError) else None


class Health:
    """A rest lasts `cooldown` seconds. Each failed probe doubles that, up to `longest`."""

    def __init__(self, cooldown: float, longest: float) -> None:
        self._cooldown = self._next_rest = cooldown
        self._longest = longest
        self._until: float | None = None  # None while it is well.
        self._rests = 0
        self._cuts = 0
        self._probe = threading.Lock()  # Held by the probe. It is never waited for.
        self._visits: set[Visit] = set()

    @property
    def well(self) -> bool:
        return self._until is None

    @property
    def resting(self) -> bool:
        """It counts as resting while its probe is under way."""
        return self.rest_left > 0 or (not self.well and self._probe.locked())

    @property
    def rest_left(self) -> float:
        until = self._until
        return 0.0 if until is None else max(0.0, until - time.monotonic())

    @property
    def busy(self) -> int:
        return len(self._visits)

    def visit(self) -> Visit | None:
        """Begin a request, unless it is resting."""
        if self.well:
            return Visit(self)
        if not self.resting and self._probe.acquire(blocking=False):
            return Visit(self, probe=True)
        return None


class Visit:
    """One request's use of a provider. Whoever begins it must `end` it."""

    def __init__(self, health: Health, probe: bool = False) -> None:
        self._health = health
        self._probe = probe
        self._rests = health._rests
        health._visits.add(self)

    def answered(self) -> None:
        # An answer to a request from before the rest says nothing of how it is now.
        if self._rests == self._health._rests:
            self._health._until = None
        self._end_probe()

    def completed(self) -> None:
        self.answered()
        self._health._cuts = 0
        self._health._next_rest = self._health._cooldown

    def cut(self, error: ReasonixError) -> None:
        self._health._cuts += 1
        if self._health._cuts >= MAX_CUTS:
            self.failed(error)

    def failed(self, error: ReasonixError) -> None:
        if is_shortage(error):  # That is our own trouble.
            return
        health, refusal = self._health, refusal_in(error)
        if self._probe:
            health._next_rest = min(health._next_rest * 2, health._longest)
        asked = refusal.retry_after if refusal else None
        seconds = min(asked, MAX_REST) if asked else health._next_rest
        health._rests += 1
        health._until = time.monotonic() + max(seconds, health.rest_left)
        self._end_probe()

    def end(self) -> None:
        self._health._visits.discard(self)
        self._end_probe()

    def _end_probe(self) -> None:
        if self._probe:
            self._probe = False
            self._health._probe.release()
