"""What a protocol gives the broker. A route sees no socket: it takes values and returns bytes.

For each request, the handler

1. checks the token that `Route.secret` finds;
2. makes the route, which parses the body;
3. looks `model` up, and lets the route `fit` its request to that provider;
4. admits the request, and does the work that the route's base class stands for.

Steps 2 and 3 may raise `HTTPError`. A `ConfigError` or `ProtocolError` there is a 400.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Collection, Mapping
from typing import Any

from ...chunks import Chunk
from ...errors import (
    APIError,
    AuthError,
    ConfigError,
    ConnectError,
    ContextOverflowError,
    DeadlineError,
    RateLimitError,
    ReasonixError,
)
from ...providers.provider import Provider
from ...request import Request
from ...results import Embeddings, Reply
from ..http.error import BUSY, HTTPError


class Route(abc.ABC):
    """One request in one protocol. The names in the request's `headers` ignore letter case."""

    #: The model's name at the broker.
    model: str

    def __init__(self, body: bytes, headers: Mapping[str, str]) -> None:
        #: Sent with the answer, whether that is a stream, a document or an error.
        self.response_headers: dict[str, str] = {}

    @classmethod
    def secret(cls, headers: Mapping[str, str]) -> str:
        """Return the token that the client sent, or an empty string."""
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and bearer.strip():
            return bearer.strip()
        return headers.get("X-Api-Key", "")

    @classmethod
    def error_body(cls, error: HTTPError) -> dict[str, Any]:
        """Return the JSON of an error, which may come before the route is made."""
        return error.body

    def fit(self, provider: Provider, allowed_extra: Collection[str]) -> None:  # noqa: B027
        """Refuse or leave out what the operator forbids, or `provider` cannot take."""

    def failure(self, error: ReasonixError) -> dict[str, Any]:
        """Raise the `HTTPError` for a failure before our head, or return a 200's JSON."""
        raise http_error(error)


class StreamRoute(Route):
    """Asks for a turn. With `streams` the client gets events, and else one `answer`.

    The head waits for the first bytes, so a failure before those keeps its HTTP status.
    """

    request: Request
    streams = True
    #: Sent after `heartbeat_seconds` of silence, or the broker's interval if that is shorter.
    #: It may come before the bytes of `opened`.
    heartbeat = b": heartbeat\n\n"
    heartbeat_seconds = math.inf
    #: Send the head as soon as the request is admitted.
    early_head = False

    @abc.abstractmethod
    def opened(self) -> bytes:
        """The vendor's head is in."""

    @abc.abstractmethod
    def chunk(self, chunk: Chunk) -> bytes:
        """Return the events for any chunk but `Done`; often none."""

    @abc.abstractmethod
    def done(self, reply: Reply) -> bytes:
        """Return the last events of a whole turn."""

    @abc.abstractmethod
    def failed(self, error: ReasonixError) -> bytes:
        """Return the last events of a stream whose head is out. `opened` may not have come."""

    def answer(self, reply: Reply) -> dict[str, Any]:
        """Return the JSON for a client that does not stream. No other method sees the turn."""
        raise NotImplementedError


class EmbedRoute(Route):
    """Asks for embeddings, which are admitted and charged as a turn is."""

    texts: list[str]
    dimensions: int | None = None
    purpose: str | None = None

    @abc.abstractmethod
    def answer(self, embeddings: Embeddings) -> dict[str, Any]: ...


class CountRoute(Route):
    """Asks how many tokens a request has. That takes no slot, and costs nothing."""

    request: Request

    @abc.abstractmethod
    def answer(self, count: int) -> dict[str, Any]: ...


def http_error(error: ReasonixError) -> HTTPError:
    """Return what a client of another protocol is told of a provider's failure."""
    status, code, wait = 502, "upstream_error", None
    if isinstance(error, AuthError):  # A 401 would blame the client's token.
        code = "upstream_auth_error"
    elif isinstance(error, ContextOverflowError):
        status, code = 400, "context_length_exceeded"
    elif isinstance(error, APIError):
        code, wait = error.code or code, error.retry_after
        if isinstance(error, RateLimitError):
            status = 429
        elif error.status is not None and 400 <= error.status < 600:
            status = error.status
    elif isinstance(error, ConfigError):
        status, code = 400, "invalid_request"
    elif isinstance(error, DeadlineError):
        status = 504
    told = HTTPError(status, code, str(error), wait)
    # The provider has used up its tries, and an SDK that added its own would multiply them.
    if isinstance(error, (APIError, ConnectError, DeadlineError)) and code != BUSY:
        told.headers["X-Should-Retry"] = "false"
    return told
