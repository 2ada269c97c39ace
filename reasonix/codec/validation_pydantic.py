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
        if not hasattr(error, "errors") or not _only_needs_converting(error.errors(), value, cls):
            raise
    return cls.model_validate_json(text, strict=False)


def _only_needs_converting(errors: list[dict[str, Any]], value: Any, cls: Any) -> bool:
    inputs = [e["input"] for e in errors if e["type"].endswith(("_type", "is_instance_of"))]
    if not inputs:
        return False
    refused = {(type(scalar), scalar) for scalar in _scalars(inputs)}
    wrong = mistyped(value, cls.model_json_schema())
    return refused.isdisjoint((type(scalar), scalar) for scalar in wrong)


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    elif isinstance(value, (str, int, float)):
        yield value
