"""Held streams: those that outlive a connection, so that their client can rejoin them.

A stream's bytes are numbered from 0. Its generation, on a thread of its own, appends them to a
`StreamBacklog`, and the handler of whichever connection follows it passes them on.

- A write to a socket proves nothing. Only a rejoin at byte *n* proves that the client has all
  before *n*, and only then are those forgotten.
- So one connection carries at most the backlog's size. There the client rejoins of its own accord.
- A full backlog blocks its generation, which stalls the vendor's socket.
- When that connection, the *follower*, is lost, the stream is held for some seconds. If no other
  has come by then, it is stopped.
"""

from __future__ import annotations

import collections
import contextlib
import math
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping

from ..doors.route import HTTPError, invalid
from ..errors import ConnectError
from ..providers.remote import protocol
from ..results import Reply
from ..threads import start_daemon, watcher
from .connection import ClientConnection, EventStream
from .generation import Generation
from .limits import Limits, busy
from .listener import ClientMonitor
from .native import NativeStream, seconds_in
from .records import LogEntry
from .tokens import Token


def unknown_stream() -> HTTPError:
    return HTTPError(404, "unknown_stream", "the broker does not hold this stream")


class StreamBacklog:
    """The bytes of one stream that its client may not have yet: at most `size` of them."""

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

    @contextlib.contextmanager
    def buffered(self) -> Iterator[None]:
        """Wake the follower once for all that is written in the block."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
            self.wake()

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
            with self.buffered():
                self.write(data)
                self.ended = True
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

    def follow(
        self, follower: EventStream, heartbeat: bytes, seconds: float, idle: float
    ) -> bytes | None:
        """Pass bytes on, and return the last ones unsent; or None if the follower is lost.

        A client that has been sent a whole backlog gets `idle` seconds to read it and rejoin.
        """
        done = 0
        while True:
            with self._changed:
                timeout = idle if done == self._size else seconds
                while self._is_served(follower) and done == len(self._data) and not self.ended:
                    if not self._changed.wait(timeout) and done == len(self._data):
                        if done == self._size:
                            return None
                        if not self._inside_frame:
                            fits = len(heartbeat) <= self._size - done
                            self._data += heartbeat if fits else b"\n"
                if not self._is_served(follower):
                    return None
                data = bytes(self._data[done:])
                if self.ended:
                    return data
            follower.write(data)
            done += len(data)

    def detach(self, follower: EventStream, sent: bool, unseen: float) -> None:
        """Start the hold. If all was `sent`, add the seconds that a dead link can go `unseen`."""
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


#: What a backlog counts for besides its bytes, so that empty ones are bounded too.
_OVERHEAD = 2048
#: Seconds between two looks for holds that are over.
_SWEEP = 0.05

#: A token's digest, and the id that its client chose. So another token finds nothing.
Key = tuple[str, str]


class HeldStreams:
    """All backlogs of a broker: finds them, bounds their memory, and stops the expired ones."""

    def __init__(self, limits: Limits, longest_hold: float) -> None:
        self.longest_hold = longest_hold
        self._limits = limits
        self._lock = threading.Lock()  # Guards all that follows. It is taken before a backlog's.
        self._backlogs: dict[Key, StreamBacklog] = {}
        self._counted: dict[Key, int] = {}
        self._by_token: collections.Counter[str] = collections.Counter()
        self._total = 0
        self._finished: dict[Key, None] = {}  # Oldest first. They give way to new streams.
        self._next_sweep = 0.0
        self._closed = False

    def find(self, key: Key) -> StreamBacklog | None:
        return self._backlogs.get(key)

    def claim(self, key: Key, hold: float, cancel: threading.Event) -> tuple[StreamBacklog, bool]:
        """Return the stream's backlog, and whether it is new. Then the caller must `finish` it."""
        with self._lock:
            if key in self._backlogs:
                return self._backlogs[key], False
            self._make_room(key[0], self._limits.backlog)
            backlog = StreamBacklog(self._limits.backlog, hold, cancel)
            self._add(key, backlog, self._limits.backlog)
            return backlog, True

    def finish(self, key: Key, backlog: StreamBacklog) -> None:
        """Note that a stream has ended. It is kept a while, in case its last bytes got lost."""
        with self._lock:
            if self._backlogs.get(key) is backlog:
                self._count(key, min(len(backlog) + _OVERHEAD, self._limits.backlog))
                self._finished[key] = None

    def discard(self, key: Key, backlog: StreamBacklog) -> None:
        with self._lock:
            if self._backlogs.get(key) is backlog:
                self._remove(key)

    def stop(self, key: Key) -> None:
        """Stop a stream. An unknown one is remembered, as a stop can overtake its own request."""
        with self._lock:
            if key not in self._backlogs:
                self._make_room(key[0], _OVERHEAD)
                self._add(key, StreamBacklog(0, self.longest_hold, threading.Event()), _OVERHEAD)
                self._finished[key] = None
            self._backlogs[key].stop()

    def running(self) -> int:
        return len(self._backlogs) - len(self._finished)

    def waiting(self) -> int:
        with self._lock:
            return sum(backlog.waiting for backlog in self._backlogs.values())

    def stop_waiting(self) -> None:
        """Stop the streams that nobody follows: a broker that closes takes no more rejoins."""
        with self._lock:
            for key, backlog in list(self._backlogs.items()):
                backlog.hold_seconds = 0
                if backlog.waiting:
                    self._remove(key)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for key in list(self._backlogs):
                self._remove(key)

    def _make_room(self, digest: str, size: int) -> None:
        while True:
            mine_full = self._by_token[digest] + size > self._limits.token_backlogs
            if not mine_full and self._total + size <= self._limits.backlogs:
                return
            oldest = next((k for k in self._finished if k[0] == digest or not mine_full), None)
            if oldest is None:
                raise busy("holds too many streams that can be rejoined")
            self._remove(oldest)

    def _add(self, key: Key, backlog: StreamBacklog, size: int) -> None:
        if self._closed:  # A late stop would keep the watcher alive for a whole hold.
            raise busy("is shutting down")
        try:
            watcher().add(self._sweep)
        except RuntimeError:
            raise busy("is out of threads") from None
        self._backlogs[key] = backlog
        self._count(key, size)

    def _count(self, key: Key, size: int) -> None:
        change = size - self._counted.get(key, 0)
        self._counted[key] = size
        self._by_token[key[0]] += change
        self._total += change

    def _remove(self, key: Key) -> None:
        self._backlogs.pop(key).stop()
        self._count(key, 0)
        del self._counted[key]
        self._finished.pop(key, None)
        if not self._backlogs:
            watcher().remove(self._sweep)

    def _sweep(self, now: float) -> None:
        if now >= self._next_sweep:
            # With very many streams, looking at all of them is worth doing less often.
            self._next_sweep = now + max(_SWEEP, len(self._backlogs) * 1e-5)
            with self._lock:
                for key in [k for k, backlog in self._backlogs.items() if now >= backlog.expires]:
                    self._remove(key)


