"""Our own protocol, that of ``connect("broker/...")``. docs/broker-protocol.rst describes it."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import attrs

from ..chunks import Chunk, Done
from ..codec import dumps, loads
from ..doors.intake import check_request
from ..doors.route import CountRoute, EmbedRoute, Route, StreamRoute, invalid, user_in
from ..errors import ReasonixError, paid_vectors
from ..providers.provider import Provider
from ..providers.remote import protocol
from ..request import Request
from ..results import Embeddings, Reply


class _Native(Route):
    """What our routes share: the check of the revision, a dumped body, and a dumped answer."""

    def __init__(self, body: bytes, headers: Mapping[str, str]) -> None:
        super().__init__(body, headers)
        check_revision(headers)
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
        request = self._asked.get("request")
        if not isinstance(request, Request):
            raise invalid('the body must be reasonix.dumps({"model": name, "request": request})')
        self.request = request
        self.user = user_in(request.extra or {})

    def fit(self, provider: Provider, allowed_extra: Collection[str]) -> None:
        super().fit(provider, allowed_extra)
        check_request(self.request, provider, allowed_extra)


class NativeStream(_WithRequest, StreamRoute):
    # From the head on, the client leaves every retry to us.
    early_head = True

    def __init__(self, body: bytes, headers: Mapping[str, str]) -> None:
        super().__init__(body, headers)
        self.heartbeat_seconds = seconds_in(headers, protocol.HEARTBEAT)

    def opened(self) -> bytes:
        return _frame("open", facts_of(self._provider))

    def chunk(self, chunk: Chunk) -> bytes:
        return _frame("chunk", chunk)

    def done(self, reply: Reply) -> bytes:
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

    def failure(self, error: ReasonixError) -> dict[str, Any]:
        """Send the vectors that were paid for too, so that the client does not ask again."""
        paid = paid_vectors(error)
        vectors = [protocol.pack(paid[text]) if text in paid else None for text in self.texts]
        return self._document(error) | {"vectors": vectors}


def facts_of(provider: Provider) -> dict[str, Any]:
    """Return what every answer tells a client: our revision, and the model's price and limits."""
    return {
        "revision": protocol.CURRENT_REVISION,
        "price": provider.price,
        "context_window": provider.context_window,
        "input_limit": provider.input_limit,
    }


def check_revision(headers: Mapping[str, str]) -> None:
    """Refuse a client that speaks another revision. One written by hand need not name any."""
    is_reasonix = headers.get("User-Agent", "").startswith("reasonix/")
    said = headers.get(protocol.REVISION)
    if said is None:
        if is_reasonix:
            raise invalid("the client is older than the broker. Upgrade reasonix on the client")
    elif not re.fullmatch("[0-9]{1,9}", said):
        raise invalid(f"{protocol.REVISION} must be a whole number")
    elif advice := protocol.revision_mismatch(int(said), protocol.CURRENT_REVISION):
        raise invalid(advice)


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
