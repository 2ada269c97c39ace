"""Vendors' protocols: requests to bodies, events to chunks. No socket, thread or clock."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from ..imports import importing

if TYPE_CHECKING:
    from .wire import Wire

#: Pickles hold these names.
_PLACES = {
    "chat": "chat.WIRE",
    "responses": "responses.WIRE",
    "messages": "anthropic.WIRE",
    "gemini": "gemini.WIRE",
    "bedrock": "bedrock.WIRE",
    "vertex-claude": "vertex.CLAUDE",
    "vertex-gemini": "gemini.ON_VERTEX",
    "embeddings-only": "embeddings.NO_CHAT",
}


def wire_named(name: str, framing: Callable[[int], Any] | None = None) -> Wire:
    """Import a wire. Most programs speak one, and should not wait for the others."""
    module, _, constant = _PLACES[name].partition(".")
    with importing:
        wire: Wire = getattr(importlib.import_module(f".{module}", __name__), constant)
    return attrs.evolve(wire, framing=framing) if framing else wire
