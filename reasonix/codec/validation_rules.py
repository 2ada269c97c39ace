"""Reading a JSON Schema before any value is held against it: is it valid, and can we check it?"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from .pattern import Pattern

KINDS = ("null", "boolean", "integer", "number", "string", "array", "object")

_ONE = ("not", "if", "then", "else")
_LISTS = ("allOf", "anyOf", "oneOf")
_MAPS = ("dependentSchemas", "dependencies")
_ONE_INSIDE = (
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("additionalItems", "unevaluatedItems", "contains"),
)
_MAPS_INSIDE = ("properties", "patternProperties")
_DEFINITIONS = ("$defs", "definitions")
# What later drafts added and we do not check, and what the earliest had.
_UNCHECKABLE = ("$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy")
_BASE = "https://schema.invalid/root"  # Only a name for references to be relative to.


def _is_number(rule: Any) -> bool:
    return type(rule) in (int, float)


def _is_count(rule: Any) -> bool:
    return _is_number(rule) and rule >= 0 and rule == int(rule)


def _is_names(rule: Any) -> bool:
    return type(rule) is list and all(type(name) is str for name in rule)


def _is_type(rule: Any) -> bool:
    return rule in KINDS or (type(rule) is list and all(kind in KINDS for kind in rule))


_SHAPES: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "required": _is_names,
    "multipleOf": lambda rule: _is_number(rule) and rule > 0,
    "uniqueItems": lambda rule: type(rule) is bool,
    "dependentRequired": lambda rule: type(rule) is dict and all(map(_is_names, rule.values())),
    **dict.fromkeys(("minimum", "maximum"), _is_number),
    **dict.fromkeys(
        ("exclusiveMinimum", "exclusiveMaximum"), lambda rule: isinstance(rule, (int, float))
    ),
    **{
        f"{bound}{what}": _is_count
        for bound in ("min", "max")
        for what in ("Length", "Items", "Properties", "Contains")
    },
    **dict.fromkeys(("pattern", "$ref", "$id", "$anchor"), lambda rule: type(rule) is str),
    **dict.fromkeys((*_LISTS, "prefixItems", "enum"), lambda rule: type(rule) is list),
    **dict.fromkeys((*_MAPS, *_MAPS_INSIDE, *_DEFINITIONS), lambda rule: type(rule) is dict),
}


class Rules:
    """A schema of plain JSON data, with its references and patterns. Raises ValueError."""

    def __init__(self, root: dict[str, Any], *, patterns: bool = True) -> None:
        self._compiles = patterns
        self.patterns: dict[str, Pattern] = {}
        #: What each node's ``$ref`` stands for, by the node's id.
        self.targets: dict[int, Any] = {}
        self._nodes: dict[int, dict[str, Any]] = {}
        self._named: dict[str, Any] = {_BASE: root}
        self._references: list[tuple[dict[str, Any], str, str]] = []
        self._read(root, _BASE, "#")
        while self._references:
            self._resolve(*self._references.pop())
        self._refuse_loops()

    def _read(self, node: Any, base: str, place: str) -> None:
        if type(node) is bool or id(node) in self._nodes:
            return
        if type(node) is not dict:
            raise ValueError(f"{place} is not a schema")
        self._nodes[id(node)] = node
        for keyword, rule in node.items():
            if keyword in _UNCHECKABLE:
                raise ValueError(f"{place} has {keyword}, which is not supported")
            if keyword in _SHAPES and not _SHAPES[keyword](rule):
                raise ValueError(f"{place} has {json.dumps(rule):.60} as its {keyword}")
        if "$id" in node:
            self._named[urljoin(base, node["$id"]).rstrip("#")] = node
            base = urldefrag(urljoin(base, node["$id"])).url
        if "$anchor" in node:
            self._named[f"{base}#{node['$anchor']}"] = node
        if "$ref" in node:
            self._references.append((node, base, place))
        for pattern in (node.get("pattern"), *node.get("patternProperties", ())):
            if pattern is not None and self._compiles:
                self._compile(pattern, place)
        for name, child in (*_beside(node), *_inside(node)):
            self._read(child, base, f"{place}/{name}")

    def _compile(self, pattern: str, place: str) -> None:
        try:
            self.patterns[pattern] = self.patterns.get(pattern) or Pattern(pattern)
        except ValueError as error:
            raise ValueError(f"{place} has the pattern {pattern!r:.80}, and {error}") from None

    def _resolve(self, node: dict[str, Any], base: str, place: str) -> None:
        address, _, fragment = node["$ref"].partition("#")
        address, fragment = urljoin(base, address) if address else base, unquote(fragment)
        try:
            if fragment and not fragment.startswith("/"):
                target = self._named[f"{address}#{fragment}"]
            else:
                target = self._named[address]
                for step in fragment.split("/")[1:]:
                    name = step.replace("~1", "/").replace("~0", "~")
                    is_index = type(target) is list and name.isdigit()
                    target = target[int(name) if is_index else name]
        except (LookupError, TypeError):
            raise ValueError(
                f"{place} refers to {node['$ref']!r:.80}, which is not in it (nothing is fetched)"
            ) from None
        self.targets[id(node)] = target
        self._read(target, address, node["$ref"])

    def _refuse_loops(self) -> None:
        """A schema that reaches itself without going into the value would be checked for ever."""
        done: dict[int, bool] = {}

        def visit(node: Any) -> None:
            if type(node) is bool or done.get(id(node)):
                return
            if id(node) in done:
                raise ValueError("its references go in a circle")
            done[id(node)] = False
            for child in (self.targets.get(id(node), True), *(each for _, each in _beside(node))):
                visit(child)
            done[id(node)] = True

        for node in self._nodes.values():
            visit(node)


def _beside(node: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the schemas that apply to the same value as `node`."""
    yield from ((name, node[name]) for name in _ONE if name in node)
    for name in _LISTS:
        yield from ((f"{name}/{i}", child) for i, child in enumerate(node.get(name, ())))
    for name in _MAPS:
        for key, child in node.get(name, {}).items():
            if not (name == "dependencies" and _is_names(child)):
                yield f"{name}/{key}", child


def _inside(node: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from ((name, node[name]) for name in _ONE_INSIDE if name in node)
    for name in (*_MAPS_INSIDE, *_DEFINITIONS):
        yield from ((f"{name}/{key}", child) for key, child in node.get(name, {}).items())
    for name in ("prefixItems", "items"):
        if type(node.get(name)) is list:
            yield from ((f"{name}/{i}", child) for i, child in enumerate(node[name]))
        elif name in node:
            yield name, node[name]


def item_rules(node: dict[str, Any]) -> tuple[list[Any], Any]:
    """Return the schemas of an array's first items, and that of the rest or None."""
    if type(node.get("items")) is list:  # The form before 2020.
        return node["items"], node.get("additionalItems")
    return node.get("prefixItems", []), node.get("items")
