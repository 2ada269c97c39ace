"""What a message's `state` tells the wires, and what it tells those above them.

The state travels with the message: through a pool, a broker, a journal and `dumps`.
"""

from __future__ import annotations

from typing import Any

import attrs

from ..errors import ConfigError
from ..messages import Message

_DAMAGED = "a message's state is damaged. Leave it as reasonix made it, or set it None."


def layout_of(message: Message) -> list[dict[str, Any]]:
    """Return the order in which a turn came. See `Turn`."""
    layout = (message.state or {}).get("layout", [])
    if isinstance(layout, list) and all(
        isinstance(slot, dict)
        and isinstance(slot.get("with", {}), dict)
        and isinstance(slot.get("text", 0), int)
        for slot in layout
    ):
        return layout
    raise ConfigError(_DAMAGED)


def answer_of(message: Message) -> str:
    """Return a turn's text without the commentary that a model on Responses gives as it works."""
    text, pieces, start = message.text, [], 0
    for slot in layout_of(message):
        end = start + slot.get("text", 0)
        if slot.get("with", {}).get("phase") != "commentary":
            pieces.append(text[start:end])
        start = end
    return "".join(pieces) if start == len(text) else text


def summary_request(instructions: str) -> Message:
    """Return a last message that asks for a summary of all before it.

    A vendor whose signatures need its own summary is asked for that: see `is_signed_summary`.
    To any other it is a user message like the rest.
    """
    return Message("user", instructions, state={"summarize": True})


def is_summary_request(message: Message) -> bool:
    return bool((message.state or {}).get("summarize"))


def is_signed_summary(message: Message) -> bool:
    """Tell whether this answer to a `summary_request` must, as it is, replace what it sums up."""
    return bool((message.state or {}).get("summary"))


def with_cache_mark(message: Message, ttl: str | None = None, part: int | None = None) -> Message:
    """Return `message` with a mark: cache the prompt up to its end, or that of its `part`.

    Where a vendor caches only what is marked, a request's own marks replace the usual ones.
    """
    state = message.state or {}
    marks = [*cache_marks_of(message), {"part": part, "ttl": ttl}]
    return attrs.evolve(message, state={**state, "cache": marks})


def cache_marks_of(message: Message) -> list[dict[str, Any]]:
    marks = (message.state or {}).get("cache", [])
    if isinstance(marks, list) and all(isinstance(mark, dict) for mark in marks):
        return marks
    raise ConfigError(_DAMAGED)
