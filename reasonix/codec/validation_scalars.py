"""Which JSON values each scalar type takes."""

from __future__ import annotations

import datetime
import decimal
import re
import uuid
from collections.abc import Callable
from typing import Any

from .validation import is_whole


def _is_text(value: Any) -> bool:
    return type(value) is str


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _iso(cls: Any) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if cls is datetime.datetime and ":" not in text:  # A date alone is not midnight.
            raise ValueError(text)
        # Before Python 3.11, fromisoformat knows neither "Z" nor most lengths of a fraction.
        padded = re.sub(r"\.(\d+)", lambda match: f".{match[1]:0<6.6}", text)
        return cls.fromisoformat(padded.replace("Z", "+00:00"))

    return parse


def _decimal(value: Any) -> decimal.Decimal:
    number = decimal.Decimal(str(value))
    rounded = type(value) is float and len(number.as_tuple().digits) > 15  # By JSON's parser.
    if rounded or not number.is_finite():
        raise ValueError(value)
    return number


# For each scalar: what errors call it, which JSON values are considered, and how it is made.
SCALARS: dict[Any, tuple[str, Callable[[Any], bool], Callable[[Any], Any]]] = {
    type(None): ("null", lambda value: value is None, lambda value: None),
    bool: ("true or false", lambda value: type(value) is bool, bool),
    int: ("an integer", is_whole, int),
    float: ("a number", _is_number, float),
    str: ("a string", _is_text, str),
    datetime.datetime: ("an ISO 8601 date and time", _is_text, _iso(datetime.datetime)),
    datetime.date: ("a date as YYYY-MM-DD", _is_text, _iso(datetime.date)),
    datetime.time: ("a time as HH:MM:SS", _is_text, _iso(datetime.time)),
    decimal.Decimal: (
        "a decimal number, as a string if it is long",
        lambda v: _is_text(v) or _is_number(v),
        _decimal,
    ),
    uuid.UUID: ("a UUID", _is_text, uuid.UUID),
}
