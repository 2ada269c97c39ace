"""Hints: wishes of a broker's client, which a wire takes if it can and else leaves out.

They travel as ``extra[HINTS]``, under the names of chat completions where that has them. So each
member of a pool takes its own, and `HTTPProvider.takes` tells which. No hint is a power: a wire
places only the names in its table.
"""

from __future__ import annotations

from collections.abc import Mapping

from ..errors import ConfigError
from ..request import Request
from .wire import Json, Path

HINTS = "reasonix_hints"


def hints_of(request: Request) -> Json:
    hints = (request.extra or {}).get(HINTS) or {}
    if not isinstance(hints, dict):
        raise ConfigError(f"extra[{HINTS!r}] must be a dict")
    return {name: value for name, value in hints.items() if value is not None}


def placed(values: Json, places: Mapping[str, Path]) -> Json:
    """Return the part of a body that has each value at its path. An empty path places nothing."""
    body: Json = {}
    for name, value in values.items():
        if path := places.get(name):
            group = body
            for field in path[:-1]:
                group = group.setdefault(field, {})
            group[path[-1]] = value
    return body


def as_they_are(*names: str) -> dict[str, Path]:
    return {name: (name,) for name in names}
