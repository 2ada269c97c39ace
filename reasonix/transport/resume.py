"""Streams whose work goes on at the server when their connection drops.

A broker's held stream, a background response and an MCP call are such streams. They need two things
that an ordinary one does not: `resume` reads on over a new connection, and `StopRequest` tells the
server to stop, since closing the socket no longer does.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable, Generator
from typing import TypeVar

from ..context import NO_RETRIES, CallContext
from ..errors import ConnectError, ReasonixError, StreamInterruptedError, cancelled, is_transient
from ..observe import event, log, summary
from ..threads import in_background, watcher

T = TypeVar("T")

#: Seconds between tries that bring nothing. They double from the first to the second.
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1.0


def resume(
    name: str,
    connection: Generator[T, None, None],
    *,
    reconnect: Callable[[], Generator[T, None, None]],
    position: Callable[[], object],
    pause: Callable[[ReasonixError, int], float | None],
    cancel: threading.Event,
) -> Generator[T, None, None]:
    """Yield the items of `connection` and, after each drop, those of `reconnect()`.

    The stream is whole when a connection ends without an error. A drop is a `ConnectError` or a
    `StreamInterruptedError`, from a connection or from `reconnect`; other errors pass through.

    After a drop, `pause(error, fruitless)` returns the seconds to wait before reconnecting, or None
    to give up and raise the error. `fruitless` counts the reconnections in a row that left
    `position()` where it was: it is 0 at the first drop, and after any progress.
    """
    fruitless, reached, first = 0, None, True
    while True:
        try:
            yield from connection if first else reconnect()
            return
        except (ConnectError, StreamInterruptedError) as error:
            drop = error
        fruitless = 0 if first or position() != reached else fruitless + 1
        reached, first = position(), False
        seconds = pause(drop, fruitless)
        if seconds is None:
            raise drop
        log.info("%s: the link dropped (%s); rejoining", name, summary(drop))
        event("rejoin", error=drop)
        if cancel.wait(seconds):
            stopped = cancelled(name)
            stopped.usage, stopped.partial = drop.usage, getattr(drop, "partial", None)
            raise stopped


def doubling_pause(fruitless: int) -> float:
    """Return the seconds to wait after so many tries in a row have brought nothing."""
    return min(FIRST_PAUSE * 2.0 ** min(fruitless - 1, 64), LONGEST_PAUSE) if fruitless else 0.0


class StopRequest:
    """A request that tells a server to stop some work. Nobody waits for it but the program's exit.

    `send(cancel)` makes the request. It is called again after a failure that may pass, for up to
    `seconds`. A stop that has been neither sent nor dismissed when the program exits is sent then,
    when no thread can start: so `send` should fetch with ``on_this_thread``.
    """

    def __init__(
        self, name: str, send: Callable[[threading.Event], object], seconds: float
    ) -> None:
        self.seconds = seconds
        self._name = name
        self._send = send
        self._pid = os.getpid()
        self._sending = threading.Lock()
        _pending.add(self)

    def dismiss(self) -> None:
        """Note that the work has ended, so nothing need be sent. A finalizer may call this."""
        _pending.discard(self)

    def send_soon(self) -> None:
        """Send it from a thread of its own. If none can be had, it is left for the exit."""
        in_background(lambda: self._deliver(self.seconds), "reasonix-stop")

    def send_when(self, is_due: Callable[[], bool]) -> None:
        """Have the watcher send it once `is_due()` holds, even if the caller is busy elsewhere."""

        def check(now: float) -> None:
            try:
                due = self not in _pending or is_due()
            except Exception:  # noqa: BLE001  (An event in a dead manager process must not kill us.)
                due = True
            if due:
                watcher().remove(check)
                if self in _pending:
                    self.send_soon()

        with contextlib.suppress(RuntimeError):  # Out of threads: the stream's request fails too.
            watcher().add(check)

    def _deliver(self, seconds: float) -> None:
        """Send it on this thread, or wait for the thread that is sending it."""
        # The waits of a provider's own retries are too long for a stop.
        cancel = CallContext(timeout=seconds).child(retry_policy=NO_RETRIES)
        if self._sending.acquire(timeout=seconds):
            try:
                self._keep_trying(cancel)
            finally:
                self._sending.release()

    def _keep_trying(self, cancel: CallContext) -> None:
        failures = 0
        while self in _pending and not cancel.wait(doubling_pause(failures)):
            try:
                self._send(cancel)
                break
            except ReasonixError as error:
                log.info("%s: a stop did not get through (%s)", self._name, summary(error))
                dropped = isinstance(error, (ConnectError, StreamInterruptedError))
                if not (dropped or is_transient(error)):
                    break
            failures += 1
        self.dismiss()


#: The stops of all work that may still be running at a server.
_pending: set[StopRequest] = set()


@atexit.register
def _send_pending() -> None:
    began = time.monotonic()
    for stop in list(_pending):
        left = began + stop.seconds - time.monotonic()
        if left > 0 and stop._pid == os.getpid():  # A forked child leaves its parent's work alone.
            stop._deliver(left)
