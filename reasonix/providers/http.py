"""A vendor over HTTP: one wire joined to the transport."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

import attrs

from ..catalog import lookup
from ..chunks import Chunk
from ..errors import APIError, ConfigError, ReasonixError, Unfinished
from ..messages import Message
from ..prices import Price
from ..request import Request
from ..results import Embeddings, Reply
from ..transport.call import Call, Head
from ..transport.client import Client
from ..wires import WIRES
from ..wires.body import body_of
from ..wires.decoder import WRONG_SHAPE, TurnDecoder
from ..wires.turn import Turn
from ..wires.wire import Json, Target, Wire
from .endpoint import Endpoint
from .listing import list_models
from .provider import Provider
from .reading import Reading

if TYPE_CHECKING:
    from ..catalog.entries import Entry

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


class Prepared(NamedTuple):
    """One request, as it goes out. `wire` is the one that it takes, and that reads its answer."""

    wire: Wire
    path: str
    body: Json
    headers: dict[str, str]


class HTTPProvider(Provider):
    """`service` is the preset's name. `catalog` is the same, but only at the vendor's own host."""

    def __init__(
        self,
        wire: Wire | str,
        target: Target,
        endpoint: Endpoint,
        client: Client,
        *,
        service: str | None = None,
        catalog: str | None = None,
        price: Price | None = None,
        context_window: int | None = None,
    ) -> None:
        self.name = endpoint.name
        self.wire = WIRES[wire] if isinstance(wire, str) else wire
        self.target = target  # Replaced when a refusal teaches us a quirk.
        self.endpoint = endpoint
        self.client = client
        self.service = service or target.vendor
        self.catalog = catalog
        self._price = price
        self._context_window = context_window

    @property
    def price(self) -> Price | None:
        entry = None if self._price else self._entry()
        return entry.price if entry else self._price

    @price.setter
    def price(self, price: Price | None) -> None:
        self._price = price

    @property
    def context_window(self) -> int | None:
        entry = None if self._context_window else self._entry()
        return entry.context_window if entry else self._context_window

    @context_window.setter
    def context_window(self, tokens: int | None) -> None:
        self._context_window = tokens

    def prepare(self, request: Request) -> Prepared:
        """Return what `open` would send, or raise `ConfigError`."""
        return self._prepare(request, self.target)

    def open(self, request: Request, cancel: threading.Event) -> Iterator[Chunk]:
        target = known = self.target
        while True:
            try:
                chunks = self._send(request, target, cancel or threading.Event())
            except APIError as error:
                quirks = self.wire.amend(error, target.quirks)
                if error.status not in (400, 422) or quirks == target.quirks:
                    raise
            else:
                if target is not known:  # Only now: a refusal may merely have quoted the field.
                    self.target = target
                return chunks
            target = attrs.evolve(target, quirks=quirks)

    def ignores(self, request: Request) -> list[str]:
        """Return the hints in the request's `extra` that this model cannot take."""
        return []

    def models(self) -> list[str]:
        if self.wire.models is None:
            return super().models()
        return list_models(self.client, self.endpoint, self.wire.models)

    def close(self) -> None:
        self.client.close()

    def _count_tokens(self, request: Request, cancel: threading.Event) -> int | None:
        from .counting import count

        return count(self, request, cancel)

    def _embed(
        self, texts: list[str], dimensions: int | None, purpose: str | None, cancel: threading.Event
    ) -> Embeddings:
        from .embedding import embed

        return embed(self, texts, dimensions, purpose, cancel)

    def _entry(self) -> Entry | None:
        return lookup(self.catalog, self.target.model) if self.catalog else None

    def _prepare(self, request: Request, target: Target) -> Prepared:
        wire = self.wire
        path = wire.path.format(model=quote(target.model.removeprefix("models/"), safe="@"))
        with _as_config_error():
            return Prepared(wire, path, body_of(wire, request, target), {})

    def _send(self, request: Request, target: Target, cancel: threading.Event) -> Iterator[Chunk]:
        wire, path, fields, headers = self._prepare(request, target)
        body = encode(fields)
        how = {"framing": wire.framing} if wire.framing else {}

        def prepare() -> tuple[Call, _Answer]:
            call, errors = self.endpoint.call(path, body, headers, cancel=cancel, **how)
            return call, _Answer(wire.events(Turn(target.vendor)), errors)

        return self.client.open(prepare, cancel)


def encode(body: Json) -> bytes:
    """Return a body's bytes, or raise `ConfigError`."""
    with _as_config_error():
        return _encode(body).encode()


@contextlib.contextmanager
def _as_config_error() -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except WRONG_SHAPE as error:
        raise ConfigError(
            f"a schema, extra or message of this request is not valid JSON: {error}"
        ) from None
