"""The cache marks that OpenAI's two protocols have on a message's parts."""

from __future__ import annotations

from typing import Any

from ....formats.openai_dicts import field
from ....messages import Message
from ....wires.state import BREAKPOINT, CONTROL, with_cache_mark
from ....wires.wire import Json


def marked(message: Message, given: Json, parts: Any) -> Message:
    """Return `message` with the marks that were `given` on it as a whole, or on its `parts`."""
    listed = [part for part in parts if part] if isinstance(parts, list) else []
    kept = [part for part in listed if not isinstance(part, dict) or part.get("text") != ""]
    places: list[tuple[int | None, Any]] = [*enumerate(kept), (None, given)]
    for index, holder in places:
        for name in (CONTROL, BREAKPOINT) if isinstance(holder, dict) else ():
            if mark := field(holder, name, dict, {}):
                ttl = field(mark, "ttl", str, "") or None
                message = with_cache_mark(message, ttl, index, name)
    return message
