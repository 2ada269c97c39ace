"""One turn, assembled. Every wire goes through here, so none can break the first promise.

- A `ToolCall` is made only by `close`, and `close` runs only while the end mark stands.
- Any output withdraws the end mark.

The *layout* records the order of a turn and the vendor's own fields for each piece, so that it can
go back as it came. Its slots are ``{"text": length}``, ``{"call": id}`` and ``{}`` for an opaque
item, each with those fields under ``"with"``. It is stored in `Message.state`, a released format.
"""

from __future__ import annotations

import io
import json
import os
from collections.abc import Callable
from typing import Any

from .. import results
from ..chunks import Chunk, Done, Reasoning, Text, ToolCallDelta, ToolCallStart
from ..formats import jsontext
from ..messages import InvalidToolCall, Message, ToolCall
from ..results import Reply, Usage
from .arguments import Arguments

MAX_REPLY = 64 * 2**20

_CUT_SHORT = ("length", "content_filter")
_SLOT_COST = 1024  # So that a flood of empty calls or items meets the limit too.


class OverLimit(Exception):
    """The reply is larger than MAX_REPLY."""


class _Prose:
    """Text that arrives in pieces. JSON may split an escaped surrogate pair between two."""

    def __init__(self) -> None:
        self.buffer = io.StringIO(newline="")
        self._half = ""

    def add(self, piece: str) -> str:
        """Add a piece, and return as much of it as is whole characters."""
        if not piece.isascii() or self._half:
            piece, self._half = self._half + piece, ""
            if "\ud800" <= piece[-1] <= "\udbff":
                piece, self._half = piece[:-1], piece[-1]
            piece = piece.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        self.buffer.write(piece)
        return piece


class PendingCall:
    """A call that is still arriving. `id` is the server's until the call is announced."""

    def __init__(self, slot: dict[str, Any]) -> None:
        self.id = ""
        self.name = ""
        self.arguments = Arguments()
        self.announced = False
        self.server_id = ""
        #: The server says that it did not finish this call.
        self.unfinished = False
        self.slot = slot


