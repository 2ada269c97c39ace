"""Reads a client's Messages request into a `Request`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from ...anthropic_dicts import attachments_of
from ...errors import ConfigError
from ...messages import Message, Part, Tool, ToolCall
from ...openai_dicts import field, read_tool
from ...request import Request
from ...wires.anthropic.request import MAX_MARKS
from ...wires.state import as_running, with_cache_mark
from ...wires.wire import BUDGETS, Json, present
from .. import signatures
from ..door import blocks, objects, required, unsupported
from ..intake import Intake, NotAllowedError, allows_beta, other_fields

#: The values of anthropic-version. They differ in what Anthropic refuses, not in meaning.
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
_CLIENT_TOOLS = (
    "bash_2", "text_editor_2", "memory_2", "computer_2", "computer_toolset_2", "browser_toolset_2",
    "wait_2",
)  # fmt: skip
_TOOL_FIELDS = ("type", "name", "description", "input_schema", "strict", "cache_control")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def read_request(asked: Json, headers: Mapping[str, str], intake: Intake) -> Request:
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
    tools, search = _tools(_tools_at_end(asked), intake)
    return Request(
        _read_history(asked, intake),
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
    """Pass a user's id on to Claude alone: clients make it longer than other vendors allow."""
    if intake.vendor is not None and metadata.keys() == {"user_id"}:
        intake.hint("safety_identifier", metadata["user_id"], label="metadata")
    elif metadata:
        intake.ignore("metadata")


def _read_edits(management: Json, intake: Intake) -> None:
    """Read context_management. Clearing is a hint; compaction, which runs the model, a power."""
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
    """Return the client's own tools, and whether to turn on another vendor's web search."""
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
        elif kind.startswith("wait_2") and intake.vendor is None:
            tools.append(_wait_tool(tool))
        elif kind.startswith(_CLIENT_TOOLS):
            if intake.vendor is None:
                raise ConfigError(f"only Claude knows {what}. Give the tool an input_schema.")
            intake.add_tool(tool)
        elif not kind.startswith("web_search_"):
            intake.require(what, "tools")
            intake.add_tool(tool)
        elif "search" not in intake.allowed:
            raise NotAllowedError(what, "search")
        elif intake.vendor is not None:
            intake.add_tool(tool)
        else:
            intake.drop_search_options(tool, ("type", "name"), "web_search")
            search = True
    if marks:
        intake.hint("tool_cache", marks, label="cache_control")
    return tools, search


def _wait_tool(tool: Json) -> Tool:
    """Return Claude's tool for waiting as a function, for a model that does not know it."""
    seconds: Json = {"type": "integer", "description": "The longest time to wait."}
    if most := field(tool, "max_wait_seconds", int, 0):
        seconds["maximum"] = most
    return Tool(
        required(tool, "name"),
        "Wait for a tool call that is still running. Call it when you have nothing else to do.",
        {"type": "object", "properties": {"timeout_seconds": seconds}},
    )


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
    """Return the limit on output, within what another vendor's model takes.

    The protocol requires one, so clients send Claude's own. Only Claude takes 0.
    """
    if asked.get("max_tokens") is None:
        return None
    wanted, most = field(asked, "max_tokens", int, 0), intake.most_output()
    if wanted == 0 and intake.vendor is None:
        return 1
    if most and wanted > most and intake.vendor is None:
        intake.ignore("max_tokens")
        return most
    return wanted


def _effort(thinking: Json, level: str, intake: Intake) -> Any:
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


# Reading the system text and the messages


#: Claude Code's first system block. It differs from one request to the next, so for any vendor but
#: Anthropic, which removes it, it would defeat the prompt cache.
_BILLING = "x-anthropic-billing-header:"
#: Where each kind of thinking block has what the client must send back.
_SIGNED = {"thinking": "signature", "redacted_thinking": "data"}
#: How the types end of the blocks that record a vendor's own work.
SERVER_BLOCKS = ("_tool_use", "_tool_result", "_tool_listing", "compaction", "fallback")
_TOOL_CHANGES = {
    "tool_addition": "The tool {} is available.",
    "tool_removal": "The tool {} is no longer available.",
}


