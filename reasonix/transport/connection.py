"""A requests adapter whose sockets a cancel can reach before the response head is in."""

from __future__ import annotations

import errno
import http.client
import io
import math
import os
import queue
import re
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.util.connection import allowed_gai_family
from urllib3.util.wait import wait_for_write

from ..threads import TICK
from .attempt import MUST_POLL, SocketHandle, sending
from .call import PIECE

MAX_IDLE_CONNECTIONS = 256

_UNDER_WAY = (errno.EINPROGRESS, errno.EWOULDBLOCK, errno.EINTR)


#: The head of the usual answer: a 200 in chunks, with plain headers and no others about framing.
_USUAL_HEAD = re.compile(
    rb"HTTP/1\.1 200 ([ -~]*)\r\n((?:[\w-]+: *(?:[!-~][ -~]*)?\r\n){1,99})\r\n"
).match
_FRAMING = ("transfer-encoding", "content-length", "connection")
_CHUNKED = ("transfer-encoding", "chunked")


def _polled(
    sock: socket.socket, handle: SocketHandle, move: Callable[[Any], int], data: Any
) -> int:
    """Return ``move(data)``, which receives or sends on `sock`. Raise soon after a cut."""

    def briefly(seconds: float) -> int:
        sock.settimeout(seconds)
        return move(data)

    timeout = sock.gettimeout()
    try:
        return handle.in_short_waits(briefly, timeout)
    finally:
        sock.settimeout(timeout)


class _PolledFile(io.RawIOBase):
    """Stands in for the `file` of a socket, and reads in such a way that a cut is noticed."""

    def __init__(self, file: io.BufferedReader, sock: socket.socket, handle: SocketHandle) -> None:
        self._file = file  # The socket stays open for as long as this does.
        self._socket = sock
        self._handle = handle

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def readinto(self, buffer: Any) -> int:
        return _polled(self._socket, self._handle, self._socket.recv_into, buffer)

    def close(self) -> None:
        self._file.close()
        super().close()


class _Response(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **options: Any) -> None:
        super().__init__(sock, *args, **options)
        self.our_socket = sock  # For the body's `SocketReader`.
        if MUST_POLL and isinstance(sock, socket.socket):  # TLS inside TLS is no socket.
            self.fp = io.BufferedReader(_PolledFile(self.fp, sock, sending.get().handle))

    def begin(self) -> None:
        # http.client reads headers with the email package, which is slow.
        found = _USUAL_HEAD(self.fp.peek())
        lines = found[2].decode().splitlines() if found else []
        pairs = [(name, value.lstrip()) for name, _, value in (n.partition(":") for n in lines)]
        framing = {(name.lower(), value) for name, value in pairs if name.lower() in _FRAMING}
        if not found or framing - {("connection", "keep-alive")} != {_CHUNKED}:
            super().begin()
            return
        self.fp.read(found.end())
        self.headers = self.msg = http.client.HTTPMessage()
        for name, value in pairs:
            self.msg.set_raw(name, value)
        self.code = self.status = 200
        self.version, self.reason = 11, found[1].decode().strip()
        self.chunked, self.chunk_left, self.length, self.will_close = True, None, None, False

    def _read_status(self) -> tuple[str, int, str]:
        # http.client skips a 100, but would take "103 Early Hints" for the answer.
        version, status, reason = super()._read_status()  # type: ignore[misc]
        return version, 100 if 101 < status < 200 else status, reason


class _Connection(HTTPConnection):
    """A connection that gives its socket to the current attempt's handle, as early as it can."""

    response_class = _Response

    def _new_conn(self) -> socket.socket:
        handle = sending.get().handle
        timeout = self.timeout if isinstance(self.timeout, (int, float)) else None
        host = self._dns_host.strip("[]")
        failure = OSError(f"{host} has no address")
        for family, kind, protocol, _, address in socket.getaddrinfo(
            host, self.port, allowed_gai_family(), socket.SOCK_STREAM
        ):
            sock = None
            try:
                sock = socket.socket(family, kind, protocol)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _connect(sock, address, timeout, handle)
                handle.attach(sock.fileno())
                sock.settimeout(timeout)
                return sock
            except OSError as error:
                failure = error
                if sock is not None:
                    sock.close()
        raise failure

    def request(self, *args: Any, **options: Any) -> None:
        super().request(*args, **options)
        sending.get().sent = True

    def send(self, data: Any) -> None:
        attempt = sending.get()
        if self.sock is not None:  # From the pool.
            attempt.handle.attach(self.sock.fileno())
        # In pieces, because a timeout bounds a whole sendall, however steadily it advances.
        view = memoryview(data)
        while piece := view[:PIECE]:
            # Before the last piece: the server may act on it before this thread runs again.
            attempt.sent = data is attempt.call.body and len(view) <= PIECE
            if MUST_POLL and isinstance(self.sock, socket.socket):
                view = view[_polled(self.sock, attempt.handle, self.sock.send, piece) :]
            else:
                super().send(piece)
                view = view[PIECE:]


