"""A handle by which another thread can shut a stream's socket down."""

from __future__ import annotations

import contextlib
import contextvars
import socket
import struct
import sys
import threading


def reset_on_close(sock: socket.socket) -> None:
    """Make the close a reset. A plain one reaches neither a peer that is blocked in a write, nor
    one that has yet to read our upload."""
    linger = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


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

    def detach(self) -> bool:
        """Let go, so that no later cut reaches the connection. Return whether it is unharmed."""
        with self._lock:
            held, self._socket = self._socket, None
            unharmed = not self.is_cut
        if held is not None:
            held.close()
        return unharmed


#: The handle of the reader thread, where our connection classes find it.
current: contextvars.ContextVar[SocketHandle] = contextvars.ContextVar("handle")
