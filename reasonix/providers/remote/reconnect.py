"""``reconnect``: one stream from a broker, over as many connections as it takes.

The transport hands us raw bytes, and the frames are cut and read here, on the caller's thread. So
the count of bytes that have arrived is exact, and a frame can span any number of connections.
"""

from __future__ import annotations

import contextlib
import copy
import math
import secrets
import threading
import time
from collections.abc import Callable, Generator, Mapping
from typing import TypeVar

import attrs

from ...chunks import Chunk
from ...context import CallContext
from ...errors import (
    APIError,
    CancelledError,
    ConnectError,
    ProtocolError,
    ReasonixError,
    StreamInterruptedError,
    cancelled,
    is_transient,
    mark_sent,
    out_of_time,
    was_sent,
)
from ...transport.call import Call, Head
from ...transport.client import Client
from ...transport.framers import Event, NotAnAnswer, SSEParser
from ...transport.resume import StopRequest, doubling_pause, resume
from ...wires.error_reader import ErrorReader
from ..documents import ItemsDecoder, fetch
from ..endpoint import Endpoint
from . import protocol
from .protocol import FrameDecoder, translate_refusal

T = TypeVar("T")

#: A link counts as dead after a third of `reconnect` in silence, within these seconds.
MIN_SILENCE, MAX_SILENCE = 1.0, 15.0
#: For how many seconds we try to get a stop through.
STOP_TIMEOUT = 3.0

_Chunks = Generator["Chunk | None", None, None]
#: The bytes of one connection as they come, and what its head said.
_Connection = tuple[Generator[bytes, None, None], "_RawBody"]


class Reconnector:
    """Opens the streams of one provider, which try to rejoin for `seconds` after each drop."""

    def __init__(self, client: Client, endpoint: Endpoint, seconds: float) -> None:
        self.endpoint = endpoint
        self.seconds = seconds
        self.timeouts = client.timeouts
        silence = min(max(seconds / 3, MIN_SILENCE), MAX_SILENCE, client.timeouts.idle or math.inf)
        self.heartbeat = f"{silence / 4:.3f}"
        # The total and the stall span connections, so the stream keeps those clocks itself.
        self.client = copy.copy(client)
        self.client.timeouts = attrs.evolve(client.timeouts, idle=silence, total=None, stall=None)

    def stream(
        self,
        body: bytes,
        headers: Mapping[str, str],
        context: CallContext,
        on_open: Callable[[str], None],
    ) -> _Chunks:
        """Yield None at the ``open`` frame, and then the chunks."""
        return _RejoiningStream(self, body, headers, context, on_open).chunks()

    def ask(self, question: Callable[[], T], context: CallContext) -> T:
        """Return the answer to a `question` that changes nothing. If that is cut, ask again."""
        give_up_at = time.monotonic() + self.seconds

        def once() -> Generator[T, None, None]:
            yield question()

        def pause(error: ReasonixError, fruitless: int) -> float | None:
            never_reached = isinstance(error, ConnectError) and not fruitless
            if never_reached or time.monotonic() >= give_up_at:
                return None
            return doubling_pause(fruitless)

        name = self.endpoint.name
        (answer,) = resume(
            name, once(), reconnect=once, position=lambda: 0, pause=pause, cancel=context
        )
        return answer


