"""Cancel events: checking the caller's, and deriving our own from it."""

from __future__ import annotations

import contextlib
import math
import queue
import sys
import threading
import time
from collections.abc import Iterator

from ..errors import ConfigError
from .terms import bare, terms_of
from .watcher import TICK, watcher

# On Windows, Ctrl-C does not interrupt a wait for a lock.
LONGEST_SLEEP = 0.1 if sys.platform == "win32" else 3600.0


def event_or_new(cancel: threading.Event | None) -> threading.Event:
    if cancel is None:
        return TellingEvent()
    if not (hasattr(cancel, "is_set") and hasattr(cancel, "wait")):
        raise ConfigError(f"cancel must be a threading.Event, not {type(cancel).__name__}")
    return cancel


class TellingEvent(threading.Event):
    """An event of our own. It tells the watcher when it is set, and so needs no polling."""

    def set(self) -> None:
        super().set()
        watcher().hurry()


def tells_watcher(cancel: threading.Event) -> bool:
    event = bare(cancel)
    return event.tells if isinstance(event, LinkedEvent) else isinstance(event, TellingEvent)


class LinkedEvent(threading.Event):
    """An event that also counts as set once `parent` is, or after `seconds`.

    It lets us stop work of our own accord without ever setting the caller's event.

    A thread cannot wait on two events. So it leaves a queue with each link of the chain, and sleeps
    on that. The caller's event, at the top, tells nobody: the watcher looks at it, once for all.
    """

    def __init__(self, parent: threading.Event, seconds: float | None = None) -> None:
        super().__init__()
        self.parent = parent
        self.terms = terms_of(parent)
        self.tells = tells_watcher(parent)
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds
        self._sleepers: set[queue.SimpleQueue[None]] = set()
        self._stopped = False

    def set(self) -> None:
        """This takes no lock, so a finalizer may call it."""
        self._stopped = True
        self._wake()
        if self.tells:
            watcher().hurry()

    def clear(self) -> None:
        self._stopped = False

    def is_set(self) -> bool:
        return self._stopped or self.parent.is_set() or time.monotonic() >= self._deadline

    def wait(self, timeout: float | None = None) -> bool:
        end = math.inf if timeout is None else time.monotonic() + timeout
        links = _links(self)
        alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        longest = LONGEST_SLEEP
        try:
            for link in links:
                link._sleepers.add(alarm)
            try:
                watcher().add(links[-1]._look_at_parent)
            except RuntimeError:  # No thread can be started, so this one must look for itself.
                longest = TICK
            while not self.is_set() and (now := time.monotonic()) < end:
                until = min(end, now + longest, *(link._deadline for link in links))
                with contextlib.suppress(queue.Empty):
                    alarm.get(timeout=max(0, until - now))
        finally:
            for link in links:
                link._sleepers.discard(alarm)
        return self.is_set()

    def _wake(self) -> None:
        for alarm in self._sleepers.copy():
            alarm.put(None)

    def _look_at_parent(self, now: float) -> None:
        if not self._sleepers:
            watcher().remove(self._look_at_parent)
            if self._sleepers:  # One came just now, and its own `add` was undone.
                watcher().add(self._look_at_parent)
            return
        try:
            stop = self.parent.is_set()
        except Exception:  # noqa: BLE001  (The sleepers will meet it, on their own threads.)
            stop = True
        if stop:
            self._wake()


@contextlib.contextmanager
def clock_stopped(cancel: threading.Event) -> Iterator[None]:
    """Let the time spent inside count for none of `cancel`'s time limits."""
    now = time.monotonic()
    left = {
        link: link._deadline - now for link in _links(cancel) if now < link._deadline < math.inf
    }
    for link in left:
        link._deadline = math.inf
    try:
        yield
    finally:
        for link, seconds in left.items():
            link._deadline = time.monotonic() + seconds
            link._wake()


def _links(cancel: threading.Event) -> list[LinkedEvent]:
    links = []
    while isinstance(cancel := bare(cancel), LinkedEvent):
        links.append(cancel)
        cancel = cancel.parent
    return links
