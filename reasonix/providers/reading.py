"""What our decoders have in common, towards the transport."""

from __future__ import annotations

from typing import Generic, TypeVar

from ..errors import ReasonixError
from ..transport.call import Head
from ..transport.framing import MAX_EVENT
from ..wires.error_reader import ErrorReader

T = TypeVar("T")


class Reading:
    """Reads a refusal, and does nothing at the other steps of `transport.call.Decoder`."""

    _errors: ErrorReader
    max_event = MAX_EVENT

    def refusal(self, head: Head, body: bytes) -> ReasonixError:
        text = body.decode("utf-8", "replace")
        return self._errors.error(
            text, head.status, head.request_id, head.retry_after, head.location
        )

    def begin(self, head: Head) -> None:
        pass

    def feed_rest(self, events: list[tuple[str, str]], clean: bool) -> None:
        pass

    def annotate(self, error: ReasonixError) -> None:
        pass

    def close(self) -> None:
        pass


class Items(Reading, Generic[T]):
    """A body with no end mark of its own: it is whole if HTTP saw its proper end."""

    def __init__(self, errors: ErrorReader, limit: int = MAX_EVENT) -> None:
        self._errors = errors
        self._out: list[T] = []
        self.max_event = limit
        self.whole = self.ended = False

    def take(self) -> list[T]:
        out, self._out = self._out, []
        return out
