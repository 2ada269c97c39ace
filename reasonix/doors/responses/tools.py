"""The tools that a Responses client runs.

Only OpenAI's models know the kinds other than `function`. So the model is offered a function for
each, and its call goes back to the client as the item of that kind.
"""

from __future__ import annotations

import json
from typing import NamedTuple

import attrs

from ...messages import InvalidToolCall, Tool, ToolCall
from ...openai_dicts import field, read_call, read_tool
from ...wires.wire import Json
from ..door import cannot_carry, objects, required, unsupported
from ..intake import Intake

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
OUTPUTS = ("tool_search_output", *(f"{call}_output" for call in CALLS))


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
