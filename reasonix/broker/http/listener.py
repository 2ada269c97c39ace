"""Accepting connections, counting them, and letting go of them at the end."""

from __future__ import annotations

import collections
import contextlib
import http.server
import json
import logging
import socket
import socketserver
import ssl
import sys
import threading
import time
import traceback
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...providers.provider import Provider
from .. import limits
from ..gate import Gate
from ..handler import Handler
from ..link import Keeper
from ..refusal import Refusal
from .connection import json_response

log = logging.getLogger("reasonix.broker")

#: Seconds that cancelled streams get to tell their clients and settle their charges.
FAREWELL = 2.0


class Listener(http.server.ThreadingHTTPServer):
    request_queue_size = 4096
    allow_reuse_address = sys.platform != "win32"  # There it would let another program take over.

    models: Mapping[str, Provider]
    allowed_extra: Collection[str]
    gate: Gate
    keeper: Keeper

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._tls = tls
        self._changed = threading.Condition()  # Guards the four below.
        self._open: set[socket.socket] = set()
        self._working = 0
        self._bytes: collections.Counter[str] = collections.Counter()
        self._closing = False
        super().__init__((host, port), Handler)

    def server_bind(self) -> None:
        socketserver.TCPServer.server_bind(self)  # HTTPServer's own asks DNS for our name.

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            sock, address = super().get_request()
        except OSError:  # Out of descriptors: the listener stays readable, so do not spin.
            time.sleep(0.05)
            raise
        if self._tls is not None:  # The handshake is left to the connection's own thread.
            sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        return sock, address

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._changed:
            if len(self._open) < limits.MAX_CONNECTIONS:
                self._open.add(request)
                return True
        log.warning("%s status=503 end=too-many-connections", client_address[0])
        if self._tls is None:
            busy = Refusal(503, "broker_busy", "the broker has too many connections", 1)
            with contextlib.suppress(OSError):
                request.setblocking(False)
                request.send(json_response(503, json.dumps(busy.body).encode(), busy.headers, True))
                request.recv(2**16)  # Unread bytes would turn our close into a reset.
        return False

    def close_request(self, request: Any) -> None:
        with self._changed:
            self._open.discard(request)
            request.close()
            self._changed.notify_all()

    def handle_error(self, request: Any, client_address: Any) -> None:
        kind, _, trace = sys.exc_info()  # Not its message, which may hold a prompt.
        log.error("a request failed with %s\n%s", kind, "".join(traceback.format_tb(trace)))

    @contextlib.contextmanager
    def working(self, token: str, size: int) -> Iterator[None]:
        """Count a request in progress, whose body has `size` bytes."""
        with self._changed:
            full = sum(self._bytes.values()) + size > limits.MAX_BODIES
            if self._closing or full or self._bytes[token] + size > limits.MAX_TOKEN_BODIES:
                why = "is shutting down" if self._closing else "holds too many large requests"
                raise Refusal(503, "broker_busy", f"the broker {why}", 1)
            self._working += 1
            self._bytes[token] += size
        try:
            yield
        finally:
            with self._changed:
                self._working -= 1
                self._bytes[token] -= size
                self._changed.notify_all()

    def drain(self, grace: float) -> None:
        self._closing = True
        self.shutdown()
        self.server_close()
        try:
            self._wait_until_idle(grace)
        finally:
            self.keeper.close()
            self._wait_until_idle(FAREWELL)
            with self._changed:
                for sock in self._open:
                    with contextlib.suppress(OSError):
                        socket.socket.shutdown(sock, socket.SHUT_RDWR)
                self._changed.wait_for(lambda: not self._open, FAREWELL)
            self.gate.close()

    def _wait_until_idle(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._working, seconds)
