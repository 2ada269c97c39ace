"""A background response of the Responses API: it outlives its connection.

So a dropped link is rejoined at the last event, and leaving takes a request of its own. One `Turn`
reads all the connections, each on its own reader thread, never two at once.
"""

from __future__ import annotations

import atexit
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any
from urllib.parse import quote

from ..chunks import Chunk
from ..errors import (
    CancelledError,
    ConnectError,
    DeadlineError,
    ReasonixError,
    StreamInterruptedError,
)
from ..observe import event, log, summary
from ..transport.call import Call, Decoder
from ..transport.cancel import LinkedEvent
from ..transport.client import Client
from ..transport.retry import back_off, next_wait, out_of_time
from ..transport.terms import OnThisThread, with_terms
from ..wires.error_reader import ErrorReader
from ..wires.responses.events import ResponsesEvents
from ..wires.turn import Turn
from ..wires.values import offset, string
from ..wires.wire import Events, Json
from .documents import fetch
from .endpoint import Endpoint

#: Seconds for the vendor's cancel route, and the longest that an exit waits for it.
CANCEL_WAIT = 5.0

_LOOK_EVERY = 0.02


class _Numbered(ResponsesEvents):
    """Notes the response's id and the last event's number, and reads no event twice."""

    response_id = ""
    number: int | None = None

    def read(self, event: Json) -> None:
        number = offset(event.get("sequence_number"))
        if number is not None and self.number is not None and number <= self.number:
            return
        self.response_id = self.response_id or string((event.get("response") or {}).get("id"))
        self.number = number if number is not None else self.number
        super().read(event)

    def can_rejoin(self) -> bool:
        return bool(self.response_id) and self.number is not None


class Background:
    """`decoder` makes what reads one connection."""

    def __init__(
        self,
        client: Client,
        endpoint: Endpoint,
        turn: Turn,
        decoder: Callable[[Events, ErrorReader], Decoder[Chunk]],
        cancel: threading.Event,
    ) -> None:
        self._client, self._endpoint = client, endpoint
        self._events = _Numbered(turn)
        self._decoder = decoder
        self._cancel = cancel
        self._deadline = time.monotonic() + (client.timeouts.total or math.inf)
        self._over = False  # A finalizer may set it, so it is no Event.
        self._canceller = threading.Thread(target=self._watch, name="reasonix-cancel", daemon=True)

    def open(self, path: str, body: bytes, headers: dict[str, str]) -> Iterator[Chunk]:
        chunks = self._chunks(path, body, headers)
        next(chunks)  # Only a generator that has started runs its ``finally``.
        return chunks

    def _chunks(
        self, path: str, body: bytes, headers: dict[str, str]
    ) -> Generator[Any, None, None]:
        chunks = self._connect(path, body, headers, self._cancel)
        try:
            self._start_canceller()
            yield None
            fruitless, reached = 0, None
            while True:
                try:
                    yield from chunks
                    return
                except StreamInterruptedError as error:
                    fruitless = fruitless + 1 if self._events.number == reached else 0
                    reached = self._events.number
                    chunks = self._rejoin(error, fruitless)
                except CancelledError as error:
                    raise self._cancel_or_deadline(error) from None
        finally:
            self._over = True
            chunks.close()

    def _connect(
        self, path: str, body: bytes | None, headers: dict[str, str], cancel: threading.Event
    ) -> Generator[Chunk, None, None]:
        def prepare() -> tuple[Call, Decoder[Chunk]]:
            call, errors = self._endpoint.call(path, body, headers, cancel=cancel)
            return call, self._decoder(self._events, errors)

        return self._client.open(prepare, cancel)

    def _rejoin(self, cut: StreamInterruptedError, fruitless: int) -> Generator[Chunk, None, None]:
        """Return the rest of the answer, or raise `cut`. `fruitless` tries have brought nothing."""
        client, name = self._client, self._endpoint.name
        stalled = cut.reason == "idle" and client.timeouts.stall is not None
        if cut.reason == "upstream" or stalled or not self._events.can_rejoin():
            raise cut
        event("rejoin", error=cut)
        path = f"{self._path()}?stream=true&starting_after={self._events.number}"
        try:
            if fruitless:
                if (seconds := next_wait(client.retry, fruitless, cut)) is None:
                    raise cut
                back_off(name, client.retry, fruitless, cut, seconds, self._cancel, self._deadline)
            limited = LinkedEvent(self._cancel, self._deadline - time.monotonic())
            return self._connect(path, None, {"Accept": "text/event-stream"}, limited)
        except (CancelledError, DeadlineError) as error:
            error.usage, error.partial = cut.usage, cut.partial
            raise self._cancel_or_deadline(error) from None
        except ReasonixError as error:
            log.info("%s: cannot rejoin (%s)", name, summary(error))
        raise cut

    def _cancel_or_deadline(self, error: CancelledError | DeadlineError) -> ReasonixError:
        """A rejoined connection learns of the call's deadline as a cancel."""
        if self._cancel.is_set() or time.monotonic() < self._deadline:
            return error
        late = out_of_time(self._endpoint.name)
        late.usage, late.partial = error.usage, error.partial
        return late

    def _path(self) -> str:
        return f"/responses/{quote(self._events.response_id, safe='')}"

    # The canceller's side. It sees a cancel even while the caller is busy elsewhere.

    def _start_canceller(self) -> None:
        atexit.register(self._at_exit)
        try:
            self._canceller.start()
        except RuntimeError as error:
            atexit.unregister(self._at_exit)
            raise ConnectError(f"cannot call {self._endpoint.name}: {error}") from error

    def _watch(self) -> None:
        try:
            while not (self._over or self._cancel.wait(_LOOK_EVERY)):
                pass
            if not self._events.response_id:
                time.sleep(5 * _LOOK_EVERY)  # The reader may be at the event that has it.
            if self._events.response_id and not self._events.turn.ended:
                self._cancel_at_vendor()
        finally:
            atexit.unregister(self._at_exit)

    def _cancel_at_vendor(self) -> None:
        limited = with_terms(LinkedEvent(threading.Event(), CANCEL_WAIT), relay=OnThisThread())
        try:
            fetch(self._client, self._endpoint, f"{self._path()}/cancel", b"{}", cancel=limited)
        except ReasonixError as error:
            log.info("%s: cannot cancel a response (%s)", self._endpoint.name, summary(error))

    def _at_exit(self) -> None:
        self._over = True
        self._canceller.join(CANCEL_WAIT)
