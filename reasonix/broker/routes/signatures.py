"""Carrying a turn's signatures through a client that knows nothing of them.

The one thing that every OpenAI client sends back is a tool call's id. So a turn's reasoning and
state ride in the id of its first call, and no replica has to remember anything. Clients store
those ids, so the form ``ID__rx1_BASE64URL(ZLIB(JSON))`` is a released format.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterable
from typing import Any

import attrs

from ...formats import jsontext
from ...messages import Message, calls_of
from .. import limits
from ..refusal import invalid

_MARK = "__rx1_"


def seal(call_id: str, message: Message) -> str:
    if message.state is None:
        return call_id
    packed = zlib.compress(json.dumps([message.reasoning, message.state]).encode())
    return call_id + _MARK + base64.urlsafe_b64encode(packed).decode().rstrip("=")


def unseal(messages: Iterable[Message]) -> list[Message]:
    """Return the messages with their own ids, and what those carried back in its place."""
    restored, room = [], limits.MAX_BODY
    for message in messages:
        changes: dict[str, Any] = {}
        cargo = next((c.id.partition(_MARK)[2] for c in calls_of(message) if _MARK in c.id), None)
        if cargo is not None:
            changes["reasoning"], changes["state"], size = _open(cargo, room)
            room -= size
        for name in ("tool_calls", "invalid_tool_calls"):
            changes[name] = [attrs.evolve(c, id=_own(c.id)) for c in getattr(message, name)]
        answers = message.tool_call_id and _own(message.tool_call_id)
        restored.append(attrs.evolve(message, tool_call_id=answers, **changes))
    return restored


def _own(call_id: str) -> str:
    return call_id.partition(_MARK)[0]


def _open(cargo: str, room: int) -> tuple[str, dict[str, Any], int]:
    try:
        text = zlib.decompressobj().decompress(base64.urlsafe_b64decode(cargo + "=="), max(1, room))
        limits.check_marks(text)
        reasoning, state = jsontext.parse(text, jsontext.MAX_DEPTH + 1)
        if isinstance(reasoning, str) and isinstance(state, dict):
            return reasoning, state, len(text)
    except (ValueError, TypeError, zlib.error):
        pass
    raise invalid("a tool call's id is damaged. Send ids back as they came, however long.")
