"""An answer as Messages sends it: thinking, text, and then what is known only at its end.

A turn's signature is known only at its end. So in a stream the thinking block stays open beside
the text, and both stop together. A block added after the text would be simpler, but clients take
the last block for the answer.
"""

from __future__ import annotations

import json
import secrets

from ....messages import is_paused
from ....providers import estimate
from ....request import Request
from ....results import Reply, Usage
from ....wires.wire import Json
from ...http.error import HTTPError
from .. import signatures
from ..door.answer import event, quoted, unfit, vendors_work, whole
from . import citations
from .history import VENDORS_WORK

PING = event("ping")

_REASONS = {"length": "max_tokens", "other": "max_tokens", "content_filter": "refusal"}
_ERRORS = {
    401: "authentication_error", 402: "billing_error", 403: "permission_error",
    404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error",
    503: "overloaded_error", 504: "timeout_error", 529: "overloaded_error",
}  # fmt: skip
#: Claude Code compacts its history when it reads these words.
_TOO_LONG = "prompt is too long"
_EMPTY: dict[str, Json] = {
    "text": {"type": "text", "text": ""},
    "thinking": {"type": "thinking", "thinking": "", "signature": ""},
}


def error_body(error: HTTPError) -> Json:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    message = str(error)
    if error.code == "context_length_exceeded" and _TOO_LONG not in message:
        message = f"{_TOO_LONG}: {message}"
    told = {"type": _ERRORS.get(error.status, usual), "message": message, "code": error.code}
    return {"type": "error", "error": told, "request_id": None}


class MessagesWriter:
    """With `thinks`, the model is Claude and was asked to think, which it may do unseen."""

    def __init__(self, model: str, request: Request, *, thinks: bool) -> None:
        self._request = request
        self._thinks = thinks
        self._envelope = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._open: dict[str, int] = {}
        # The start of a delta's event, once its block is open.
        self._text = self._thinking = ""

    def opening(self) -> bytes:
        empty = {"content": [], **_stop(None), "usage": _usage(Usage())}
        start = event("message_start", message=self._envelope | empty)
        return start + self._begin("thinking") if self._thinks else start

    def text(self, piece: str) -> bytes:
        if not self._text:
            return self._begin("text") + self.text(piece)
        return f"{self._text}{quoted(piece)}}}}}\n\n".encode()

    def reasoning(self, piece: str) -> bytes:
        if not self._thinking:
            return self._begin("thinking") + self.reasoning(piece)
        return f"{self._thinking}{quoted(piece)}}}}}\n\n".encode()

    def closing(self, reply: Reply) -> bytes:
        work, last = vendors_work(reply, VENDORS_WORK), _calls(reply)
        cited = citations.of(reply, self._request)
        events = [self._begin("text")] if cited and not self._text else []
        for kind, index in self._open.items():
            if kind == "thinking":
                signature = signatures.signature(reply.message)
                events.append(_delta(index, type="signature_delta", signature=signature))
            else:
                events += [_delta(index, type="citations_delta", citation=c) for _, _, c in cited]
            events.append(event("content_block_stop", index=index))
        if not self._thinking:
            last = _carrier(reply, needed=bool(work)) + last
        for index, block in enumerate([*work, *last], len(self._open)):
            events += _whole_block(index, block)
        usage = self._usage(reply)
        events += [event("message_delta", delta=_stop(reply), usage=usage), event("message_stop")]
        return b"".join(events)

    def failure(self, error: HTTPError) -> bytes:
        return f"event: error\ndata: {json.dumps(error_body(error))}\n\n".encode()

    def body(self, reply: Reply) -> Json:
        content = [*vendors_work(reply, VENDORS_WORK), *citations.text_blocks(reply, self._request)]
        if reply.reasoning or (self._thinks and reply.message.state):
            signature = signatures.signature(reply.message)
            thought = {"type": "thinking", "thinking": reply.reasoning, "signature": signature}
            content.insert(0, thought)
        else:
            content += _carrier(reply)
        content += _calls(reply)
        return {**self._envelope, "content": content, **_stop(reply), "usage": self._usage(reply)}

    def _begin(self, kind: str) -> bytes:
        index = self._open[kind] = len(self._open)
        start = (
            f'event: content_block_delta\ndata: {{"type": "content_block_delta", "index": {index}, '
            f'"delta": {{"type": "{kind}_delta", "{kind}": '
        )
        if kind == "text":
            self._text = start
        else:
            self._thinking = start
        return event("content_block_start", index=index, content_block=_EMPTY[kind])

    def _usage(self, reply: Reply) -> Json:
        # The protocol cannot say "unknown", and clients decide by it when to compact.
        written = reply.reasoning + reply.text
        return _usage(reply.usage or estimate.usage(self._request, None, written))


def _calls(reply: Reply) -> list[Json]:
    if reply.images:
        raise unfit("the model made an image, which Messages cannot carry. Use /v1/responses.")
    return [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        for call in whole(reply)
    ]


def _carrier(reply: Reply, *, needed: bool = False) -> list[Json]:
    """Return a block for the signature of a turn that showed no thinking, if the turn goes on."""
    if reply.message.state and (needed or reply.tool_calls or is_paused(reply.message)):
        return [{"type": "redacted_thinking", "data": signatures.signature(reply.message)}]
    return []


def _whole_block(index: int, block: Json) -> list[bytes]:
    deltas = []
    if block["type"].endswith("tool_use") and "input" in block:
        deltas = [_delta(index, type="input_json_delta", partial_json=json.dumps(block["input"]))]
        block = {**block, "input": {}}
    start = event("content_block_start", index=index, content_block=block)
    return [start, *deltas, event("content_block_stop", index=index)]


def _delta(index: int, **delta: object) -> bytes:
    return event("content_block_delta", index=index, delta=delta)


def _stop(reply: Reply | None) -> Json:
    reason = None
    if reply is not None:
        usual = "tool_use" if reply.tool_calls else "end_turn"
        reason = _REASONS.get(reply.finish_reason or "", usual)
        if is_paused(reply.message):
            reason = "pause_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens),
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
