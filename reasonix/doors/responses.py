"""``POST /v1/responses``: OpenAI's Responses protocol, without state, in front of any wire."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs

from .. import jsontext
from ..attachments import File, Image, as_base64, is_url
from ..errors import ConfigError
from ..messages import InvalidToolCall, Message, Part, Tool, ToolCall, calls_of
from ..openai_dicts import field, read_call, read_tool, url_field
from ..request import TOOL_MODES, Request
from ..results import Reply, Usage
from ..wires.wire import Json, present
from . import signatures
from .door import (
    TurnDoor,
    blocks,
    cannot_carry,
    event,
    logprobs_of,
    objects,
    quoted,
    required,
    schema_of,
    server_tool_blocks,
    unsupported,
    url_citation,
    whole_calls,
    with_cache_marks,
)
from .intake import SAMPLING, Intake, other_fields
from .route import HTTPError


class ResponsesDoor(TurnDoor):
    wire = "responses"

    def read(self, asked: Json, intake: Intake) -> Request:
        toolset = Toolset(intake)
        self.writer = ResponsesWriter(self.model, asked, toolset)
        return _read_request(asked, toolset, intake)


# Reading a request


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


def _read_request(asked: Json, toolset: Toolset, intake: Intake) -> Request:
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
_SERVER_BLOCKS = (
    "web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools",
)  # fmt: skip


def _read_history(items: list[Json], toolset: Toolset, intake: Intake) -> Iterator[Message]:
    turn = _AssistantItems(intake)
    for item in items:
        kind = field(item, "type", str, "message" if "role" in item else "item_reference")
        if kind in _SERVER_BLOCKS or item.get("execution") == "server":
            turn.work.append(kind)
        elif kind == "additional_tools":
            toolset.add(objects(item, "tools"), loaded=True)
        elif kind in _OUTPUTS:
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


# The tools that the client runs
#
# Only OpenAI's models know the kinds other than `function`. So the model is offered a function for
# each, and its call goes back to the client as the item of that kind.

_TEXT = {"type": "string"}
_WORDS = {"type": "array", "items": _TEXT}
_NUMBER = {"type": "integer"}
_FIELDS = ("type", "name", "description", "parameters", "strict", "format", "defer_loading")


def _object(needs: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": needs}


_CUSTOM = _object(["input"], input={**_TEXT, "description": "The tool's whole input, as it is."})
#: The tools that have no name of their own. We name the function after the kind.
_BUILT_IN = {
    "tool_search": Tool(
        "tool_search", "Search for further tools.", _object(["query"], query=_TEXT)
    ),
    "local_shell": Tool(
        "local_shell",
        "Run a program. The command is the program and its arguments.",
        _object(["command"], command=_WORDS, working_directory=_TEXT, timeout_ms=_NUMBER),
    ),
    "shell": Tool(
        "shell",
        "Run shell commands, one after the other.",
        _object(["commands"], commands=_WORDS, timeout_ms=_NUMBER, max_output_length=_NUMBER),
    ),
    "apply_patch": Tool(
        "apply_patch",
        "Create, update or delete a file. In the diff, each hunk starts with a line '@@', and each "
        "line with '+', '-' or a space. For a new file it is the lines alone, each after a '+'.",
        _object(
            ["type", "path"],
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path=_TEXT,
            diff=_TEXT,
        ),
    ),
}
#: For each built-in kind, the field of its call that holds the arguments.
_ARGUMENTS = {
    "tool_search": "arguments",
    "local_shell": "action",
    "shell": "action",
    "apply_patch": "operation",
}
CALLS = ("function_call", "custom_tool_call", *(f"{kind}_call" for kind in _BUILT_IN))
_OUTPUTS = ("tool_search_output", *(f"{call}_output" for call in CALLS))


class _Origin(NamedTuple):
    kind: str
    name: str
    namespace: str = ""


def function_name(name: str, namespace: str = "") -> str:
    """Return the one name that the model knows a tool by."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def call_of(item: Json) -> ToolCall | InvalidToolCall:
    """Return the call that the model made, from an item whose type is among `CALLS`."""
    call_id, kind = required(item, "call_id"), item["type"].removesuffix("_call")
    if kind in _BUILT_IN:
        return read_call(call_id, kind, {"arguments": item.get(_ARGUMENTS[kind])})
    name = function_name(required(item, "name"), field(item, "namespace", str, ""))
    if kind == "custom_tool":
        return ToolCall(call_id, name, {"input": field(item, "input", str, "")})
    return read_call(call_id, name, item)


