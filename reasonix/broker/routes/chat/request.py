"""A chat-completions body, read into a `Request`."""

from __future__ import annotations

from typing import Any

from ....errors import ConfigError
from ....formats.openai_dicts import MESSAGE_FIELDS, field, read_message, read_tool
from ....formats.openai_dicts import read_tool_choice as name_of
from ....messages import Message
from ....request import Request
from ....wires.wire import Json
from .. import signatures
from ..door.fields import objects, schema_of
from ..door.intake import Intake, other_fields
from ..door.marks import marked
from ..extra import SAMPLING, not_allowed

_READ_HERE = {
    "model", "messages", "stream", "stream_options", "tools", "tool_choice", "temperature", "stop",
    "max_tokens", "max_completion_tokens", "reasoning_effort", "response_format", "logprobs",
    "top_logprobs",
}  # fmt: skip
#: The answer is the same without these, which choose how the vendor stores, routes or bills.
_DISPENSABLE = {"store", "service_tier", "prediction"}
#: Fields of a message that hold content. Any other that we do not know is the client's own.
_CONTENT = {*MESSAGE_FIELDS, "function_call", "audio"}


def read(asked: Json, intake: Intake) -> Request:
    search = _read_other_fields(asked, intake)
    given = objects(asked, "messages")
    messages = signatures.unseal([_message(each, intake) for each in given], intake.opener)
    tools = [read_tool(tool) for tool in field(asked, "tools", list, [])]
    choice: Any = asked.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        subset = field(choice, "allowed_tools", dict, {})
        names = {name_of(tool) for tool in objects(subset, "tools")}
        tools, choice = [tool for tool in tools if tool.name in names], subset.get("mode")
    answer_format = field(asked, "response_format", dict, {})
    described = field(answer_format, "json_schema", dict, {})
    wants_logprobs = field(asked, "logprobs", bool, False) or asked.get("top_logprobs")
    return Request(
        [marked(ours, each, each.get("content"), intake) for ours, each in zip(messages, given)],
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
    """Give each its fate, and tell whether one asks for a search."""
    search = False
    for name, value in other_fields(asked, _READ_HERE):
        if name == "n":
            raise ConfigError("the broker gives one choice: n must be 1")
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
            raise not_allowed(f"the field {name!r:.60}", name)
        elif "search" in intake.allowed:
            intake.ignore_rest(field(asked, name, dict, {}), (), name)
            search = True
        else:
            raise not_allowed(f"the field {name!r}", "search")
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
