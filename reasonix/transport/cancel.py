"""Cancel events: checking the caller's, and deriving our own from it."""

from __future__ import annotations

import math
import threading
import time

from ..errors import ConfigError
from .terms import terms_of
from .watcher import TICK


def event_or_new(cancel: threading.Event | None) -> threading.Event:
    if cancel is None:
        return threading.Event()
    if not (hasattr(cancel, "is_set") and hasattr(cancel, "wait")):
        raise ConfigError(f"cancel must be a threading.Event, not {type(cancel).__name__}")
    return cancel


class LinkedEvent(threading.Event):
    """An event that also counts as set once `parent` is, or after `seconds`.

    It lets us stop work of our own accord without ever setting the caller's event.
    """

    def __init__(self, parent: threading.Event, seconds: float | None = None) -> None:
        super().__init__()
        self.parent = parent
        self.terms = terms_of(parent)
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds

    def is_set(self) -> bool:
        return super().is_set() or self.parent.is_set() or time.monotonic() >= self._deadline

    def wait(self, timeout: float | None = None) -> bool:
        end = math.inf if timeout is None else time.monotonic() + timeout
        while not self.is_set() and (left := end - time.monotonic()) > 0:
            time.sleep(min(TICK, left))  # A thread cannot wait on two events.
        return self.is_set()
