"""Writes a Messages answer: thinking, text, and then what is known only at its end.

A turn's signature is known only at its end. So in a stream the thinking block stays open beside
the text, and both stop together. A block added after the text would be simpler, but clients take
the last block for the answer.
"""

from __future__ import annotations

import json
import secrets

from ... import estimate
from ...attachments import File
from ...messages import is_paused, parts_of
from ...request import Request
from ...results import Citation, Reply, Usage
from ...wires.state import layout_of, toolsets_of
from ...wires.wire import Json, present
from .. import signatures
from ..door import cannot_carry, event, quoted, server_tool_blocks, whole_calls
from ..route import HTTPError
from .request import SERVER_BLOCKS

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
    """Writes one answer as Messages does.

    With `thinks`, the model is Claude and was asked to think, which it may do unseen. With
    `only_caches`, the client asked for no output, and gets none even from a model that wrote some.
    """

    def __init__(self, model: str, request: Request, *, thinks: bool, only_caches: bool) -> None:
        self._only_caches = only_caches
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
        work, last = server_tool_blocks(reply, SERVER_BLOCKS), _calls(reply)
        cited = _citations(reply, self._request)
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
        if self._only_caches:
            ending = _stop(None) | {"stop_reason": "max_tokens"}
            return {**self._envelope, "content": [], **ending, "usage": self._usage(reply)}
        content = [*server_tool_blocks(reply, SERVER_BLOCKS), *_text_blocks(reply, self._request)]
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
        raise cannot_carry(
            "the model made an image, which Messages cannot carry. Use /v1/responses."
        )
    toolsets = toolsets_of(reply.message)
    return [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        | present(toolset_name=toolsets.get(call.id))
        for call in whole_calls(reply)
    ]


def _carrier(reply: Reply, *, needed: bool = False) -> list[Json]:
    """Return the block that carries the signature of a turn with no thinking, if it needs one."""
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
    """Return the fields that say how a turn ended; without a reply, that it has not."""
    if reply is None:
        return {"stop_reason": None, "stop_sequence": None}
    reason = _REASONS.get(reply.finish_reason or "", "tool_use" if reply.tool_calls else "end_turn")
    sequence = reply.stop_sequence if reason == "end_turn" else None
    if sequence:
        reason = "stop_sequence"
    elif is_paused(reply.message):
        reason = "pause_turn"
    claudes_own = (reply.message.state or {}).get("ending", {})
    return {"stop_reason": reason, "stop_sequence": sequence, **claudes_own}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens),
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


# Citations, which Messages has on the text blocks that they support


#: A citation, after the start and end of its span in the reply's text.
Cited = tuple[int, int, Json]


def _citations(reply: Reply, request: Request) -> list[Cited]:
    if not reply.citations:
        return []
    size = len(reply.text)
    return _as_they_came(reply) or [
        (one.start or 0, size if one.end is None else one.end, _location(one, request))
        for one in reply.citations
    ]


def _text_blocks(reply: Reply, request: Request) -> list[Json]:
    """Return the text, split wherever a citation's span starts or ends."""
    text, cited = reply.text, _citations(reply, request)
    edges = {edge for start, end, _ in cited for edge in (start, end) if 0 < edge < len(text)}
    cuts = sorted({0, len(text), *edges})
    blocks: list[Json] = []
    for left, right in zip(cuts, cuts[1:]):
        blocks.append({"type": "text", "text": text[left:right]})
        # An empty span still has to be somewhere: on the block that ends there, or the first.
        sources = [
            c for start, end, c in cited if min(start, end - 1) < right and left < (end or 1)
        ]
        if sources:
            blocks[-1]["citations"] = sources
    return blocks


def _as_they_came(reply: Reply) -> list[Cited]:
    """Return Claude's own citations, which have pages and indexes that `Citation` lacks."""
    cited, start = [], 0
    for slot in layout_of(reply.message):
        end = start + slot.get("text", 0)
        cited += [(start, end, one) for one in slot.get("with", {}).get("citations") or ()]
        start = end
    return cited


def _location(citation: Citation, request: Request) -> Json:
    quote = citation.quote or ""
    if citation.url:
        return {
            "type": "web_search_result_location",
            "url": citation.url,
            "title": citation.title,
            "cited_text": quote,
            "encrypted_index": "",
        }
    index, start = _find(quote, request)
    return {
        "type": "char_location",
        "cited_text": quote,
        "document_index": index,
        "document_title": citation.title,
        "start_char_index": max(start, 0),
        "end_char_index": start + len(quote) if start >= 0 else 0,
    }


def _find(quote: str, request: Request) -> tuple[int, int]:
    """Return the first text document that has `quote`, and where; -1 if none has."""
    parts = (part for message in request.messages for part in parts_of(message))
    for index, file in enumerate(part for part in parts if isinstance(part, File)):
        if file.data and file.media_type == "text/plain":
            start = file.data.decode("utf-8", "replace").find(quote)
            if start >= 0:
                return index, start
    return 0, -1
