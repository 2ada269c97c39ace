"""Sending with httpx's own transport, in such a way that another thread can cut the socket.

httpx shows a socket only when it is opened, through the ``trace`` extension. It does not say which
pooled connection a later request takes. So each `_PooledTransport` here is a transport that serves
one request at a time to one origin, and so has one socket; and we do the pooling.
"""

from __future__ import annotations

import collections
import contextlib
import ipaddress
import os
import re
import socket
import urllib.request
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any

from ..context import CallContext
from ..threads import start_daemon, watcher
from ..transport.attempt import MUST_POLL, SocketHandle
from ..transport.call import PIECE
from . import answers

#: To one origin. The SDKs keep as many.
MAX_IDLE_CONNECTIONS = 100
#: As Anthropic's SDK sets them, so that a router does not forget a call that is long silent.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}


class _PooledTransport:
    def __init__(self, transport: Any) -> None:
        self.transport = transport
        self.socket: socket.socket | None = None
        #: That of the request which has the connection now.
        self.handle = SocketHandle()

    def poll_reads(self, stream: Any) -> None:
        """Make the reads of httpx's `stream` notice a cut and Ctrl-C."""
        read = stream.read

        def polled(max_bytes: int, timeout: float | None = None) -> Any:
            return self.handle.in_short_waits(lambda seconds: read(max_bytes, seconds), timeout)

        stream.read = polled


class Connections:
    """A client's idle connections. Proxies and certificates are the environment's, read once."""

    def __init__(self, httpx: Any) -> None:
        self.httpx = httpx
        self._tls = httpx.create_ssl_context()
        self._proxies = urllib.request.getproxies()
        # By process and origin: a forked child leaves its parent's alone. A finalizer may give a
        # connection back, so there is no lock, only the deques' own.
        self._idle: dict[tuple[Any, ...], collections.deque[_PooledTransport]] = {}
        self._closed = False

    def take(self, url: Any) -> _PooledTransport:
        with contextlib.suppress(IndexError):
            return self._idle_to(url).pop()
        proxy = proxy_for(url, self._proxies)
        proxy = proxy and self.httpx.Proxy(proxy)
        return _PooledTransport(self.httpx.HTTPTransport(verify=self._tls, proxy=proxy))

    def give_back(self, url: Any, connection: _PooledTransport) -> None:
        idle = self._idle_to(url)
        idle.append(connection)
        _close_all_but(0 if self._closed else MAX_IDLE_CONNECTIONS, idle)

    def close(self) -> None:
        """Close the idle connections now, and the others when their calls end."""
        self._closed = True
        for (pid, *_), idle in self._idle.copy().items():
            if pid == os.getpid():
                _close_all_but(0, idle)

    def _idle_to(self, url: Any) -> collections.deque[_PooledTransport]:
        key = os.getpid(), url.scheme, url.host, url.port
        return self._idle.setdefault(key, collections.deque())


def _close_all_but(most: int, idle: collections.deque[_PooledTransport]) -> None:
    with contextlib.suppress(IndexError):
        while len(idle) > most:
            idle.popleft().transport.close()


