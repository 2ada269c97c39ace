"""What a server needs of a protocol: the base classes of routes, and their errors.

For each request, the server

1. makes the route, which parses the body;
2. looks `model` up, and lets the route `fit` its request to that provider;
3. calls the provider, as the route's base class says: for a turn, embeddings or a count;
4. sends what the route makes of the result.

Steps 1 and 2 may raise `HTTPError`. A `ConfigError`, `ProtocolError` or `intake.NotAllowedError`
there is a 400. Messages do not say who serves: a broker does, and so does `http_client`.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Collection, Mapping
from typing import Any

from ..chunks import Chunk
from ..errors import (
    APIError,
    AuthError,
    ConfigError,
    ConnectError,
    ContextOverflowError,
    DeadlineError,
    RateLimitError,
    ReasonixError,
)
from ..providers.provider import Provider
from ..request import Request
from ..results import Embeddings, Reply

#: The code of a broker that lacks room for a request. Another try, or replica, may have some.
BUSY = "broker_busy"


class HTTPError(Exception):
    """An answer whose status is not 200. `Route.error_body` gives it a protocol's shape."""

    def __init__(self, status: int, code: str, message: str, retry_after: float | None = None):
        super().__init__(message)
        self.status = status
        self.code = code
        #: The code for the operator's log, which may say more than clients are told.
        self.reason = code
        self.headers = {} if retry_after is None else {"Retry-After": str(math.ceil(retry_after))}

    @property
    def body(self) -> dict[str, Any]:
        """The error in OpenAI's shape, which is also ours."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


def invalid(message: object) -> HTTPError:
    """Return the 400 for a request that is malformed."""
    return HTTPError(400, "invalid_request", str(message)[:1000])


def user_in(asked: Mapping[str, Any]) -> object:
    """Return the end user that a body names, in the field of any protocol."""
    metadata = asked.get("metadata")
    in_metadata = metadata.get("user_id") if isinstance(metadata, dict) else None
    return asked.get("safety_identifier") or asked.get("user") or in_metadata


class Route(abc.ABC):
    """One request in one protocol. The names in the request's `headers` ignore letter case."""

    #: The model's name at the server.
    model: str
    #: The end user that the body names, unchecked.
    user: object = None

    def __init__(self, body: bytes, headers: Mapping[str, str]) -> None:
        #: Sent with the answer, whether that is a stream, a document or an error.
        self.response_headers: dict[str, str] = {}

    @classmethod
    def error_body(cls, error: HTTPError) -> dict[str, Any]:
        """Return the JSON of an error, which may come before the route is made."""
        return error.body

    def fit(self, provider: Provider, allowed_extra: Collection[str]) -> None:  # noqa: B027
        """Refuse or leave out what the operator forbids, or `provider` cannot take."""

    def failure(self, error: ReasonixError) -> dict[str, Any]:
        """Answer a failure before anything was sent: raise `HTTPError`, or return a 200's JSON."""
        raise http_error(error)


class StreamRoute(Route):
    """Asks for a turn. With `streams` the client gets events, and else one `answer`.

    The response's headers wait for its first bytes, so an earlier failure keeps its HTTP status.
    """

    request: Request
    streams = True
    #: Sent after `heartbeat_seconds` of silence, or the server's interval if that is shorter.
    #: It may come before the bytes of `opened`.
    heartbeat = b": heartbeat\n\n"
    heartbeat_seconds = math.inf
    #: The client's own timeouts, in seconds: until `opened`, and between two writes after it.
    #: Heartbeats would keep them from firing, so a server that sends any must enforce them.
    open_timeout = read_timeout = math.inf
    #: Send the response's headers as soon as the request is admitted.
    early_head = False
    #: Set by `done`, if the protocol could not carry the reply and the client got this instead.
    undelivered: HTTPError | None = None

    @abc.abstractmethod
    def opened(self) -> bytes:
        """Return the first events, now that the vendor has accepted the request."""

    @abc.abstractmethod
    def chunk(self, chunk: Chunk) -> bytes:
        """Return the events for any chunk but `Done`; often none."""

    @abc.abstractmethod
    def done(self, reply: Reply) -> bytes:
        """Return the last events of a whole turn."""

    @abc.abstractmethod
    def failed(self, error: ReasonixError) -> bytes:
        """Return the last events of a stream that has begun, even if only with a heartbeat."""

    def answer(self, reply: Reply) -> dict[str, Any]:
        """Return the JSON for a client that does not stream. No other method sees the turn."""
        raise NotImplementedError


class EmbedRoute(Route):
    """Asks for the embeddings of `texts`."""

    texts: list[str]
    dimensions: int | None = None
    purpose: str | None = None

    @abc.abstractmethod
    def answer(self, embeddings: Embeddings) -> dict[str, Any]: ...


class CountRoute(Route):
    """Asks how many tokens a request has."""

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
