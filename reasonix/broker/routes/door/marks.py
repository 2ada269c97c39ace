"""The cache marks that OpenAI's two protocols have on a message's parts."""

from __future__ import annotations

from typing import Any

from ....formats.openai_dicts import field
from ....messages import Message
from ....wires.state import BREAKPOINT, CONTROL, with_cache_mark
from ....wires.wire import Json
from .intake import Intake

#: On one message. Each mark copies the message, and no vendor takes as many.
MAX_MARKS = 16


def marked(message: Message, given: Json, parts: Any, intake: Intake) -> Message:
    """Return `message` with the marks that were `given` on it as a whole, or on its `parts`."""
    listed = [part for part in parts if part] if isinstance(parts, list) else []
    kept = [part for part in listed if not isinstance(part, dict) or part.get("text") != ""]
    places: list[tuple[int | None, Any]] = [*enumerate(kept), (None, given)]
    marks = [
        (index, kind, field(mark, "ttl", str, "") or None)
        for index, holder in places
        for kind in (CONTROL, BREAKPOINT)
        if isinstance(holder, dict) and (mark := field(holder, kind, dict, {}))
    ]
    for _, kind, _ in marks[:-MAX_MARKS]:
        intake.ignore(kind)
    for index, kind, ttl in marks[-MAX_MARKS:]:
        message = with_cache_mark(message, ttl, index, kind)
    return message
