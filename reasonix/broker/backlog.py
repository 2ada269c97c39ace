"""A stream that outlives a connection, so that its client can rejoin it.

A stream's bytes are numbered from 0. Its generation, on a thread of its own, appends them to a
`Backlog`, and the handler of whichever connection follows it passes them on.

- A write to a socket proves nothing. Only a rejoin at byte *n* proves that the client has all
  before *n*, and only then are those forgotten.
- So one connection carries at most the backlog's size. There the client rejoins of its own accord.
- A full backlog blocks its generation, which stalls the vendor's socket.
- The hold begins when a follower is lost. A stream that has none by its end is stopped.
"""

from __future__ import annotations

import contextlib
import math
import socket
import threading
import time

from .http.error import HTTPError
from .http.events import EventStream


def unknown_stream() -> HTTPError:
    return HTTPError(404, "unknown_stream", "the broker does not hold this stream")


class Backlog:
    def __init__(self, size: int, hold: float, cancel: threading.Event) -> None:
        self.hold_seconds = hold
        self.expires = math.inf  # Its first follower may be waiting for the store.
        self.ended = self.stopped = False
        #: The last byte has been written to some connection, though it may not have arrived.
        self.sent = False
        self._size = size
        self._cancel = cancel
        self._changed = threading.Condition()  # Guards the four above and the five below.
        self._data = bytearray()
        self._start = 0  # The number of the first byte in _data.
        self._follower: EventStream | None = None
        self._holding = False
        self._inside_frame = False

    @property
    def waiting(self) -> bool:
        return self._follower is None and not (self.sent or self.stopped)

    def __len__(self) -> int:
        return len(self._data)

    # The generation's side.

    def hold(self) -> None:
        self._holding = True

    def flush(self) -> None:
        with self._changed:
            self._holding = False
            self._changed.notify_all()

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with self._changed:
            while not self.stopped:
                room = self._size - len(self._data)
                self._data += rest[:room]
                rest = rest[room:]
                self._inside_frame = bool(rest)
                if rest or not self._holding:
                    self._changed.notify_all()
                if not rest:
                    return
                self._changed.wait()

    def end(self, data: bytes) -> None:
        """Add the last bytes, and wait until they are sent or the hold is over."""
        with self._changed:
            self.hold()
            self.write(data)
            self.ended = True
            self.flush()
            self._changed.wait_for(lambda: self.sent or self.stopped)

    # A connection's side.

    def attach(self, follower: EventStream, position: int) -> None:
        """Take the place of any other follower, whose link must have died unseen."""
        with self._changed:
            if self.stopped or not 0 <= position - self._start <= len(self._data):
                raise unknown_stream()
            del self._data[: position - self._start]
            self._start = position
            self._drop_follower()
            self._follower, self.expires, self.sent = follower, math.inf, False
            self._changed.notify_all()

    def follow(self, follower: EventStream, heartbeat: bytes, seconds: float, idle: float) -> bool:
        """Pass bytes on. Return True when all are sent, and False if the follower is lost.

        A client that has been sent a whole backlog gets `idle` seconds to read it and rejoin.
        """
        done = 0
        while True:
            with self._changed:
                patience = idle if done == self._size else seconds
                while self._is_served(follower) and done == len(self._data) and not self.ended:
                    if not self._changed.wait(patience) and done == len(self._data):
                        if done == self._size:
                            return False
                        if not self._inside_frame:
                            fits = len(heartbeat) <= self._size - done
                            self._data += heartbeat if fits else b"\n"
                if not self._is_served(follower):
                    return False
                data = bytes(self._data[done:])
            if not data:
                return True
            follower.write(data)
            done += len(data)

    def detach(self, follower: EventStream, sent: bool, unseen: float) -> None:
        """Start the hold. A link that swallowed the last bytes may go `unseen` for so long."""
        with self._changed:
            if self._follower is follower:
                self._follower, self.sent = None, sent
                self.expires = time.monotonic() + self.hold_seconds + (unseen if sent else 0)
                self._changed.notify_all()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self.stopped = True
            self.expires = min(self.expires, time.monotonic() + self.hold_seconds)
            self._cancel.set()
            self._data.clear()
            self._drop_follower()
            self._changed.notify_all()

    def _is_served(self, follower: EventStream) -> bool:
        return self._follower is follower and not follower.lost

    def _drop_follower(self) -> None:
        if self._follower is not None:
            with contextlib.suppress(OSError):  # This frees a handler that is blocked in a write.
                socket.socket.shutdown(self._follower.socket, socket.SHUT_RDWR)
            self._follower = None
