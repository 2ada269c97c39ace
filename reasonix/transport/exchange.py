"""One request and its response, on a reader thread.

Three threads meet here:

========  ===========================================================================
reader    Does all I/O and decoding, and alone closes or pools the connection.
consumer  Only takes from the queue, so nothing can keep it from seeing a cancel.
watcher   Alone cuts the socket, when it sees one of the flags in the table below.
========  ===========================================================================

===========================  ==================  ====================================
The watcher sees             The consumer gets   Because
===========================  ==================  ====================================
``cancel`` set               CancelledError
the generator closed         nothing             Finalizers may only set a flag.
the deadline passed          DeadlineError
``_grace_until`` passed      the reader's word   The outcome is known; only usage, the
                                                 body's end or an error's text is late.
===========================  ==================  ====================================

The reader detaches the handle before it pools the connection, so a late cut reaches nothing.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import threading
import time
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ..errors import (
    ConnectError,
    ProtocolError,
    ReasonixError,
    StreamInterruptedError,
    is_transient,
)
from ..observe import log
from . import handle, session
from .address import shown
from .body import Body
from .call import Call, Decoder, read_head
from .framing import sse
from .handoff import Handoff
from .policy import Timeouts
from .retry import cancelled, out_of_time
from .watcher import watcher

if TYPE_CHECKING:
    import requests

T = TypeVar("T")

USAGE_GRACE = 5.0
DRAIN_GRACE = 0.25
ERROR_BODY_GRACE = 5.0
MAX_ERROR_BODY = 64 * 1024

_ENDINGS = {
    "eof": "closed the stream before the answer was whole",
    "reset": "dropped the connection before the answer was whole",
    "idle": "fell silent before the answer was whole. Timeouts(idle=...) sets the wait",
}


class Exchange(Generic[T]):
    def __init__(
        self,
        call: Call,
        decoder: Decoder[T],
        timeouts: Timeouts,
        cancel: threading.Event,
        deadline: float,
    ) -> None:
        self._call = call
        self._decoder = decoder
        self._timeouts = timeouts
        self._cancel = cancel
        self._deadline = deadline
        self._handle = handle.SocketHandle()
        # An empty batch says that the head is in; None, that the answer is complete.
        self._queue: Handoff[list[T] | ReasonixError | None] = Handoff()
        self._grace_until = math.inf
        self._abandoned = False
        self._broke: str | None = None
        #: The failure before the head, if another try may succeed.
        self.passing_failure: ReasonixError | None = None

    # The consumer's side.

    def items(self, using: requests.Session, ours: bool) -> Generator[Any, None, None]:
        """Send the request, yield None once the head is in, and then the decoded items.

        A generator that never started runs no ``finally``; this one starts before it is handed out.
        """
        try:
            self._start(using, ours)
            self._take()
            yield None
            while (batch := self._take()) is not None:
                yield from batch
        except ReasonixError as error:
            self._decoder.annotate(error)
            raise
        finally:
            self._abandoned = True

    def _start(self, using: requests.Session, ours: bool) -> None:
        work = (self._run, using, ours)
        run = contextvars.copy_context().run
        try:
            threading.Thread(target=run, args=work, name="reasonix-reader", daemon=True).start()
        except RuntimeError as error:
            self._queue.finish(ConnectError(f"cannot call {self._call.name}: {error}"))

    def _take(self) -> list[T] | None:
        item = self._queue.take()
        if self._cancel.is_set():
            raise cancelled(self._call.name)
        if isinstance(item, ReasonixError):
            raise item
        return item

    # The watcher's side.

    def _check(self, now: float) -> None:
        try:
            stop = self._abandoned or self._cancel.is_set()
        except Exception:  # noqa: BLE001  (An event in a dead manager process must not kill us.)
            stop = True
        if stop:
            self._stop(cancelled(self._call.name))
        elif now > self._grace_until:
            self._handle.cut()
        elif now > self._deadline:
            if self._grace_until == math.inf:
                self._stop(out_of_time(self._call.name))
            self._handle.cut()

    def _stop(self, error: ReasonixError) -> None:
        watcher().remove(self._check)
        self._queue.finish(error)  # First, so that it precedes the reader's view of the cut.
        self._handle.cut()

    # The reader's side.

    def _run(self, using: requests.Session, ours: bool) -> None:
        handle.current.set(self._handle)
        outcome = None
        try:
            outcome = self._talk(using, ours)
        except ReasonixError as error:
            outcome = error.with_traceback(None)
            outcome.__context__ = None
        except BaseException as error:  # noqa: BLE001  (The consumer must never wait in vain.)
            said = self._call.redact(f"{type(error).__name__}: {error}")
            outcome = ProtocolError(f"cannot read the answer of {self._call.name} ({said})")
        finally:
            watcher().remove(self._check)
            self._handle.detach()
            self._queue.finish(outcome)

    def _talk(self, using: requests.Session, ours: bool) -> ReasonixError | None:
        call, decoder = self._call, self._decoder
        try:
            watcher().add(self._check)
            response = session.send(using, call, self._timeouts, ours)
        except Exception as error:  # noqa: BLE001  (An adapter may raise anything.)
            failure, again = session.explain(error, call)
            self.passing_failure = failure if again else None
            return failure
        body = Body(response, ours=ours)
        try:
            if (descriptor := body.descriptor()) is not None:
                self._handle.attach(descriptor)
            head = read_head(response.status_code, response.headers, call)
            log.debug("%s: HTTP %d, request id %a", call.name, head.status, head.request_id)
            if not 200 <= head.status < 300:
                failure = decoder.refusal(head, self._read_refusal(body))
                self.passing_failure = failure if is_transient(failure) else None
                return failure
            decoder.begin(head)
            self._queue.put([], 0)
            self._read_answer(body)
        finally:
            body.close(unharmed=self._handle.detach())
            if batch := decoder.take():  # Done comes after the connection is back in its pool.
                self._queue.put(batch, 0)
        return None

    def _read_refusal(self, body: Body) -> bytes:
        self._grace_until = time.monotonic() + ERROR_BODY_GRACE
        text = bytearray()
        with contextlib.suppress(Exception):  # The status stands, however its text ends.
            for piece in body:
                text += piece
                if len(text) > MAX_ERROR_BODY:
                    break
        return bytes(text[:MAX_ERROR_BODY])

    def _read_answer(self, body: Body) -> None:
        decoder, size = self._decoder, 0
        parser = sse.Parser(decoder.max_event)
        pieces, drains = self._pieces(body), body.descriptor() is not None
        try:
            for piece in pieces:
                decoder.feed(parser.feed(piece))
                size += len(piece)
                if batch := decoder.take():
                    self._grace_until = math.inf  # Waiting for the consumer does not count.
                    self._queue.put(batch, size)
                    size = 0
                if decoder.ended and not drains:  # With no socket, nothing could end the wait.
                    break
                if decoder.ended:
                    self._grace_until = time.monotonic() + DRAIN_GRACE
                    for _ in pieces:
                        pass
                elif not decoder.whole:
                    self._grace_until = math.inf
                elif self._grace_until == math.inf:
                    self._grace_until = time.monotonic() + USAGE_GRACE
            if not decoder.ended:
                decoder.feed_rest(parser.close(), clean=self._broke is None)
        except sse.NotAnAnswer as error:
            raise ProtocolError(
                f"{self._call.name} at {shown(self._call.url)} did not send a model's answer: "
                f"{error}. Check the base URL."
            ) from None
        if not decoder.whole:
            reason = self._broke or "eof"
            raise StreamInterruptedError(f"{self._call.name} {_ENDINGS[reason]}.", reason=reason)
        decoder.close()

    def _pieces(self, body: Body) -> Iterator[bytes]:
        """Yield the body until it ends, one way or another, and note in `_broke` how."""
        try:
            for piece in body:
                yield piece
                if self._handle.is_cut:  # After a shutdown, Linux still delivers what arrives.
                    raise EOFError
        except Exception as error:
            if self._handle.is_cut:
                watcher().await_round()
            if isinstance(error, sse.NotAnAnswer) and not self._decoder.ended:
                raise
            self._broke = session.reason_of(error)
