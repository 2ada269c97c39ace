"""Writes the JSON Schema of a Python type. Journals hash this text, so it must not change."""

from __future__ import annotations

import collections
import datetime
import decimal
import inspect
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from ..errors import ConfigError
from .annotations import (
    ARRAYS,
    MAPPINGS,
    UNIONS,
    Field,
    fields_of,
    is_pydantic,
    is_record,
    item_types,
    origin_of,
    unwrap,
)
from .converter import is_choice, unstructure

Schema = dict[str, Any]

_SCALARS: dict[Any, Schema] = {
    Any: {},
    object: {},
    type(None): {"type": "null"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    str: {"type": "string"},
    datetime.datetime: {"type": "string", "format": "date-time"},
    datetime.date: {"type": "string", "format": "date"},
    datetime.time: {"type": "string", "format": "time"},
    uuid.UUID: {"type": "string", "format": "uuid"},
    # As a string first: a JSON number goes through a float, which keeps 15 digits or so.
    decimal.Decimal: {"anyOf": [{"type": "string"}, {"type": "number"}]},
}

#: How often one class is written out in place, and how often once some class holds itself.
MAX_COPIES = 16
MAX_RECURSIVE_COPIES = 2
MAX_NESTED_CLASSES = 32
MAX_CLASSES = 1000


def describe_fields(fields: Sequence[Field], notes: Mapping[str, str], owner: str) -> Schema:
    """Return the schema of an object with these fields. `notes` are descriptions, by name."""
    return _written(lambda writer: writer.fields(fields, notes), owner)


def describe(annotation: Any, owner: str) -> Schema:
    """Return the schema of a type. `owner` names its user in a `ConfigError`."""
    return _written(lambda writer: writer.describe(annotation), owner)


def _written(write: Callable[[Writer], Schema], owner: str) -> Schema:
    """Write classes in place, which more servers follow, unless the copies would multiply."""
    try:
        writer: Writer = BoundedWriter(owner)
        return writer.with_definitions(write(writer))
    except OverflowError:
        writer = _ReferringWriter(owner)
        return writer.with_definitions(write(writer))


class Writer:
    """Writes classes in place; only recursion gets a reference."""

    def __init__(self, owner: str) -> None:
        self._path = [owner]
        self._open: list[Any] = []
        self._names: dict[Any, str] = {}
        self._definitions: dict[str, Schema] = {}

    def with_definitions(self, schema: Schema) -> Schema:
        return {**schema, "$defs": self._definitions} if self._definitions else schema

    def describe(self, annotation: Any) -> Schema:
        bare, description = unwrap(annotation)
        try:
            schema = self._bare(bare)
        except RecursionError:  # An alias that names itself.
            raise self._refuse(annotation) from None
        return {**schema, "description": description} if description else schema

    def fields(self, fields: Sequence[Field], notes: Mapping[str, str]) -> Schema:
        properties = {}
        for field in fields:
            self._path.append(field.name)
            note = {"description": notes[field.name]} if notes.get(field.name) else {}
            properties[field.name] = {**note, **self.describe(field.annotation)}
            self._path.pop()
        return {
            "type": "object",
            "properties": properties,
            "required": [field.name for field in fields if field.required],
            "additionalProperties": False,
        }

    def _bare(self, annotation: Any) -> Schema:
        try:
            hash(annotation)
        except TypeError:
            raise self._refuse(annotation) from None
        origin = origin_of(annotation)
        if annotation in _SCALARS:
            return dict(_SCALARS[annotation])
        if origin in UNIONS:
            return {"anyOf": [self.describe(member) for member in get_args(annotation)]}
        if is_choice(annotation):
            return self._choice(annotation)
        if origin in ARRAYS:
            return self._array(annotation)
        if origin in MAPPINGS:
            return self._mapping(annotation)
        if is_pydantic(annotation):
            return self._model(annotation)
        if is_record(annotation):
            return self._record(annotation)
        raise self._refuse(annotation)

    def _model(self, model: Any) -> Schema:
        prefix = f"m{len(self._definitions)}" if self._definitions else ""  # Names may repeat.
        try:
            schema: Schema = model.model_json_schema(ref_template=f"#/$defs/{prefix}{{model}}")
        except (TypeError, RuntimeError, KeyError):  # The last is for a reference that it lacks.
            raise self._refuse(model) from None
        self._definitions |= {prefix + name: node for name, node in schema.pop("$defs", {}).items()}
        return self._definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    def _choice(self, annotation: Any) -> Schema:
        try:
            values = unstructure(get_args(annotation) or list(annotation))
        except TypeError:
            raise self._refuse(annotation) from None
        kinds = {type(value) for value in values}
        return {**(_SCALARS.get(kinds.pop(), {}) if len(kinds) == 1 else {}), "enum": values}

    def _array(self, annotation: Any) -> Schema:
        kinds, fixed = item_types(annotation)
        items = [self.describe(kind) for kind in kinds]
        size = {"minItems": len(items), "maxItems": len(items)} if fixed else {}
        if all(item == items[0] for item in items):
            return {"type": "array", "items": items[0], **size}
        return {"type": "array", "prefixItems": items, "items": {"anyOf": items}, **size}

    def _mapping(self, annotation: Any) -> Schema:
        key, value = get_args(annotation) or (str, Any)
        names = {"pattern": "^-?[0-9]+$"} if unwrap(key)[0] is int else self.describe(key)
        if names.get("type", "string") != "string":
            raise self._refuse(annotation)
        keys = {"propertyNames": names} if names.keys() - {"type"} else {}
        return {"type": "object", "additionalProperties": self.describe(value) or True, **keys}

    def _record(self, annotation: Any) -> Schema:
        cls = origin_of(annotation)
        if annotation in self._open:
            name = self._names.setdefault(annotation, f"{cls.__name__}{len(self._names) or ''}")
            return {"$ref": f"#/$defs/{name}"}
        self._open.append(annotation)
        schema = self._object(annotation)
        self._open.pop()
        self._define(annotation, schema)
        return dict(schema)

    def _object(self, annotation: Any) -> Schema:
        cls = origin_of(annotation)
        schema = self.fields(fields_of(annotation), {})
        doc = inspect.cleandoc(vars(cls).get("__doc__") or "")
        if doc and not doc.startswith(f"{cls.__name__}("):  # That one is made up by dataclasses.
            schema["description"] = doc
        return schema

    def _define(self, annotation: Any, schema: Schema) -> None:
        if annotation in self._names:
            self._definitions[self._names[annotation]] = schema

    def _refuse(self, annotation: Any) -> ConfigError:
        return ConfigError(
            f"{'.'.join(self._path)}: cannot describe {annotation!r} to a model. Use JSON's types, "
            "an enum, a date, or a dataclass, attrs class or TypedDict of those. "
            "Bind a tool's other arguments with functools.partial."
        )


class BoundedWriter(Writer):
    """Writes classes in place, but raises OverflowError once one is copied or nested too often."""

    def __init__(self, owner: str) -> None:
        super().__init__(owner)
        self._copies: collections.Counter[Any] = collections.Counter()

    def _object(self, annotation: Any) -> Schema:
        self._copies[annotation] += 1
        most = MAX_RECURSIVE_COPIES if self._names else MAX_COPIES
        if self._copies[annotation] > most or len(self._open) > MAX_NESTED_CLASSES:
            raise OverflowError
        return super()._object(annotation)


class _ReferringWriter(Writer):
    """Writes each class once, under ``$defs``."""

    def __init__(self, owner: str) -> None:
        super().__init__(owner)
        self._unwritten: collections.deque[Any] = collections.deque()
        self._uses: collections.Counter[str] = collections.Counter()

    def with_definitions(self, schema: Schema) -> Schema:
        while self._unwritten:
            annotation = self._unwritten.popleft()
            self._define(annotation, self._object(annotation))
        if "$ref" in schema:  # Vendors want an object at the top.
            name = schema.pop("$ref").rpartition("/")[2]
            schema = {**self._definitions[name], **schema}
            if self._uses[name] == 1:
                del self._definitions[name]
        return super().with_definitions(schema)

    def _record(self, annotation: Any) -> Schema:
        if annotation not in self._names:
            if len(self._names) == MAX_CLASSES:  # A generic class can make ever new ones.
                raise ConfigError(f"{self._path[0]} is made of over {MAX_CLASSES} classes")
            name = origin_of(annotation).__name__
            while name in self._definitions:
                name += f"_{len(self._names)}"
            self._names[annotation] = name
            self._definitions[name] = {}
            self._unwritten.append(annotation)
        self._uses[self._names[annotation]] += 1
        return {"$ref": f"#/$defs/{self._names[annotation]}"}
