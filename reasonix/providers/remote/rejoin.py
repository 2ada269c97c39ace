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

import attrs

from ...chunks import Chunk
from ...errors import (
    APIError,
    CancelledError,
    ConnectError,
    ProtocolError,
    ReasonixError,
    StreamInterruptedError,
    is_transient,
)
from ...observe import event, log, summary
from ...transport.call import Call
from ...transport.client import Client
from ...transport.framing import NotAnAnswer, sse
from ...transport.retry import cancelled, out_of_time
from ...transport.terms import Terms, terms_of
from ...transport.watcher import watcher
from ...wires.error_reader import ErrorReader
from ..endpoint import Endpoint
from . import protocol
from .deadlines import Deadlines, longer
from .frames import Frames, lacks_route
from .raw import RawBytes, RawFraming
from .stop import Stop

#: A link counts as dead after a third of `reconnect` in silence, within these seconds.
MIN_SILENCE, MAX_SILENCE = 1.0, 15.0

#: The bytes of one connection as they come, and what its head said.
_Answer = tuple[Generator[bytes, None, None], RawBytes]


class Rejoiner:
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
        path: str,
        body: bytes,
        headers: Mapping[str, str],
        cancel: threading.Event,
        on_open: Callable[[str], None],
    ) -> Generator[Chunk | None, None, None]:
        """Yield None at the ``open`` frame, and then the chunks."""
        return _Stream(self, path, body, headers, cancel, on_open).chunks()

    def close(self) -> None:
        self.client.close()


