"""Single values in a server's JSON, which may be of any type."""

from __future__ import annotations

from typing import Any


def string(value: Any) -> str:
    """Return a server's id or name as text. Some send a number, or null."""
    if isinstance(value, (dict, list)):
        raise TypeError("expected a string")
    return "" if value is None else str(value)


def number(value: Any) -> int:
    """Return a server's token count, or 0 for anything that cannot be one."""
    return int(value) if type(value) in (int, float) and 0 <= value < 2**40 else 0
