"""``POST /v1/chat/completions``: OpenAI's chat protocol, in front of any wire."""

from __future__ import annotations

import json
import secrets
import time
from typing import Any

from ..attachments import as_url
from ..errors import ConfigError
from ..messages import Message, ToolCall, calls_of
from ..openai_dicts import MESSAGE_FIELDS, field, read_message, read_tool, read_tool_choice
from ..request import Request
from ..results import Reply, Usage
from ..wires.wire import Json
from . import signatures
from .door import TurnDoor, logprobs_of, objects, quoted, schema_of, url_citation, with_cache_marks
from .intake import SAMPLING, Intake, NotAllowedError, other_fields
from .route import HTTPError


class ChatDoor(TurnDoor):
    wire = "chat"

    def read(self, asked: Json, intake: Intake) -> Request:
        with_usage = bool(field(asked, "stream_options", dict, {}).get("include_usage"))
        self.writer = ChatWriter(self.model, with_usage=with_usage)
        return _read_request(asked, intake)


# Reading a request


_READ_HERE = {
    "model", "messages", "stream", "stream_options", "tools", "tool_choice", "temperature", "stop",
    "max_tokens", "max_completion_tokens", "reasoning_effort", "response_format", "logprobs",
    "top_logprobs",
}  # fmt: skip
#: The answer is the same without these, which choose how the vendor stores, routes or bills.
_DISPENSABLE = {"store", "service_tier", "prediction"}
#: Fields of a message that hold content. Any other that we do not know is the client's own.
_CONTENT = {*MESSAGE_FIELDS, "function_call", "audio"}


def _read_request(asked: Json, intake: Intake) -> Request:
    search = _read_other_fields(asked, intake)
    given = objects(asked, "messages")
    messages = signatures.unseal([_message(each, intake) for each in given], intake.signatures)
    tools = [read_tool(tool) for tool in field(asked, "tools", list, [])]
    choice: Any = asked.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        subset = field(choice, "allowed_tools", dict, {})
        names = {read_tool_choice(tool) for tool in objects(subset, "tools")}
        tools, choice = [tool for tool in tools if tool.name in names], subset.get("mode")
    answer_format = field(asked, "response_format", dict, {})
    described = field(answer_format, "json_schema", dict, {})
    wants_logprobs = field(asked, "logprobs", bool, False) or asked.get("top_logprobs")
    return Request(
        [
            with_cache_marks(ours, each, each.get("content"), intake)
            for ours, each in zip(messages, given)
        ],
        tools=tools,
        tool_choice=choice,
        temperature=asked.get("temperature"),
        max_tokens=asked.get("max_completion_tokens") or asked.get("max_tokens"),
        stop=asked.get("stop"),
        effort=asked.get("reasoning_effort"),
        schema=schema_of(answer_format, described, "response_format"),
        search=search or None,
        logprobs=field(asked, "top_logprobs", int, 0) if wants_logprobs else None,
    )


def _read_other_fields(asked: Json, intake: Intake) -> bool:
    """Sort the remaining fields into `intake`, and return whether one asks for a search."""
    search = False
    for name, value in other_fields(asked, _READ_HERE):
        if name == "n":
            raise ConfigError("this endpoint gives one choice: n must be 1")
        if name == "user":
            intake.ignore(name)
        elif name in SAMPLING:
            intake.hint(name, value)
        elif name in intake.allowed:
            intake.extra[name] = value
        elif name in ("prompt_cache_retention", "prompt_cache_options"):
            intake.hint(name, value)
        elif name in _DISPENSABLE:
            intake.ignore(name)
        elif name != "web_search_options":
            raise NotAllowedError(f"the field {name!r:.60}", name)
        elif "search" in intake.allowed:
            intake.ignore_rest(field(asked, name, dict, {}), (), name)
            search = True
        else:
            raise NotAllowedError(f"the field {name!r}", "search")
    return search


def _message(given: Json, intake: Intake) -> Message:
    intake.ignore_rest(given, _CONTENT, "messages")
    known = {name: value for name, value in given.items() if name in _CONTENT}
    if isinstance(known.get("content"), list):
        known["content"] = [_part(part, intake) for part in known["content"]]
    return read_message(known)


def _part(part: Any, intake: Intake) -> Any:
    is_file = isinstance(part, dict) and part.get("type") == "file"
    if is_file and field(part, "file", dict, {}).get("file_id"):
        return intake.stored_file(part)
    return part


# Writing the answer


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
        return f'{self._start}{{"role": "assistant", "content": ""}}{_GOES_ON}'.encode()

    def text(self, piece: str) -> bytes:
        return f'{self._start}{{"content": {quoted(piece)}}}{_GOES_ON}'.encode()

    def reasoning(self, piece: str) -> bytes:
        return f'{self._start}{{"reasoning_content": {quoted(piece)}}}{_GOES_ON}'.encode()

    def closing(self, reply: Reply) -> bytes:
        calls = [{"index": index, **call} for index, call in enumerate(_calls(reply))]
        delta, scores = _besides_text(reply, calls), _scores(reply)
        events = [self._event(delta, **scores)] if delta or scores else []
        reason = _reason(reply, calls)
        events.append(f'{self._start}{{}}, "finish_reason": "{reason}"}}]}}\n\n'.encode())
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

    def _event(self, delta: Json, **more: Any) -> bytes:
        rest = json.dumps({"finish_reason": None, **more})[1:]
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
    """Return the calls, without those that were cut: a client might run half of one."""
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
