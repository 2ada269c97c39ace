"""A tool's result in MCP, as what a model is told."""

from __future__ import annotations

import base64
from typing import Any

from ..attachments import File, Image
from ..errors import ToolError
from ..formats import jsontext
from ..messages import Part
from .rpc import Json

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def read(result: Json) -> str | list[Part]:
    """Return the content, or raise the `ToolError` that the server reports."""
    content = result.get("content")
    parts = [_part(item) for item in content] if isinstance(content, list) else []
    texts = [part for part in parts if isinstance(part, str)]
    if _adds_to(result.get("structuredContent"), texts):
        texts.append(jsontext.compact(result["structuredContent"]))
        parts.append(texts[-1])
    if result.get("isError"):
        raise ToolError("\n".join(texts) or "The tool failed, and did not say why.")
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _adds_to(structured: Any, texts: list[str]) -> bool:
    """Most servers restate it as text; Python's wraps a plain value as {"result": value}."""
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
    try:
        if kind in _IMAGES:
            return Image(base64.b64decode(encoded), media_type=kind)
        if kind == "application/pdf" or kind.startswith("text/"):
            return File(base64.b64decode(encoded), media_type=kind)
    except ValueError:
        return f"[An attachment of the type {kind:.80} is damaged, and left out.]"
    # Few vendors take it in a tool's result, and their refusal would end the run.
    return f"[An attachment of the type {kind:.80} is left out.]"
