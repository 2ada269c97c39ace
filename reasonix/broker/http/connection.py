"""The HTTP side of a client's connection: http.server, with the limits that it lacks."""

from __future__ import annotations

import contextlib
import http.client
import http.server
import io
import json
import re
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from typing import Any

from ..limits import MIB, Limits
from .error import HTTPError, invalid
from .events import EventStream, send
from .headers import read_head

_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,12})[ \t]*(?:;[^\r\n]*)?\r\n").fullmatch
_MAX_CHUNK_LINE = 1024
_EVENTS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
}


class _Intake(io.RawIOBase):
    """Reads a socket against a deadline. With a timeout for each read, a trickle never ends."""

    def __init__(self, sock: socket.socket, min_rate: int) -> None:
        self._socket = sock
        self._min_rate = min_rate
        self.expect(0, 0)

    def expect(self, size: int, seconds: float) -> None:
        self._room = size
        self._deadline = time.monotonic() + seconds

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._room <= 0:
            raise HTTPError(431, "head_too_large", "the head or the chunks' framing is too large")
        try:
            self._socket.settimeout(max(0.001, self._deadline - time.monotonic()))
            count = self._socket.recv_into(buffer)
        except socket.timeout:
            count = -1
        self._deadline += count / self._min_rate
        if count < 0 or time.monotonic() > self._deadline:
            raise HTTPError(408, "request_timeout", "the request arrives too slowly")
        self._room -= count
        return count