# The HTTP side: starting a held stream, and following it


_STREAM_ID = re.compile(r"[\w-]{16,64}", re.ASCII).fullmatch


def hold_asked(headers: Mapping[str, str]) -> float:
    return seconds_in(headers, protocol.RECONNECT) if protocol.RECONNECT in headers else 0


def key_of(token: Token, headers: Mapping[str, str]) -> Key:
    stream_id = headers.get(protocol.STREAM_ID, "")
    if not _STREAM_ID(stream_id):
        raise invalid(f"{protocol.STREAM_ID} must be 16 to 64 letters, digits, - and _")
    return token.digest, stream_id


def position_in(headers: Mapping[str, str]) -> int:
    position = headers.get(protocol.POSITION, "")
    if not re.fullmatch(r"[0-9]{1,15}", position):
        raise invalid(f"{protocol.POSITION} must be the number of bytes that have arrived")
    return int(position)


def start_held(
    generation: Generation,
    route: NativeStream,
    backlog: StreamBacklog,
    entry: LogEntry,
    cleanup: contextlib.ExitStack,
) -> None:
    """Run the generation on a thread of its own, which takes `entry` and `cleanup` over."""
    taken_over = cleanup.pop_all()

    def run() -> None:
        with taken_over:
            try:
                outcome = generation.stream(route, backlog)
                entry.note_end(outcome, generation.usage, generation.member, left=backlog.stopped)
                entry.write(200)
                last = route.done(outcome) if isinstance(outcome, Reply) else route.failed(outcome)
            except BaseException:
                backlog.stop()
                raise
            backlog.end(last)

    try:
        start_daemon(run, "reasonix-held", "hold a stream")
    except ConnectError:
        cleanup.push(taken_over)
        generation.abandon()
        raise busy("is out of threads") from None


def follow_held(
    connection: ClientConnection, monitor: ClientMonitor, backlog: StreamBacklog, position: int
) -> bool:
    """Answer with the stream from `position` on. Return whether its last byte was sent."""
    limits, sent = connection.limits, False
    seconds = limits.heartbeat_for(seconds_in(connection.request_headers, protocol.HEARTBEAT))
    silence = 4 * seconds  # After this, our client gives a link up.
    connection.response_headers[protocol.HELD] = f"{backlog.hold_seconds:g} {limits.backlog}"
    events = connection.events(on_lost=backlog.wake)
    backlog.attach(events, position)
    try:
        with monitor.watching(events), _tcp_timeout(events.socket, max(silence, 1)):
            events.write(b"")
            last = backlog.follow(events, NativeStream.heartbeat, seconds, limits.write_timeout)
        # Unwatched, and in one write: a client that closes once it has them has not been lost.
        if last is not None:
            events.end(last)
            sent = not events.lost
    finally:
        backlog.detach(events, sent, unseen=silence)
    connection.close_connection = connection.close_connection or not sent
    return sent


@contextlib.contextmanager
def _tcp_timeout(sock: socket.socket, seconds: float) -> Iterator[None]:
    """Have the system drop a link on which nothing is acknowledged, so that the hold begins."""

    def set_timeout(milliseconds: int) -> None:
        if sys.platform == "linux":  # Only Linux has this.
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    set_timeout(int(seconds * 1000))
    try:
        yield
    finally:
        set_timeout(0)
