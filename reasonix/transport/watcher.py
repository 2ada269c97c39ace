"""One thread that looks at every open stream, alive only while there are some.

An Event has no callback and a finalizer must not wait for a lock, so both merely leave a flag.
The watcher sees it within a tick and does the work. Clocks can wait for a slower round. While no
check has a flag to look at, it dozes between those rounds.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable

TICK = 0.008
#: Every check runs in every so many ticks, after `hurry`, and whenever its flag is up.
SLOW_TICKS = 8

#: Called with the time. It must not block or raise.
Check = Callable[[float], None]
#: Asked in every tick, so it must be cheap. If it raises, it is up.
Flag = Callable[[], object]


class Watcher:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards _checks, _flags and _running.
        self._round = threading.Lock()  # Held during the checks; it guards nothing.
        self._checks: dict[Check, None] = {}
        self._flags: dict[Check, Flag] = {}
        self._alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._dozing = False
        self._running = False
        self._hurried = False

    def add(self, check: Check, flag: Flag | None = lambda: True) -> None:
        with self._lock:
            self._checks[check] = None
            if flag is not None:
                self._flags[check] = flag
                self._rouse()
            running, self._running = self._running, True
        if not running:
            try:
                threading.Thread(target=self._run, name="reasonix-watcher", daemon=True).start()
            except RuntimeError:
                self._running = False
                raise

    def remove(self, check: Check) -> None:
        with self._lock:
            self._checks.pop(check, None)
            self._flags.pop(check, None)

    def hurry(self) -> None:
        """Have every check run in the next tick. This takes no lock, so a finalizer may call it."""
        self._hurried = True
        self._rouse()

    def await_round(self) -> None:
        """Let the watcher finish. When one event stops many streams, their sockets go first."""
        with self._round:
            pass

    def _run(self) -> None:
        for tick in itertools.count(1):  # pragma: no branch
            time.sleep(TICK)
            everything = self._doze() or self._hurried or tick % SLOW_TICKS == 0
            with self._lock:
                if not self._checks:
                    self._running = False
                    return
                if everything:
                    self._hurried = False
                flags, due = self._flags.copy(), list(self._checks) if everything else None
            now = time.monotonic()
            with self._round:
                for check in _raised(flags) if due is None else due:
                    check(now)

    def _doze(self) -> bool:
        """With no flag to look at, wait for the slow round or the alarm. Tell whether we did."""
        self._dozing = True  # Before the look, so that a `hurry` after it rings the alarm.
        idle = bool(self._checks) and not (self._flags or self._hurried)
        if idle:
            with contextlib.suppress(queue.Empty):
                self._alarm.get(timeout=TICK * (SLOW_TICKS - 1))
        self._dozing = False
        return idle

    def _rouse(self) -> None:
        if self._dozing:
            self._dozing = False
            self._alarm.put(None)


def _raised(flags: dict[Check, Flag]) -> list[Check]:
    try:
        return [check for check, flag in flags.items() if flag()]
    except Exception:  # noqa: BLE001  (Its own check will meet the same, and knows what to do.)
        return list(flags)


_by_process: dict[int, Watcher] = {}


def watcher() -> Watcher:
    """Return this process's watcher: a forked child has neither its parent's thread nor streams."""
    pid = os.getpid()
    return _by_process.get(pid) or _by_process.setdefault(pid, Watcher())