class Toolset:
    """The tools of one request."""

    def __init__(self, intake: Intake) -> None:
        self.search = False
        self._intake = intake
        self._tools: dict[str, Tool] = {}
        self._origins: dict[str, _Origin] = {}
        self._deferred: set[str] = set()

    def add(self, tools: list[Json], *, loaded: bool = False, namespace: str = "") -> list[str]:
        """Add tools and return their names. Those that a search has `loaded` are not deferred."""
        names = []
        for tool in tools:
            kind = field(tool, "type", str, "function")
            if kind == "namespace" and not namespace:
                inner = objects(tool, "tools")
                names += self.add(inner, loaded=loaded, namespace=required(tool, "name"))
            elif function := self._function(kind, tool):
                name = function_name(function.name, namespace)
                self._tools[name] = attrs.evolve(function, name=name) if namespace else function
                self._origins[name] = _Origin(kind, function.name, namespace)
                if tool.get("defer_loading") and not loaded:
                    self._deferred.add(name)
                else:
                    self._deferred.discard(name)
                names.append(name)
            elif namespace:
                raise unsupported("in a namespace, a tool", kind)
            else:
                self._add_vendors_own(kind, tool)
        return names

    def offered(self) -> list[Tool]:
        """Return the functions to offer, without deferred ones if the client can search."""
        waiting = self._deferred if "tool_search" in self._tools else ()
        return [tool for name, tool in self._tools.items() if name not in waiting]

    def item(self, call: ToolCall) -> Json:
        """Return the output item for a call, without its id and status."""
        kind, name, namespace = self._origins.get(call.name) or _Origin("function", call.name)
        item: Json = {"call_id": call.id, "name": name}
        if namespace:
            item["namespace"] = namespace
        if kind == "function":
            return {"type": "function_call", **item, "arguments": json.dumps(call.arguments)}
        if kind == "tool_search":
            return _built_in(kind, call, call.arguments) | {"execution": "client"}
        arguments = _checked(call, self._tools[call.name].parameters)
        if kind == "custom":
            return {"type": "custom_tool_call", **item, "input": arguments["input"]}
        if kind == "local_shell":
            arguments |= {"type": "exec", "env": {}}
        return _built_in(kind, call, arguments)

    def _function(self, kind: str, tool: Json) -> Tool | None:
        """Return the function that stands for a tool, or None if the vendor would run it."""
        if kind == "function":
            self._intake.ignore_rest(tool, (*_FIELDS, "function"), "tools")
            return read_tool(tool)
        if kind == "custom":
            return Tool(required(tool, "name"), self._with_grammar(tool), _CUSTOM)
        if kind == "tool_search" and tool.get("execution") == "client":
            usual = _BUILT_IN[kind]
            description = field(tool, "description", str, usual.description)
            return Tool(kind, description, field(tool, "parameters", dict, usual.parameters))
        is_local = field(tool, "environment", dict, {}).get("type", "local") == "local"
        return _BUILT_IN.get(kind) if is_local and kind != "tool_search" else None

    def _with_grammar(self, tool: Json) -> str:
        description, grammar = field(tool, "description", str, ""), field(tool, "format", dict, {})
        if grammar.get("type") != "grammar":
            return description
        self._intake.ignore("tools.format")  # The model reads it, but nothing enforces it.
        syntax, definition = required(grammar, "syntax"), required(grammar, "definition")
        return (
            f"{description}\n\nThe string `input` must match this {syntax} grammar:\n{definition}"
        )

    def _add_vendors_own(self, kind: str, tool: Json) -> None:
        """Pass on a tool that the vendor runs, or ignore it. Codex offers such tools unasked."""
        intake = self._intake
        is_search = kind.startswith("web_search")
        is_allowed = ("search" if is_search else "tools") in intake.allowed
        # The client would have to run a computer's calls, and no wire reads them.
        if not is_allowed or kind.startswith(("computer", "tool_search")):
            intake.ignore(f"tools.{kind}")
        elif intake.vendor is not None:
            intake.add_tool(tool)
        elif is_search and tool.get("external_web_access") is not False and intake.can_search():
            intake.drop_search_options(tool, ("type", "external_web_access"), kind)
            self.search = True
        else:
            intake.ignore(f"tools.{kind}")


def _built_in(kind: str, call: ToolCall, arguments: Json) -> Json:
    return {"type": f"{kind}_call", "call_id": call.id, _ARGUMENTS[kind]: arguments}


