"""A tool's result in MCP, as what a model is told."""

from __future__ import annotations

import base64
from collections.abc import Callable
from typing import Any

from ..attachments import File, Image, attach
from ..errors import ToolError
from ..formats import jsontext
from ..messages import Part
from .rpc import Json

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_PDF = "application/pdf"


def read(result: Json, redact: Callable[[str], str]) -> str | list[Part]:
    """Return the content, or raise the `ToolError` that the server reports."""
    content = result.get("content")
    parts = [_part(item) for item in content] if isinstance(content, list) else []
    texts = [part for part in parts if isinstance(part, str)]
    if _adds_to(result.get("structuredContent"), texts):
        texts.append(jsontext.compact(result["structuredContent"]))
        parts.append(texts[-1])
    if result.get("isError"):
        raise ToolError(redact("\n".join(texts)) or "The tool failed, and did not say why.")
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
