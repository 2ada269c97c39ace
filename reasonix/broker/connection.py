"""A client's connection: reading requests within limits, and writing documents and streams.

It builds on http.server, but reads a request's head itself. http.server uses the email package for
that, which is slow, and lenient in ways that a proxy in front of us may not share.
"""

from __future__ import annotations

import abc
import contextlib
import http.client
import http.server
import io
import json
import math
import re
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..doors.route import HTTPError, invalid
from ..transport.call import PIECE
from .limits import MIB, Limits

_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,12})[ \t]*(?:;[^\r\n]*)?\r\n").fullmatch
_MAX_CHUNK_LINE = 1024
#: Bytes that are read ahead escape the limit on a head, and Python 3.14's default exceeds that.
_READ_AHEAD = 8192
_EVENTS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
}


class _DeadlineReader(io.RawIOBase):
    """Reads a socket against a deadline, since a slow sender never meets a per-read timeout."""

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


class ClientConnection(http.server.BaseHTTPRequestHandler, abc.ABC):
    """Reads requests and writes answers. A subclass says what each answer is."""

    protocol_version = "HTTP/1.1"
    rfile: io.BufferedReader
    _status: int | None
    _events: EventStream | None

    def __init__(self, sock: socket.socket, address: Any, server: Any, limits: Limits) -> None:
        self.limits = limits
        super().__init__(sock, address, server)  # This serves the whole connection.

    @abc.abstractmethod
    def began(self) -> None:
        """Note that a request's first byte is in."""

    @abc.abstractmethod
    def serve(self) -> None:
        """Answer the request whose head has been read, or raise `HTTPError`."""

    @abc.abstractmethod
    def refused(self, error: HTTPError) -> None:
        """Note the error that is about to be the answer."""

    @abc.abstractmethod
    def error_body(self, error: HTTPError) -> dict[str, Any]:
        """Return the JSON of an error, in the shape that the client expects."""

    @abc.abstractmethod
    def finished(self, status: int | None) -> None:
        """Note the end of a request, answered or not."""

    # What http.server calls.

    def setup(self) -> None:
        self.connection = self.request
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = _DeadlineReader(self.connection, self.limits.min_rate)
        self.rfile = io.BufferedReader(self._reader, _READ_AHEAD)
        self.has_unread_body = False

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            timeout = self.limits.read_timeout
            if isinstance(self.connection, ssl.SSLSocket):
                self.connection.settimeout(timeout)
                self.connection.do_handshake()
            while self._has_request(timeout):
                self._handle_request()
                if self.close_connection:
                    break
                timeout = self.limits.keep_alive

    def finish(self) -> None:
        if self.has_unread_body:
            linger(self.connection, self.limits.linger)

    # What `serve` calls.

    def read_body(self, make_room: Callable[[int], None]) -> bytes:
        """Return the body. `make_room` is told of its bytes before they are read, and may raise."""
        size = self._declared_size()
        make_room(size or 0)
        if self.request_headers.get("Expect", "").lower() == "100-continue":
            send(self.connection, b"HTTP/1.1 100 Continue\r\n\r\n", self.limits.linger)
        self._reader.expect(2 * self.limits.body, self.limits.read_timeout)
        body = self._read_chunks(make_room) if size is None else self._read_exactly(size)
        self.has_unread_body = False
        return body

    def send_json(self, status: int, value: Any) -> None:
        self.send_body(status, json.dumps(value).encode() + b"\n", "application/json")

    def send_body(self, status: int, body: bytes, content_type: str) -> None:
        self._status = status
        self.close_connection = self.close_connection or self.has_unread_body
        headers = {"Content-Type": content_type, "Content-Length": str(len(body))}
        head = response_head(status, headers | self.response_headers, self.close_connection)
        timeout = self.limits.linger if self.has_unread_body else self.limits.write_timeout
        send(self.connection, head if self.command == "HEAD" else head + body, timeout)

    def events(self, on_lost: Callable[[], None]) -> EventStream:
        """Return the answer as an event stream. Until that has begun, another can be sent."""
        chunked = self.request_version == "HTTP/1.1"
        self.close_connection = self.close_connection or self.has_unread_body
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

    def _has_request(self, timeout: float) -> bool:
        self._reader.expect(self.limits.head, timeout)
        try:
            return bool(self.rfile.peek(1))
        except HTTPError:
            return False

    def _handle_request(self) -> None:
        self.response_headers: dict[str, str] = {}
        self.began()
        self._status = None
        self._events = None
        self.command, self.path, self.close_connection, self.has_unread_body = "", "", True, True
        self._reader.expect(self.limits.head, self.limits.read_timeout)
        try:
            self.command, self.path, self.request_version, headers = read_head(self.rfile.readline)
            self.request_headers = headers
            wish = headers.get("Connection", "").lower()
            self.close_connection = "close" in wish or self.request_version != "HTTP/1.1"
            self.has_unread_body = (
                headers.get("Content-Length", "0") != "0" or "Transfer-Encoding" in headers
            )
            self.serve()
        except HTTPError as error:
            # Only a client with a token may hold a connection.
            self.close_connection = self.close_connection or error.status in (401, 503)
            self.response_headers |= error.headers
            self.refused(error)
            self.send_json(error.status, self.error_body(error))
        except OSError:  # The client has left.
            raise
        except Exception:  # The listener logs it.
            self._answer_fault()
            raise
        finally:
            if self._events is not None:
                self.close_connection = self.close_connection or self._events.lost
                self._status = 200 if self._events.begun else self._status
            self.finished(self._status)

    def _answer_fault(self) -> None:
        """Answer 500, unless an answer has begun: then the close shows that it is cut."""
        self.close_connection = True
        fault = HTTPError(500, "broker_fault", "the broker failed. Its log says where.")
        self.refused(fault)
        if self._status is None and not (self._events is not None and self._events.begun):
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
                self._reader.expect(self.limits.head, self.limits.read_timeout)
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
    lines += [f"{name}: {_one_line(value)}" for name, value in headers.items()]
    if close:
        lines.append("Connection: close")
    return "\r\n".join([*lines, "", ""]).encode()


