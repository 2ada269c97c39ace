"""Vendors' protocols: requests to bodies, events to chunks. No socket, thread or clock."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ..imports import importing

if TYPE_CHECKING:
    from .wire import Wire

_PACKAGES = {"chat": "chat", "responses": "responses", "messages": "anthropic", "gemini": "gemini"}


def wire_named(name: str) -> Wire:
    """Import a wire. Most programs speak one, and should not wait for the others."""
    with importing:
        wire: Wire = importlib.import_module(f".{_PACKAGES[name]}", __name__).WIRE
    return wire
