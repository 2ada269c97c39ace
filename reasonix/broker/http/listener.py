"""Accepting connections, counting them, and letting go of them at the end."""

from __future__ import annotations

import contextlib
import errno
import http.server
import json
import socket
import socketserver
import ssl
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from ..limits import Limits
from ..log import log
from .connection import linger, response_head
from .error import busy

#: Seconds that the accepting thread spends, at most, on each step of turning a client away.
PATIENCE = 0.1


class Listener(http.server.ThreadingHTTPServer):
    """Calls ``handler(socket, address, listener)`` on a thread for each connection."""

    request_queue_size = 4096
    allow_reuse_address = sys.platform != "win32"  # There it would let another program take over.

    def __init__(
        self,
        host: str,
        port: int,
        tls: ssl.SSLContext | None,
        limits: Limits,
        handler: Callable[[Any, Any, Any], socketserver.BaseRequestHandler],
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._tls = tls
        self._limits = limits
        self._changed = threading.Condition()  # Guards _open.
        self._open: set[socket.socket] = set()
        # A descriptor to give up when there is no other, so that we can accept and say so.
        self._spare: socket.socket | None = None
        super().__init__((host, port), handler)

    def start(self) -> None:
        self.service_actions()
        serve = self.serve_forever
        threading.Thread(target=serve, args=(0.05,), name="reasonix-broker", daemon=True).start()

    def stop_accepting(self) -> None:
        with contextlib.suppress(OSError):  # On Linux, this ends the wait for a connection at once.
            self.socket.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self.server_close()
        if self._spare is not None:
            self._spare.close()

    def drop_connections(self) -> None:
        with self._changed:
            for sock in self._open:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)
            self._changed.wait_for(lambda: not self._open, self._limits.farewell)

    # What socketserver calls.

    def server_bind(self) -> None:
        socketserver.TCPServer.server_bind(self)  # HTTPServer's own asks DNS for our name.

    def service_actions(self) -> None:
        if self._spare is None:
            with contextlib.suppress(OSError):
                self._spare = socket.socket(self.address_family)

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return self._accept()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            if self._spare is None:  # The listener stays readable, so do not spin.
                time.sleep(0.05)
                raise
            self._spare.close()
            self._spare = None
            sock, address = self._accept()
            with sock:
                self._turn_away(sock, address, "descriptors")
            raise

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._changed:
            if len(self._open) < self._limits.connections:
                self._open.add(request)
                return True
        self._turn_away(request, client_address, "connections")
        return False

    def process_request(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request(request, client_address)
        except RuntimeError:
            self._turn_away(request, client_address, "threads")
            self.close_request(request)

    def close_request(self, request: Any) -> None:
        with self._changed:
            self._open.discard(request)
            request.close()
            self._changed.notify_all()

    def handle_error(self, request: Any, client_address: Any) -> None:
        kind, _, trace = sys.exc_info()  # Not its message, which may hold a prompt.
        log.error("a request failed with %s\n%s", kind, "".join(traceback.format_tb(trace)))

    def _accept(self) -> tuple[socket.socket, Any]:
        sock, address = self.socket.accept()
        if self._tls is not None:  # The handshake is left to the connection's own thread.
            sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        return sock, address

    def _turn_away(self, sock: socket.socket, address: Any, lacking: str) -> None:
        log.warning("%s status=503 end=out-of-%s", address[0], lacking)
        error = busy(f"is out of {lacking}")
        body = json.dumps(error.body).encode()
        headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        with contextlib.suppress(OSError):
            sock.settimeout(PATIENCE)
            if isinstance(sock, ssl.SSLSocket):
                sock.do_handshake()
            sock.sendall(response_head(error.status, headers | error.headers, True) + body)
            linger(sock, PATIENCE)
