"""Our own protocol, that of ``connect("broker/...")``. docs/broker-protocol.rst describes it."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import attrs

from ...chunks import Chunk, Done
from ...codec import dumps, loads
from ...errors import ReasonixError
from ...providers.facts import price_of, window_of
from ...providers.provider import Provider
from ...providers.remote import protocol
from ...request import Request
from ...results import Embeddings, Reply
from ..http.error import invalid
from .extra import check_request
from .route import CountRoute, EmbedRoute, Route, StreamRoute


class _Native(Route):
    def __init__(self, body: bytes, headers: Mapping[str, str]) -> None:
        super().__init__(body, headers)
        asked = loads(body)
        if not (isinstance(asked, dict) and isinstance(asked.get("model"), str)):
            raise invalid('the body must be reasonix.dumps({"model": name, ...})')
        self.model = asked["model"]
        self._asked: dict[str, Any] = asked

    def fit(self, provider: Provider, allowed_extra: Collection[str]) -> None:
        self._provider = provider

    def failure(self, error: ReasonixError) -> dict[str, Any]:
        return self._document(error)

    def _document(self, result: object) -> dict[str, Any]:
        return {"result": dumps(result), "reasonix": dumps(facts_of(self._provider))}


class _WithRequest(_Native):
    def __init__(self, body: bytes, headers: Mapping[str, str]) -> None:
        super().__init__(body, headers)
        request, needs = self._asked.get("request"), self._asked.get("needs", [])
        if not (isinstance(request, Request) and isinstance(needs, list)):
            raise invalid('the body must be reasonix.dumps({"model": name, "request": request})')
        for need in needs:
            if not (isinstance(need, str) and need in protocol.FEATURES):
                raise invalid(f"the broker does not know {need!r:.40}. Upgrade it.")
        self.request = request

    def fit(self, provider: Provider, allowed_extra: Collection[str]) -> None:
        super().fit(provider, allowed_extra)
        check_request(self.request, allowed_extra)


class NativeStream(_WithRequest, StreamRoute):
    # From the head on, the client leaves every retry to us.
    early_head = True

    def __init__(self, body: bytes, headers: Mapping[str, str]) -> None:
        super().__init__(body, headers)
        self.heartbeat_seconds = seconds_in(headers, protocol.HEARTBEAT)
        self._takes_images = protocol.REVISION in headers

    def opened(self) -> bytes:
        return _frame("open", facts_of(self._provider))

    def chunk(self, chunk: Chunk) -> bytes:
        return _frame("chunk", chunk)

    def done(self, reply: Reply) -> bytes:
        if reply.images and not self._takes_images:
            # The first release has no Reply.images, and its programs expect text in a reply.
            reply = attrs.evolve(reply, message=attrs.evolve(reply.message, content=reply.text))
        return _frame("chunk", Done(reply))

    def failed(self, error: ReasonixError) -> bytes:
        return _frame("error", error)


class NativeCount(_WithRequest, CountRoute):
    def answer(self, count: int) -> dict[str, Any]:
        return self._document(count)


class NativeEmbed(_Native, EmbedRoute):
    def __init__(self, body: bytes, headers: Mapping[str, str]) -> None:
        super().__init__(body, headers)
        texts = self._asked.get("texts")
        if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
            raise invalid("texts must be a list of strings")
        self.texts = texts
        self.dimensions, self.purpose = self._asked.get("dimensions"), self._asked.get("purpose")

    def answer(self, embeddings: Embeddings) -> dict[str, Any]:
        vectors = [protocol.pack(vector) for vector in embeddings.vectors]
        return self._document(attrs.evolve(embeddings, vectors=[])) | {"vectors": vectors}


def facts_of(provider: Provider) -> dict[str, Any]:
    return {"price": price_of(provider), "context_window": window_of(provider)}


def seconds_in(headers: Mapping[str, str], name: str) -> float:
    """Return the seconds that a header gives; without it, infinity."""
    try:
        seconds = float(headers.get(name, math.inf))
    except ValueError:
        seconds = math.nan
    if math.isnan(seconds):
        raise invalid(f"{name} must be a number of seconds")
    return seconds


def _frame(name: str, value: object) -> bytes:
    return f"event: {name}\ndata: {dumps(value)}\n\n".encode()
