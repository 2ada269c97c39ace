"""The HTTP side of a client's connection: http.server, with the limits that it lacks."""

from __future__ import annotations

import contextlib
import http.client
import http.server
import io
import json
import socket
import ssl
import time
from collections.abc import Mapping
from typing import Any

from .. import limits
from ..link import send
from ..refusal import Refusal


class _Intake(io.RawIOBase):
    """Reads a socket against a deadline. With a timeout for each read, a trickle never ends."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.expect(limits.MAX_HEAD, limits.READ_TIMEOUT)

    def expect(self, size: int, seconds: float) -> None:
        self._room = size
        self._deadline = time.monotonic() + seconds

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._room <= 0:
            raise Refusal(431, "head_too_large", f"the head is over {limits.MAX_HEAD} bytes")
        try:
            self._socket.settimeout(max(0.001, self._deadline - time.monotonic()))
            count = self._socket.recv_into(buffer)
        except socket.timeout:
            count = -1
        self._deadline += count / limits.MIN_RATE
        if count < 0 or time.monotonic() > self._deadline:
            raise Refusal(408, "request_timeout", "the request arrives too slowly")
        self._room -= count
        return count


class Connection(http.server.BaseHTTPRequestHandler):
    """Reads requests and writes JSON. A subclass implements `serve` and `finished`."""

    protocol_version = "HTTP/1.1"
    default_request_version = "HTTP/1.0"
    rfile: io.BufferedReader
    status: int | None

    def serve(self) -> None:
        """Answer the request whose head has been read, or raise `Refusal`."""
        raise NotImplementedError

    def finished(self, status: int | None) -> None:
        """Note the end of a request, answered or not."""
        raise NotImplementedError

    def setup(self) -> None:
        self.connection = self.request
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._intake = _Intake(self.connection)
        self.rfile = io.BufferedReader(self._intake)
        self._unread = False

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            if isinstance(self.connection, ssl.SSLSocket):
                self.connection.settimeout(limits.READ_TIMEOUT)
                self.connection.do_handshake()
            patience = limits.READ_TIMEOUT
            while self._has_request(patience):
                self._handle_request()
                if self.close_connection:
                    break
                patience = limits.KEEP_ALIVE

    def finish(self) -> None:
        """Closing a socket with unread bytes resets it, and the client may lose our last words."""
        if self._unread:
            deadline = time.monotonic() + limits.LINGER
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self.connection, socket.SHUT_WR)
                while (left := deadline - time.monotonic()) > 0:
                    self.connection.settimeout(left)
                    if not self.connection.recv(2**16):
                        break

    def handle_expect_100(self) -> bool:
        return True  # read_body answers, once the token has passed.

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        raise Refusal(code if code < 500 else 400, "invalid_request", "this is not valid HTTP")

    def body_size(self) -> int:
        sizes = self.headers.get_all("Content-Length", [])
        if "Transfer-Encoding" in self.headers or len(sizes) != 1:
            raise Refusal(411, "length_required", "send the body with one Content-Length")
        size = sizes[0].strip()
        if not (size.isascii() and size.isdigit()):
            raise Refusal(400, "invalid_request", "Content-Length is not a number")
        if len(size) > 12 or int(size) > limits.MAX_BODY:
            raise Refusal(413, "body_too_large", f"the body is over {limits.MAX_BODY >> 20} MiB")
        return int(size)

    def read_body(self, size: int) -> bytes:
        if self.headers.get("Expect", "").lower() == "100-continue":
            send(self.connection, b"HTTP/1.1 100 Continue\r\n\r\n")
        self._intake.expect(size + 1, limits.READ_TIMEOUT)
        body = self.rfile.read(size)
        if len(body) < size:
            raise Refusal(400, "invalid_request", "the body is shorter than its Content-Length")
        self._unread = False
        self.connection.settimeout(limits.WRITE_TIMEOUT)
        return body

    def send_json(self, status: int, value: Any, headers: Mapping[str, str] | None = None) -> None:
        self.status = status
        self.close_connection = self.close_connection or self._unread
        self.connection.settimeout(limits.LINGER if self._unread else limits.WRITE_TIMEOUT)
        body = b"" if self.command == "HEAD" else json.dumps(value).encode() + b"\n"
        send(self.connection, json_response(status, body, headers or {}, self.close_connection))

    def _has_request(self, patience: float) -> bool:
        self._intake.expect(limits.MAX_HEAD, patience)
        try:
            return bool(self.rfile.peek(1))
        except Refusal:
            return False

    def _handle_request(self) -> None:
        self.status = None
        self.command, self.path, self.close_connection, self._unread = "", "", True, True
        self.started = time.monotonic()
        self._intake.expect(limits.MAX_HEAD, limits.READ_TIMEOUT)
        try:
            self.raw_requestline = self.rfile.readline()
            if self.parse_request():
                length = self.headers.get_all("Content-Length", ["0"])
                self._unread = length != ["0"] or "Transfer-Encoding" in self.headers
                self.serve()
        except Refusal as refusal:
            # Only a client with a token may hold a connection.
            self.close_connection = self.close_connection or refusal.status in (401, 503)
            self.send_json(refusal.status, refusal.body, refusal.headers)
        finally:
            self.finished(self.status)


def json_response(status: int, body: bytes, headers: Mapping[str, str], close: bool) -> bytes:
    phrase = http.client.responses.get(status, "Error")
    lines = [f"HTTP/1.1 {status} {phrase}", "Content-Type: application/json"]
    lines += [f"Content-Length: {len(body)}", *(f"{k}: {v}" for k, v in headers.items())]
    return "\r\n".join([*lines, *["Connection: close"] * close, "", ""]).encode() + body
