"""``POST /v1/chat/completions``: OpenAI's protocol, in front of any wire."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Mapping
from typing import Any

import attrs

from ..chunks import Chunk, Reasoning, Text
from ..errors import (
    APIError,
    AuthError,
    ConfigError,
    ContextOverflowError,
    DeadlineError,
    RateLimitError,
    ReasonixError,
)
from ..formats import jsontext
from ..formats.openai_dicts import field
from ..messages import ToolCall, calls_of
from ..request import Request
from ..results import Reply, Usage
from ..wires.schemas import ANY_OBJECT
from . import limits
from .link import Link
from .refusal import Refusal, invalid
from .routes import signatures

#: Tools send these by habit. They change nothing, and some vendors refuse them.
_NEUTRAL: dict[str, Any] = {
    "n": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": False,
    "logit_bias": {}, "parallel_tool_calls": True, "store": False, "modalities": ["text"],
}  # fmt: skip
_READ_HERE = {
    "model", "messages", "stream", "stream_options", "tools", "tool_choice", "temperature", "stop",
    "max_tokens", "max_completion_tokens", "reasoning_effort", "response_format", "user",
}  # fmt: skip


class DoorRoute:
    def __init__(self, body: bytes, headers: Mapping[str, str], link: Link) -> None:
        try:
            asked = jsontext.parse(body)
        except ValueError as error:
            raise invalid(f"the body is not valid JSON: {error}") from None
        if not isinstance(asked, dict):
            raise invalid("the body must be a JSON object")
        self.model = field(asked, "model", str, "")
        self.request = _request(asked)
        self._link = link
        self._streams = field(asked, "stream", bool, False)
        self._with_usage = field(asked, "stream_options", dict, {}).get("include_usage")
        self._envelope = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk" if self._streams else "chat.completion",
            "created": int(time.time()),
            "model": self.model,
        }
        self._opening = (
            f'data: {json.dumps(self._envelope)[:-1]}, "choices": [{{"index": 0, "delta": '
        )

    def admitted(self) -> None:
        # The head waits for the upstream's, or for the first heartbeat, so that a refusal
        # usually keeps its status.
        if self._streams:
            self._link.beat_every(limits.HEARTBEAT)

    def opened(self) -> None:
        if self._streams:
            self._link.write(self._event({"role": "assistant", "content": ""}))

    def chunk(self, chunk: Chunk) -> None:
        # Calls wait for the end, so that no client sees half of one.
        if self._streams and isinstance(chunk, (Text, Reasoning)):
            name = "content" if isinstance(chunk, Text) else "reasoning_content"
            self._link.write(self._event({name: chunk.text}))

    def end(self, outcome: Reply | ReasonixError) -> dict[str, Any] | None:
        """Finish the stream, or return the body of an answer that is not streamed."""
        if isinstance(outcome, ReasonixError):
            if not self._link.streaming:
                raise _refusal(outcome)
            self._link.write(_data(_refusal(outcome).body), last=True)
            return None
        calls, usage = _calls(outcome), _usage(outcome.usage)
        reason = "length" if outcome.finish_reason == "other" else outcome.finish_reason
        if reason not in ("length", "content_filter"):
            reason = "tool_calls" if calls else "stop"
        if not self._streams:
            message: dict[str, Any] = {
                "role": "assistant",
                "content": outcome.text or (None if calls else ""),
            }
            more = {"reasoning_content": outcome.reasoning, "tool_calls": calls}
            message |= {name: value for name, value in more.items() if value}
            choice = {"index": 0, "message": message, "finish_reason": reason}
            return {**self._envelope, "choices": [choice], "usage": usage}
        events = (
            [self._event({"tool_calls": [{"index": i, **c} for i, c in enumerate(calls)]})]
            if calls
            else []
        )
        events.append(self._event({}, f'"{reason}"'))
        if self._with_usage:
            events.append(_data({**self._envelope, "choices": [], "usage": usage}))
        self._link.write(b"".join(events) + b"data: [DONE]\n\n", last=True)
        return None

    def _event(self, delta: dict[str, Any], reason: str = "null") -> bytes:
        return f'{self._opening}{json.dumps(delta)}, "finish_reason": {reason}}}]}}\n\n'.encode()


def _data(value: Any) -> bytes:
    return f"data: {json.dumps(value)}\n\n".encode()


def _request(asked: dict[str, Any]) -> Request:
    extra = {
        name: value
        for name, value in asked.items()
        if name not in _READ_HERE and value not in (None, _NEUTRAL.get(name))
    }
    if "n" in extra:
        raise invalid("the broker gives one choice: n must be 1")
    request = Request(
        field(asked, "messages", list, []),
        tools=field(asked, "tools", list, []),
        tool_choice=asked.get("tool_choice"),
        temperature=asked.get("temperature"),
        max_tokens=asked.get("max_completion_tokens") or asked.get("max_tokens"),
        stop=asked.get("stop"),
        effort=asked.get("reasoning_effort"),
        schema=_schema(field(asked, "response_format", dict, {})),
        extra=extra or None,
    )
    return attrs.evolve(request, messages=signatures.unseal(request.messages))


def _schema(answer_format: dict[str, Any]) -> dict[str, Any] | None:
    kind = answer_format.get("type", "text")
    if kind not in ("text", "json_object", "json_schema"):
        raise invalid("response_format's type is text, json_object or json_schema")
    described = field(answer_format, "json_schema", dict, {})
    return None if kind == "text" else field(described, "schema", dict, ANY_OBJECT)


def _calls(reply: Reply) -> list[dict[str, Any]]:
    """Leave out calls that were cut: a client might run one with the arguments that it got."""
    calls: list[dict[str, Any]] = []
    for call in calls_of(reply.message):
        whole = isinstance(call, ToolCall)
        text = json.dumps(call.arguments) if isinstance(call, ToolCall) else call.raw
        if whole or (reply.finish_reason == "tool_calls" and text.strip()):
            call_id = call.id if calls else signatures.seal(call.id, reply.message)
            function = {"name": call.name, "arguments": text}
            calls.append({"id": call_id, "type": "function", "function": function})
    return calls


def _usage(usage: Usage | None) -> dict[str, Any] | None:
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


def _refusal(error: ReasonixError) -> Refusal:
    status, code, wait = 502, "upstream_error", None
    if isinstance(error, AuthError):  # A 401 would blame the client's token.
        code = "upstream_auth_error"
    elif isinstance(error, ContextOverflowError):
        status, code = 400, "context_length_exceeded"
    elif isinstance(error, APIError):
        status = 429 if isinstance(error, RateLimitError) else error.status or 502
        status, code, wait = (
            status if 400 <= status < 600 else 502,
            error.code or code,
            error.retry_after,
        )
    elif isinstance(error, ConfigError):
        status, code = 400, "invalid_request"
    elif isinstance(error, DeadlineError):
        status = 504
    refusal = Refusal(status, code, str(error), wait)
    if isinstance(error, APIError):  # We have tried again already; the openai SDK obeys this.
        refusal.headers["X-Should-Retry"] = "false"
    return refusal