def _checked(call: ToolCall, schema: Json) -> Json:
    """Return a call's arguments if its item can hold them: clients trust the shape of an item."""
    kinds = {"string": str, "array": list, "integer": int}
    arguments = {name: call.arguments.get(name) for name in schema["properties"]}
    for name, value in arguments.items():
        fits = isinstance(value, kinds[schema["properties"][name]["type"]])
        if not fits and (value is not None or name in schema["required"]):
            raise cannot_carry(f"the model called {call.name} without a valid {name!r}")
    return {name: value for name, value in arguments.items() if value is not None}


# Writing the answer: reasoning, one message, images, and then the calls
#
# A turn's signature is known only at its end. In a stream whose text has begun, it therefore comes
# in a reasoning item of its own, after the message.

#: A response repeats these fields of its request. Here are their defaults.
_REPEATED: Json = {
    "instructions": None, "max_output_tokens": None, "metadata": {}, "parallel_tool_calls": True,
    "reasoning": None, "temperature": None, "text": {"format": {"type": "text"}},
    "tool_choice": "auto", "tools": [], "top_p": None, "truncation": "disabled",
}  # fmt: skip
#: The protocol has no reason for a turn that ended in another way, as a paused one does.
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter", "other": None}
#: For the calls whose arguments are text: the field that has it, and how its events are named.
_STREAMED = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}
#: The door cannot take an approval back, but a turn that waits for one must not look empty.
_SHOWN_WORK = (*_SERVER_BLOCKS, "mcp_approval_request")


class ResponsesWriter:
    def __init__(self, model: str, asked: Json, toolset: Toolset) -> None:
        self._toolset = toolset
        self._envelope = {
            "id": ID_PREFIX + secrets.token_hex(12),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            **{k: usual if asked.get(k) is None else asked[k] for k, usual in _REPEATED.items()},
        }
        self._sequence = -1
        self._output: list[Json] = []  # The items that are done.
        self._id = ""  # That of the open item.
        self._thoughts: list[str] = []  # The reasoning that no finished item has.
        # The start of a delta's event, while its item is open.
        self._text = self._thinking = ""

    def opening(self) -> bytes:
        response = self._response("in_progress", [])
        created = self._event("response.created", response=response)
        return created + self._event("response.in_progress", response=response)

    def text(self, piece: str) -> bytes:
        if not self._text:
            return self._begin_text() + self.text(piece)
        self._sequence = number = self._sequence + 1
        return f'{self._text}{quoted(piece)}, "sequence_number": {number}}}\n\n'.encode()

    def reasoning(self, piece: str) -> bytes:
        if not (self._thinking or self._text):
            return self._begin_thinking() + self.reasoning(piece)
        self._thoughts.append(piece)
        if self._text:  # It waits for the item that follows the message.
            return b""
        self._sequence = number = self._sequence + 1
        return f'{self._thinking}{quoted(piece)}, "sequence_number": {number}}}\n\n'.encode()

    def closing(self, reply: Reply) -> bytes:
        last = [*server_tool_blocks(reply, _SHOWN_WORK), *self._last_items(reply)]
        signed = signatures.signature(reply.message) if reply.message.state else None
        events = []
        if self._text:
            events.append(self._end_text(reply))
        if self._thinking:
            events.append(self._end_thinking(signed))
        elif signed or self._thoughts:
            last.insert(0, _reasoning(_new_id("rs"), "".join(self._thoughts), signed))
        events += map(self._whole_item, last)
        response = self._finished(reply, self._output)
        events.append(self._event(f"response.{response['status']}", response=response))
        return b"".join(events)

    def failure(self, error: HTTPError) -> bytes:
        """The openai SDK raises on the first event, and Codex reads the second."""
        start = self.opening() if self._sequence < 0 else b""
        cause = {"code": error.code, "message": str(error)}
        told = self._event("error", **cause, param=None, **error.body)
        response = self._response("failed", self._output, error=cause)
        return start + told + self._event("response.failed", response=response)

    def body(self, reply: Reply) -> Json:
        output = self._last_items(reply)
        if reply.text or not output:
            output.insert(0, _message(_new_id("msg"), reply))
        output = [*server_tool_blocks(reply, _SHOWN_WORK), *output]
        if reply.reasoning or reply.message.state:
            signed = signatures.signature(reply.message) if reply.message.state else None
            output.insert(0, _reasoning(_new_id("rs"), reply.reasoning, signed))
        return self._finished(reply, output)

    def _last_items(self, reply: Reply) -> list[Json]:
        calls = [{"id": _new_id("fc"), **self._toolset.item(call)} for call in whole_calls(reply)]
        return [{**item, "status": "completed"} for item in (*map(_image, reply.images), *calls)]

    def _begin_text(self) -> bytes:
        before = self._end_thinking(None) if self._thinking else b""
        self._id = _new_id("msg")
        item = {"id": self._id, "type": "message", "role": "assistant", "content": []}
        place = self._place(content_index=0)
        self._text = _delta_start("response.output_text.delta", **place, logprobs=[])
        part = {"type": "output_text", "text": "", "annotations": []}
        added = self._added({**item, "status": "in_progress"})
        return before + added + self._event("response.content_part.added", **place, part=part)

    def _end_text(self, reply: Reply) -> bytes:
        item, place = _message(self._id, reply), self._place(content_index=0)
        part = item["content"][0]
        events = [
            self._event(
                "response.output_text.annotation.added", **place, annotation_index=i, annotation=one
            )
            for i, one in enumerate(part["annotations"])
        ]
        events += [
            self._event(
                "response.output_text.done", **place, text=reply.text, logprobs=part["logprobs"]
            ),
            self._event("response.content_part.done", **place, part=part),
            self._done(item),
        ]
        return b"".join(events)

    def _begin_thinking(self) -> bytes:
        self._id = _new_id("rs")
        place = self._place(summary_index=0)
        self._thinking = _delta_start("response.reasoning_summary_text.delta", **place)
        added = self._added(_reasoning(self._id, "", None))
        part = {"type": "summary_text", "text": ""}
        return added + self._event("response.reasoning_summary_part.added", **place, part=part)

    def _end_thinking(self, signed: str | None) -> bytes:
        text, place = "".join(self._thoughts), self._place(summary_index=0)
        self._thinking, self._thoughts = "", []
        part = {"type": "summary_text", "text": text}
        events = [
            self._event("response.reasoning_summary_text.done", **place, text=text),
            self._event("response.reasoning_summary_part.done", **place, part=part),
            self._done(_reasoning(self._id, text, signed)),
        ]
        return b"".join(events)

    def _whole_item(self, item: Json) -> bytes:
        if item["type"] not in _STREAMED:
            return self._added(item) + self._done(item)
        name, kind = _STREAMED[item["type"]]
        self._id = item["id"]
        events = [
            self._added({**item, name: "", "status": "in_progress"}),
            self._event(f"{kind}.delta", **self._place(), delta=item[name]),
            self._event(f"{kind}.done", **self._place(), name=item["name"], **{name: item[name]}),
            self._done(item),
        ]
        return b"".join(events)

    def _place(self, **within: int) -> Json:
        return {"item_id": self._id, "output_index": len(self._output), **within}

    def _added(self, item: Json) -> bytes:
        return self._event("response.output_item.added", output_index=len(self._output), item=item)

    def _done(self, item: Json) -> bytes:
        index = len(self._output)
        self._output.append(item)
        return self._event("response.output_item.done", output_index=index, item=item)

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._sequence += 1
        return event(kind, **fields, sequence_number=self._sequence)

    def _finished(self, reply: Reply, output: list[Json]) -> Json:
        response = self._response(_status(reply), output, usage=_usage(reply.usage))
        if reply.finish_reason in _INCOMPLETE:
            response["incomplete_details"] = {"reason": _INCOMPLETE[reply.finish_reason]}
        return response

    def _response(self, status: str, output: list[Json], **fields: Any) -> Json:
        empty = {"error": None, "incomplete_details": None, "usage": None}
        return {**self._envelope, "status": status, "output": output, **empty, **fields}


