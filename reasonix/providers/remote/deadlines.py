"""The time limits of work that spans several connections, and its pauses between them."""

from __future__ import annotations

import math
import threading
import time

from ...transport.terms import Terms

#: Seconds between tries that bring nothing. They double from the first to the second.
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1.0


class Deadlines(threading.Event):
    """A cancel event that is set when `cancel` is, and from the earliest of its times on."""

    def __init__(self, cancel: threading.Event, terms: Terms, seconds: float | None) -> None:
        super().__init__()
        self.terms = terms
        self.total = time.monotonic() + (seconds or math.inf)
        self.stall = self.rejoin = math.inf
        self._cancel = cancel

    def is_set(self) -> bool:
        return self._cancel.is_set() or self._left() <= 0

    def wait(self, timeout: float | None = None) -> bool:
        seconds = min(self._left(), threading.TIMEOUT_MAX if timeout is None else timeout)
        self._cancel.wait(max(0, seconds))
        return self.is_set()

    def _left(self) -> float:
        return min(self.total, self.stall, self.rejoin) - time.monotonic()


def longer(pause: float) -> float:
    return min(max(2 * pause, FIRST_PAUSE), LONGEST_PAUSE)
