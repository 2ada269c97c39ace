"""An answer as chat completions sends it."""

from __future__ import annotations

import json
import secrets
import time
from typing import Any

from ....attachments import as_url
from ....messages import ToolCall, calls_of
from ....results import Reply, Usage
from ....wires.wire import Json
from ...http.error import HTTPError
from .. import signatures
from ..door.answer import logprobs_of, quoted, url_citation

_GOES_ON = ', "finish_reason": null}]}\n\n'


class ChatWriter:
    def __init__(self, model: str, *, with_usage: bool) -> None:
        self._with_usage = with_usage
        self._envelope = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": model,
        }
        fields = json.dumps(self._envelope)[:-1]
        self._start = f'data: {fields}, "choices": [{{"index": 0, "delta": '

    def opening(self) -> bytes:
        return self._event({"role": "assistant", "content": ""})

    def text(self, piece: str) -> bytes:
        return f'{self._start}{{"content": {quoted(piece)}}}{_GOES_ON}'.encode()

    def reasoning(self, piece: str) -> bytes:
        return f'{self._start}{{"reasoning_content": {quoted(piece)}}}{_GOES_ON}'.encode()

    def closing(self, reply: Reply) -> bytes:
        calls = [{"index": index, **call} for index, call in enumerate(_calls(reply))]
        delta, scores = _besides_text(reply, calls), _scores(reply)
        events = [self._event(delta, **scores)] if delta or scores else []
        events.append(self._event({}, _reason(reply, calls)))
        if self._with_usage:
            events.append(_data({**self._envelope, "choices": [], "usage": _usage(reply.usage)}))
        return b"".join(events) + b"data: [DONE]\n\n"

    def failure(self, error: HTTPError) -> bytes:
        return _data(error.body)

    def body(self, reply: Reply) -> Json:
        calls = _calls(reply)
        message: Json = {"role": "assistant", "content": reply.text or (None if calls else "")}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        message |= _besides_text(reply, calls)
        choice = {"index": 0, "message": message, "finish_reason": _reason(reply, calls)}
        return {
            **self._envelope,
            "object": "chat.completion",
            "choices": [choice | _scores(reply)],
            "usage": _usage(reply.usage),
        }

    def _event(self, delta: Json, reason: str | None = None, **more: Any) -> bytes:
        rest = json.dumps({"finish_reason": reason, **more})[1:]
        return f"{self._start}{json.dumps(delta)}, {rest}]}}\n\n".encode()


def _data(value: Json) -> bytes:
    return f"data: {json.dumps(value)}\n\n".encode()


def _reason(reply: Reply, calls: list[Json]) -> str:
    if reply.finish_reason in ("length", "other"):  # A paused turn is among the others.
        return "length"
    if reply.finish_reason == "content_filter":
        return "content_filter"
    return "tool_calls" if calls else "stop"


def _besides_text(reply: Reply, calls: list[Json]) -> Json:
    fields = {
        "tool_calls": calls,
        "annotations": [
            {"type": "url_citation", "url_citation": url_citation(citation, reply.text)}
            for citation in reply.citations
        ],
        # OpenAI has no place for these. This is OpenRouter's.
        "images": [{"type": "image_url", "image_url": {"url": as_url(i)}} for i in reply.images],
    }
    return {name: value for name, value in fields.items() if value}


def _scores(reply: Reply) -> Json:
    return {"logprobs": {"content": logprobs_of(reply), "refusal": None}} if reply.logprobs else {}


def _calls(reply: Reply) -> list[Json]:
    """Leave out calls that were cut: a client might run one with the arguments that it got."""
    calls: list[Json] = []
    for call in calls_of(reply.message):
        if isinstance(call, ToolCall):
            text = json.dumps(call.arguments)
        elif reply.finish_reason == "tool_calls" and call.raw.strip():
            text = call.raw
        else:
            continue
        call_id = call.id if calls else signatures.seal(call.id, reply.message)
        function = {"name": call.name, "arguments": text}
        calls.append({"id": call_id, "type": "function", "function": function})
    return calls


def _usage(usage: Usage | None) -> Json | None:
    if usage is None:
        return None
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