def _one_line(value: str) -> str:
    return value if value.isascii() and value.isprintable() else ascii(value)[1:-1]


def linger(sock: socket.socket, seconds: float) -> None:
    """Discard what the client still sends, for up to `seconds`.

    Closing a socket with unread bytes resets it, and the client might then lose our answer.
    """
    deadline = time.monotonic() + seconds
    with contextlib.suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_WR)
        while (left := deadline - time.monotonic()) > 0:
            sock.settimeout(left)
            if not sock.recv(2**16):
                break


# Reading a request's head


MAX_HEADERS = 100

_WORD = r"[\w!#$%&'*+.^`|~-]+"
_REQUEST_LINE = re.compile(rf"({_WORD}) +(\S+) +(HTTP/1\.[01])\r?\n", re.ASCII).fullmatch
_HEADER = re.compile(rf"({_WORD}):([^\r\n\0]*)\r?\n", re.ASCII).fullmatch


class Headers(Mapping[str, str]):
    """Names ignore letter case. The values of a name that comes twice are joined by a comma."""

    def __init__(self, values: dict[str, str]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __contains__(self, name: object) -> bool:
        return str(name).lower() in self._values

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name.lower(), default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def read_head(readline: Callable[[], bytes]) -> tuple[str, str, str, Headers]:
    """Return the method, the path, the version of HTTP and the headers."""
    first = readline()
    if not first.strip():  # Some clients end a body with a line break that they do not count.
        first = readline()
    request = _REQUEST_LINE(first.decode("latin-1"))
    if request is None:
        raise invalid("this is not valid HTTP")
    values: dict[str, str] = {}
    for _ in range(MAX_HEADERS + 1):
        line = readline().decode("latin-1")
        if line in ("\r\n", "\n"):
            return request[1], request[2], request[3], Headers(values)
        header = _HEADER(line)
        if header is None:
            raise invalid("this is not valid HTTP")
        name, value = header[1].lower(), header[2].strip(" \t")
        values[name] = f"{values[name]}, {value}" if name in values else value
    raise HTTPError(431, "head_too_large", f"the head has over {MAX_HEADERS} headers")


# Writing an event stream


#: Neither poll nor select opens a descriptor, so they work when there is none left.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
#: Seconds past a client's timeout, so that its own fires first if no heartbeat has put it off.
_TIMEOUT_MARGIN = 1.0


class EventStream:
    """An answer in progress. It sends the response's `head` with its first bytes.

    A failed write raises nothing. It calls `on_lost`, as does a client's timeout that has passed.
    """

    def __init__(
        self,
        sock: socket.socket,
        head: bytes,
        *,
        chunked: bool,
        timeout: float,
        on_lost: Callable[[], None],
    ) -> None:
        self.socket = sock
        self.lost = False
        #: Nothing but heartbeats was written for longer than the client wants to wait.
        self.timed_out = False
        #: The head is out, so the status is 200 whatever follows.
        self.begun = False
        self.next_beat = math.inf
        self._head = head
        self._chunked = chunked
        self._timeout = timeout
        self._on_lost = on_lost
        self._heartbeat, self._interval = b"", math.inf
        self._read_timeout = self._give_up_at = math.inf
        self._holding = False
        self._held: list[bytes] = []
        self._lock = threading.Lock()  # Held while writing. The monitor never waits for it.

    def keep_alive(
        self, heartbeat: bytes, seconds: float, open_timeout: float, read_timeout: float
    ) -> None:
        """Have `beat` send `heartbeat` after `seconds` of silence, within the client's timeouts."""
        now = time.monotonic()
        self._heartbeat, self._interval = heartbeat, seconds
        self._read_timeout = read_timeout + _TIMEOUT_MARGIN
        self._give_up_at = now + open_timeout + _TIMEOUT_MARGIN
        self.next_beat = min(now + seconds, self._give_up_at)

    @contextlib.contextmanager
    def buffered(self) -> Iterator[None]:
        """Gather what is written in the block, so that a burst of chunks takes one system call."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
            with self._lock:
                if self._held:
                    self._send(self._take_held())

    def write(self, data: bytes) -> None:
        if self._holding:
            self._held.append(data)
            return
        with self._lock:
            self._send(self._take_held() + data if self._held else data)

    def end(self, data: bytes) -> None:
        with self._lock:
            self._send(self._take_held() + data, b"0\r\n\r\n")

    def beat(self) -> None:
        """Send a heartbeat or time out, without blocking. Call it once `next_beat` has come."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if time.monotonic() >= self._give_up_at:
                self.timed_out, self.next_beat = True, math.inf
                self._on_lost()
            elif self.next_beat != math.inf and _has_room(self.socket):
                self._send(self._heartbeat, is_heartbeat=True)
        finally:
            self._lock.release()

    def quiet(self) -> None:
        """End the heartbeats. Once this returns, `begun` changes only by our own writes."""
        with self._lock:
            self.keep_alive(b"", math.inf, math.inf, math.inf)

    def lose(self) -> None:
        self.lost = True
        self._on_lost()

    def _take_held(self) -> bytes:
        count = len(self._held)
        data = b"".join(self._held[:count])
        del self._held[:count]
        return data

    def _send(self, data: bytes, last_chunk: bytes = b"", *, is_heartbeat: bool = False) -> None:
        if self._chunked:
            data = b"%x\r\n%b\r\n%b" % (len(data), data, last_chunk) if data else last_chunk
        if not self.begun:
            self.begun = True
            data = self._head + data
        try:
            if not self.lost:
                send(self.socket, data, self._timeout)
        except OSError:
            self.lose()
        now = time.monotonic()
        if not is_heartbeat:
            self._give_up_at = now + self._read_timeout
        self.next_beat = min(now + self._interval, self._give_up_at)


def _has_room(sock: socket.socket) -> bool:
    with Selector() as selector:
        selector.register(sock, selectors.EVENT_WRITE)
        return bool(selector.select(0))


def send(sock: socket.socket, data: bytes, timeout: float) -> None:
    """Send all of `data`. The timeout bounds each stall, and not the whole."""
    sent = 0
    if not isinstance(sock, ssl.SSLSocket):
        # There is nearly always room. With a timeout, Python would poll before each send.
        if sock.gettimeout() != 0:
            sock.settimeout(0)
        try:
            sent = sock.send(data)
        except BlockingIOError:
            sent = 0
    if sent < len(data):
        sock.settimeout(timeout)
        for start in range(sent, len(data), PIECE):
            sock.sendall(data[start : start + PIECE])