def _read_history(asked: Json, intake: Intake) -> list[Message]:
    messages = list(_system(blocks(asked, "system", "text"), intake))
    history = objects(asked, "messages")
    last_user = max((at for at, m in enumerate(history) if m.get("role") == "user"), default=0)
    for at, given in enumerate(history):
        intake.ignore_rest(given, ("role", "content", "clear_at"), "messages")
        role, content = given.get("role"), blocks(given, "content", "text")
        if role == "user":
            messages += _user(content, intake)
        elif role == "assistant":
            messages += [_assistant(turn, intake) for turn in _turns(content)]
        elif role == "system":
            if given.get("clear_at") != "next_user_message" or at > last_user:
                messages += _system(content, intake)
        else:
            raise ConfigError(f"a role is user, assistant or system; not {role!r:.40}")
    return messages


def _tools_at_end(asked: Json) -> list[Json]:
    """Return the body's tools, after the changes that its system messages make."""
    tools = objects(asked, "tools")
    added: dict[str, Json] = {}
    removed: set[str] = set()
    for message in objects(asked, "messages"):
        for block in blocks(message, "content", "text") if message.get("role") == "system" else ():
            if block.get("type") == "tool_removal":
                removed.add(required(_changed(block), "name"))
            elif block.get("type") == "tool_addition":
                tool = _changed(block)
                removed.discard(required(tool, "name"))
                if tool.get("type") != "tool_reference":
                    added[tool["name"]] = tool
    kept = [tool for tool in tools if field(tool, "name", str, "") not in added]
    return [tool for tool in (*kept, *added.values()) if tool.get("name") not in removed]


def _changed(block: Json) -> Json:
    """Return the definition of the tool that a block adds or removes, or the reference to it."""
    tool = field(block, "tool", dict, {})
    if tool.get("type") not in ("tool_reference", "tool_definition"):
        raise unsupported("a change to a tool", tool.get("type"))
    return field(tool, "definition", dict, tool)


def _system(content: list[Json], intake: Intake) -> Iterator[Message]:
    for block in content:
        kind = field(block, "type", str, "")
        if kind in _TOOL_CHANGES:
            text = _TOOL_CHANGES[kind].format(required(_changed(block), "name"))
        elif kind == "text":
            text = field(block, "text", str, "")
        else:
            raise unsupported("a system block", kind)
        if text.startswith(_BILLING) and "\n" not in text and intake.vendor is None:
            intake.ignore("system.billing_header")
        elif text:
            yield _marked(Message("system", text), block)


def _user(content: list[Json], intake: Intake) -> Iterator[Message]:
    parts: list[Part] = []
    marks = []
    for block in content:
        if block.get("type") == "tool_result":
            yield _result(block, intake)
        elif added := _parts(block, intake):
            parts += added
            if block.get("cache_control"):
                marks.append((block, len(parts) - 1))
    if parts:
        message = Message("user", _content(parts))
        for block, index in marks[-MAX_MARKS:]:
            message = _marked(message, block, index)
        yield message


def _result(block: Json, intake: Intake) -> Message:
    inner = blocks(block, "content", "text")
    parts: list[Part] = []
    state = {}
    for item in inner:
        if item.get("type") != "browser_state":
            parts += _parts(item, intake)
        elif intake.vendor is None:
            parts.append(json.dumps(_without_mark(item)))
        else:
            state["browser_state"] = _without_mark(item)
    message = Message(
        "tool",
        _content(parts),
        tool_call_id=required(block, "tool_use_id"),
        is_error=field(block, "is_error", bool, False) or block.get("status") == "failed",
        state=state or None,
    )
    if block.get("status") == "running":
        message = as_running(message)
    return _marked(message, next((b for b in (block, *inner) if b.get("cache_control")), block))