class _RejoiningStream:
    """One stream that the broker holds. It is also the `RetryPolicy` of its own requests."""

    def __init__(
        self,
        reconnector: Reconnector,
        body: bytes,
        headers: Mapping[str, str],
        context: CallContext,
        on_open: Callable[[str], None],
    ) -> None:
        self._client, self._endpoint = reconnector.client, reconnector.endpoint
        self._name = self._endpoint.name
        self._timeouts = reconnector.timeouts
        self._body = body
        self._headers = {
            **headers,
            protocol.STREAM_ID: secrets.token_hex(16),
            protocol.RECONNECT: f"{reconnector.seconds:g}",
            protocol.HEARTBEAT: reconnector.heartbeat,
        }
        self._caller = context
        #: Its deadline is the earliest of `_deadlines`.
        self._context = context.child(retry_policy=self)
        self._deadlines = {"total": _after(self._timeouts.total), "stall": math.inf}
        self._parser = SSEParser(FrameDecoder.max_event)
        self._frames = FrameDecoder(ErrorReader(self._name, "", str), on_open)
        self._hold_seconds = reconnector.seconds
        self._position = 0
        #: When to stop rejoining. Only a byte of the stream lifts it, and not a head alone.
        self._give_up_at = math.inf
        #: Whether the broker holds the stream; None until a response head has said.
        self._held: bool | None = None
        #: Why the link last failed, once the broker may have our request.
        self._drop: ReasonixError | None = None
        self._refused = False  # The broker said no, or the request never left.
        self._forgotten = False  # The broker that answered a rejoin does not know the stream.
        self._abandoned = False

    def chunks(self) -> _Chunks:
        stop = StopRequest(self._name, self._send_stop, STOP_TIMEOUT)
        try:
            stop.send_when(self._must_stop)
            self._set_deadline("stall", _after(self._timeouts.stall))
            yield from resume(
                self._name,
                self._read_link(self._begin),
                reconnect=lambda: self._read_link(self._rejoin),
                position=lambda: self._position,
                pause=self._pause,
                cancel=self._context,
            )
        except CancelledError as error:
            if self._frames.failed:
                raise
            stopped = self._why_stopped()
            if was_sent(error) or self._held:  # The generation may have begun, and is not free.
                mark_sent(stopped)
            raise stopped from None
        finally:  # This may be a finalizer, which takes no lock and leaves the rest to the watcher.
            if self._has_ended():
                stop.dismiss()
            self._abandoned = True

    def failed(self, error: ReasonixError, seconds: float | None) -> bool:
        """Leave only a broker's refusal to the caller's `Retry`: a lost link is rejoined."""
        if self._drop or isinstance(error, ConnectError):
            self._drop = self._drop or error
            return False
        policy = self._caller.retry_policy
        return policy is None or policy.failed(error, seconds)

    def wait(self, cancel: threading.Event) -> None:
        if self._caller.retry_policy is not None:
            began = time.monotonic()
            self._caller.retry_policy.wait(self._caller)
            waited = time.monotonic() - began  # Waiting for a turn is not the call's time.
            for name in ("total", "stall"):
                self._set_deadline(name, self._deadlines[name] + waited)

    def _pause(self, error: ReasonixError, fruitless: int) -> float | None:
        if self._has_ended() or self._forgotten:
            return None
        self._give_up_at = min(self._give_up_at, time.monotonic() + self._hold_seconds)
        self._set_deadline("rejoin", self._give_up_at)
        return doubling_pause(fruitless)

    def _begin(self) -> _Connection:
        try:
            return self._connect(protocol.STREAM, self._body)
        except ReasonixError as error:
            self._refused = self._drop is None and not isinstance(error, CancelledError)
            raise

    def _rejoin(self) -> _Connection:
        """Return the next connection. A failure that may pass is raised as the drop before it."""
        assert self._drop is not None
        try:
            try:
                return self._connect(protocol.REJOIN, None)
            except APIError as error:
                if is_transient(error):
                    raise
                self._forgotten = self._held is not None
                if self._forgotten or error.code is None:  # With no code, the refusal was cut.
                    raise self._drop from self._drop.__cause__
            # Our request has not arrived. Should it still, the broker joins the two.
            return self._connect(protocol.STREAM, self._body)
        except ReasonixError as error:
            if not (isinstance(error, ConnectError) or is_transient(error)):
                raise
        raise self._drop

    def _connect(self, path: str, body: bytes | None) -> _Connection:
        headers = {**self._headers, protocol.POSITION: str(self._position)}
        bodies = []

        def prepare() -> tuple[Call, _RawBody]:
            call, errors = self._endpoint.call(
                path, body, headers, cancel=self._context, framing=_NoFraming
            )
            bodies.append(_RawBody(errors))
            return call, bodies[-1]

        return self._client.open(prepare, self._context), bodies[-1]

    def _read_link(self, connect: Callable[[], _Connection]) -> _Chunks:
        """Yield chunks until the turn is whole, or raise when the link drops."""
        yield from self._read_connection(*connect())
        while not self._frames.whole:
            yield from self._read_connection(*self._rejoin())

    def _read_connection(self, pieces: Generator[bytes, None, None], body: _RawBody) -> _Chunks:
        """Yield chunks until the turn is whole, or the connection has carried all that it may."""
        room = math.inf
        if body.held is not None:
            self._hold_seconds, room = min(self._hold_seconds, body.held[0]), body.held[1]
        if body.held is not None or not body.head_cut:
            self._note_head(body)
        said = f"{self._name} closed the stream before the answer was whole."
        self._drop = StreamInterruptedError(said, reason="eof")
        with contextlib.closing(pieces):
            while not self._frames.whole:
                try:
                    piece = next(pieces, None)
                except StreamInterruptedError as error:
                    self._drop, piece = error, None
                if piece is None:
                    raise self._drop
                self._note_head(body)  # Bytes follow it, so it was whole after all.
                self._give_up_at = math.inf
                self._position += len(piece)
                yield from self._decode(piece)
                if (room := room - len(piece)) <= 0:
                    return

    def _note_head(self, body: _RawBody) -> None:
        self._held = body.held is not None
        self._set_deadline("rejoin", math.inf)

    def _decode(self, piece: bytes) -> _Chunks:
        failure: ReasonixError | None = None
        try:
            self._frames.feed(self._parser.feed(piece))
        except NotAnAnswer as error:
            failure = ProtocolError(f"{self._name} did not send a model's answer: {error}")
        except ReasonixError as error:
            failure = error
        if self._frames.whole:
            self._frames.close()
        if chunks := self._frames.take():
            self._set_deadline("stall", math.inf)  # Waiting for the consumer does not count.
            yield from chunks
            self._set_deadline("stall", _after(self._timeouts.stall))
        if failure is not None:
            raise failure

    def _set_deadline(self, name: str, when: float) -> None:
        self._deadlines[name] = when
        if (earliest := min(self._deadlines.values())) != self._context.deadline:
            self._context.move_deadline(earliest)

    def _why_stopped(self) -> ReasonixError:
        """Return the error for a cancel by the caller, or for whichever deadline has passed."""
        now = time.monotonic()
        if not self._caller.is_set():
            if now >= self._deadlines["total"]:
                return out_of_time(self._name)
            if now >= self._deadlines["stall"]:
                said = f"{self._name} made no output for too long. Timeouts(stall=...) sets that."
                return StreamInterruptedError(said, reason="idle")
            if self._drop is not None:
                return self._drop
        return cancelled(self._name)

    def _has_ended(self) -> bool:
        """Return whether the broker is known to hold nothing that still runs."""
        return self._frames.whole or self._frames.failed or self._refused or self._held is False

    def _must_stop(self) -> bool:
        late = time.monotonic() >= self._deadlines["total"]
        return self._abandoned or late or self._caller.is_set()

    def _send_stop(self, cancel: threading.Event) -> None:
        if not self._has_ended():
            fetch(
                self._client,
                self._endpoint,
                protocol.STOP,
                b"",
                cancel=cancel,
                headers=self._headers,
                on_this_thread=True,
            )


