"""The events of a Messages stream."""

from __future__ import annotations

from typing import Any

from ...formats import jsontext
from ..decoder import Failure
from ..turn import PendingCall, Turn, number, string
from ..wire import Events, Json

_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
_FAILURES = ("schema_enforcement_failed", "error")
_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)


class MessagesEvents(Events):
    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        # By index, because blocks may overlap.
        self._calls: dict[Any, PendingCall] = {}
        self._kept: dict[Any, tuple[Json, dict[str, list[str]]]] = {}
        self._inputs: dict[PendingCall, Any] = {}
        self._usage: dict[str, int] = {}

    def read(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            if delta.get("type") == "text_delta":
                self.turn.text(delta["text"])
            else:
                self._read_delta(event.get("index"), delta)
        elif kind == "content_block_start":
            self._start(event.get("index"), event["content_block"])
        elif kind == "content_block_stop":
            self._stop(event.get("index"))
        elif kind == "message_start":
            if self.turn.has_output():  # A gateway has started over: the two must not merge.
                raise Failure.aborted("restart")
            self._read_message(event["message"])
        elif kind == "message_delta":
            self._read_message({**(event.get("delta") or {}), "usage": event.get("usage")})
        elif kind == "message_stop":
            self.turn.end(whole=True)
        elif kind == "message":
            self._read_message(event)
            self.turn.end(whole=True)
        elif kind == "error":
            raise Failure(event)

    def flush(self) -> None:
        for index in [*self._kept, *self._calls]:
            self._stop(index)

    def _read_message(self, message: Json) -> None:
        turn = self.turn
        turn.model = turn.model or string(message.get("model")) or None
        for index, block in enumerate(message.get("content") or ()):
            self._start(index, block)
            self._stop(index)
        if usage := message.get("usage"):
            self._count(usage)
        reason = string(message.get("stop_reason"))
        if reason in _FAILURES:
            raise Failure.aborted(reason)
        if reason:
            turn.mark(_REASONS.get(reason, "other"))

    def _start(self, index: Any, block: Json) -> None:
        turn, kind = self.turn, block.get("type")
        self._stop(index)
        self._calls.pop(index, None)
        if kind == "text":
            turn.begin_text()
            turn.text(block.get("text") or "")
        elif kind == "tool_use":
            call = self._calls[index] = turn.begin_call(block.get("id"), block.get("name"))
            self._inputs[call] = block.get("input")
            turn.announce(call)
        else:  # Thinking, or the work of a server-side tool: all of it must go back.
            turn.keep(block)
            turn.reasoning(block.get("thinking") or "")
            self._kept[index] = block, {}

    def _read_delta(self, index: Any, delta: Json) -> None:
        if index in self._calls:
            self.turn.arguments(self._calls[index], delta.get("partial_json"))
            return
        self.turn.reasoning(delta.get("thinking") or "")
        if delta.get("partial_json") and index not in self._kept:
            raise ValueError("arguments for no block")
        if index in self._kept:
            for name, piece in delta.items():
                if name != "type" and isinstance(piece, str):
                    self.turn.charge(len(piece) + len(name))
                    self._kept[index][1].setdefault(name, []).append(piece)

    def _stop(self, index: Any) -> None:
        call = self._calls.get(index)  # It stays known: a late delta must not be lost.
        given = self._inputs.pop(call, None) if call else None
        if call and given and not len(call.arguments):  # It came whole, with the block's start.
            self.turn.arguments(call, given)
        block, pieces = self._kept.pop(index, ({}, {}))
        for name, texts in pieces.items():
            if name == "partial_json":
                block["input"] = jsontext.parse_object("".join(texts)) or {}
            else:
                block[name] = (block.get(name) or "") + "".join(texts)

    def _count(self, usage: Json) -> None:
        """Each event restates totals, and leaves out or nulls those that did not change."""
        thinking = (usage.get("output_tokens_details") or {}).get("thinking_tokens")
        for name, count in [*((name, usage.get(name)) for name in _COUNTS), ("thinking", thinking)]:
            if count or (
                count == 0 and name == "input_tokens" and any(map(usage.get, _COUNTS[2:]))
            ):
                self._usage[name] = number(count)
        fresh, output, cached, written = (self._usage.get(name, 0) for name in _COUNTS)
        self.turn.count(
            fresh + cached + written,
            output,
            total=0,
            cached=cached,
            written=written,
            reasoning=self._usage.get("thinking"),
        )
