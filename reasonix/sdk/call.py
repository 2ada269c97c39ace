"""What an SDK's request is: its API, its model, whose host it goes to, and at which price."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl

from .. import estimate
from ..catalog import lookup
from ..config import clouds, urls
from ..config.presets import PRESETS
from ..errors import ConfigError
from ..prices import Price, unknown_fee
from ..providers.endpoint import Redactor
from ..request import Request
from ..wires.decoder import WRONG_SHAPE
from ..wires.wire import Json
from . import answers

#: The APIs whose answers we read, by the end of a POST's path.
_APIS = {
    "/chat/completions": "chat",
    "/responses": "responses",
    "/messages": "messages",
    "/embeddings": "embeddings",
}
#: Vertex and Bedrock have the model in the path.
_MODEL_IN_PATH = re.compile(r"/models/([^/]+):\w+$|/model/(.+)/invoke[\w-]*$").search
_CLAUDE_ON_VERTEX = re.compile(r"/anthropic/models/(?!count-tokens)[^/]+:(streamR|r)awPredict$")
_REJOINS = re.compile(r"/responses/[^/]+$").search
#: The POSTs that generate nothing. Vendors keep adding routes, so a cap refuses all others.
_FREE = re.compile(
    r"/(moderations|count_tokens|input_tokens|count-tokens:rawPredict|cancel|oauth/token|files"
    r"|(uploads|conversations|assistants|skills)(/.+)?|chat/completions/[^/]+"
    r"|vector_stores(/[^/]+(/file.*)?)?|threads(/(?!runs)[^/]+(/messages.*)?)?)$"
).search
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:.+\r\n)*\r\n(.*)\r\n').search
_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|pass|sig|code", re.IGNORECASE).search
_IS_ENCODED = re.compile(r"data:[\w/+.-]+;base64,|[A-Za-z0-9+/]{1000}").match
_PROMPT_FIELDS = ("messages", "input", "system", "instructions")
_HOSTS = {
    urls.host_of(preset.url): name
    for name, preset in reversed(PRESETS.items())  # The first preset at a host names it.
    if preset.url.startswith("https:")
}


class SDKCall:
    """One request of an SDK. To a span it stands for the provider."""

    def __init__(self, httpx: Any, request: Any, prices: Mapping[str, Price]) -> None:
        self.httpx = httpx
        self.request = request
        self.path: str = request.url.path.rstrip("/")
        self._prices = prices
        self._content_type: str = request.headers.get("Content-Type", "").lower()
        #: The fields of a JSON body.
        self.fields: Json = {}
        if "json" in self._content_type:
            with contextlib.suppress(*WRONG_SHAPE):
                self.fields = {**json.loads(request.read())}
        in_path, model = _MODEL_IN_PATH(self.path), self.fields.get("model")
        self.model: str = model if isinstance(model, str) else ""
        if in_path and not self.model:
            self.model = in_path[1] or in_path[2]
        #: A value of `_APIS`, or None if we do not read the answer.
        self.api: str | None = None
        self.streams = self.fields.get("stream") is True
        #: Whether its usage is to be counted. A stream that is rejoined was, when it began.
        self.counts = False
        if request.method == "POST":
            self.api = self._posted_api()
            self.counts = self.api is not None
        elif _REJOINS(self.path) and request.url.params.get("stream") == "true":
            self.api, self.streams = "responses", True

    def _posted_api(self) -> str | None:
        if _CLAUDE_ON_VERTEX.search(self.path):
            return "messages"
        if re.search(r"/threads/[^/]+/messages$", self.path):  # Of OpenAI's assistants.
            return None
        return next((api for end, api in _APIS.items() if self.path.endswith(end)), None)

    @functools.cached_property
    def name(self) -> str:
        """``vendor/model``. At a host that we do not know, the vendor is the protocol's."""
        vendor = self._host_vendor or ("anthropic" if self.api == "messages" else "openai")
        return f"{vendor}/{self.model}" if self.model else vendor

    @property
    def read_timeout(self) -> float | None:
        """The seconds of silence that the SDK allows."""
        seconds: float | None = self.request.extensions.get("timeout", {}).get("read")
        return seconds

    def first_named(self, models: Collection[str]) -> str | None:
        """Return one of `models` that the request is for: in its JSON, its form or its batch."""
        named = [self.model]
        if self._content_type.startswith("multipart/"):
            named.append(self._model_in_form())
        with contextlib.suppress(*WRONG_SHAPE):
            named += [str(row["params"]["model"]) for row in self.fields.get("requests", ())]
        return next((name for name in named if name and name in models), None)

    def redactor(self) -> Redactor:
        """Return what takes this request's keys out of a text."""
        given = [*self.request.headers.multi_items(), *parse_qsl(self.request.url.query.decode())]
        return Redactor(value.rpartition(" ")[2] for name, value in given if _SECRET_NAME(name))

    @functools.cached_property
    def price(self) -> Price | None:
        """The user's, or else the catalog's at the vendor's own host."""
        vendor, own = self._host_vendor, self._prices.get(self.model)
        if own or vendor is None:
            return own
        url = f"https://{self.request.url.host}{self.path}"
        entry = lookup(clouds.price_list(vendor, url), self.model)
        return entry.price if entry else None

    def check_priced(self) -> None:
        """Raise if the request generates something whose cost we could not tell."""
        if not self.counts:
            free = self.request.method != "POST" or _FREE(self.path)
            what = None if free else f"POST {self.path!a:.200}"
        elif self.price is None:
            raise ConfigError(
                f"max_cost needs a price for every model, and {self.name} has none at this host. "
                f"Pass http_client(prices={{{self.model!r}: reasonix.Price(input, output)}})."
            )
        elif self.fields.get("background") and not self.streams:
            what = "a background response that is not streamed"
        else:
            what = unknown_fee(self.options, self.price)
        if what:
            raise ConfigError(
                f"max_cost cannot be held: the cost of {what} is unknown. "
                "Make that call outside the scope that has the cap."
            )

    @functools.cached_property
    def stand_in(self) -> Request:
        """A request of about as many tokens, for estimates."""
        prompt = [self.fields.get(name) for name in (*_PROMPT_FIELDS, "tools")]
        return Request("".join(_texts_in(prompt)) or ".")

    @functools.cached_property
    def options(self) -> Request:
        """A request with the fields that can bring a fee."""
        extra = {name: value for name, value in self.fields.items() if name not in _PROMPT_FIELDS}
        return Request(".", extra=extra)

    def as_request(self) -> Request | None:
        """Return the messages and main settings for a span, if they are of a kind that we read."""
        field = self.fields.get
        most = field("max_tokens") or field("max_completion_tokens") or field("max_output_tokens")
        try:
            messages: Any = field("messages") or field("input")
            return Request(messages, temperature=field("temperature"), max_tokens=most)
        except (ConfigError, *WRONG_SHAPE):
            return None

    @functools.cached_property
    def _host_vendor(self) -> str | None:
        url = self.request.url
        return _vendor_at(url.host) if url.scheme == "https" else None

    def _model_in_form(self) -> str:
        """Read the form up to its first file, since fields come first, and then put that back."""
        pieces, start = iter(self.request.stream), []
        for piece in pieces:
            start.append(piece)
            if b'; filename="' in piece:
                break
        request = self.request
        self.request = self.httpx.Request(
            request.method,
            request.url,
            headers=request.headers,
            stream=answers.stream(self.httpx, _Upload(itertools.chain(start, pieces))),
            extensions=request.extensions,
        )
        found = _FORM_MODEL(b"".join(start))
        return found[1].decode("utf-8", "replace") if found else ""


class _Upload:
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces

    def __iter__(self) -> Iterator[bytes]:
        return self._pieces

    def close(self) -> None: ...


@functools.lru_cache(maxsize=64)
def _vendor_at(host: str) -> str | None:
    own = (
        name for name in ("azure", "vertex", "bedrock") if clouds.is_own(name, f"https://{host}")
    )
    return _HOSTS.get(host) or next(own, None)


def _texts_in(value: object) -> Iterator[str]:
    """Yield the text in some JSON. An encoded file counts as an attachment, whatever its size."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, (list, dict)):
            waiting += item.values() if isinstance(item, dict) else item
        elif isinstance(item, str):
            tokens = estimate.TOKENS_PER_ATTACHMENT
            yield "." * tokens * estimate.CHARACTERS_PER_TOKEN if _IS_ENCODED(item) else item
        elif isinstance(item, int):  # The number of a token.
            yield "." * estimate.CHARACTERS_PER_TOKEN
