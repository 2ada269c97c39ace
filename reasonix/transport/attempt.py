"""What the threads of one exchange share: its state, its socket and its requests session."""

from __future__ import annotations

import contextlib
import contextvars
import math
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ..errors import ReasonixError
from ..threads import SHORT_SLEEP
from .call import Call, Decoder
from .policy import Timeouts

if TYPE_CHECKING:
    import requests

T = TypeVar("T")

#: On Windows, neither ``shutdown`` nor Ctrl-C wakes a thread that waits for a socket (under Wine,
#: ``shutdown`` does). So there, such waits go through `SocketHandle.in_short_waits`.
MUST_POLL = sys.platform == "win32"


class HTTPAttempt(Generic[T]):
    """One try of a call. The reader writes single fields, and the watcher reads them: no lock."""

    def __init__(self, call: Call, decoder: Decoder[T], timeouts: Timeouts) -> None:
        self.call = call
        self.decoder = decoder
        self.timeouts = timeouts
        self.handle = SocketHandle()
        #: When the watcher must cut the socket, and for which reason.
        self.grace_until = self.stall_at = self.idle_at = math.inf
        #: The server has the whole request, and has not refused it.
        self.sent = False
        #: A response head has come.
        self.has_head = False
        #: The failure before the head, if another try may succeed.
        self.retryable_error: ReasonixError | None = None
        #: The watcher has cut the socket at `stall_at`, or at `idle_at`.
        self.stalled = self.fell_silent = False

    def restart_stall_clock(self) -> None:
        self.stall_at = time.monotonic() + (self.timeouts.stall or math.inf)


#: The attempt that this thread is sending, where our connection classes find it.
sending: contextvars.ContextVar[HTTPAttempt[Any]] = contextvars.ContextVar("sending")


class SocketHandle:
    """Holds a duplicate of the socket's descriptor while one stream uses the connection.

    Closing a socket does not wake a thread blocked on it; ``shutdown`` does. The duplicate is ours
    alone, so it stays valid when TLS wraps the original, and cannot be closed and reused for
    another connection between our look and our ``shutdown``.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards _socket and is_cut. No call under it blocks.
        self._socket: socket.socket | None = None
        self.is_cut = False

    def attach(self, descriptor: int) -> None:
        """Take hold of a connection, unless we hold it already. Raise if it is cut."""
        with self._lock:
            if self.is_cut:
                raise ConnectionAbortedError("the stream was stopped")
            if self._socket is None:
                self._socket = socket.socket(fileno=socket.dup(descriptor))

    def cut(self) -> None:
        with self._lock:
            self.is_cut = True
            if self._socket is not None:
                with contextlib.suppress(OSError):
                    reset_on_close(self._socket)
                    self._socket.shutdown(socket.SHUT_RDWR)

    def in_short_waits(self, act: Callable[[float], T], timeout: float | None) -> T:
        """Call `act` with a short timeout until it returns, we are cut, or `timeout` is over."""
        deadline = time.monotonic() + (timeout or math.inf)
        while not self.is_cut:
            try:
                return act(SHORT_SLEEP)
            except Exception as error:  # httpx raises its own, from the socket's.
                timed_out = isinstance(error.__cause__ or error, socket.timeout)
                if not timed_out or time.monotonic() >= deadline:
                    raise
        raise ConnectionAbortedError("the stream was stopped")

    def detach(self) -> bool:
        """Drop the duplicate, so that no later cut reaches it. Return whether it was never cut."""
        with self._lock:
            held, self._socket = self._socket, None
            unharmed = not self.is_cut
        if held is not None:
            held.close()
        return unharmed


def reset_on_close(sock: socket.socket) -> None:
    """Make the close a reset. A plain one reaches neither a peer that is blocked in a write, nor
    one that has yet to read our upload."""
    linger = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


class Sessions:
    """The caller's session, or else one of our own for each process."""

    def __init__(self, given: requests.Session | None) -> None:
        self.given = given
        # A child keeps its parent's entry untouched: a dead thread may hold its locks.
        self.by_process: dict[int, requests.Session] = {}

    def close(self) -> None:
        session = self.by_process.pop(os.getpid(), None)
        if session is not None:
            session.close()