def _connect(
    sock: socket.socket, address: Any, timeout: float | None, handle: SocketHandle
) -> None:
    """Connect in short waits: only on Linux does a shutdown wake a thread that is connecting."""
    deadline = time.monotonic() + (timeout or math.inf)
    sock.setblocking(False)
    code = errno.ECONNABORTED if handle.is_cut else sock.connect_ex(address)
    while code in _UNDER_WAY:
        if wait_for_write(sock, TICK):
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        elif handle.is_cut:
            code = errno.ECONNABORTED
        elif time.monotonic() > deadline:
            raise socket.timeout("connecting timed out")
    if code:
        raise _os_error(code)


def _os_error(code: int) -> OSError:
    if sys.platform == "win32":  # There, `os.strerror` knows no error of a socket.
        import ctypes

        return ctypes.WinError(code)
    return OSError(code, os.strerror(code))


class _TLSConnection(_Connection, HTTPSConnection):
    pass


class _IdleConnections(queue.LifoQueue):  # type: ignore[type-arg]
    """Empty in a forked child. urllib3 drains it at exit, and a lost thread may hold its lock."""

    def __init__(self, maxsize: int) -> None:
        super().__init__(maxsize)
        self._pid = os.getpid()

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if self._pid != os.getpid():
            raise queue.Empty
        return super().get(block, timeout)


class _ConnectionPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection
    QueueCls = _IdleConnections  # type: ignore[assignment]


class _TLSConnectionPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TLSConnection
    QueueCls = _IdleConnections  # type: ignore[assignment]


_POOLS = {"http": _ConnectionPool, "https": _TLSConnectionPool}


class Adapter(HTTPAdapter):
    """Makes requests use the connection classes above, also behind an HTTP proxy."""

    def __init__(self) -> None:
        super().__init__(pool_maxsize=MAX_IDLE_CONNECTIONS)
        self.poolmanager.pool_classes_by_scheme = _POOLS
        # Finding a URL's pool and request line adds a tenth to a short call's cost. Our session's
        # settings never change, so the last URL's are kept.
        self._last_pool: tuple[Any, Any] = (None, None)
        self._last_line: tuple[Any, str] = (None, "")

    def get_connection_with_tls_context(self, request: Any, *args: Any, **options: Any) -> Any:
        url, pool = self._last_pool
        if url != request.url or pool.pool is None:
            pool = super().get_connection_with_tls_context(request, *args, **options)
            self._last_pool = request.url, pool
        return pool

    def request_url(self, request: Any, proxies: Any) -> str:
        url, line = self._last_line
        if url != request.url:
            line = super().request_url(request, proxies)
            self._last_line = request.url, line
        return line

    def build_response(self, req: Any, resp: Any) -> requests.Response:
        # Else requests parses the cookies, which we never keep: two add a third to a call's cost.
        resp._original_response = None
        return super().build_response(req, resp)

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        manager = super().proxy_manager_for(proxy, **options)
        if isinstance(manager, urllib3.ProxyManager):  # SOCKS needs its own connections.
            manager.pool_classes_by_scheme = _POOLS
        return manager

    def close(self) -> None:
        # urllib3 2 leaves a dropped pool's sockets open until the pool is collected.
        for manager in (self.poolmanager, *self.proxy_manager.values()):
            for key in manager.pools.keys():  # noqa: SIM118  (It refuses to be iterated.)
                if pool := manager.pools.get(key):
                    pool.close()
        super().close()
