"""A Responses body, read into a `Request`."""

from __future__ import annotations

from ....errors import ConfigError
from ....formats.openai_dicts import field
from ....messages import Message, Tool, calls_of
from ....request import TOOL_MODES, Request
from ....wires.wire import Json, present
from ..door.fields import objects, required, schema_of
from ..door.intake import Intake, other_fields
from ..extra import SAMPLING
from . import history
from .tools import Toolset, function_name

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


def read(asked: Json, toolset: Toolset, intake: Intake) -> Request:
    _read_other_fields(asked, intake)
    toolset.add(objects(asked, "tools"))
    instructions = field(asked, "instructions", str, "")
    messages = [Message("system", instructions)] if instructions else []
    if isinstance(asked.get("input"), str):
        messages.append(Message("user", asked["input"]))
    else:
        messages += history.read(objects(asked, "input"), toolset, intake)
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
            "the broker stores no responses: leave previous_response_id out, and send the whole "
            "conversation as input"
        )
    intake.sort(other_fields(asked, _READ_HERE), hints=_HINTS, powers=_POWERS)


def _check_results(messages: list[Message]) -> None:
    """The wires drop a result whose call they do not see, as one that the vendor has stored."""
    calls = {call.id for message in messages for call in calls_of(message)}
    if any(message.role == "tool" and message.tool_call_id not in calls for message in messages):
        raise ConfigError("through the broker, a tool's output needs its call in the same input")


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
        raise ConfigError(f"tool_choice asks for {name!r:.40}, which the broker does not pass on")
    return tools, None


def _name(tool: Json) -> str:
    name = field(tool, "name", str, "") or required(tool, "type")
    return function_name(name, field(tool, "namespace", str, ""))


def _effort(reasoning: Json, intake: Intake) -> str | None:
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
