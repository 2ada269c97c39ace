"""Single values in a server's JSON, which may be of any type."""

from __future__ import annotations

from decimal import Decimal, DecimalException
from typing import Any

_LEAST_LOGPROB = -9999.0  # What OpenAI sends for a token that is out of the question.


def string(value: Any) -> str:
    """Return a server's id or name as text. Some send a number, or null."""
    if isinstance(value, (dict, list)):
        raise TypeError("expected a string")
    return "" if value is None else str(value)


def number(value: Any) -> int:
    """Return a server's token count, or 0 for anything that cannot be one."""
    return int(value) if type(value) in (int, float) and 0 <= value < 2**40 else 0


def well_formed(text: str) -> str:
    """Join the surrogate pairs in `text`. Half a pair, which cannot be printed, becomes U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def optional(value: Any) -> str | None:
    """Return a whole field as text, or None. A server may have cut it short inside a character."""
    return well_formed(string(value)) or None


def offset(value: Any) -> int | None:
    """Return a position in a text, or None for anything that cannot be one."""
    return value if type(value) is int and value >= 0 else None


def amount(value: Any) -> Decimal | None:
    """Return an amount of money with the digits that the server wrote, or None."""
    try:
        found = Decimal(str(value)) if type(value) in (int, float, str) else None
        return found.copy_abs() if found is not None and 0 <= found < 2**60 else None
    except DecimalException:
        return None


def log_probability(logprob: Any) -> float:
    """Return a number that JSON can hold: some servers send null for minus infinity."""
    usable = type(logprob) in (int, float) and _LEAST_LOGPROB < logprob < 1
    return float(logprob) if usable else _LEAST_LOGPROB
