"""The events of a Messages stream."""

from __future__ import annotations

import json
from typing import Any

from ...formats import jsontext
from ...results import Citation
from ..calls import PendingCall
from ..decoder import Failure
from ..turn import Turn
from ..values import optional, string
from ..wire import Events, Json
from .usage import Meter

_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
_FAILURES = ("schema_enforcement_failed", "server_timeout", "error")
_PAUSES = ("pause_turn", "compaction")


class MessagesEvents(Events):
    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        # By index, because blocks may overlap.
        self._calls: dict[Any, PendingCall] = {}
        self._kept: dict[Any, tuple[Json, dict[str, list[str]]]] = {}
        self._inputs: dict[PendingCall, Any] = {}
        # A text block's slot, and where it starts in the text.
        self._texts: dict[Any, tuple[Json, int]] = {}
        self._cited: list[tuple[Json, int, Json]] = []
        self._summary: Json = {}
        self._meter = Meter(turn)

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
        for slot, start, fields in self._cited:
            self.turn.cite(_citation(fields, start, start + slot["text"]))
            slot["with"].setdefault("citations", []).append(fields)

    def _read_message(self, message: Json) -> None:
        turn = self.turn
        turn.model = turn.model or string(message.get("model")) or None
        for index, block in enumerate(message.get("content") or ()):
            self._start(index, block)
            self._stop(index)
        if usage := message.get("usage"):
            self._meter.read(usage)
        if reason := string(message.get("stop_reason")):
            self._finish(reason)

    def _start(self, index: Any, block: Json) -> None:
        turn, kind = self.turn, block.get("type")
        self._stop(index)
        self._calls.pop(index, None)
        if kind == "text":
            self._texts[index] = turn.begin_text(), turn.length
            for citation in block.get("citations") or ():
                self._cite(index, citation)
            turn.text(block.get("text") or "")
        elif kind == "tool_use":
            call = self._calls[index] = turn.begin_call(block.get("id"), block.get("name"))
            self._inputs[call] = block.get("input")
            turn.announce(call)
        else:  # Thinking, or the work of a server-side tool: all of it must go back.
            turn.keep(block)
            turn.reasoning(block.get("thinking") or "")
            self._kept[index] = block, {}
            if kind == "fallback":
                self._hand_over(block)
            elif kind == "compaction":
                self._summary = block

    def _read_delta(self, index: Any, delta: Json) -> None:
        if delta.get("type") == "citations_delta":
            self._cite(index, delta["citation"])
            return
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

    def _cite(self, index: Any, citation: Json) -> None:
        slot, start = self._texts.get(index) or (self.turn.begin_text(), self.turn.length)
        self._texts[index] = slot, start
        self.turn.charge(len(json.dumps(citation)))
        self._cited.append((slot, start, citation))

    def _hand_over(self, block: Json) -> None:
        """Another model goes on from the text. The calls of the one that declined must not run."""
        self.turn.drop_calls()
        self._calls.clear()
        self.turn.model = string((block.get("to") or {}).get("model")) or self.turn.model

    def _finish(self, reason: str) -> None:
        turn = self.turn
        if reason in _FAILURES:
            raise Failure.aborted(reason)
        summary = self._summary if reason == "compaction" and not turn.has_answer else {}
        if summary:
            for index in list(self._kept):
                self._stop(index)
        if summary.get("signature"):  # It was asked for, so it is the answer.
            turn.text(summary.get("content") or "")
            turn.state["summary"] = True
            turn.mark("stop")
        elif "summary" not in turn.state:
            turn.mark(_REASONS.get(reason, "other"), paused=reason in _PAUSES)


def _citation(fields: Json, start: int, end: int) -> Citation:
    url, title = fields.get("url") or fields.get("source"), fields.get("title")
    title, quote = title or fields.get("document_title"), fields.get("cited_text")
    return Citation(optional(url), optional(title), optional(quote), start, end)