def _delta_start(kind: str, **fields: Any) -> str:
    return event(kind, **fields).decode().removesuffix("}\n\n") + ', "delta": '


def _new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


def _status(reply: Reply) -> str:
    return "incomplete" if reply.finish_reason in _INCOMPLETE else "completed"


def _message(item_id: str, reply: Reply) -> Json:
    cited = [{"type": "url_citation", **url_citation(one, reply.text)} for one in reply.citations]
    part = {"type": "output_text", "text": reply.text, "annotations": cited}
    return {
        "id": item_id,
        "type": "message",
        "role": "assistant",
        "status": _status(reply),
        "content": [{**part, "logprobs": logprobs_of(reply)}],
    }


def _reasoning(item_id: str, text: str, signed: str | None) -> Json:
    summary = [{"type": "summary_text", "text": text}] if text else []
    return {"id": item_id, "type": "reasoning", "summary": summary, "encrypted_content": signed}


def _image(image: Image) -> Json:
    if image.data is None:
        raise cannot_carry("the model gave an image by URL, which Responses cannot carry")
    return {
        "id": _new_id("ig"),
        "type": "image_generation_call",
        "output_format": (image.media_type or "").removeprefix("image/"),
        "result": as_base64(image),
    }


def _usage(usage: Usage | None) -> Json | None:
    if usage is None:
        return None
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
