"""A request that goes to a provider of ours, through the door for the SDK's protocol.

Only the door sees the request's headers, and it takes no key from them.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Collection, Generator, Iterator
from typing import Any

from ..chunks import Chunk, Done
from ..context import CallContext
from ..doors import DOORS
from ..doors.intake import SAFE_EXTRA, NotAllowedError
from ..doors.route import CountRoute, EmbedRoute, HTTPError, Route, StreamRoute
from ..errors import CancelledError, ConfigError, ProtocolError, ReasonixError
from ..providers.http import HTTPProvider
from ..providers.provider import Provider
from . import answers
from .call import SDKCall

#: What a broker's operator may forbid. Here the caller owns the provider.
_POWERS = {
    "search", "tools", "file_id", "anthropic-beta", "mcp_servers", "container", "thread",
    "resumption", "compaction", "inference_geo", "context_management", "previous_response_id",
    "conversation", "prompt", "background", "moderation",
}  # fmt: skip
#: The answer to these has parts that no door can write.
_NO_WAY_BACK = {"audio", "modalities", "functions", "function_call"}
#: One vendor's tiers and storage mean nothing to another, which may refuse them.
_VENDORS_OWN = {
    "store", "service_tier", "prediction", "prompt_cache_retention", "prompt_cache_options",
    "web_search_options",
}  # fmt: skip


def answer(call: SDKCall, name: str, provider: Provider, scoped: CallContext) -> Any:
    """Return the response to `call`, which is for the model `name`."""
    door = next((door for end, door in DOORS.items() if call.path.endswith(end)), None)
    if door is None or call.fields.get("model") != name:
        raise ConfigError(
            f"{name!r} is routed to {provider.name}, which serves only {', '.join(DOORS)}; "
            f"not {call.path!a:.200}"
        )
    context = scoped.child(timeout=call.read_timeout)
    try:
        route = _read(door, call, provider)
        if isinstance(route, StreamRoute) and route.streams:
            chunks = provider.stream(route.request, cancel=context)
            body = answers.stream(call.httpx, _Events(call, route, chunks, context, scoped))
            headers = {"Content-Type": "text/event-stream", **route.response_headers}
            return call.httpx.Response(200, headers=headers, stream=body)
        whole = _whole_answer(route, provider, context)
        return answers.document(call.httpx, whole, route.response_headers)
    except HTTPError as error:
        told = error
    except ReasonixError as error:
        _raise_if_timed_out(error, call, context, scoped)
        told = answers.as_http_error(error)
    return answers.refusal(call.httpx, told, door.error_body(told))


def _read(door: type[Route], call: SDKCall, provider: Provider) -> Route:
    try:
        route = door(call.request.read(), call.request.headers)
        route.fit(provider, _allowed(call, provider))
    except NotAllowedError as error:
        raise ConfigError(f"{error.what} cannot be passed on to {provider.name}") from None
    except ProtocolError as error:  # The request is at fault, not the provider.
        raise ConfigError(str(error)) from None
    return route


def _allowed(call: SDKCall, provider: Provider) -> Collection[str]:
    """Return the fields that may be passed on. A model of the SDK's own protocol gets any."""
    members = provider._serving_providers()
    same = all(isinstance(each, HTTPProvider) and each.wire.name == call.api for each in members)
    own = same and {each._vendor() for each in members} == {call.name.partition("/")[0]}
    unknown = call.fields.keys() - _NO_WAY_BACK - (set() if own else _VENDORS_OWN)
    return SAFE_EXTRA | _POWERS | (unknown if same else set())


def _whole_answer(route: Route, provider: Provider, context: CallContext) -> dict[str, Any]:
    if isinstance(route, EmbedRoute):
        texts, dimensions, purpose = route.texts, route.dimensions, route.purpose
        return route.answer(
            provider.embed(texts, dimensions=dimensions, purpose=purpose, cancel=context)
        )
    if isinstance(route, CountRoute):
        return route.answer(provider.count_tokens(route.request, cancel=context))
    assert isinstance(route, StreamRoute)
    return route.answer(provider.complete(route.request, cancel=context))


def _raise_if_timed_out(
    error: ReasonixError, call: SDKCall, context: CallContext, scoped: CallContext
) -> None:
    """Raise what httpx would, if it was the SDK's timeout that stopped the provider."""
    late = time.monotonic() >= context.deadline
    if isinstance(error, CancelledError) and late and not scoped.is_set():
        raise call.httpx.ReadTimeout(f"{call.model} was silent for too long") from None


class _Events:
    """The `answers.ResponseBody` of a routed stream."""

    def __init__(
        self,
        call: SDKCall,
        route: StreamRoute,
        chunks: Generator[Chunk, None, None],
        context: CallContext,
        scoped: CallContext,
    ) -> None:
        self._call = call
        self._route = route
        self._chunks = chunks
        self._context = context
        self._scoped = scoped
        self._pid = os.getpid()
        self._whole = False
        self._running = threading.Lock()  # Held while `_chunks` runs, or is being closed.
        context.move_deadline(math.inf)

    def __iter__(self) -> Iterator[bytes]:
        route = self._route
        try:
            yield route.opened()
            while not isinstance(chunk := self._next(), Done):
                if data := route.chunk(chunk):
                    yield data
        except ReasonixError as error:
            _raise_if_timed_out(error, self._call, self._context, self._scoped)
            stopped = isinstance(error, CancelledError)
            yield (
                answers.error_event(answers.as_http_error(error))
                if stopped
                else route.failed(error)
            )
        else:
            self._whole = True
            yield route.done(chunk.reply)
        finally:
            self.close()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        if not self._whole:
            self._context.set()
        if self._running.acquire(blocking=False):  # Else the reader will meet the cancel.
            try:
                self._chunks.close()
            finally:
                self._running.release()

    def _next(self) -> Chunk:
        """Return the next chunk. The SDK's timeout bounds this wait, not the caller's own work."""
        if (seconds := self._call.read_timeout) is not None:
            self._context.move_deadline(time.monotonic() + seconds)
        with self._running:
            chunk = next(self._chunks, None)
        if chunk is None:
            raise CancelledError(f"the stream of {self._call.model} was closed")
        self._context.move_deadline(math.inf)
        return chunk
