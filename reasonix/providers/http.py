"""A vendor over HTTP: one wire joined to the transport."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator
from urllib.parse import quote

import attrs

from ..chunks import Chunk
from ..errors import APIError, ConfigError, ReasonixError, Unfinished
from ..messages import Message
from ..request import Request
from ..results import Reply
from ..transport.call import Call, Head
from ..transport.client import Client
from ..wires import WIRES
from ..wires.decoder import WRONG_SHAPE, TurnDecoder
from ..wires.turn import Turn
from ..wires.wire import Target
from .endpoint import Endpoint
from .listing import list_models
from .provider import Provider
from .reading import Reading

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class _Answer(TurnDecoder, Reading):
    """A wire's decoder, as the transport wants it."""

    def begin(self, head: Head) -> None:
        self.turn.request_id = head.request_id

    def annotate(self, error: ReasonixError) -> None:
        turn = self.turn
        error.usage = turn.usage
        if isinstance(error, Unfinished):
            error.partial = Reply(
                Message("assistant"), None, turn.usage, turn.model, turn.request_id
            )


class HTTPProvider(Provider):
    def __init__(self, wire: str, target: Target, endpoint: Endpoint, client: Client) -> None:
        self.name = endpoint.name
        self._wire = wire
        self._target = target  # Replaced when a refusal teaches us a quirk.
        self._endpoint = endpoint
        self._client = client

    def open(self, request: Request, cancel: threading.Event) -> Iterator[Chunk]:
        target = known = self._target
        while True:
            try:
                chunks = self._send(request, target, cancel or threading.Event())
            except APIError as error:
                quirks = WIRES[self._wire].amend(error, target.quirks)
                if error.status not in (400, 422) or quirks == target.quirks:
                    raise
            else:
                if target is not known:  # Only now: a refusal may merely have quoted the field.
                    self._target = target
                return chunks
            target = attrs.evolve(target, quirks=quirks)

    def models(self) -> list[str]:
        return list_models(self._client, self._endpoint, WIRES[self._wire].models)

    def close(self) -> None:
        self._client.close()

    def _send(self, request: Request, target: Target, cancel: threading.Event) -> Iterator[Chunk]:
        wire, body = WIRES[self._wire], self._body(request, target)
        path = wire.path.format(model=quote(target.model.removeprefix("models/"), safe=""))

        def prepare() -> tuple[Call, _Answer]:
            call, refusals = self._endpoint.call(path, body)
            return call, _Answer(wire.events(Turn(target.vendor)), refusals)

        return self._client.open(prepare, cancel)

    def _body(self, request: Request, target: Target) -> bytes:
        try:
            return _encode(WIRES[self._wire].body(request, target)).encode()
        except ConfigError:
            raise
        except WRONG_SHAPE as error:
            why = str(error)
        raise ConfigError(f"a schema, extra or message of this request is not valid JSON: {why}")
