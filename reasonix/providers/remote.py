"""The broker's client. docs/broker-protocol.rst describes the frames."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any, get_args

from ..chunks import Chunk, Done
from ..codec import UnknownKind, dumps, loads
from ..errors import APIError, ConfigError, ProtocolError, ReasonixError, UnknownModelError
from ..messages import ToolCall
from ..request import Request
from ..transport.call import Call, Head
from ..transport.client import Client
from ..wires import WIRES
from ..wires.error_reader import ErrorReader
from ..wires.turn import MAX_REPLY
from .endpoint import Endpoint
from .listing import list_models
from .provider import Provider
from .reading import Reading

HEARTBEAT_HEADER = "Reasonix-Heartbeat"

_CHUNKS = get_args(Chunk)
#: What the broker's own refusals are, if not the APIError that their status suggests.
_OWN_ERRORS = {"model_not_found": UnknownModelError, "invalid_request": ConfigError}


class _Frames(Reading):
    """Decodes frames into chunks, after one None that stands for the ``open`` frame."""

    max_event = 4 * MAX_REPLY  # Done holds the whole reply, escaped.

    def __init__(self, errors: ErrorReader) -> None:
        self._errors = errors
        self._out: list[Chunk | None] = []
        self._calls: list[Chunk] = []
        self._opened = False
        self._size = 0
        self.whole = self.ended = False

    def refusal(self, head: Head, body: bytes) -> ReasonixError:
        error = super().refusal(head, body)
        own = _OWN_ERRORS.get(error.code or "") if isinstance(error, APIError) else None
        return own(error.message) if own else error

    def feed(self, events: list[tuple[str, str]]) -> None:
        for name, data in events:
            if self.ended:
                return
            if name == "open" and not self._opened:
                self._opened = True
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
            raise value
        if value is None:
            return
        self._size += len(getattr(value, "text", None) or getattr(value, "fragment", ""))
        if not isinstance(value, _CHUNKS) or not self._opened or self._size > MAX_REPLY:
            raise ProtocolError(f"{self._errors.name} sent a frame out of place or over the limit")
        self.whole = self.ended = isinstance(value, Done)
        # Our link can be cut too, so calls wait for Done once more.
        (self._calls if self.whole or isinstance(value, ToolCall) else self._out).append(value)


class RemoteProvider(Provider):
    def __init__(self, model: str, endpoint: Endpoint, client: Client) -> None:
        self.name = endpoint.name
        self._model = model
        self._endpoint = endpoint
        self._client = client

    def open(self, request: Request, cancel: threading.Event) -> Iterator[Chunk]:
        body = dumps({"model": self._model, "request": request}).encode()
        idle = self._client.timeouts.idle
        headers = {HEARTBEAT_HEADER: f"{idle / 3:.3f}"} if idle else {}

        def prepare() -> tuple[Call, _Frames]:
            call, errors = self._endpoint.call("/stream", body, headers)
            return call, _Frames(errors)

        chunks: Any = self._client.open(prepare, cancel or threading.Event())
        next(chunks)
        return chunks  # type: ignore[no-any-return]

    def models(self) -> list[str]:
        return list_models(self._client, self._endpoint, WIRES["chat"].models)

    def close(self) -> None:
        self._client.close()
