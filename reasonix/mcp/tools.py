"""A server's tools as an agent's: their names and schemas, their calls, and their results."""

from __future__ import annotations

import base64
import collections
import functools
import hashlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .. import jsontext
from ..agent.tool_results import MAX_RESULT_TEXT
from ..agent.tools import AgentTool, Context, NotRun
from ..attachments import File, Image, attach
from ..checks import suggest
from ..codec import Mismatch
from ..codec.converter import with_repair
from ..codec.validation import Validator
from ..errors import APIError, CancelledError, ConfigError, ReasonixError, ToolError, may_have_run
from ..messages import Part, Tool
from ..observe import log
from .client import McpClient
from .rpc import Json, as_header, was_not_run

MAX_NAME = 64
#: The most items of one result that are read. No more could be shown, and reading millions would
#: outlast the call's timeout.
MAX_ITEMS = MAX_RESULT_TEXT

_SHAPES: dict[str, type] = {
    **dict.fromkeys(("properties", "$defs", "definitions"), dict),
    **dict.fromkeys(("required", "anyOf", "oneOf", "allOf"), list),
}
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_PDF = "application/pdf"

#: For each argument that a schema marks with ``x-mcp-header``: that header, and its path.
HeaderMarks = dict[str, tuple[str, ...]]

_MARK = "x-mcp-header"
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII).fullmatch
_DATA = ("const", "default", "enum", "examples")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


class ServerTool:
    """One tool of a server, as an `AgentTool`. `name` is the server's own name for it."""

    def __init__(
        self, spec: Tool, name: str, marks: HeaderMarks, client: McpClient, repeatable: bool
    ) -> None:
        self.spec = spec
        self.repeatable = repeatable
        self._name = name
        self._marks = marks
        self._client = client

    def prepare(self, arguments: dict[str, Any], context: Context) -> Callable[[], Any]:
        arguments = with_repair(self._checked, arguments, self.spec.parameters)
        return functools.partial(self._call, arguments, context.cancel)

    def identity(self) -> Mapping[str, object]:
        identity = {"server": self._client.identity, "name": self._name}
        if self._client.login is None:
            return identity
        login, unverified = self._client.login.identity()
        return {**identity, "login": login, "(account)": f"{login} {unverified}"}

    def __repr__(self) -> str:
        return f"<MCP tool {self.spec.name}>"

    @functools.cached_property
    def _validator(self) -> Validator | None:
        """The check of the whole schema, of which a vendor may have been sent only a part."""
        try:
            return Validator(self.spec.parameters, "the tool's schema")
        except ConfigError:  # It uses something that we cannot check, so only the server does.
            return None

    def _checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments, or raise `Mismatch`. In MCP a null may stand for "left out"."""
        validator = self._validator
        if validator is not None and (problems := validator.problems(arguments)):
            given = {name: value for name, value in arguments.items() if value is not None}
            if validator.problems(given):
                raise Mismatch(*problems)
        return arguments

    def _call(self, arguments: dict[str, Any], cancel: threading.Event) -> str | list[Part]:
        try:
            self._client.start(cancel)
        except CancelledError as error:
            raise NotRun(error) from None
        except ReasonixError as error:
            raise ToolError(f"Not run: {error}") from error
        params = {"name": self._name, "arguments": arguments}
        marked = headers_for(self._marks, arguments)
        try:
            result = self._client.request("tools/call", params, cancel, marked)
        except ReasonixError as error:
            if isinstance(error, CancelledError) and was_not_run(error):
                raise NotRun(error) from None
            raise _what_happened(error) from error
        return read_result(result, self._client.redact)


def _what_happened(error: ReasonixError) -> ToolError:
    """Return what the model is told of a call that was sent and got no result."""
    if was_not_run(error):
        return ToolError(f"Not run: {error}")
    if isinstance(error, CancelledError):  # Left unanswered, it would be sent again on a resume.
        return may_have_run("The tool may have run. The call was cancelled.")
    is_refusal = isinstance(error, APIError) and (error.status or 0) < 500
    if is_refusal or isinstance(error, ConfigError):
        return ToolError(str(error))
    return may_have_run(f"The tool may have run. {error}")


def offered(
    listed: list[Any],
    only: Iterable[str] | None,
    prefix: str,
    client: McpClient,
    repeatable: bool = False,
) -> list[AgentTool]:
    """Return the entries of a server's list as tools: all, or `only` those with these names."""
    found: dict[str, Json] = {}
    for entry in listed:
        if isinstance(entry, dict) and entry.get("name") and isinstance(entry["name"], str):
            found.setdefault(entry["name"], entry)
    names, server = _names(list(found), prefix), client.name
    tools: list[AgentTool] = []
    for name in dict.fromkeys(found if only is None else only):
        if name not in found:
            raise ConfigError(f"{server} has no tool {name!r}. {suggest(str(name), found)}")
        schema, description = _schema_of(found[name]), found[name].get("description")
        try:
            marks = marks_of(schema)
        except ValueError as error:
            log.warning("%s: the tool %a is left out: an x-mcp-header %s", server, name, error)
            continue
        spec = Tool(names[name], description if isinstance(description, str) else "", schema)
        tools.append(ServerTool(spec, name, marks, client, repeatable))
    return tools


