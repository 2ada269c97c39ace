"""Making a pydantic model of JSON, as strictly as its own validators allow.

Pydantic's strict mode takes a string for a date, or an array for a tuple, only straight from JSON
text. Behind a before-validator it wants the Python object, which no answer can hold. Its lax mode
takes those, but also "false" for a bool. So that is used only where it would coerce no such thing.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from .schema_guided import mistyped


def validate_model(cls: Any, value: Any) -> Any:
    text = json.dumps(value)
    try:
        return cls.model_validate_json(text, strict=True)
    except ValueError as error:
        errors = error.errors() if hasattr(error, "errors") else []
        if not any(map(_is_of_kind, errors)):
            raise
        wrong = {(type(scalar), scalar) for scalar in mistyped(value, cls.model_json_schema())}
        real = [each for each in errors if _is_of_kind(each) and _holds_any(each["input"], wrong)]
        if real:  # Other kinds only need converting: the model must not be told to change them.
            real += [each for each in errors if not _is_of_kind(each)]
            said = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in real)
            raise ValueError("; ".join(said)) from None
    return cls.model_validate_json(text, strict=False)


def _is_of_kind(error: dict[str, Any]) -> bool:
    return bool(error["type"].endswith(("_type", "is_instance_of")))


def _holds_any(value: Any, wrong: set[tuple[type, Any]]) -> bool:
    return any((type(scalar), scalar) in wrong for scalar in _scalars(value))


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    elif isinstance(value, (str, int, float)):
        yield value
