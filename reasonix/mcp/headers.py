"""The arguments that a tool's schema marks with ``x-mcp-header``, as headers of its call."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator
from typing import Any

#: For each marked argument: its header, and its path in the arguments.
Marks = dict[str, tuple[str, ...]]

_MARK = "x-mcp-header"
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII).fullmatch
_DATA = ("const", "default", "enum", "examples")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def marks_of(schema: dict[str, Any]) -> Marks:
    """Return the marks, or raise ValueError if one breaks the specification's rules."""
    marks: Marks = {}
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


def headers_for(marks: Marks, arguments: dict[str, Any]) -> dict[str, str]:
    headers = {}
    for name, path in marks.items():
        value: Any = arguments
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, (str, int, float)):
            text = str(value).lower() if isinstance(value, bool) else str(value)
            headers[f"Mcp-Param-{name}"] = as_header(text)
    return headers


def as_header(text: str) -> str:
    """Return `text` in a form that a header carries unchanged."""
    plain = text.isascii() and text.isprintable() and text == text.strip()
    if plain and not (text.startswith("=?base64?") and text.endswith("?=")):
        return text
    return f"=?base64?{base64.b64encode(text.encode('utf-8', 'replace')).decode()}?="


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
