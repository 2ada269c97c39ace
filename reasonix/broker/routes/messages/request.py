"""A Messages body and its headers, read into a `Request`."""

from __future__ import annotations

from collections.abc import Mapping

from ....errors import ConfigError
from ....formats.openai_dicts import field, read_tool
from ....messages import Tool
from ....request import Request
from ....wires.wire import BUDGETS, Json
from ..door.fields import objects, required, unsupported
from ..door.intake import Intake, other_fields
from ..extra import allows_beta, not_allowed
from . import history

#: They differ in what Anthropic refuses, not in what a request or an answer means.
VERSIONS = ("2023-06-01", "2026-10-21")

_READ_HERE = {
    "model", "messages", "system", "stream", "max_tokens", "temperature", "stop_sequences", "tools",
    "tool_choice", "thinking", "output_config", "output_format", "context_management",
    "metadata",
}  # fmt: skip
_HINTS = ("top_p", "top_k", "cache_control")
#: Without these the answer would be another, so they are passed on or refused.
_POWERS = ("mcp_servers", "container", "thread", "resumption", "compaction", "inference_geo")
#: Tools that Anthropic defines and the client runs.
_CLIENT_TOOLS = ("bash_2", "text_editor_2", "memory_2", "computer_2")
_TOOL_FIELDS = ("type", "name", "description", "input_schema", "strict", "cache_control")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def read(asked: Json, headers: Mapping[str, str], intake: Intake) -> Request:
    version = headers.get("anthropic-version", VERSIONS[0]).strip()
    if version not in VERSIONS:
        raise ConfigError(f"anthropic-version is {' or '.join(VERSIONS)}; not {version!r:.40}")
    _read_betas(headers.get("anthropic-beta", ""), intake)
    intake.sort(other_fields(asked, _READ_HERE), hints=_HINTS, powers=_POWERS)
    _read_edits(field(asked, "context_management", dict, {}), intake)
    _read_metadata(field(asked, "metadata", dict, {}), intake)
    config = field(asked, "output_config", dict, {})
    intake.ignore_rest(config, ("effort", "format"), "output_config")
    answer_format = field(config, "format", dict, {}) or field(asked, "output_format", dict, {})
    tools, search = _tools(history.tools_at_end(asked), intake)
    return Request(
        history.read(asked, intake),
        tools=tools,
        tool_choice=_choice(field(asked, "tool_choice", dict, {}), tools, search, intake),
        temperature=asked.get("temperature"),
        max_tokens=_max_tokens(asked, intake),
        stop=field(asked, "stop_sequences", list, []),
        effort=_effort(
            field(asked, "thinking", dict, {}), field(config, "effort", str, ""), intake
        ),
        schema=field(answer_format, "schema", dict, {}) if answer_format else None,
        search=search or None,
        extra=intake.extra or None,
    )


def _read_betas(header: str, intake: Intake) -> None:
    betas = [beta for beta in map(str.strip, header.split(",")) if beta]
    passed = [beta for beta in betas if allows_beta(beta, intake.allowed)]
    if passed:
        intake.hint("betas", passed, label="anthropic-beta")
    if len(passed) < len(betas):
        intake.ignore("anthropic-beta")


def _read_metadata(metadata: Json, intake: Intake) -> None:
    """Other vendors limit a user's id to fewer characters than clients put in it."""
    if intake.vendor is not None and metadata.keys() == {"user_id"}:
        intake.hint("safety_identifier", metadata["user_id"], label="metadata")
    elif metadata:
        intake.ignore("metadata")


def _read_edits(management: Json, intake: Intake) -> None:
    """Clearing old blocks is a hint. Compaction has the vendor run the model once more."""
    edits = objects(management, "edits")
    clearing = [edit for edit in edits if field(edit, "type", str, "").startswith("clear_")]
    if edits and intake.vendor and "context_management" in intake.allowed:
        intake.extra["context_management"] = management
        return
    if clearing:
        intake.hint("context_management", {"edits": clearing})
    if len(clearing) < len(edits):
        intake.ignore("context_management")


def _tools(given: list[Json], intake: Intake) -> tuple[list[Tool], bool]:
    """Return the client's own tools, and whether another wire should search."""
    tools, marks, search = [], {}, False
    for tool in given:
        kind = field(tool, "type", str, "custom")
        what = f"a tool of type {kind!r:.40}"
        if kind == "custom":
            intake.ignore_rest(tool, _TOOL_FIELDS, "tools")
            tools.append(read_tool({name: tool.get(name) for name in _TOOL_FIELDS[1:]}))
            if mark := field(tool, "cache_control", dict, {}):
                marks[tools[-1].name] = mark
        elif kind.startswith("tool_search_tool_"):  # We offer the model every tool at once.
            intake.ignore("tools.tool_search")
        elif kind.startswith(_CLIENT_TOOLS):
            if intake.vendor is None:
                raise ConfigError(f"only Claude knows {what}. Give the tool an input_schema.")
            intake.add_tool(tool)
        elif not kind.startswith("web_search_"):
            intake.require(what, "tools")
            intake.add_tool(tool)
        elif "search" not in intake.allowed:
            raise not_allowed(what, "search")
        elif intake.vendor is not None:
            intake.add_tool(tool)
        else:
            intake.ignore_rest(tool, ("type", "name"), "web_search")
            search = True
    if marks:
        intake.hint("tool_cache", marks, label="cache_control")
    return tools, search


def _choice(choice: Json, tools: list[Tool], search: bool, intake: Intake) -> str | None:
    if not choice:
        return None
    kind = field(choice, "type", str, "")
    if kind not in (*_CHOICES, "tool"):
        raise unsupported("a tool_choice", kind)
    if field(choice, "disable_parallel_tool_use", bool, False):
        intake.hint("parallel_tool_calls", False, label="disable_parallel_tool_use")
    name = required(choice, "name") if kind == "tool" else _CHOICES[kind]
    is_foreign = kind == "tool" and all(tool.name != name for tool in tools)
    if is_foreign and "tools" in intake.extra:
        intake.extra["tool_choice"] = choice
        return None
    if search and (is_foreign or not tools):  # No other wire can be made to search.
        intake.ignore("tool_choice")
        return None
    return name


def _max_tokens(asked: Json, intake: Intake) -> int | None:
    """The protocol requires it, so clients send Claude's limit, which other models refuse."""
    if asked.get("max_tokens") is None:
        return None
    wanted, most = field(asked, "max_tokens", int, 0), intake.most_output()
    if most and wanted > most and intake.vendor is None:
        intake.ignore("max_tokens")
        return most
    return wanted


def _effort(thinking: Json, level: str, intake: Intake) -> str | None:
    """Hand Claude the settings as they are, and return the nearest effort for any other model."""
    kind, effort = field(thinking, "type", str, ""), level or None
    if kind == "disabled":
        effort = "none"
    elif kind == "enabled" and not level:
        budget = field(thinking, "budget_tokens", int, 0)
        effort = next((name for name in ("low", "medium") if budget <= BUDGETS[name]), "high")
    if thinking:
        intake.hint("thinking", thinking, translated=effort is not None)
    if level:
        intake.hint("output_effort", level, translated=True)
    return effort
