"""Checking a value against a JSON Schema that was given as a dict, not made from a type.

The jsonschema package needs a compiled dependency, so this checks the keywords in `_CHECKS` and
those that nest. Others are left to the vendor.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

MAX_PROBLEMS = 10


def is_whole(value: Any) -> bool:
    """Tell whether JSON Schema calls `value` an integer, as it does 2.0."""
    return type(value) is int or (type(value) is float and value.is_integer())


def same(a: Any, b: Any) -> bool:
    """Compare as JSON does, where true is not 1."""
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


_TYPES: dict[str, Callable[[Any], bool]] = {
    "null": lambda value: value is None,
    "boolean": lambda value: type(value) is bool,
    "integer": is_whole,
    "number": lambda value: type(value) in (int, float),
    "string": lambda value: type(value) is str,
    "array": lambda value: type(value) is list,
    "object": lambda value: type(value) is dict,
}

# For each keyword: the type that it applies to, if only one, and its test.
_CHECKS: dict[str, tuple[str | None, Callable[[Any, Any], Any]]] = {
    "type": (
        None,
        lambda v, rule: any(_TYPES[t](v) for t in ([rule] if type(rule) is str else rule)),
    ),
    "enum": (None, lambda value, rule: any(same(value, option) for option in rule)),
    "const": (None, same),
    "minimum": ("number", lambda value, rule: value >= rule),
    "maximum": ("number", lambda value, rule: value <= rule),
    "exclusiveMinimum": ("number", lambda value, rule: type(rule) is bool or value > rule),
    "exclusiveMaximum": ("number", lambda value, rule: type(rule) is bool or value < rule),
    "minLength": ("string", lambda value, rule: len(value) >= rule),
    "maxLength": ("string", lambda value, rule: len(value) <= rule),
    "pattern": ("string", lambda value, rule: re.search(rule, value)),
    "minItems": ("array", lambda value, rule: len(value) >= rule),
    "maxItems": ("array", lambda value, rule: len(value) <= rule),
    "required": ("object", lambda value, rule: value.keys() >= set(rule)),
}


def problems(value: Any, schema: Any, root: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the path and the broken rule wherever `value` does not fit `schema`."""
    if isinstance(schema, bool):
        yield from () if schema else [(path, "is not allowed")]
        return
    for keyword, (kind, test) in _CHECKS.items():
        applies = keyword in schema and (kind is None or _TYPES[kind](value))
        if applies and not test(value, schema[keyword]):
            yield path, f"must satisfy {json.dumps({keyword: schema[keyword]})}"
    for part in [*schema.get("allOf", ()), *_referred(schema, root)]:
        yield from problems(value, part, root, path)
    for options in filter(None, (schema.get("anyOf"), schema.get("oneOf"))):
        if all(any(problems(value, option, root)) for option in options):
            yield path, "matches none of its alternatives"
    if isinstance(value, dict):
        other = "patternProperties" in schema or schema.get("additionalProperties", True)
        for name, item in value.items():
            rule = schema.get("properties", {}).get(name, other)
            yield from problems(item, rule, root, f"{path}.{name:.40}")
    elif isinstance(value, list):
        first, rest = schema.get("prefixItems", ()), schema.get("items", True)
        if isinstance(rest, list):  # The form before 2020.
            first, rest = rest, True
        for i, item in enumerate(value):
            rule = first[i] if i < len(first) else rest
            yield from problems(item, rule, root, f"{path}[{i}]")


def _referred(schema: dict[str, Any], root: Any) -> list[Any]:
    if "$ref" not in schema:
        return []
    for name in schema["$ref"].split("/")[1:]:
        root = root[name]
    return [root]


class Validator:
    def __init__(self, schema: Mapping[str, Any], what: str) -> None:
        self.schema = dict(schema)

    def problems(self, value: Any) -> list[tuple[str, str]]:
        return list(itertools.islice(problems(value, self.schema, self.schema), MAX_PROBLEMS))
