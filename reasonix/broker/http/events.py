"""An answer in progress on a client's socket: an event stream, or the wait for a document."""

from __future__ import annotations

import math
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable

from ...transport.body import PIECE

#: These two open no descriptor, so they work when there is none left.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class EventStream:
    """Writes `head` before its first bytes. A failed write calls `on_lost`, and raises nothing."""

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
        #: The head is out, so the status is 200 whatever follows.
        self.begun = False
        self.next_beat = math.inf
        self._head = head
        self._chunked = chunked
        self._timeout = timeout
        self._on_lost = on_lost
        self._heartbeat, self._interval = b"", math.inf
        self._holding = False
        self._held: list[bytes] = []
        self._lock = threading.Lock()  # Held while writing. The monitor never waits for it.

    def beat_every(self, seconds: float, heartbeat: bytes) -> None:
        self._heartbeat, self._interval = heartbeat, seconds
        self.next_beat = time.monotonic() + seconds

    def hold(self) -> None:
        """Keep what is written until `flush`, so that a burst of chunks takes one system call."""
        self._holding = True

    def write(self, data: bytes) -> None:
        if self._holding:
            self._held.append(data)
            return
        with self._lock:
            self._send(self._take_held() + data if self._held else data)

    def flush(self) -> None:
        self._holding = False
        with self._lock:
            if self._held:
                self._send(self._take_held())

    def end(self, data: bytes) -> None:
        with self._lock:
            self._send(self._take_held() + data, b"0\r\n\r\n")

    def beat(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if self.next_beat != math.inf and _has_room(self.socket):
                    self._send(self._heartbeat)
            finally:
                self._lock.release()

    def quiet(self) -> None:
        """End the heartbeats. Once this returns, `begun` changes only by our own writes."""
        with self._lock:
            self.beat_every(math.inf, b"")

    def lose(self) -> None:
        self.lost = True
        self._on_lost()

    def _take_held(self) -> bytes:
        count = len(self._held)
        data = b"".join(self._held[:count])
        del self._held[:count]
        return data

    def _send(self, data: bytes, last_chunk: bytes = b"") -> None:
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
        self.next_beat = time.monotonic() + self._interval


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
