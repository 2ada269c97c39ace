"""Our background threads: the one way to start one, an inbox to wait on, and the watcher.

The watcher is one thread that looks at every open stream, alive only while there are some. An Event
has no callback and a finalizer must not wait for a lock, so both merely leave a flag. The watcher
sees it within a tick and does the work. Deadlines can wait for a slower round. While no check has a
flag to look at, it sleeps from one such round to the next.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from .errors import ConnectError, ReasonixError

T = TypeVar("T")

#: Seconds of one wait, for a thread that must notice what does not wake it.
SHORT_SLEEP = 0.1
#: Seconds between the watcher's looks at the flags.
TICK = 0.008
#: Every check runs in every so many ticks, after `hurry`, and whenever its flag is up.
SLOW_TICKS = 8

#: Called with the time. It must not block or raise.
Check = Callable[[float], None]
#: Says whether its check must run now. It is polled in every tick. If it raises, that is a yes.
Flag = Callable[[], object]


def start_daemon(
    work: Callable[[], object], name: str, purpose: str, *, shared: bool = False
) -> threading.Thread:
    """Run `work` on a daemon thread, or raise a `ConnectError` that says "cannot `purpose`".

    The thread has the caller's context variables, unless it is `shared` with other callers.
    """
    context = contextvars.Context() if shared else contextvars.copy_context()
    try:
        return _start(work, name, context)
    except RuntimeError as error:
        raise ConnectError(f"cannot {purpose}: {error}") from error


def _start(work: Callable[[], object], name: str, context: contextvars.Context) -> threading.Thread:
    if sys.is_finalizing():  # Before Python 3.12, start() would wait for ever.
        raise RuntimeError("the interpreter is shutting down")
    thread = threading.Thread(target=context.run, args=[work], name=name, daemon=True)
    # Without the GIL a thread keeps a copy of the context that starts it, for as long as it lives.
    contextvars.Context().run(thread.start)
    return thread


def in_background(work: Callable[[], object], name: str) -> None:
    """Start `work` that nobody waits for, if a thread can be had. It may fail in silence."""

    def quietly() -> None:
        with contextlib.suppress(ReasonixError):
            work()

    with contextlib.suppress(ConnectError):
        start_daemon(quietly, name, "work in the background", shared=True)


def longest_sleep() -> float:
    """Return how many seconds this thread may wait for a lock at a time.

    Only the main thread runs signal handlers, and a signal may leave it asleep: always on Windows,
    and elsewhere if it comes just before the wait. Without the GIL, that moment is long.
    """
    return SHORT_SLEEP if threading.get_ident() == threading.main_thread().ident else 3600.0


class Inbox(Generic[T]):
    """A queue from any threads to one, which can wait for a limited time and hears Ctrl-C.

    Before Python 3.13, `queue.SimpleQueue` waits for ever if its thread is off the processor for
    longer than the timeout. And `queue.Queue` has a lock, which a finalizer must not take.
    """

    def __init__(self) -> None:
        self._items: collections.deque[T] = collections.deque()
        self._bell = threading.Lock()  # Guards nothing: releasing it wakes the thread that waits.
        self._bell.acquire()

    def put(self, item: T) -> None:
        """Add an item. This never waits, so a finalizer may call it."""
        self._items.append(item)
        if self._bell.locked():
            try:  # noqa: SIM105  (This runs for each chunk.)
                self._bell.release()
            except RuntimeError:  # Another thread has just rung it.
                pass

    def wait(self, seconds: float) -> bool:
        """Wait at most `seconds` for an item, and tell whether there is one."""
        end = time.monotonic() + seconds
        while not self._items and (left := end - time.monotonic()) > 0:
            self._bell.acquire(timeout=min(left, longest_sleep()))
        return bool(self._items)

    def take(self) -> T:
        """Remove and return the oldest item, waiting for as long as it takes."""
        while not self._items:
            self._bell.acquire(timeout=longest_sleep())
        return self._items.popleft()


class Watcher:
    """Runs each check that was added: when its flag is up, after `hurry`, and now and then."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards _checks, _flags and _running.
        self._round = threading.Lock()  # Held during the checks; it guards nothing.
        self._checks: dict[Check, None] = {}
        self._flags: dict[Check, Flag] = {}
        self._alarm: Inbox[None] = Inbox()
        self._dozing = False
        self._running = False
        self._hurried = False

    def add(self, check: Check, flag: Flag | None = lambda: True) -> None:
        """Start running `check`. Raise `RuntimeError` if the thread cannot be started."""
        with self._lock:
            self._checks[check] = None
            if flag is not None:
                self._flags[check] = flag
                self._rouse()
            running, self._running = self._running, True
        if not running:
            try:
                _start(self._run, "reasonix-watcher", contextvars.Context())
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
        """Wait for the running round of checks, so that it cuts all its sockets without rivals."""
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
        """If there is no flag to poll, sleep until the slow round or an alarm, and return True."""
        self._dozing = True  # Before the look, so that a `hurry` after it rings the alarm.
        idle = bool(self._checks) and not (self._flags or self._hurried)
        if idle and self._alarm.wait(TICK * (SLOW_TICKS - 1)):
            self._alarm.take()
        self._dozing = False
        return idle

    def _rouse(self) -> None:
        if self._dozing:
            self._dozing = False
            self._alarm.put(None)


def _raised(flags: dict[Check, Flag]) -> list[Check]:
    """Return the checks whose flags are up."""
    try:
        return [check for check, flag in flags.items() if flag()]
    except Exception:  # noqa: BLE001  (Its own check will meet the same, and knows what to do.)
        return list(flags)


_by_process: dict[int, Watcher] = {}


def watcher() -> Watcher:
    """Return this process's watcher: a forked child has neither its parent's thread nor streams."""
    pid = os.getpid()
    return _by_process.get(pid) or _by_process.setdefault(pid, Watcher())