class Link:
    """One request's use of a connection, which is cut when `cancel` is set."""

    def __init__(self, connections: Connections, request: Any, cancel: CallContext | None) -> None:
        self._connections = connections
        self._request = request
        self._cancel = cancel
        self._connection = connections.take(request.url)
        self._handle = self._connection.handle = SocketHandle()
        self._response: Any = None
        #: The server has the whole request.
        self.sent = False

    @property
    def is_cut(self) -> bool:
        return self._handle.is_cut

    def send(self) -> Any:
        """Return the response once its head is in, or None if it was cancelled. Then `release`."""
        if self._cancel is None:
            return self._send()
        # Nothing can wake a thread that looks up a name or connects, so it must not be the caller.
        outcome: Future[Any] = Future()
        woken = self._cancel.child()

        def send() -> None:
            try:
                outcome.set_result(self._send())
            except BaseException as error:  # noqa: BLE001  (The caller raises it.)
                outcome.set_exception(error)
            if self.is_cut:  # The caller may have left.
                self._connection.transport.close()
            woken.set()

        start_daemon(send, "reasonix-sdk", "send a request")
        woken.wait()
        if self._cancel.is_set():
            return None
        response = outcome.result()
        watcher().add(self._watch, self._cancel.is_set)
        return response

    def release(self, *, reusable: bool) -> None:
        """End the call, once. Unless it was read to its end, this wakes a thread that reads."""
        if self._cancel is not None:
            watcher().remove(self._watch)
        if not reusable:
            self._handle.cut()
        reusable = self._handle.detach()
        if self._response is not None:
            self._response.stream.close()
        if reusable:
            self._connections.give_back(self._request.url, self._connection)
        elif self._response is not None:
            self._connection.transport.close()

    def _watch(self, now: float) -> None:
        if self._cancel is not None and self._cancel.is_set():
            watcher().remove(self._watch)
            self._handle.cut()

    def _send(self) -> Any:
        request, theirs = self._request, self._request.extensions

        def trace(event: str, facts: dict[str, Any]) -> None:
            self._note(event, facts)
            if "trace" in theirs:
                theirs["trace"](event, facts)

        httpx = self._connections.httpx
        # A copy, since a redirect would inherit this request's extensions.
        traced = httpx.Request(
            request.method,
            request.url,
            headers=request.headers,
            stream=answers.stream(httpx, self._body()) if self._cancel else request.stream,
            extensions={**theirs, "trace": trace},
        )
        self._response = self._connection.transport.handle_request(traced)
        return self._response

    def _body(self) -> Generator[bytes, None, None]:
        """Yield the request's body, and count it as sent before its last piece.

        The server may act on it, and the caller cancel, before this thread runs again.
        """
        left = int(self._request.headers.get("Content-Length", -1))
        for data in self._request.stream:
            for start in range(0, len(data), PIECE):
                piece = data[start : start + PIECE]
                left -= len(piece)
                self.sent = left == 0
                yield piece

    def _note(self, event: str, facts: dict[str, Any]) -> None:
        connection = self._connection
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            stream = facts["return_value"]
            connection.socket = stream.get_extra_info("socket")
            if MUST_POLL:
                connection.poll_reads(stream)
            if "connect_tcp" in event:
                self._handle.detach()  # From a pooled socket that turned out to be dead.
                _keep_alive(connection.socket)
            try:
                self._attach()
            except OSError:
                stream.close()
                raise
        elif event.endswith("send_request_headers.started"):
            self._attach()
        elif event.endswith("receive_response_headers.started"):
            self.sent = facts["request"].method != b"CONNECT"

    def _attach(self) -> None:
        sock = self._connection.socket
        if sock is not None and sock.fileno() >= 0:
            self._handle.attach(sock.fileno())


def _keep_alive(sock: socket.socket | None) -> None:
    if sock is not None:
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def proxy_for(url: Any, proxies: dict[str, str]) -> str | None:
    """Return the proxy for `url` by httpx's rules, which it applies only to its own transports."""
    proxy = proxies.get(url.scheme) or proxies.get("all")
    entries = (entry.strip().lower() for entry in proxies.get("no", "").split(","))
    if not proxy or any(_exempts(entry, url) for entry in entries if entry):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _exempts(entry: str, url: Any) -> bool:
    """Tell whether an entry of NO_PROXY covers `url`."""
    scheme, _, place = entry.rpartition("://")
    if scheme not in ("", "all", url.scheme):
        return False
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(place, strict=False)
    parts = re.fullmatch(r"\[?(.*?)\]?(?::(\d+))?/?", place)
    if parts is None or (parts[2] and int(parts[2]) != url.port):
        return False
    host: str = url.host
    domain = parts[1].removeprefix("*")
    if not domain or domain.startswith("."):
        return host.endswith(domain)
    exact = domain == "localhost" or (bool(scheme) and domain == parts[1])
    return host == domain or (not exact and host.endswith(f".{domain}"))
