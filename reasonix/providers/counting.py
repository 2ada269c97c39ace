"""Asking a server how many tokens a request has."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from ..errors import APIError, ConfigError, ProtocolError
from ..request import Request
from ..wires import counting, wire_named
from ..wires.body import Prepared, encode, prepare
from .documents import fetch

if TYPE_CHECKING:
    from .http import HTTPProvider


def count(provider: HTTPProvider, request: Request, cancel: threading.Event) -> int | None:
    """Return the server's count, or None if it has no route for that."""
    prepared = _countable(provider, request)
    wire, model = prepared.wire.name, provider.target.model
    asked = counting.request_for(wire, provider.service, model, prepared.body)
    if asked is None:
        return None
    try:
        answer = fetch(
            provider.client,
            provider.endpoint,
            asked.path,
            encode(asked.body),
            cancel=cancel,
            headers=prepared.headers,
        )
    except APIError as error:
        if counting.is_missing(error):
            return None
        raise
    answer.raise_for_error()
    tokens = answer.value.get(asked.field) if isinstance(answer.value, dict) else None
    if type(tokens) is not int or tokens < 0:
        raise ProtocolError(f"{provider.name} did not send a count of tokens")
    return tokens


def _countable(provider: HTTPProvider, request: Request) -> Prepared:
    """Chat completions cannot count, but two of its servers can on another wire."""
    prepared = provider.prepare(request)
    other = None
    if prepared.wire.name == "chat" and provider.catalog == "openai":
        other = wire_named("responses")
    elif provider.service == "llamacpp":
        other = wire_named("messages")
    if other is None:
        return prepared
    try:
        return prepare(other, request, provider.target)
    except ConfigError:  # That wire lacks one of the request's settings.
        return prepared
