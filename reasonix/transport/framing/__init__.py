"""Framings: the ways in which a body is cut into events."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

MAX_EVENT = 16 * 2**20

#: The name and the data. JSON that came outside any event has the name BARE.
Event = tuple[str, str]
BARE = ""


class NotAnAnswer(Exception):
    """The body is something else, or over a limit. The exchange adds whose body it is."""


class Framer(Protocol):
    """Cuts one body. Either method may raise `NotAnAnswer`."""

    def feed(self, data: bytes) -> list[Event]:
        """Return the events that `data` completes."""

    def close(self) -> list[Event]:
        """Return what the body left unterminated. It may be half an event: never trust it."""


#: Makes a framer, given the most bytes that one event may have.
Framing = Callable[[int], Framer]
