"""An answer's JSON Schema, as each vendor can take it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..formats import jsontext

#: The schema that asks for no more than what vendors call JSON mode.
ANY_OBJECT = {"type": "object"}

_MAPS = ("properties", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf")
_SHAPE = {"type", "description", "title", "enum", "const", "$ref", "anyOf", "items", "required"}
_SHAPE |= {*_MAPS, "additionalProperties", "format"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_BOUNDS = {"pattern", "minimum", "maximum", "multipleOf", "minItems", "maxItems"}


def instruction(schema: dict[str, Any]) -> str:
    """Return the system text that stands in for a schema where the vendor cannot enforce it."""
    return f"Answer with JSON alone. It must match this JSON Schema:\n{jsontext.compact(schema)}"


def is_strict(schema: dict[str, Any]) -> bool:
    """Tell whether OpenAI's strict mode takes `schema`: closed objects, every field required."""
    return schema.get("type") == "object" and all(
        _typed(node)
        and node.keys() <= _SHAPE | _BOUNDS
        and node.get("format", "date") in _FORMATS
        and ("$ref" not in node or len(node) == 1)
        and (not _is_object(node) or _closed_and_required(node))
        for node in _nodes(schema)
    )


def for_anthropic(schema: dict[str, Any]) -> dict[str, Any] | None:
    """Return `schema` with closed objects and its bounds in prose; None if it cannot be done."""
    fits = all(_typed(node) and not _is_map(node) for node in _nodes(schema))
    return _reduced(schema) if fits and not _is_recursive(schema) else None


def _nodes(node: Any) -> Iterator[Any]:
    yield node
    if isinstance(node, dict):
        children = [child for name in _MAPS for child in node.get(name, {}).values()]
        children += [child for name in _LISTS for child in node.get(name, ())]
        for child in children + ([node["items"]] if "items" in node else []):
            yield from _nodes(child)


def _typed(node: Any) -> bool:
    return (
        isinstance(node, dict)
        and any(name in node for name in ("type", "enum", "const", "$ref", *_LISTS))
        and (node.get("type") != "array" or "items" in node)
    )


def _is_object(node: dict[str, Any]) -> bool:
    kind = node.get("type")
    return kind == "object" or (isinstance(kind, list) and "object" in kind)


def _is_map(node: dict[str, Any]) -> bool:
    return _is_object(node) and bool(node.get("additionalProperties", "properties" not in node))


def _closed_and_required(node: dict[str, Any]) -> bool:
    names = set(node.get("properties", ()))
    return node.get("additionalProperties") is False and names == set(node.get("required", ()))


def _is_recursive(schema: dict[str, Any]) -> bool:
    named = {f"#/{map}/{name}": node for map in _MAPS for name, node in schema.get(map, {}).items()}
    needs = {
        name: {node["$ref"] for node in _nodes(root) if "$ref" in node}
        for name, root in {**named, "#": schema}.items()
    }
    while settled := [name for name, refs in needs.items() if refs.isdisjoint(needs)]:
        needs = {name: refs for name, refs in needs.items() if name not in settled}
    return bool(needs)


def _reduced(node: dict[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    prose = {}
    for name, value in node.items():
        if name in _MAPS:
            kept[name] = {key: _reduced(child) for key, child in value.items()}
        elif name in _LISTS:
            kept[name.replace("oneOf", "anyOf")] = [_reduced(child) for child in value]
        elif name in _SHAPE and (name != "format" or value in {*_FORMATS, "uri"}):
            kept[name] = _reduced(value) if name == "items" else value
        elif name != "$schema":
            prose[name] = value
    if _is_object(node):
        kept["additionalProperties"] = False
    if prose:
        kept["description"] = f"{kept.get('description', '')} {jsontext.compact(prose)}".strip()
    return kept
