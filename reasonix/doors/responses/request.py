"""Reads a client's Responses request into a `Request`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from ... import jsontext
from ...attachments import File, Image, is_url
from ...errors import ConfigError
from ...messages import InvalidToolCall, Message, Part, Tool, ToolCall, calls_of
from ...openai_dicts import field, url_field
from ...request import TOOL_MODES, Request
from ...wires.wire import Json, present
from .. import signatures
from ..door import blocks, objects, required, schema_of, unsupported, with_cache_marks
from ..intake import SAMPLING, Intake, other_fields
from .tools import CALLS, OUTPUTS, Toolset, call_of, function_name

#: How the ids of our responses start. No vendor knows one of them.
ID_PREFIX = "resp_rx"

_READ_HERE = {
    "model", "input", "instructions", "stream", "stream_options", "tools", "tool_choice", "text",
    "temperature", "max_output_tokens", "reasoning", "include", "top_logprobs",
}  # fmt: skip
_HINTS = {*SAMPLING, "truncation", "prompt_cache_retention", "prompt_cache_options"}
#: Without these the answer would be another, so they are passed on or refused.
_POWERS = ("previous_response_id", "conversation", "prompt", "background", "moderation")
_LOGPROBS = "message.output_text.logprobs"


def read_request(asked: Json, toolset: Toolset, intake: Intake) -> Request:
    _read_other_fields(asked, intake)
    toolset.add(objects(asked, "tools"))
    instructions = field(asked, "instructions", str, "")
    messages = [Message("system", instructions)] if instructions else []
    if isinstance(asked.get("input"), str):
        messages.append(Message("user", asked["input"]))
    else:
        messages += _read_history(objects(asked, "input"), toolset, intake)
    if intake.extra.keys() & {"previous_response_id", "conversation"}:
        _check_results(messages)
    tools, choice = _choice(asked, toolset, intake)
    text = field(asked, "text", dict, {})
    if verbosity := field(text, "verbosity", str, ""):
        intake.hint("verbosity", verbosity)
    answer_format = field(text, "format", dict, {})
    return Request(
        messages,
        tools=tools,
        tool_choice=choice,
        temperature=asked.get("temperature"),
        max_tokens=asked.get("max_output_tokens"),
        effort=_effort(field(asked, "reasoning", dict, {}), intake),
        schema=schema_of(answer_format, answer_format, "text.format"),
        search=toolset.search or None,
        logprobs=_logprobs(asked, intake),
        extra=intake.extra or None,
    )


def _read_other_fields(asked: Json, intake: Intake) -> None:
    if field(asked, "previous_response_id", str, "").startswith(ID_PREFIX):
        raise ConfigError(
            "this endpoint stores no responses: leave previous_response_id out, and send the whole "
            "conversation as input"
        )
    intake.sort(other_fields(asked, _READ_HERE), hints=_HINTS, powers=_POWERS)


def _check_results(messages: list[Message]) -> None:
    """Refuse a result whose call only the vendor has stored: the wires would drop it."""
    calls = {call.id for message in messages for call in calls_of(message)}
    if any(message.role == "tool" and message.tool_call_id not in calls for message in messages):
        raise ConfigError("a tool's output needs its call in the same input")


def _choice(asked: Json, toolset: Toolset, intake: Intake) -> tuple[list[Tool], str | None]:
    """Return the tools that the model may call, and our `tool_choice`."""
    tools, given = toolset.offered(), asked.get("tool_choice")
    if not isinstance(given, dict):
        if given not in (None, *TOOL_MODES):
            raise ConfigError("tool_choice is 'auto', 'none', 'required' or an object")
        if given == "required" and toolset.search and not tools:
            intake.ignore("tool_choice")
            return tools, None
        return tools, given
    if given.get("type") == "allowed_tools":
        names = set(map(_name, objects(given, "tools")))
        return [tool for tool in tools if tool.name in names], field(given, "mode", str, "auto")
    name = _name(given)
    if "name" in given or any(tool.name == name for tool in tools):
        return tools, name
    if "tools" in intake.extra:
        intake.extra["tool_choice"] = given
    elif toolset.search:  # No other wire can be made to search.
        intake.ignore("tool_choice")
    else:
        raise ConfigError(
            f"tool_choice asks for {name!r:.40}, which this endpoint does not pass on"
        )
    return tools, None


def _name(tool: Json) -> str:
    name = field(tool, "name", str, "") or required(tool, "type")
    return function_name(name, field(tool, "namespace", str, ""))


def _effort(reasoning: Json, intake: Intake) -> Any:
    intake.ignore_rest(reasoning, ("effort", "summary", "generate_summary", "context"), "reasoning")
    summary = field(reasoning, "summary", str, "") or field(reasoning, "generate_summary", str, "")
    context = field(reasoning, "context", str, "")
    if rest := present(summary=summary, context=context):
        # Other wires show the reasoning that there is, which is what a summary asks for.
        intake.hint("reasoning", rest, label="reasoning.context", translated=not context)
    return field(reasoning, "effort", str, "") or None


def _logprobs(asked: Json, intake: Intake) -> int | None:
    include = field(asked, "include", list, [])
    if any(name not in (_LOGPROBS, "reasoning.encrypted_content") for name in include):
        intake.ignore("include")
    top = field(asked, "top_logprobs", int, 0)
    return top if top or _LOGPROBS in include else None


# Reading the input items


#: The items that record the work of a vendor's own tools.
SERVER_BLOCKS = (
    "web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools",
)  # fmt: skip


def _read_history(items: list[Json], toolset: Toolset, intake: Intake) -> Iterator[Message]:
    turn = _AssistantItems(intake)
    for item in items:
        kind = field(item, "type", str, "message" if "role" in item else "item_reference")
        if kind in SERVER_BLOCKS or item.get("execution") == "server":
            turn.work.append(kind)
        elif kind == "additional_tools":
            toolset.add(objects(item, "tools"), loaded=True)
        elif kind in OUTPUTS:
            yield from turn.end()
            yield with_cache_marks(_result(item, toolset, intake), {}, item.get("output"), intake)
        elif kind == "message" and item.get("role") != "assistant":
            yield from turn.end()
            yield with_cache_marks(_read_message(item, intake), {}, item.get("content"), intake)
        else:
            if turn.is_over_at(kind):
                yield from turn.end()
            turn.add(kind, item)
    yield from turn.end()


class _AssistantItems:
    """Gathers the items of one assistant turn."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._reset()

    def is_over_at(self, kind: str) -> bool:
        """Return whether an item of `kind` starts a new turn: each has one text and signature."""
        return bool(self._signed and self._texts) and kind in ("message", "reasoning")

    def add(self, kind: str, item: Json) -> None:
        if kind in CALLS:
            self._calls.append(call_of(item))
            self._layout.append({"call": self._calls[-1].id, "with": {}})
        elif kind == "message":
            text = _read_message(item, self._intake).text
            self._texts.append(f"\n\n{text}" if self._texts and text else text)
            phase = field(item, "phase", str, "") if self._intake.vendor else ""
            self._layout.append({"text": len(self._texts[-1]), "with": present(phase=phase)})
        elif kind == "reasoning":
            self._add_reasoning(item)
        elif kind == "image_generation_call":
            encoding = field(item, "output_format", str, "png")
            self._images.append(Image(f"data:image/{encoding};base64,{required(item, 'result')}"))
        elif kind == "compaction" and self._intake.vendor:
            content = required(item, "encrypted_content")
            self._layout.append({"with": {"type": kind, "encrypted_content": content}})
        elif kind == "item_reference":
            raise ConfigError(
                "this endpoint stores no items: send each one whole, with store=false"
            )
        else:
            raise unsupported("an input item", kind)

    def end(self) -> Iterator[Message]:
        if not self._signed:  # Else the signature has that work.
            self._intake.ignore(*(f"input.{kind}" for kind in self.work))
        if self._layout or self._images or self._signed:
            text = "".join(self._texts)
            message = Message(
                "assistant",
                [text, *self._images] if self._images else text,
                reasoning="".join(self._thoughts),
                tool_calls=[call for call in self._calls if isinstance(call, ToolCall)],
                invalid_tool_calls=[c for c in self._calls if isinstance(c, InvalidToolCall)],
            )
            if self._signed:
                message = self._intake.signatures.restore(message, self._signed)
            elif any(slot["with"] for slot in self._layout):
                state = {"vendor": self._intake.vendor, "layout": self._layout}
                message = self._intake.signatures.screen(attrs.evolve(message, state=state))
            yield message
        self._reset()

    def _add_reasoning(self, item: Json) -> None:
        summary, sealed = objects(item, "summary"), field(item, "encrypted_content", str, "")
        shown = [*summary, *objects(item, "content")]
        self._thoughts += [field(part, "text", str, "") for part in shown]
        if sealed.startswith(signatures.PREFIX):
            self._signed = sealed
        elif sealed and self._intake.vendor:  # It came straight from the vendor.
            kept = {"type": "reasoning", "summary": summary, "encrypted_content": sealed}
            self._layout.append({"with": kept})
        elif sealed:
            self._intake.ignore("input.encrypted_content")

    def _reset(self) -> None:
        self.work: list[str] = []
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._images: list[Image] = []
        self._calls: list[ToolCall | InvalidToolCall] = []
        self._layout: list[Json] = []
        self._signed = ""


