"""A thread that lives only while it has work, and the timers of its chores."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from ..transport.threads import start_daemon


class Loop:
    """A thread that calls `step` for as long as that returns true, and once after each `start`."""

    def __init__(self, name: str, step: Callable[[], bool]) -> None:
        self._name = name
        self._step = step
        self._lock = threading.Lock()  # Guards _wanted and _thread.
        self._wanted = False
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with self._lock:
            self._wanted = True
            if self._thread is None or not self._thread.is_alive():
                self._thread = start_daemon(self._run, self._name, "serve runs", shared=True)

    def join(self, seconds: float) -> None:
        if thread := self._thread:
            thread.join(seconds)

    def _run(self) -> None:
        while True:
            busy = self._step()
            with self._lock:
                if not (busy or self._wanted):
                    self._thread = None
                    return
                self._wanted = False


class Timer:
    """Due once in so many seconds."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._due = time.monotonic() + seconds

    def left(self) -> float:
        return max(0, self._due - time.monotonic())

    def is_due(self) -> bool:
        """If so, the time starts again."""
        if self.left():
            return False
        self._due = time.monotonic() + self._seconds
        return True
