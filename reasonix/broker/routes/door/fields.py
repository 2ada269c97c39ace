"""Typed reading of a client's JSON, for what more than one door takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ....errors import ConfigError
from ....formats import jsontext
from ....formats.openai_dicts import field
from ....wires.schemas import ANY_OBJECT
from ....wires.wire import Json


def read_body(body: bytes) -> Json:
    try:
        asked = jsontext.parse(body)
    except ValueError as error:
        raise ConfigError(f"the body is not valid JSON: {error}") from None
    if not isinstance(asked, dict):
        raise ConfigError("the body must be a JSON object")
    return asked


def objects(data: Mapping[str, Any], name: str) -> list[Json]:
    """Return a field that is a list of objects, or none if it is absent."""
    items = field(data, name, list, [])
    if not all(isinstance(item, dict) for item in items):
        raise ConfigError(f"{name!r} must be a list of objects")
    return items


def blocks(data: Mapping[str, Any], name: str, text_type: str) -> list[Json]:
    """Return a field that is a list of content blocks, or a string that stands for one."""
    if isinstance(data.get(name), str):
        return [{"type": text_type, "text": data[name]}]
    return objects(data, name)


def required(data: Mapping[str, Any], name: str) -> str:
    """Return a field that is text, and not empty."""
    text = field(data, name, str, "")
    if not text:
        raise ConfigError(f"{name!r} is required")
    return text


def schema_of(answer_format: Json, described: Json, name: str) -> Json | None:
    """Return the schema that OpenAI's field `name` asks for. `described` would hold it."""
    kind = answer_format.get("type", "text")
    if kind not in ("text", "json_object", "json_schema"):
        raise ConfigError(f"{name}'s type is text, json_object or json_schema")
    return None if kind == "text" else field(described, "schema", dict, ANY_OBJECT)


def unsupported(what: str, kind: object) -> ConfigError:
    return ConfigError(f"{what} of type {kind!r:.40} is not supported")