def _content(parts: list[Part]) -> Part | list[Part]:
    """Return a single part bare: some chat servers take only a string as content."""
    return parts[0] if len(parts) == 1 else parts


def _parts(block: Json, intake: Intake) -> list[Part]:
    kind = block.get("type")
    parts: list[Part]
    if kind == "text":
        parts = [field(block, "text", str, "")]
    elif kind == "tool_reference":
        parts = [_TOOL_CHANGES["tool_addition"].format(required(block, "tool_name"))]
    elif kind == "container_upload":
        parts = [intake.stored_file(block)]
    elif kind not in ("image", "document", "search_result"):
        raise unsupported("a content block", kind)
    else:
        if field(block, "citations", dict, {}).get("enabled"):
            intake.hint("citations", True)
        if block.get("transformations"):
            intake.ignore("image.transformations")
        parts = [field(block, "context", str, ""), *_attachments(block, intake)]
    return [part for part in parts if part]


def _attachments(block: Json, intake: Intake) -> list[Part]:
    if block["type"] != "search_result" and field(block, "source", dict, {}).get("type") == "file":
        return [intake.stored_file(block)]
    return attachments_of(block, lambda inner: _parts(inner, intake))


def _turns(content: list[Json]) -> Iterator[list[Json]]:
    """Split an assistant's blocks into the turns that a client has joined, as after a pause.

    Each had one signature: in its first block, or in a redacted one that only calls follow.
    """
    turn: list[Json] = []
    carrier = None
    for block in content:
        signs = bool(_our_signature(block))
        is_late = carrier == "redacted_thinking" and block.get("type") != "tool_use"
        if carrier and (signs or is_late):
            yield turn
            turn, carrier = [], None
        if signs:
            carrier = block["type"]
        turn.append(block)
    yield turn


def _our_signature(block: Json) -> str:
    kind = field(block, "type", str, "")
    signed = field(block, _SIGNED[kind], str, "") if kind in _SIGNED else ""
    return signed if signed.startswith(signatures.PREFIX) else ""


def _assistant(content: list[Json], intake: Intake) -> Message:
    texts, thoughts, calls = [], [], []
    layout: list[Json] = []
    signed = ""
    for block in content:
        kind = field(block, "type", str, "")
        if kind == "text":
            texts.append(field(block, "text", str, ""))
            layout.append({"text": len(texts[-1]), "with": {}})
        elif kind == "tool_use":
            arguments = field(block, "input", dict, {})
            calls.append(ToolCall(required(block, "id"), required(block, "name"), arguments))
            toolset = field(block, "toolset_name", str, "") if intake.vendor else ""
            layout.append({"call": calls[-1].id, "with": present(toolset_name=toolset)})
        elif kind not in _SIGNED and not kind.endswith(SERVER_BLOCKS):
            raise unsupported("an assistant's block", kind)
        elif _our_signature(block):
            signed = _our_signature(block)
            thoughts.append(field(block, "thinking", str, ""))
        elif intake.vendor is None:  # It came straight from Anthropic, and only that can read it.
            intake.ignore(f"messages.{kind}")
        else:
            layout.append({"with": _without_mark(block)})
    message = Message("assistant", "".join(texts), reasoning="".join(thoughts), tool_calls=calls)
    if signed:
        message = intake.signatures.restore(message, signed)
    elif any(slot["with"] for slot in layout):
        state = {"vendor": intake.vendor, "layout": layout}
        message = intake.signatures.screen(attrs.evolve(message, state=state))
    return _marked(message, next((b for b in content if b.get("cache_control")), {}))


def _without_mark(block: Json) -> Json:
    return {name: value for name, value in block.items() if name != "cache_control"}


def _marked(message: Message, block: Json, part: int | None = None) -> Message:
    """Return `message` with the cache mark of `block`, if that has one."""
    mark = field(block, "cache_control", dict, {})
    return with_cache_mark(message, field(mark, "ttl", str, "") or None, part) if mark else message
