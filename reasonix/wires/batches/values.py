"""What all vendors' jobs have in common."""

from __future__ import annotations

import datetime
from typing import Any, NamedTuple

from ..wire import Json

_STREAMING = ("stream", "stream_options", "background")


class Status(NamedTuple):
    """`state` is the vendor's word. `results` are its names for where they are, or themselves."""

    state: str
    ended: bool
    total: int = 0
    succeeded: int = 0
    failed: int = 0
    results: tuple[str | list[Json], ...] = ()
    #: Why the job as a whole failed.
    error: Any = None


class Listed(NamedTuple):
    """A job in the vendor's list. `marks` are the texts in it that we may have chosen."""

    id: str
    created: float | None
    marks: tuple[str, ...]
    status: Status


class Answer(NamedTuple):
    """One row of the results: the `body` of a whole response, or else an `error`."""

    id: str
    body: Any = None
    error: Any = None
    status: int | None = None
    request_id: str | None = None


def unstreamed(body: Json) -> Json:
    return {name: value for name, value in body.items() if name not in _STREAMING}


def count(value: Any) -> int:
    """Gemini writes its counts as strings."""
    return int(value) if str(value).isdecimal() and len(str(value)) < 12 else 0


def texts(*values: Any) -> tuple[str, ...]:
    return tuple(value for value in values if value and isinstance(value, str))


def required(value: Any) -> str:
    if not texts(value):
        raise ValueError("a name or an id is missing")
    return str(value)


def moment(value: Any) -> float | None:
    """Return a time that is in seconds or in RFC 3339, to within a day."""
    if isinstance(value, (int, float)):
        return value
    try:
        return datetime.datetime.fromisoformat(f"{str(value)[:19]}+00:00").timestamp()
    except ValueError:
        return None
