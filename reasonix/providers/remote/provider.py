"""The provider that ``connect("broker/...")`` returns."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from ... import observe
from ...checks import check_number
from ...chunks import Chunk
from ...codec import dumps, loads
from ...context import CallContext
from ...errors import (
    APIError,
    ConfigError,
    ProtocolError,
    ReasonixError,
    add_paid_vectors,
    was_sent,
)
from ...imports import importing
from ...prices import Price
from ...request import Request
from ...results import Embeddings, Usage
from ...transport.call import Call, Sink
from ...transport.client import Client
from ...wires.wire import wire_named
from ..documents import fetch, list_models
from ..embedding import estimated_usage
from ..endpoint import Endpoint
from ..provider import Provider
from . import protocol
from .protocol import FrameDecoder, translate_refusal

if TYPE_CHECKING:
    from .reconnect import Reconnector

#: Reading `price` or `context_window` waits so many seconds for the broker. After a failure, the
#: broker is not asked again for as long.
DESCRIBE_TIMEOUT = 3.0
#: One request for embeddings has at most so many texts, and about so many characters.
MAX_TEXTS, MAX_CHARACTERS = 1024, 2 * 2**20
MAX_VECTORS_BODY = 128 * 2**20


class RemoteProvider(Provider):
    """A model at a broker. Its `price` and `context_window` are the broker's, unless given."""

    _may_delegate = False

    def __init__(
        self,
        model: str,
        endpoint: Endpoint,
        client: Client,
        *,
        price: Price | None = None,
        context_window: int | None = None,
        reconnect: float | None = None,
    ) -> None:
        self.name = endpoint.name
        self._model = model
        self._endpoint = endpoint
        self._client = client
        self._given: dict[str, Any] = {"price": price, "context_window": context_window}
        #: What the broker reports of the model, with every answer. None before the first.
        self._reported: dict[str, Any] | None = None
        self._takes: frozenset[str] | None = None
        self._described = False
        self._failed_at = 0.0  # A Unix time, since it may be pickled.
        self._reconnector: Reconnector | None = None
        if reconnect is not None:
            check_number("reconnect", reconnect)
        if reconnect:
            with importing:
                from . import reconnect as reconnecting

            self._reconnector = reconnecting.Reconnector(client, endpoint, reconnect)

    @property
    def price(self) -> Price | None:
        price: Price | None = self._model_info("price")
        return price

    @price.setter
    def price(self, price: Price | None) -> None:
        self._given = {**self._given, "price": price}

    @property
    def context_window(self) -> int | None:
        window: int | None = self._model_info("context_window")
        return window

    @context_window.setter
    def context_window(self, window: int | None) -> None:
        self._given = {**self._given, "context_window": window}

    @property
    def input_limit(self) -> int | None:  # type: ignore[override]
        if self._given["context_window"] is not None:  # The caller's own figure is the limit.
            return None
        limit: int | None = self._model_info("input_limit")
        return limit

    def open(self, request: Request, cancel: threading.Event) -> Iterator[Chunk]:
        return self._open_to(None, request, CallContext.of(cancel))

    def takes(self, request: Request) -> frozenset[str] | None:
        """Return the hints that would reach the model, or None if the broker does not say."""
        if not self._described:
            self._try_to_describe()
        return self._takes

    def models(self) -> list[str]:
        read = wire_named("chat").models
        assert read is not None
        return list_models(self._client, self._endpoint, read)

    def close(self) -> None:
        self._client.close()
        if self._reconnector is not None:
            self._reconnector.client.close()

    def _open_to(
        self, sink: Sink | None, request: Request, context: CallContext
    ) -> Iterator[Chunk]:
        body, headers = self._body(request=request), _headers()
        if idle := self._client.timeouts.idle:
            headers[protocol.HEARTBEAT] = f"{idle / 3:.3f}"

        def prepare() -> tuple[Call, FrameDecoder]:
            call, errors = self._endpoint.call(protocol.STREAM, body, headers, cancel=context)
            return call, FrameDecoder(errors, self._store_model_info)

        chunks: Any
        if self._reconnector is None:
            chunks = self._client.open(prepare, context, sink)
        else:
            chunks = self._reconnector.stream(body, headers, context, self._store_model_info)
        next(chunks)
        return chunks  # type: ignore[no-any-return]

    def _address(self) -> str:
        return self._endpoint.address

    def _vendor(self) -> str:
        return ""  # Only the answers tell which vendor is behind the broker.

    def _known_price(self) -> Price | None:
        price: Price | None = self._given["price"] or (self._reported or {}).get("price")
        return price

    def _learn(self, cancel: threading.Event) -> None:
        if self._reported is None and None in self._given.values():
            self._describe(CallContext.of(cancel).child(retry_policy=None))

    def _count_tokens(self, request: Request, context: CallContext) -> int:
        count, _ = self._post(protocol.COUNT, self._body(request=request), int, context)
        if isinstance(count, ReasonixError):
            raise count
        return int(count)

    def _embed(
        self, texts: list[str], dimensions: int | None, purpose: str | None, context: CallContext
    ) -> Embeddings:
        vectors: list[list[float] | None] = []
        batch: list[str] = []
        usage = Usage()
        try:
            if self._reported is None:  # An older broker would do the work before we saw its age.
                self._describe(context)
            for batch in _batches(texts):
                body = self._body(texts=batch, dimensions=dimensions, purpose=purpose)
                made, answer = self._post(protocol.EMBED, body, Embeddings, context)
                vectors += self._vectors(answer, len(batch))
                if isinstance(made, ReasonixError):
                    raise made
                usage += made.usage
        except BaseException as error:
            add_paid_vectors(error, ((text, v) for text, v in zip(texts, vectors) if v is not None))
            if isinstance(error, ReasonixError):
                usage += estimated_usage(batch) if batch and was_sent(error) else Usage()
                if usage != Usage():
                    error.usage = usage + (error.usage or Usage())
            raise
        return Embeddings([each for each in vectors if each is not None], usage, made.model)

    def _model_info(self, name: str) -> Any:
        if self._given.get(name) is not None:
            return self._given[name]
        if self._reported is None:
            self._try_to_describe()
        return (self._reported or {}).get(name)

    def _describe(self, context: CallContext) -> None:
        """Ask the broker for the model's price, its window and the hints that it takes."""
        path, answer = f"/models/{quote(self._model, safe='')}", None
        ask = functools.partial(self._fetch, path, None, context)
        if self._reconnector is not None:
            ask = functools.partial(self._reconnector.ask, ask, context)
        # A head that is cut between two lines reads as a whole one, with an empty body.
        for _ in range(self._client.retry.attempts):
            if (answer := ask()) is not None:
                break
        if not (isinstance(answer, dict) and "reasonix" in answer):
            raise self._not_a_broker()
        self._store_model_info(answer["reasonix"])
        takes = answer.get("takes")
        self._takes = frozenset(map(str, takes)) if isinstance(takes, list) else None
        self._described = True

    def _try_to_describe(self) -> None:
        if not 0 <= time.time() - self._failed_at < DESCRIBE_TIMEOUT:
            try:
                self._describe(CallContext(timeout=DESCRIBE_TIMEOUT))
            except ReasonixError as error:
                observe.log.info("%s: cannot ask about it (%s)", self.name, observe.summary(error))
                self._failed_at = time.time()

    def _store_model_info(self, dumped: object) -> None:
        """Keep what the broker says of the model, or raise if it speaks another revision."""
        info: Any = None
        with contextlib.suppress(ProtocolError):
            info = loads(dumped) if isinstance(dumped, str) else None
        pairs = info.items() if isinstance(info, dict) else ()
        kinds = {"revision": int, "price": Price, "context_window": int, "input_limit": int}
        reported: dict[str, Any] = {
            name: value for name, value in pairs if type(value) is kinds.get(name)
        }
        if "revision" not in reported:
            raise self._too_old()
        if advice := protocol.revision_mismatch(protocol.CURRENT_REVISION, reported["revision"]):
            raise ConfigError(f"{self.name}: {advice}.")
        self._reported = reported

    def _body(self, **fields: object) -> bytes:
        return dumps({"model": self._model, **fields}).encode()

    def _fetch(self, path: str, body: bytes | None, context: CallContext) -> Any:
        try:
            return fetch(
                self._client,
                self._endpoint,
                path,
                body,
                cancel=context,
                headers=_headers(),
                limit=MAX_VECTORS_BODY,
            ).value
        except ReasonixError as error:
            if isinstance(error, APIError) and error.code == "unknown_route":
                raise self._too_old() from None
            raise translate_refusal(error) from error.__cause__

    def _post(
        self, path: str, body: bytes, kind: type, context: CallContext
    ) -> tuple[Any, dict[str, Any]]:
        """Return the result, which is a `kind` or the provider's error, and the whole answer."""
        answer = self._fetch(path, body, context)
        text = answer.get("result") if isinstance(answer, dict) else None
        result = loads(text) if isinstance(text, str) else None
        if not isinstance(result, (kind, ReasonixError)):
            raise self._not_a_broker()
        self._store_model_info(answer.get("reasonix"))
        return result, answer

    def _vectors(self, answer: dict[str, Any], count: int) -> list[list[float] | None]:
        """Return a vector for each of `count` texts; None for those that a failure left undone."""
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if len(packed := answer["vectors"]) == count:
                return [None if text is None else protocol.unpack(text) for text in packed]
        raise ProtocolError(f"{self.name} sent vectors that cannot be read")

    def _not_a_broker(self) -> ProtocolError:
        return ProtocolError(f"{self.name} did not send a broker's answer. Check the base URL.")

    def _too_old(self) -> ConfigError:
        return ConfigError(
            f"{self.name}: the broker is older than this client. Upgrade reasonix on the broker."
        )


def _headers() -> dict[str, str]:
    return {protocol.REVISION: str(protocol.CURRENT_REVISION), **observe.headers()}


def _batches(texts: list[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        if batch and (len(batch) == MAX_TEXTS or size + len(text) > MAX_CHARACTERS):
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text)
    yield batch