def _schema_of(entry: Json) -> Json:
    """Return a tool's schema, less malformed keywords: some languages write {} as [] or null."""
    schema = entry.get("inputSchema")
    keywords = schema.items() if isinstance(schema, dict) else ()
    return {name: rule for name, rule in keywords if isinstance(rule, _SHAPES.get(name, object))}


def _names(own: list[str], prefix: str) -> dict[str, str]:
    """Return, for each of the server's names, one that is valid for any tool of an agent.

    `approve` sees these names and stored rows are keyed by them, so the rule must not change.
    """
    plain = {name: re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name) for name in own}
    plain = {name: re.sub(r"^(?=[0-9-])", "_", made) for name, made in plain.items()}
    uses = collections.Counter(plain.values())
    for name, made in plain.items():
        if len(made) > MAX_NAME or (uses[made] > 1 and made != prefix + name):
            mark = hashlib.sha256(ascii(prefix + name).encode()).hexdigest()[:8]
            plain[name] = f"{made[: MAX_NAME - 9]}_{mark}"
    return plain


# Results.


def read_result(result: Json, redact: Callable[[str], str]) -> str | list[Part]:
    """Return a call's result as a message's content, or raise the `ToolError` that it reports."""
    content = result.get("content")
    items = content if isinstance(content, list) else []
    parts = [_part(item) for item in items[:MAX_ITEMS]]
    if len(items) > MAX_ITEMS:
        parts.insert(0, f"[Only the first {MAX_ITEMS} of {len(items)} items follow.]")
    texts = [part for part in parts if isinstance(part, str)]
    if _adds_to(result.get("structuredContent"), texts):
        texts.append(jsontext.compact(result["structuredContent"]))
        parts.append(texts[-1])
    if result.get("isError"):
        raise ToolError(redact("\n".join(texts)) or "The tool failed, and did not say why.")
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _adds_to(structured: Any, texts: list[str]) -> bool:
    """Tell whether a result's structured content says something that its texts do not.

    Most servers restate it as text, and Python's SDK wraps a plain value as {"result": value}.
    """
    if sum(map(len, texts)) > MAX_RESULT_TEXT:  # It would be cut off, and comparing takes long.
        return False
    if structured is None or not texts:
        return structured is not None
    wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
    return not wrapped and structured not in map(jsontext.parse_object, texts)


def _part(item: Any) -> Part:
    data = item.get("resource", item) if isinstance(item, dict) else None
    if not isinstance(data, dict):
        return jsontext.compact(item)
    if isinstance(data.get("text"), str):
        return str(data["text"])
    encoded, kind = data.get("data") or data.get("blob"), str(data.get("mimeType")).lower()
    if not isinstance(encoded, str):  # A link, or a kind that a later revision added.
        return jsontext.compact(item)
    # A vendor's refusal would end the run, and every later one on the same history.
    if kind not in _IMAGES and kind != _PDF and not kind.startswith("text/"):
        return f"[An attachment of the type {kind:.80} is left out.]"
    return _attachment(encoded, kind) or (
        f"[An attachment of the type {kind:.80} is damaged, and left out.]"
    )


def _attachment(encoded: str, kind: str) -> Image | File | None:
    try:
        data = base64.b64decode(encoded)
        if kind.startswith("text/"):
            return File(data, media_type=kind)
        found = attach(data)  # By its bytes, whatever it was called.
    except ValueError:
        return None
    return found if found.media_type in (*_IMAGES, _PDF) else None


# Arguments that are also sent as headers.


def marks_of(schema: dict[str, Any]) -> HeaderMarks:
    """Return a schema's marks, or raise ValueError if one breaks the specification's rules."""
    marks: HeaderMarks = {}
    for path, node in _subschemas(schema, ()):
        if _MARK in node:
            name = node[_MARK]
            if not (path and isinstance(name, str) and _TOKEN(name)):
                raise ValueError("is not a header's name, or is not on a plain property")
            if node.get("type") not in ("string", "integer", "boolean"):
                raise ValueError("is not on a string, an integer or a boolean")
            if name.lower() in map(str.lower, marks):
                raise ValueError("is used twice")
            marks[name] = path
    return marks


def headers_for(marks: HeaderMarks, arguments: dict[str, Any]) -> dict[str, str]:
    headers = {}
    for name, path in marks.items():
        value: Any = arguments
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, (str, int, float)):
            text = str(value).lower() if isinstance(value, bool) else str(value)
            headers[f"Mcp-Param-{name}"] = as_header(text)
    return headers


def _subschemas(
    node: Any, path: tuple[str, ...] | None
) -> Iterator[tuple[tuple[str, ...] | None, dict[str, Any]]]:
    """Yield each schema with its path, which is None unless only ``properties`` lead to it."""
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item, None)
    elif isinstance(node, dict):
        yield path, node
        for keyword, value in node.items():
            if keyword in _MAPS and isinstance(value, dict):
                plain = path is not None and keyword == "properties"
                for name, child in value.items():
                    yield from _subschemas(child, (*(path or ()), name) if plain else None)
            elif keyword not in _DATA:
                yield from _subschemas(value, None)
