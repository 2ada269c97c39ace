"""The provider that ``connect("broker/...")`` returns."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from ... import observe
from ...checks import check_number
from ...chunks import Chunk
from ...codec import dumps, loads
from ...errors import ConfigError, ProtocolError, ReasonixError
from ...imports import importing
from ...prices import Price
from ...request import Request
from ...results import Embeddings, Usage
from ...transport.call import Call
from ...transport.cancel import LinkedEvent
from ...transport.client import Client
from ...transport.terms import without_terms
from ...wires import wire_named
from ..documents import fetch
from ..endpoint import Endpoint
from ..listing import list_models
from ..provider import Provider
from . import protocol
from .frames import Frames, lacks_route, own_error

if TYPE_CHECKING:
    from .rejoin import Rejoiner

#: Seconds that reading `price` or `context_window` waits for the broker, and then leaves it alone.
ASKING = 3.0
#: One request for embeddings has at most so many texts, and about so many characters.
MAX_TEXTS, MAX_CHARACTERS = 1024, 2 * 2**20
MAX_VECTORS_BODY = 128 * 2**20


class RemoteProvider(Provider):
    """A model at a broker. Its `price` and `context_window` are the broker's, unless given."""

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
        self._told: dict[str, Any] | None = None
        self._takes: frozenset[str] | None = None
        self._described = False
        self._asked_in_vain = 0.0  # When, as a Unix time: it may be pickled.
        self._reconnect = reconnect
        self._rejoiner: Rejoiner | None = None
        if reconnect is not None:
            check_number("reconnect", reconnect)
        if reconnect:
            with importing:
                from . import rejoin

            self._rejoiner = rejoin.Rejoiner(client, endpoint, reconnect)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_rejoiner"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of the first release has only these three.
        model, endpoint, client = state["_model"], state["_endpoint"], state["_client"]
        RemoteProvider.__init__(self, model, endpoint, client, reconnect=state.get("_reconnect"))
        vars(self).update(state)

    @property
    def price(self) -> Price | None:
        price: Price | None = self._fact("price")
        return price

    @price.setter
    def price(self, price: Price | None) -> None:
        self._given = {**self._given, "price": price}

    @property
    def known_price(self) -> Price | None:
        """The price, if it was given or has been told. This never asks."""
        price: Price | None = self._given["price"] or (self._told or {}).get("price")
        return price

    @property
    def context_window(self) -> int | None:
        window: int | None = self._fact("context_window")
        return window

    @context_window.setter
    def context_window(self, window: int | None) -> None:
        self._given = {**self._given, "context_window": window}

    def open(self, request: Request, cancel: threading.Event) -> Iterator[Chunk]:
        needs = protocol.needs(request)
        path = protocol.STRICT_STREAM if needs else protocol.STREAM
        body = self._body(request, needs)
        headers = {protocol.REVISION: "2", **observe.headers()}
        if idle := self._client.timeouts.idle:
            headers[protocol.HEARTBEAT] = f"{idle / 3:.3f}"

        def prepare() -> tuple[Call, Frames]:
            call, errors = self._endpoint.call(path, body, headers, cancel=cancel)
            return call, Frames(errors, self._hear)

        chunks: Any
        try:
            if self._rejoiner is None:
                chunks = self._client.open(prepare, cancel or threading.Event())
            else:
                chunks = self._rejoiner.stream(path, body, headers, cancel, self._hear)
            next(chunks)
        except ReasonixError as error:
            if needs and lacks_route(error):
                raise self._too_old(" and ".join(needs)) from None
            self._spare_asking(error.usage)
            raise
        return chunks  # type: ignore[no-any-return]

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
        if self._rejoiner is not None:
            self._rejoiner.close()

    def _count_tokens(self, request: Request, cancel: threading.Event) -> int | None:
        body = self._body(request, protocol.needs(request))
        try:
            count: int = self._ask(protocol.COUNT, body, int, cancel)[0]
        except ReasonixError as error:
            if lacks_route(error):
                return None
            raise
        return count

    def _embed(
        self, texts: list[str], dimensions: int | None, purpose: str | None, cancel: threading.Event
    ) -> Embeddings:
        asked = {"model": self._model, "dimensions": dimensions, "purpose": purpose}
        vectors: list[list[float]] = []
        usage = Usage()
        try:
            for some in _batches(texts):
                body = dumps({**asked, "texts": some}).encode()
                made, answer = self._ask(protocol.EMBED, body, Embeddings, cancel)
                usage += made.usage
                vectors += self._vectors(answer)
        except ReasonixError as error:
            if lacks_route(error):
                raise self._too_old("embeddings") from None
            if usage != Usage():
                error.usage = usage + (error.usage or Usage())
            self._spare_asking(error.usage)
            raise
        return Embeddings(vectors, usage, made.model)

    def _learn(self, cancel: threading.Event) -> None:
        if self._told is None and None in self._given.values():
            self._describe(without_terms(cancel))

    def _fact(self, name: str) -> Any:
        if self._given[name] is not None:
            return self._given[name]
        if self._told is None:
            self._try_to_describe()
        return (self._told or {}).get(name)

    def _describe(self, cancel: threading.Event) -> None:
        path, answer = f"/models/{quote(self._model, safe='')}", None
        try:
            for _ in range(self._client.retry.attempts):
                # A head that is cut between two lines reads as a whole one, with an empty body.
                answer = fetch(self._client, self._endpoint, path, cancel=cancel).value
                if answer is not None:
                    break
        except ReasonixError as error:
            if not lacks_route(error):
                raise own_error(error) from None
            answer = {}
        if not isinstance(answer, dict):
            raise self._no_broker()
        takes = answer.get("takes")
        self._takes = frozenset(map(str, takes)) if isinstance(takes, list) else None
        self._hear(answer.get("reasonix"))
        self._described = True

    def _try_to_describe(self) -> None:
        if not 0 <= time.time() - self._asked_in_vain < ASKING:
            try:
                self._describe(LinkedEvent(threading.Event(), ASKING))
            except ReasonixError as error:
                observe.log.info("%s: cannot ask about it (%s)", self.name, observe.summary(error))
                self._asked_in_vain = time.time()

    def _spare_asking(self, usage: Usage | None) -> None:
        """Our `price` is about to be read for this usage, and a cancelled caller must not wait."""
        if usage is not None:
            self._asked_in_vain = time.time()

    def _hear(self, facts: object) -> None:
        """Note what the broker says of the model. The first release says nothing."""
        told: Any = None
        with contextlib.suppress(ProtocolError):
            told = loads(facts) if isinstance(facts, str) else None
        pairs = told.items() if isinstance(told, dict) else ()
        kinds = {"price": Price, "context_window": int}
        self._told = {name: fact for name, fact in pairs if type(fact) is kinds.get(name)}

    def _body(self, request: Request, needs: list[str]) -> bytes:
        asked: dict[str, Any] = {"model": self._model, "request": request}
        if needs:
            asked["needs"] = needs
        return dumps(asked).encode()

    def _ask(
        self, path: str, body: bytes, kind: type, cancel: threading.Event
    ) -> tuple[Any, dict[str, Any]]:
        """Return the answer's result, and the whole answer. Raise a result that is an error."""
        try:
            answer = fetch(
                self._client,
                self._endpoint,
                path,
                body,
                cancel=cancel,
                headers=observe.headers(),
                limit=MAX_VECTORS_BODY,
            ).value
        except ReasonixError as error:
            raise own_error(error) from error.__cause__
        text = answer.get("result") if isinstance(answer, dict) else None
        result = loads(text) if isinstance(text, str) else None
        if not isinstance(result, (kind, ReasonixError)):
            raise self._no_broker()
        self._hear(answer.get("reasonix"))
        if isinstance(result, ReasonixError):
            raise result
        return result, answer

    def _vectors(self, answer: dict[str, Any]) -> list[list[float]]:
        try:
            return [protocol.unpack(text) for text in answer["vectors"]]
        except (KeyError, TypeError, ValueError):
            raise ProtocolError(f"{self.name} sent vectors that cannot be read") from None

    def _no_broker(self) -> ProtocolError:
        return ProtocolError(f"{self.name} did not send a broker's answer. Check the base URL.")

    def _too_old(self, feature: str) -> ConfigError:
        return ConfigError(
            f"the broker behind {self.name} is too old for {feature}. "
            "Its operator must upgrade reasonix."
        )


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
