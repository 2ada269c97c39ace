"""One pace for all the workers of a batch."""

from __future__ import annotations

import threading
import time


class SharedPacer:
    """Spaces requests evenly, and holds them all back after a 429."""

    def __init__(self, per_minute: float | None) -> None:
        self._interval = 60 / per_minute if per_minute else 0.0
        self._lock = threading.Lock()  # Guards _next.
        self._next = 0.0

    def wait(self, cancel: threading.Event) -> None:
        """A turn is taken only when it is due, so one who gives up wastes none."""
        early = 0.0
        while not cancel.wait(early):
            with self._lock:
                now = time.monotonic()
                early = self._next - now
                if early <= 0:
                    self._next = now + self._interval
                    return

    def hold(self, seconds: float) -> None:
        with self._lock:
            self._next = max(self._next, time.monotonic() + seconds)


class RowPacer:
    """Waits for a row's first turn in advance, so that the wait is no part of its timeout."""

    def __init__(self, shared: SharedPacer, cancel: threading.Event) -> None:
        shared.wait(cancel)
        self._shared = shared
        self._paid = True

    def wait(self, cancel: threading.Event) -> None:
        paid, self._paid = self._paid, False
        if not paid:
            self._shared.wait(cancel)

    def hold(self, seconds: float) -> None:
        self._shared.hold(seconds)
