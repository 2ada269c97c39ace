"""A hash of the plain data in a value, the same in every process. Journals depend on it."""

from __future__ import annotations

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import hashlib
import ipaddress
import json
import numbers
import pathlib
import re
import types
import uuid
import zoneinfo
from collections.abc import Iterable, Mapping, Set, ValuesView
from typing import Any

import attrs

from ..codec.annotations import is_pydantic
from ..errors import ConfigError
from .tools.results import is_text

# Each is known by its str(), under the name here: that of its class can differ between Pythons.
_SCALARS: dict[str, Any] = {
    "bool": bool,
    "number": (numbers.Number, decimal.Decimal),
    "time": (datetime.date, datetime.time, datetime.timedelta, datetime.timezone),
    "zone": zoneinfo.ZoneInfo,
    "slice": slice,
    "uuid": uuid.UUID,
    "path": pathlib.PurePath,
    "range": range,
    "address": (ipaddress.IPv4Address, ipaddress.IPv6Address),
    "network": (ipaddress.IPv4Network, ipaddress.IPv6Network),
}
_SEQUENCES = (list, tuple, collections.deque, collections.UserList, array.array, ValuesView)


def fingerprint(value: object) -> str | None:
    """Return None if `value` is None, or holds no data: a connection, say, or a list of those."""
    try:
        return None if value is None else _Hasher().hash(value)
    except RecursionError:
        raise ConfigError("a bound value or data is nested too deeply for a journal") from None


class _Hasher:
    def __init__(self) -> None:
        # Each value is kept, so that no other takes its id.
        self._seen: dict[int, tuple[object, str | None]] = {}

    def hash(self, value: Any) -> str | None:
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"  # What a value that holds itself finds.
            parts = self._parts(value)
            digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest() if parts else None
            self._seen[id(value)] = value, digest
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any] | None:
        if isinstance(value, type):
            return None
        if value is None:
            return ["none"]
        if isinstance(value, enum.Enum):
            return ["enum", type(value).__name__, value.name, self.hash(value.value)]
        for kind, classes in _SCALARS.items():
            if isinstance(value, classes):
                return [kind, str(value)]
        if isinstance(value, (bytes, bytearray, memoryview)):
            return ["bytes", hashlib.sha256(bytes(value)).hexdigest()]
        if is_text(value):
            return ["text", str(value)]
        if isinstance(value, re.Pattern):
            return self._items("pattern", [value.pattern, value.flags])
        if isinstance(value, collections.OrderedDict):
            return self._items("ordered", value.items())
        if isinstance(value, Mapping):
            pairs = (self.hash(pair) or "" for pair in value.items())
            return ["mapping", sorted(pairs)]
        if isinstance(value, Set):
            return ["set", sorted(self.hash(item) or "" for item in value)]
        if isinstance(value, _SEQUENCES):
            return self._items("sequence", value)
        if isinstance(value, functools.partial):
            return self._fields("partial", {**dict(enumerate(value.args)), **value.keywords})
        if hasattr(type(value), "get_secret_value"):  # Pydantic's, whose str() is stars.
            return self._items("secret", [value.get_secret_value()])
        if hasattr(type(value), "unicode_string"):  # Pydantic's URLs.
            return ["url", str(value)]
        return self._fields(type(value).__name__, _fields_of(value))

    def _items(self, kind: str, items: Iterable[Any]) -> list[Any] | None:
        hashes = [self.hash(item) for item in items]
        return [kind, hashes] if any(hashes) or not hashes else None

    def _fields(self, kind: str, fields: Mapping[Any, Any]) -> list[Any] | None:
        hashes = {str(name): self.hash(item) for name, item in fields.items()}
        return [kind, sorted(hashes.items())] if any(hashes.values()) else None


def _fields_of(value: Any) -> Mapping[str, Any]:
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if is_pydantic(type(value)):
        return {**dict(value), **(getattr(value, "__pydantic_private__", None) or {})}
    if attrs.has(type(value)):
        names = [field.name for field in attrs.fields(type(value))]
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        names = []
    return {name: getattr(value, name, None) for name in names}