class Connection(http.server.BaseHTTPRequestHandler):
    """Reads requests and writes answers. A subclass implements the next three methods."""

    protocol_version = "HTTP/1.1"
    rfile: io.BufferedReader
    _status: int | None
    _events: EventStream | None

    def __init__(self, sock: socket.socket, address: Any, server: Any, limits: Limits) -> None:
        self.limits = limits
        super().__init__(sock, address, server)  # This serves the whole connection.

    def began(self) -> None:
        """Note that a request's first byte is in."""
        raise NotImplementedError

    def serve(self) -> None:
        """Answer the request whose head has been read, or raise `HTTPError`."""
        raise NotImplementedError

    def finished(self, status: int | None) -> None:
        """Note the end of a request, answered or not."""
        raise NotImplementedError

    # What http.server calls.

    def setup(self) -> None:
        self.connection = self.request
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._intake = _Intake(self.connection, self.limits.min_rate)
        self.rfile = io.BufferedReader(self._intake)
        self._unread = False

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            patience = self.limits.read_timeout
            if isinstance(self.connection, ssl.SSLSocket):
                self.connection.settimeout(patience)
                self.connection.do_handshake()
            while self._has_request(patience):
                self._handle_request()
                if self.close_connection:
                    break
                patience = self.limits.keep_alive

    def finish(self) -> None:
        if self._unread:
            linger(self.connection, self.limits.linger)

    # What `serve` calls.

    def read_body(self, make_room: Callable[[int], None]) -> bytes:
        """Return the body. `make_room` is told of its bytes before they are read, and may raise."""
        size = self._declared_size()
        make_room(size or 0)
        if self.request_headers.get("Expect", "").lower() == "100-continue":
            send(self.connection, b"HTTP/1.1 100 Continue\r\n\r\n", self.limits.linger)
        self._intake.expect(2 * self.limits.body, self.limits.read_timeout)
        body = self._read_chunks(make_room) if size is None else self._read_exactly(size)
        self._unread = False
        return body

    def send_json(self, status: int, value: Any) -> None:
        self.send_body(status, json.dumps(value).encode() + b"\n", "application/json")

    def send_body(self, status: int, body: bytes, content_type: str) -> None:
        self._status = status
        self.close_connection = self.close_connection or self._unread
        headers = {"Content-Type": content_type, "Content-Length": str(len(body))}
        head = response_head(status, headers | self.response_headers, self.close_connection)
        timeout = self.limits.linger if self._unread else self.limits.write_timeout
        send(self.connection, head if self.command == "HEAD" else head + body, timeout)

    def events(self, on_lost: Callable[[], None]) -> EventStream:
        """Return the answer as an event stream. Until that has begun, another can be sent."""
        chunked = self.request_version == "HTTP/1.1"
        self.close_connection = self.close_connection or self._unread
        headers = _EVENTS | self.response_headers
        if chunked:
            headers["Transfer-Encoding"] = "chunked"
        self._events = EventStream(
            self.connection,
            response_head(200, headers, self.close_connection),
            chunked=chunked,
            timeout=self.limits.write_timeout,
            on_lost=on_lost,
        )
        return self._events

    def error_body(self, error: HTTPError) -> dict[str, Any]:
        return error.body

    def _has_request(self, patience: float) -> bool:
        self._intake.expect(self.limits.head, patience)
        try:
            return bool(self.rfile.peek(1))
        except HTTPError:
            return False

    def _handle_request(self) -> None:
        self.began()
        self.response_headers: dict[str, str] = {}
        self._status = None
        self._events = None
        self.command, self.path, self.close_connection, self._unread = "", "", True, True
        self._intake.expect(self.limits.head, self.limits.read_timeout)
        try:
            self.command, self.path, self.request_version, headers = read_head(self.rfile.readline)
            self.request_headers = headers
            wish = headers.get("Connection", "").lower()
            self.close_connection = "close" in wish or self.request_version != "HTTP/1.1"
            self._unread = (
                headers.get("Content-Length", "0") != "0" or "Transfer-Encoding" in headers
            )
            self.serve()
        except HTTPError as error:
            # Only a client with a token may hold a connection.
            self.close_connection = self.close_connection or error.status in (401, 503)
            self.response_headers |= error.headers
            self.send_json(error.status, self.error_body(error))
        except OSError:  # The client has left.
            raise
        except Exception:  # The listener logs it.
            self._admit_fault()
            raise
        finally:
            if self._events is not None:
                self.close_connection = self.close_connection or self._events.lost
                self._status = 200 if self._events.begun else self._status
            self.finished(self._status)

    def _admit_fault(self) -> None:
        """Answer 500, unless an answer has begun: then the close shows that it is cut."""
        self.close_connection = True
        if self._status is None and not (self._events is not None and self._events.begun):
            fault = HTTPError(500, "broker_fault", "the broker failed. Its log says where.")
            with contextlib.suppress(OSError):
                self.send_json(fault.status, self.error_body(fault))

    def _declared_size(self) -> int | None:
        """Return the body's size, or None if it comes in chunks."""
        size, coding = map(self.request_headers.get, ("Content-Length", "Transfer-Encoding"))
        if size is None and coding is not None and coding.lower() == "chunked":
            return None
        # A proxy might read such a body otherwise than we do.
        if coding is not None or size is None or "," in size:
            raise HTTPError(411, "length_required", "send one Content-Length, or chunks")
        if not (size.isascii() and size.isdigit()):
            raise invalid("Content-Length is not a number")
        if len(size) > 12 or int(size) > self.limits.body:
            raise self._too_large()
        return int(size)

    def _read_exactly(self, size: int) -> bytes:
        data = self.rfile.read(size)
        if len(data) < size:
            raise invalid("the body is shorter than it says")
        return data

    def _read_chunks(self, make_room: Callable[[int], None]) -> bytes:
        body = io.BytesIO()
        while line := _CHUNK_SIZE(self.rfile.readline(_MAX_CHUNK_LINE)):
            size = int(line[1], 16)
            if size == 0:
                self._intake.expect(self.limits.head, self.limits.read_timeout)
                while self.rfile.readline().strip():  # Trailers mean nothing to us.
                    pass
                return body.getvalue()
            if body.tell() + size > self.limits.body:
                raise self._too_large()
            make_room(size)
            body.write(self._read_exactly(size))
            if self._read_exactly(2) != b"\r\n":
                break
        raise invalid("the body's chunked framing is broken")

    def _too_large(self) -> HTTPError:
        return HTTPError(413, "body_too_large", f"the body is over {self.limits.body // MIB} MiB")


def response_head(status: int, headers: Mapping[str, str], close: bool) -> bytes:
    lines = [f"HTTP/1.1 {status} {http.client.responses.get(status, 'Error')}"]
    # A value may quote a client, so it is kept to one line of ASCII.
    lines += [f"{name}: {ascii(value)[1:-1]}" for name, value in headers.items()]
    if close:
        lines.append("Connection: close")
    return "\r\n".join([*lines, "", ""]).encode()


def linger(sock: socket.socket, seconds: float) -> None:
    """Closing a socket with unread bytes resets it, and the client may lose our last words."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_WR)
        while (left := deadline - time.monotonic()) > 0:
            sock.settimeout(left)
            if not sock.recv(2**16):
                break