class _Stream:
    def __init__(
        self,
        rejoiner: Rejoiner,
        path: str,
        body: bytes,
        headers: Mapping[str, str],
        cancel: threading.Event,
        on_open: Callable[[str], None],
    ) -> None:
        self._rejoiner = rejoiner
        self._name = rejoiner.endpoint.name
        self._path, self._body = path, body
        self._headers = {
            **headers,
            protocol.STREAM_ID: secrets.token_hex(16),
            protocol.RECONNECT: f"{rejoiner.seconds:g}",
            protocol.HEARTBEAT: rejoiner.heartbeat,
        }
        self._cancel = cancel
        self._pace = terms_of(cancel).pace
        self._deadlines = Deadlines(cancel, Terms(pace=self), rejoiner.timeouts.total)
        self._parser = sse.Parser(Frames.max_event)
        self._frames = Frames(ErrorReader(self._name, "", str), on_open)
        self._seconds = rejoiner.seconds
        self._position = 0
        #: When to stop rejoining. Only a byte of the stream lifts it, and not a head alone.
        self._give_up = math.inf
        self._has_head = False
        #: Whether the broker holds the stream; None until it has said.
        self._held: bool | None = None
        #: Why the link last failed, once the broker may have our request.
        self._drop: ReasonixError | None = None
        self._abandoned = False
        self._refused = False
        self._stop = Stop(rejoiner.client, rejoiner.endpoint, self._headers)

    def chunks(self) -> Generator[Chunk | None, None, None]:
        try:
            with contextlib.suppress(RuntimeError):  # Then the request fails too, and says why.
                watcher().add(self._check)
            yield from self._read()
        finally:  # This may be a finalizer, which takes no lock and leaves the rest to the watcher.
            self._abandoned = True
            if self._is_over():
                self._stop.dismiss()

    # As the `Pace` of its own requests, it leaves to the caller's Retry only a broker's refusal.

    def failed(self, error: ReasonixError, seconds: float | None) -> bool:
        if self._held is not False and (self._drop or isinstance(error, ConnectError)):
            self._drop = self._drop or error
            return False
        return self._pace is None or self._pace.failed(error, seconds)

    def wait(self, cancel: threading.Event) -> None:
        if self._pace is not None:
            self._pace.wait(cancel)

    def _read(self) -> Generator[Chunk | None, None, None]:
        self._await_output()
        pause = 0.0
        try:
            answer = self._begin()
            while True:
                before = self._position
                yield from self._read_answer(*answer)
                if self._frames.whole:
                    return
                assert self._drop is not None
                if self._held is False:
                    raise self._drop
                pause = 0 if self._position > before else longer(pause)
                answer = self._rejoin(pause)
        except CancelledError:
            if self._frames.failed:
                raise
            raise self._why_stopped() from None

    def _begin(self) -> _Answer:
        try:
            return self._connect(self._path, self._body)
        except CancelledError:
            raise
        except ReasonixError:
            if self._drop is None:  # The broker said no, or the request never left.
                self._refused = True
                raise
        return self._rejoin(0)

    def _connect(self, path: str, body: bytes | None) -> _Answer:
        headers = {**self._headers, protocol.POSITION: str(self._position)}
        readings = []

        def prepare() -> tuple[Call, RawBytes]:
            call, errors = self._rejoiner.endpoint.call(
                path, body, headers, cancel=self._deadlines, framing=RawFraming
            )
            readings.append(RawBytes(errors))
            return call, readings[-1]

        return self._rejoiner.client.open(prepare, self._deadlines), readings[-1]

    def _rejoin(self, pause: float) -> _Answer:
        self._give_up = min(self._give_up, time.monotonic() + self._seconds)
        self._deadlines.rejoin = self._give_up
        while not self._deadlines.wait(pause):
            try:
                if (answer := self._try_to_rejoin()) is None:
                    break
                return answer
            except ReasonixError as error:
                passing = isinstance(error, ConnectError) or is_transient(error)
                if not passing or self._held is False:
                    raise
            pause = longer(pause)
        raise self._why_stopped()

    def _try_to_rejoin(self) -> _Answer | None:
        """Return the next connection, or None if the stream is lost."""
        try:
            return self._connect(protocol.REJOIN, None)
        except APIError as error:
            if is_transient(error):
                raise
            if self._has_head:
                return None
            if lacks_route(error):  # It holds nothing, so the caller's Retry applies after all.
                self._held, self._deadlines.rejoin = False, math.inf
                if self._rejoiner.client.retry.attempts == 1:
                    return None
            elif error.code is None:
                raise ConnectError("the broker's refusal was cut") from None
        # Our request has not arrived. Should it still, the broker joins the two.
        return self._connect(self._path, self._body)

    def _read_answer(
        self, pieces: Generator[bytes, None, None], reading: RawBytes
    ) -> Generator[Chunk | None, None, None]:
        """Read until the turn is whole, or this connection has no more. Then `_drop` says why."""
        room = math.inf
        if reading.held is not None:
            self._seconds, room = min(self._seconds, reading.held[0]), reading.held[1]
        if reading.held is not None or not reading.head_cut:
            self._note_head(reading)
        said = f"{self._name} closed the stream before the answer was whole."
        self._drop = StreamInterruptedError(said, reason="eof")
        with contextlib.closing(pieces):
            while room > 0 and not self._frames.whole:
                try:
                    piece = next(pieces, None)
                except StreamInterruptedError as error:
                    log.info("%s: the link dropped (%s)", self._name, summary(error))
                    event("rejoin", error=error)
                    self._drop, piece = error, None
                if piece is None:
                    return
                self._note_head(reading)  # Bytes follow it, so it was whole after all.
                self._give_up = math.inf
                self._position += len(piece)
                room -= len(piece)
                yield from self._decode(piece)

    def _note_head(self, reading: RawBytes) -> None:
        self._held, self._has_head = reading.held is not None, True
        self._deadlines.rejoin = math.inf

    def _decode(self, piece: bytes) -> Generator[Chunk | None, None, None]:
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
            self._deadlines.stall = math.inf  # Waiting for the consumer does not count.
            yield from chunks
            self._await_output()
        if failure is not None:
            raise failure

    def _await_output(self) -> None:
        self._deadlines.stall = time.monotonic() + (self._rejoiner.timeouts.stall or math.inf)

    def _why_stopped(self) -> ReasonixError:
        now = time.monotonic()
        if not self._cancel.is_set():
            if now >= self._deadlines.total:
                return out_of_time(self._name)
            if now >= self._deadlines.stall:
                said = f"{self._name} made no output for too long. Timeouts(stall=...) sets that."
                return StreamInterruptedError(said, reason="idle")
            if self._drop is not None:
                return self._drop
        return cancelled(self._name)

    def _check(self, now: float) -> None:
        """On the watcher's thread, since the caller may be far from its next chunk."""
        try:
            over = self._abandoned or self._cancel.is_set() or now >= self._deadlines.total
        except Exception:  # noqa: BLE001  (An event in a dead manager process must not kill us.)
            over = True
        if over:
            watcher().remove(self._check)
            if self._is_over():
                self._stop.dismiss()
            else:
                self._stop.send_soon()

    def _is_over(self) -> bool:
        """Tell whether the broker is known to hold nothing that runs."""
        return self._frames.whole or self._frames.failed or self._refused or self._held is False
