"""The server's side of Bedrock's ConverseStream."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any

from ..results import Usage
from .speakers import Events, Speaker
from .steps import Step

_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "content_filter": "content_filtered",
    "paused": "pause_turn",
}
_EXCEPTIONS = {
    400: "validationException",
    429: "throttlingException",
    500: "internalServerException",
    503: "serviceUnavailableException",
}


def frame(headers: Mapping[str, str], payload: bytes) -> bytes:
    block = b""
    for name, value in headers.items():
        block += struct.pack("B", len(name)) + name.encode()
        block += struct.pack(">BH", 7, len(value.encode())) + value.encode()
    sizes = struct.pack(">II", 16 + len(block) + len(payload), len(block))
    data = sizes + struct.pack(">I", zlib.crc32(sizes)) + block + payload
    return data + struct.pack(">I", zlib.crc32(data))


def event_frame(kind: str, payload: Any) -> bytes:
    what = "exception" if kind.endswith("Exception") else "event"
    headers = {f":{what}-type": kind, ":content-type": "application/json", ":message-type": what}
    return frame(headers, json.dumps(payload).encode())


class Converse(Speaker):
    """Its events are pairs of a type and a payload."""

    content_type = "application/vnd.amazon.eventstream"

    def __init__(self) -> None:
        super().__init__()
        self._opening: Events = [("messageStart", {"role": "assistant"})]
        self._text_block: int | None = None

    def _events(self, step: Step) -> Events:
        events, self._opening = self._opening, []
        if step.kind not in ("say", "token", "fail") and self._text_block is not None:
            events.append(("contentBlockStop", {"contentBlockIndex": self._text_block}))
            self._text_block = None
        return events + super()._events(step)

    def _frame(self, event: Any) -> bytes:
        return event_frame(*event)

    def say(self, text: str) -> Events:
        if self._text_block is None:
            self._text_block = self._next_block()
        return [_delta(self._text_block, text=text)]

    def cite(self, text: str, url: str, title: str | None, quote: str | None) -> Events:
        index, quoted = self._next_block(), [{"text": quote}] if quote else []
        citation = {"title": title, "sourceContent": quoted, "location": {"web": {"url": url}}}
        stop = ("contentBlockStop", {"contentBlockIndex": index})
        return [_delta(index, citation=citation), _delta(index, text=text), stop]

    def think(self, text: str) -> Events:
        index = self._next_block()
        return [
            _delta(index, reasoningContent={"text": text}),
            _delta(index, reasoningContent={"signature": f"signed {text}"}),
            ("contentBlockStop", {"contentBlockIndex": index}),
        ]

    def call(self, call_id: str, name: str, arguments: str) -> Events:
        index, start = self._next_block(), {"toolUse": {"toolUseId": call_id, "name": name}}
        return [
            ("contentBlockStart", {"contentBlockIndex": index, "start": start}),
            _delta(index, toolUse={"input": arguments}),
            ("contentBlockStop", {"contentBlockIndex": index}),
        ]

    def fail(self, status: int, message: str) -> Events:
        if status in _EXCEPTIONS:
            return [(_EXCEPTIONS[status], {"message": message})]
        return [("modelStreamErrorException", {"message": message, "originalStatusCode": status})]

    def finish(self, reason: str, usage: Usage) -> Events:
        counts = {
            "inputTokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
            "outputTokens": usage.output_tokens,
            "totalTokens": usage.input_tokens + usage.output_tokens,
            "cacheReadInputTokens": usage.cached_tokens,
            "cacheWriteInputTokens": usage.cache_write_tokens,
        }
        return [
            ("messageStop", {"stopReason": _REASONS[self._reason(reason)]}),
            ("metadata", {"usage": counts, "metrics": {"latencyMs": 0}}),
        ]


def _delta(index: int, **delta: Any) -> tuple[str, dict[str, Any]]:
    return "contentBlockDelta", {"contentBlockIndex": index, "delta": delta}
