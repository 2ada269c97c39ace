"""Reading what a broker answers: its frames and its refusals."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, get_args

from ...chunks import Chunk, Done
from ...codec import UnknownKind, loads
from ...errors import (
    APIError,
    AuthError,
    ConfigError,
    ProtocolError,
    ReasonixError,
    UnknownModelError,
)
from ...messages import ToolCall
from ...transport.call import Head
from ...wires.error_reader import ErrorReader
from ...wires.turn import MAX_REPLY
from ..reading import Reading

_CHUNKS = get_args(Chunk)
#: What the broker's own refusals are, if not the APIError that their status suggests.
_OWN_ERRORS = {
    "model_not_found": UnknownModelError,
    "invalid_request": ConfigError,
    "model_not_priced": ConfigError,
}
_IN_BRACKETS = re.compile(r"\(HTTP 403: (.*?)\)\.").search


def own_error(error: ReasonixError) -> ReasonixError:
    """Return a refusal by the broker as the class that its code stands for."""
    if not (isinstance(error, APIError) and error.code in _OWN_ERRORS):
        return error
    # An AuthError's words around the broker's own would blame a token that is fine.
    said = _IN_BRACKETS(error.message) if isinstance(error, AuthError) else None
    return _OWN_ERRORS[error.code](f"{said[1]}." if said else error.message)


def lacks_route(error: ReasonixError) -> bool:
    """Tell whether the broker is of a release that does not have what we asked for."""
    return isinstance(error, APIError) and error.code == "unknown_route"


class Frames(Reading):
    """Decodes frames into chunks, after one None that stands for the ``open`` frame.

    `on_open` gets what that frame says of the model.
    """

    max_event = 4 * MAX_REPLY  # Done holds the whole reply, escaped.

    def __init__(self, errors: ErrorReader, on_open: Callable[[str], None]) -> None:
        self._errors = errors
        self._on_open = on_open
        self._out: list[Chunk | None] = []
        self._calls: list[Chunk] = []
        self._opened = False
        self._size = 0
        self.whole = self.ended = False
        #: The broker has said that the turn failed.
        self.failed = False

    def refusal(self, head: Head, body: bytes) -> ReasonixError:
        return own_error(super().refusal(head, body))

    def feed(self, events: list[tuple[str, str]]) -> None:
        for name, data in events:
            if self.ended:
                return
            if name == "open" and not self._opened:
                self._opened = True
                self._on_open(data)
                self._out.append(None)
            elif name in ("chunk", "error"):
                self._read(self._load(data))

    def take(self) -> list[Chunk | None]:
        chunks, self._out = self._out, []
        return chunks

    def close(self) -> None:
        self._out += self._calls

    def _load(self, data: str) -> Any:
        try:
            return loads(data)
        except UnknownKind:
            return None

    def _read(self, value: Any) -> None:
        if isinstance(value, ReasonixError):
            self.failed = True
            raise value
        if value is None:
            return
        self._size += len(getattr(value, "text", None) or getattr(value, "fragment", ""))
        if not isinstance(value, _CHUNKS) or not self._opened or self._size > MAX_REPLY:
            raise ProtocolError(f"{self._errors.name} sent a frame out of place or over the limit")
        self.whole = self.ended = isinstance(value, Done)
        # Our link can be cut too, so calls wait for Done once more.
        if self.whole or isinstance(value, ToolCall):
            self._calls.append(value)
        else:
            self._out.append(value)