class Turn:
    def __init__(self, vendor: str) -> None:
        self.out: list[Chunk] = []
        self.whole = False
        self.ended = False
        self.usage: Usage | None = None
        self.model: str | None = None
        self.request_id: str | None = None
        #: Opaque fields of the message as a whole.
        self.state: dict[str, Any] = {}
        self._vendor = vendor
        self._reason: str | None = None
        self._text, self._reasoning = _Prose(), _Prose()
        self._calls: list[PendingCall] = []
        self._ids: set[str] = set()
        self._layout: list[dict[str, Any]] = []
        self._text_slot: dict[str, Any] | None = None
        self._size = 0

    def text(self, piece: str) -> None:
        if piece:
            self.withdraw()
            if piece := self._text.add(piece):
                (self._text_slot or self.begin_text())["text"] += len(piece)
                self.charge(len(piece))
                self.out.append(Text(piece))

    def reasoning(self, piece: str) -> None:
        if piece:
            self.withdraw()
            if piece := self._reasoning.add(piece):
                self.charge(len(piece))
                self.out.append(Reasoning(piece))

    def begin_text(self, **fields: Any) -> dict[str, Any]:
        """Start a new block of text, which has the vendor's `fields`."""
        self._text_slot = slot = self._slot(fields, text=0)
        return slot

    def keep(self, item: dict[str, Any]) -> None:
        """Keep an opaque item, to be sent back. Charge for whatever you add to it later."""
        self._slot(item)

    def begin_call(self, call_id: str | None, name: str | None, **fields: Any) -> PendingCall:
        call = PendingCall(self._slot(fields, call=""))
        call.id, call.name = string(call_id), string(name)
        self.charge(len(call.id) + len(call.name))
        self._calls.append(call)
        self.withdraw()
        return call

    def announce(self, call: PendingCall) -> None:
        """Settle a call's id and name, and tell the consumer."""
        if not call.announced:
            call.announced, call.server_id = True, call.id
            if not call.id or call.id in self._ids:
                call.id = f"call_{os.urandom(12).hex()}"
            self._ids.add(call.id)
            call.slot["call"] = call.id
            self.out.append(ToolCallStart(call.id, call.name))
            if early := call.arguments.raw:
                self.out.append(ToolCallDelta(call.id, early))

    def announce_all(self) -> None:
        for call in self._calls:
            self.announce(call)

    def arguments(self, call: PendingCall, fragment: Any) -> None:
        """Add to a call's arguments. Some servers send the object in place of its text."""
        if fragment is None or fragment == "":
            return
        text = fragment if isinstance(fragment, str) else json.dumps(fragment)
        if call.name:
            self.announce(call)
        if call.arguments.add(text):
            self.charge(len(text))
            self.withdraw()
            if call.announced:
                self.out.append(ToolCallDelta(call.id, text))

    def count(
        self, prompt: Any, output: Any, *, total: Any, cached: Any, written: Any, reasoning: Any
    ) -> None:
        """Set the usage. Some servers leave reasoning out of `output`, which `total` reveals."""
        prompt, total = number(prompt), number(total)
        counts = (
            max(number(output), total - prompt if prompt else 0),
            *map(number, (cached, written, reasoning)),
        )
        known = results.counts(self.usage or Usage())  # A later report may have zeros for these.
        self.usage = Usage(*(new or old for new, old in zip((prompt, *counts), known)))

    def mark(self, reason: str) -> None:
        """Note the end mark: the server says why it stopped."""
        if not (self.whole and self._reason in _CUT_SHORT):  # A blander repeat hides no cut.
            self._reason = reason
        self.whole = True

    def has_output(self) -> bool:
        return bool(self._calls or self._text.buffer.tell() or self._reasoning.buffer.tell())

    def withdraw(self) -> None:
        self.whole = False
        if self._reason not in _CUT_SHORT:
            self._reason = None

    def charge(self, size: int) -> None:
        self._size += size
        if self._size > MAX_REPLY:
            raise OverLimit

    def close(self, flush: Callable[[], None]) -> None:
        """Add the calls and `Done`. `flush` hands over text that the wire held back."""
        reason = self._reason
        flush()
        self.announce_all()
        calls, invalid = self._judge_calls(reason)
        if reason in (None, "stop", "tool_calls"):
            reason = "tool_calls" if self._calls else "stop"
        reasoning = self._reasoning.buffer.getvalue()
        message = Message(
            "assistant",
            self._text.buffer.getvalue(),
            reasoning=reasoning,
            tool_calls=calls,
            invalid_tool_calls=invalid,
            state=self._state(bool(reasoning)),
        )
        self.out += [*calls, Done(Reply(message, reason, self.usage, self.model, self.request_id))]

    def _judge_calls(self, reason: str | None) -> tuple[list[ToolCall], list[InvalidToolCall]]:
        calls, invalid, seen = [], [], set()
        for call in self._calls:
            arguments = call.arguments.parse(finished=reason in ("stop", "tool_calls"))
            # Some servers open each call with "{}", so before a cut that proves nothing.
            placeholder = arguments == {} and reason == "length" and call is self._calls[-1]
            doubtful = placeholder or call.unfinished or reason == "content_filter"
            identity = (call.server_id or call.id, call.name, json.dumps(arguments))
            if arguments is None or doubtful or not call.name:
                invalid.append(InvalidToolCall(call.id, call.name, call.arguments.raw))
            elif identity not in seen:  # Else the server has restated it.
                seen.add(identity)
                calls.append(ToolCall(call.id, call.name, arguments))
        return calls, invalid

    def _slot(self, fields: dict[str, Any], **slot: Any) -> dict[str, Any]:
        self.charge(_SLOT_COST + (len(json.dumps(fields)) if fields else 0))
        self._text_slot = None
        self._layout.append({**slot, "with": fields})
        return self._layout[-1]

    def _state(self, reasoned: bool) -> dict[str, Any] | None:
        state = dict(self.state)
        if any(slot["with"] for slot in self._layout):
            state["layout"] = self._layout
        if not (state or reasoned):
            return None
        # Parsing it again proves that the codec can store it: no NaN, no deep nesting.
        checked: dict[str, Any] = jsontext.parse(json.dumps({"vendor": self._vendor, **state}))
        return checked


def string(value: Any) -> str:
    """Return a server's id or name as text. Some send a number, or null."""
    if isinstance(value, (dict, list)):
        raise TypeError("expected a string")
    return "" if value is None else str(value)


def number(value: Any) -> int:
    """Return a server's token count, or 0 for anything that cannot be one."""
    return int(value) if type(value) in (int, float) and 0 <= value < 2**40 else 0