def _read_message(item: Json, intake: Intake) -> Message:
    role = item.get("role")
    if role not in ("user", "assistant", "system", "developer"):
        raise ConfigError(f"a role is user, assistant, system or developer; not {role!r:.40}")
    parts = [_part(part, intake) for part in blocks(item, "content", "input_text")]
    if role == "user":
        return Message(role, parts[0] if len(parts) == 1 else parts)
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) < len(parts):
        raise ConfigError(f"a message of the role {role!r} takes only text")
    if role == "assistant":
        return Message(role, "".join(texts))
    return Message("system", "\n\n".join(texts))


def _result(item: Json, toolset: Toolset, intake: Intake) -> Message:
    parts: list[Part]
    if item["type"] == "tool_search_output":
        found = toolset.add(objects(item, "tools"), loaded=True)
        parts = [f"Now available: {', '.join(found)}." if found else "No tool was found."]
    elif item["type"] == "shell_call_output":
        parts = [jsontext.compact(objects(item, "output"))]
    else:
        parts = [_part(part, intake) for part in blocks(item, "output", "input_text")]
    return Message(
        "tool",
        parts[0] if len(parts) == 1 else parts,
        # The output of local_shell has its call's id as its own.
        tool_call_id=field(item, "call_id", str, "") or required(item, "id"),
        is_error=item.get("status") == "failed",
    )


def _part(part: Json, intake: Intake) -> Part:
    kind = part.get("type")
    if kind in ("input_text", "output_text", "text"):
        return field(part, "text", str, "")
    if kind == "refusal":
        return field(part, "refusal", str, "")
    if kind not in ("input_image", "input_file"):
        raise unsupported("a content part", kind)
    if part.get("file_id"):
        return intake.stored_file(part)
    if kind == "input_image":
        return Image(url_field(part, "image_url"), detail=field(part, "detail", str, "") or None)
    name = field(part, "filename", str, "") or None
    if part.get("file_url"):
        return File(url_field(part, "file_url"), name=name)
    data = required(part, "file_data")
    return File(data if is_url(data) else f"data:;base64,{data}", name=name)
