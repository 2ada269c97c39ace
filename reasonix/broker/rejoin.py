"""The HTTP side of streams that can be rejoined: starting one, and following it."""

from __future__ import annotations

import contextlib
import re
import socket
from collections.abc import Iterator, Mapping

from ..errors import ConnectError
from ..providers.remote import protocol
from ..results import Reply
from ..transport.threads import start_daemon
from .backlog import Backlog
from .generation import Generation
from .held import Key
from .http.connection import Connection
from .http.error import busy, invalid
from .log import Entry
from .parts import Parts
from .routes.native import NativeStream, seconds_in
from .tokens import Token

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


def start(
    generation: Generation,
    route: NativeStream,
    backlog: Backlog,
    entry: Entry,
    cleanup: contextlib.ExitStack,
) -> None:
    """Run the generation on a thread of its own, which takes `entry` and `cleanup` over."""
    taken_over = cleanup.pop_all()

    def run() -> None:
        with taken_over:
            try:
                outcome = generation.stream(route, backlog)
                entry.note_end(outcome, generation.usage, left=backlog.stopped)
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


def follow(connection: Connection, parts: Parts, backlog: Backlog, position: int) -> bool:
    """Answer with the stream from `position` on. Return whether its last byte was sent."""
    limits, sent = parts.limits, False
    seconds = limits.heartbeat_for(seconds_in(connection.request_headers, protocol.HEARTBEAT))
    silence = 4 * seconds  # After this, our client gives a link up.
    connection.response_headers[protocol.HELD] = f"{backlog.hold_seconds:g} {limits.backlog}"
    events = connection.events(on_lost=backlog.wake)
    backlog.attach(events, position)
    try:
        with parts.monitor.watching(events), _impatient(events.socket, max(silence, 1)):
            events.write(b"")
            sent = backlog.follow(events, NativeStream.heartbeat, seconds, limits.write_timeout)
        if sent:
            events.end(b"")
    finally:
        backlog.detach(events, sent and not events.lost, unseen=silence)
    connection.close_connection = connection.close_connection or not sent
    return sent


@contextlib.contextmanager
def _impatient(sock: socket.socket, seconds: float) -> Iterator[None]:
    """Have the system drop a link on which nothing is acknowledged, so that the hold begins."""

    def set_timeout(milliseconds: int) -> None:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has this.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    set_timeout(int(seconds * 1000))
    try:
        yield
    finally:
        set_timeout(0)
