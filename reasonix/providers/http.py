"""A vendor over HTTP: one wire joined to the transport."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator

import attrs

from .. import imports
from ..catalog import ModelInfo, lookup
from ..chunks import Chunk
from ..context import CallContext
from ..errors import APIError, ConfigError, ReasonixError, Unfinished
from ..messages import Message, is_prefill
from ..prices import Price
from ..request import Request
from ..results import Embeddings, Reply
from ..transport.call import Call, Head, Sink
from ..transport.client import Client
from ..wires.body import Prepared, encode, prepare, wire_for
from ..wires.decoder import TurnDecoder
from ..wires.wire import Json, Target, Wire, wire_named
from .endpoint import BaseDecoder, Endpoint
from .provider import Provider

#: A refusal with one of these may reveal a quirk. Local servers report a template's as a 500.
_QUIRK_STATUSES = (400, 404, 422, 500)


class _StreamDecoder(TurnDecoder, BaseDecoder):
    """Adds to a wire's decoder what the transport needs of a `transport.call.Decoder`."""

    def begin(self, head: Head) -> None:
        self.turn.request_id = self.turn.request_id or head.request_id

    def annotate(self, error: ReasonixError) -> None:
        turn = self.turn
        error.usage = turn.priced_usage()
        if isinstance(error, Unfinished):
            error.partial = Reply(
                Message("assistant"), None, error.usage, turn.model, turn.request_id
            )


class HTTPProvider(Provider):
    """A model behind a vendor's HTTP API.

    `service` is the name of the vendor's preset. `catalog` is the same at the vendor's own host,
    where its list of prices holds, and None elsewhere.
    """

    _may_delegate = False

    def __init__(
        self,
        wire: Wire,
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
        self.wire = wire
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

    @property
    def input_limit(self) -> int | None:  # type: ignore[override]
        entry = None if self._context_window else self._entry()
        return entry.input_limit if entry else None

    def prepare(self, request: Request) -> Prepared:
        """Return what `open` would send, or raise `ConfigError`."""
        return prepare(self.wire, request, self.target)

    def open(self, request: Request, cancel: threading.Event) -> Iterator[Chunk]:
        return self._open_to(None, request, CallContext.of(cancel))

    def _open_to(
        self, sink: Sink | None, request: Request, context: CallContext
    ) -> Iterator[Chunk]:
        target = known = self.target
        while True:
            try:
                chunks = self._send(request, target, context, sink)
            except APIError as error:
                quirks = wire_for(self.wire, request, target).amend(error, target.quirks)
                if error.status not in _QUIRK_STATUSES or quirks == target.quirks:
                    raise
            else:
                if target is not known:  # Only now: a refusal may merely have quoted the field.
                    self.target = target
                return chunks
            target = target._replace(quirks=quirks)

    def takes(self, request: Request) -> frozenset[str]:
        """Return the hints that would reach the model, and the words of `Wire.takes`."""
        target = self.target
        wire = wire_for(self.wire, request, target)
        return frozenset([*wire.takes(target), *wire.hints_for(request, target)])

    def models(self) -> list[str]:
        if self.wire.models is None:
            raise ConfigError(f"{self.target.vendor} cannot list models. Its website does.")
        with imports.for_a_call(self.name):
            from .documents import list_models

        return list_models(self.client, self.endpoint, self.wire.models)

    def close(self) -> None:
        self.client.close()

    def _address(self) -> str | None:
        # On this machine, and on Azure, each server has its own models under names of its choice.
        at_home = self.catalog is not None and self.endpoint.base_url.startswith("https:")
        return None if at_home and self.service != "azure" else self.endpoint.address

    def _vendor(self) -> str:
        return self.target.vendor

    def _check_request(self, request: Request) -> None:
        self.prepare(request)

    def _count_tokens(self, request: Request, context: CallContext) -> int | None:
        with imports.for_a_call(self.name):
            from .documents import count_tokens

        prepared, model = self._prepare_to_count(request), self.target.model
        return count_tokens(self.client, self.endpoint, prepared, self.service, model, context)

    def _prepare_to_count(self, request: Request) -> Prepared:
        """Chat completions cannot count tokens, but two of its servers can on another wire."""
        prepared = self.prepare(request)
        if prepared.wire.name == "chat" and self.catalog == "openai":
            other = "responses"
        elif self.service == "llamacpp":
            other = "messages"
        else:
            return prepared
        try:
            return prepare(wire_named(other), request, self.target)
        except ConfigError:  # That wire lacks one of the request's settings.
            return prepared

    def _embed(
        self, texts: list[str], dimensions: int | None, purpose: str | None, context: CallContext
    ) -> Embeddings:
        with imports.for_a_call(self.name):
            from . import embedding

        def count(text: str, stop: CallContext) -> int | None:
            return self._count_tokens(Request([Message("user", text)]), stop)

        client, endpoint, model, guard = self.client, self.endpoint, self.target.model, None
        if not embedding.refuses_long_texts(self.service, at_home=self.catalog is not None):
            if self.catalog == "gemini" and not self.context_window:
                self.context_window = embedding.gemini_window(client, endpoint, model, context)
            counter = count if self.service == "gemini" else None
            guard = embedding.LengthGuard(self.name, self.context_window, counter)
            guard.check_all(texts)
        ask = embedding.ask_for(texts, model, dimensions, purpose)
        return embedding.BatchSender(client, endpoint, self.service, ask, guard, context).run()

    def _entry(self) -> ModelInfo | None:
        return lookup(self.catalog, self.target.model) if self.catalog else None

    def _send(
        self, request: Request, target: Target, cancel: CallContext, sink: Sink | None
    ) -> Iterator[Chunk]:
        prepared = prepare(self.wire, request, target)
        wire, path, fields, headers = prepared.wire, prepared.path, prepared.body, prepared.headers
        body = encode(fields)
        endpoint, price = self._endpoint_for(request, target, headers), self.price

        if wire.name == "responses" and fields.get("background"):
            from .background import Background

            response = Background(
                self.client, endpoint, prepared.new_turn(price), _StreamDecoder, cancel
            )
            return response.open(path, body, headers)

        def attempt() -> tuple[Call, _StreamDecoder]:
            how: Json = {"framing": wire.framing} if wire.framing else {}
            call, errors = endpoint.call(path, body, headers, cancel=cancel, **how)
            turn = prepared.new_turn(price)
            turn.provider = self.name
            return call, _StreamDecoder(wire.events(turn), errors)

        return self.client.open(attempt, cancel, sink)

    def _endpoint_for(self, request: Request, target: Target, headers: dict[str, str]) -> Endpoint:
        endpoint, version = self.endpoint, target.quirks.prefill_version
        if version and is_prefill(request.messages[-1]):
            root = re.sub(rf"/(v1|{version})$", "", endpoint.base_url)
            endpoint = attrs.evolve(endpoint, base_url=f"{root}/{version}")
        # A wire's headers are lists, and the user's own of that name would replace them.
        for name, own in self.endpoint.headers.items():
            if name.lower() in headers:
                joined = {**endpoint.headers, name: f"{own},{headers[name.lower()]}"}
                endpoint = attrs.evolve(endpoint, headers=joined)
        return endpoint