def _after(seconds: float | None) -> float:
    return time.monotonic() + (seconds or math.inf)


class _NoFraming:
    """Passes a body's bytes on as they come, in place of cutting them into events."""

    def __init__(self, max_event: int) -> None:
        pass

    def feed(self, data: bytes) -> list[Event]:
        return [("bytes", data.decode("latin-1"))]

    def close(self) -> list[Event]:
        return []


class _RawBody(ItemsDecoder[bytes]):
    """Yields one response's bytes undecoded, and notes what its head says of the hold."""

    def __init__(self, errors: ErrorReader) -> None:
        super().__init__(errors)
        #: The seconds of the hold, and the bytes that this connection carries. None: no hold.
        self.held: tuple[float, int] | None = None
        self.head_cut = False

    def refusal(self, head: Head, body: bytes) -> ReasonixError:
        return translate_refusal(super().refusal(head, body))

    def begin(self, head: Head) -> None:
        with contextlib.suppress(ValueError):
            seconds, size = head.headers.get(protocol.HELD, "").split()
            self.held = float(seconds), int(size)
        # http.client takes a head that was cut between two lines for a whole one.
        self.head_cut = not any(map(head.headers.get, ("Transfer-Encoding", "Content-Length")))

    def feed(self, events: list[Event]) -> None:
        self._out += [data.encode("latin-1") for _, data in events]

    def feed_rest(self, events: list[Event], clean: bool) -> None:
        self.whole = clean
