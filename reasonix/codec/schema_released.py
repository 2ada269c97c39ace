"""Schemas as reasonix 0.1 wrote them, with every class in place. Its journals hash that text.

Each function returns None if today's schema is the same, and raises OverflowError rather than take
long. The text of such a schema is exponential in its classes, so its equal parts are one object.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .annotations import Field
from .schema import BoundedWriter, Schema, Writer

MAX_PARTS = 2000


def released_fields(fields: Sequence[Field], notes: Mapping[str, str]) -> Schema | None:
    return _released(lambda writer: writer.fields(fields, notes))


def released_schema(annotation: Any) -> Schema | None:
    return _released(lambda writer: writer.describe(annotation))


def _released(write: Callable[[Writer], Schema]) -> Schema | None:
    try:
        write(BoundedWriter(""))
    except OverflowError:
        writer = _SharingWriter()
        return writer.with_definitions(write(writer))
    return None


class _SharingWriter(Writer):
    """A class reads the same wherever the same classes are open around it."""

    def __init__(self) -> None:
        super().__init__("")
        self._known: dict[Any, tuple[Schema, dict[Any, Schema]]] = {}
        self._finished: dict[Any, Schema] = {}  # The last copy of each class in the current part.
        self._parts = 0
        self._models = 0

    def _object(self, annotation: Any) -> Schema:
        key = annotation, frozenset(self._open)
        if key in self._known:
            schema, finished = self._known[key]
            for inner, written in finished.items():
                self._define(inner, written)
            return schema
        self._parts += 1
        if self._parts > MAX_PARTS or len(self._open) > 100:
            raise OverflowError
        outer, self._finished, models = self._finished, {}, self._models
        schema = super()._object(annotation)
        if models == self._models:
            self._known[key] = schema, self._finished
        self._finished = {**outer, **self._finished}
        return schema

    def _define(self, annotation: Any, schema: Schema) -> None:
        super()._define(annotation, schema)
        self._finished[annotation] = schema

    def _model(self, model: Any) -> Schema:
        before = len(self._definitions)
        schema = super()._model(model)
        if len(self._definitions) > before:  # Each copy has definitions under names of its own.
            self._models += 1
        return schema
