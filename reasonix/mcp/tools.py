"""A server's tools, as an agent's."""

from __future__ import annotations

import collections
import functools
import hashlib
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..agent import Context
from ..agent.tools.protocol import AgentTool
from ..checks import suggest
from ..errors import (
    APIError,
    CancelledError,
    ConfigError,
    ReasonixError,
    ToolError,
)
from ..messages import Part, Tool
from ..observe import log
from . import headers, results
from .rpc import Json

MAX_NAME = 64

#: Sends ``tools/call`` with these parameters, cancel event and headers, and returns the result.
Send = Callable[[Json, threading.Event, Mapping[str, str]], Json]


class ServerTool:
    """The server checks the arguments: its schema may use keywords that we do not know."""

    def __init__(self, spec: Tool, name: str, marks: headers.Marks, send: Send, whose: str) -> None:
        self.spec = spec
        self._whose = whose
        self._name = name
        self._marks = marks
        self._send = send

    def prepare(self, arguments: dict[str, Any], context: Context) -> Callable[[], Any]:
        return functools.partial(self._call, arguments, context.cancel)

    def identity(self) -> Mapping[str, object]:
        return {"server": self._whose, "name": self._name}

    def __repr__(self) -> str:
        return f"<MCP tool {self.spec.name}>"

    def _call(self, arguments: dict[str, Any], cancel: threading.Event) -> str | list[Part]:
        params = {"name": self._name, "arguments": arguments}
        try:
            result = self._send(params, cancel, headers.headers_for(self._marks, arguments))
        except ReasonixError as error:
            # A cancel becomes a result too: an unanswered call would be sent again on a resume.
            said = "The call was cancelled." if isinstance(error, CancelledError) else str(error)
            refused = isinstance(error, APIError) and (error.status or 0) < 500
            doubt = "" if refused or isinstance(error, ConfigError) else "The tool may have run. "
            raise ToolError(doubt + said) from error
        return results.read(result)


def offered(
    listed: list[Any], only: Iterable[str] | None, prefix: str, send: Send, whose: str, server: str
) -> list[AgentTool]:
    found: dict[str, Json] = {}
    for entry in listed:
        if isinstance(entry, dict) and entry.get("name") and isinstance(entry["name"], str):
            found.setdefault(entry["name"], entry)
    wanted = list(found) if only is None else [only] if isinstance(only, str) else list(only)
    names = _names(list(found), prefix)
    tools: list[AgentTool] = []
    for name in dict.fromkeys(wanted):
        if name not in found:
            raise ConfigError(f"{server} has no tool {name!r}. {suggest(str(name), found)}")
        schema, description = found[name].get("inputSchema"), found[name].get("description")
        schema = schema if isinstance(schema, dict) else {}
        try:
            marks = headers.marks_of(schema)
        except ValueError as error:
            log.warning("%s: the tool %a is left out: an x-mcp-header %s", server, name, error)
            continue
        spec = Tool(names[name], description if isinstance(description, str) else "", schema)
        tools.append(ServerTool(spec, name, marks, send, whose))
    return tools


def _names(own: list[str], prefix: str) -> dict[str, str]:
    """Return a name that every vendor takes for each tool. A name that is valid stays."""
    plain = {name: re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name) for name in own}
    plain = {name: re.sub(r"^(?=[0-9-])", "_", made) for name, made in plain.items()}
    uses = collections.Counter(plain.values())
    for name, made in plain.items():
        if len(made) > MAX_NAME or (uses[made] > 1 and made != prefix + name):
            mark = hashlib.sha256(ascii(prefix + name).encode()).hexdigest()[:8]
            plain[name] = f"{made[: MAX_NAME - 9]}_{mark}"
    return plain
