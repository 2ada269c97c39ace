"""A cell's value, and the text that a person sees in it."""

from __future__ import annotations

import datetime
import decimal
import functools
import math
import re
from typing import Any, NamedTuple

from ...formats import jsontext

_TOKEN = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]|[#0?][#0?,]*(?:\.[#0?]*)?,*|.', re.DOTALL)
_ROUNDING = decimal.Context(prec=400, rounding=decimal.ROUND_HALF_UP)


class Cell(NamedTuple):
    """A workbook's number, date or truth value, with its number format."""

    value: Any
    format: str


def as_text(value: Any) -> str:
    if isinstance(value, Cell):
        return _shown(value)
    if value is None:
        return ""
    return value if isinstance(value, str) else jsontext.compact(value)


def as_json(value: Any) -> Any:
    if not isinstance(value, Cell):
        return value
    is_number = isinstance(value.value, (int, float)) and math.isfinite(value.value)
    return value.value if is_number else _shown(value)


def _shown(cell: Cell) -> str:
    """Dates are written the ISO way: a workbook leaves the order of day and month to its reader."""
    value = cell.value
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, (int, float)):
        return _number(value, cell.format)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        sign = "-" if value.days < 0 else ""
        return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    codes = "".join(token for token in _TOKEN.findall(cell.format) if len(token) == 1).lower()
    if isinstance(value, datetime.datetime):
        if "h" not in codes or value.time() == datetime.time():
            return value.date().isoformat()
        return value.isoformat(" ", "seconds" if "s" in codes else "minutes")
    if isinstance(value, datetime.time):
        return value.isoformat("seconds" if "s" in codes else "minutes")
    return str(value)


def _number(value: float, format: str) -> str:
    plain = str(value) if isinstance(value, int) else f"{value:.15g}"  # A spreadsheet's precision.
    sections = _sections(format)
    if not abs(value) < 1e100:
        return plain
    tokens = sections[1 if value < 0 and len(sections) > 1 else 0]
    # A colour alone marks a negative number in 0;[Red]0, and a prompt has no colours.
    has_own_sign = value < 0 and len(sections) > 1 and _marks(tokens) != _marks(sections[0])
    places = [index for index, token in enumerate(tokens) if token[0] in "#0?"]
    is_fraction = "/" in tokens and "?" in format
    has_condition = any(token.startswith(("[<", "[>", "[=")) for token in sections[0])
    if not places or is_fraction or has_condition or "E" in tokens or "e" in tokens:
        return plain
    number = decimal.Decimal(plain).copy_abs().scaleb(2 * tokens.count("%"), _ROUNDING)
    pieces = [_literal(token) for token in tokens]
    digits = _digits(number, "".join(tokens[index] for index in places))
    for index in reversed(places[1:]):  # Groups, as in a telephone number, fill from the right.
        width = len(tokens[index])
        digits, pieces[index] = digits[:-width], digits[-width:]
    pieces[places[0]] = digits
    return ("-" if value < 0 and not has_own_sign else "") + "".join(pieces).strip()


@functools.lru_cache(maxsize=256)
def _sections(format: str) -> list[list[str]]:
    """Return the tokens of a format for positive numbers, then of the one for negative numbers."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(format[:255]):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _marks(tokens: list[str]) -> str:
    """Return what a section of a format shows beside the digits."""
    return "".join(_literal(token) for token in tokens if token[0] not in "#0?").strip()


def _digits(number: decimal.Decimal, pattern: str) -> str:
    """Write `number` by a pattern such as #,##0.00. A comma at its end stands for thousands."""
    bare = pattern.rstrip(",")
    number = number.scaleb(-3 * (len(pattern) - len(bare)), _ROUNDING)
    whole, _, fraction = bare.partition(".")
    rounded = number.quantize(decimal.Decimal(f"1e-{len(fraction)}"), context=_ROUNDING)
    before, _, after = format(rounded, ",f" if "," in whole else "f").partition(".")
    after = after.rstrip("0").ljust(fraction.count("0"), "0")
    return before.zfill(whole.count("0")) + (f".{after}" if after else "")


def _literal(token: str) -> str:
    if token.startswith("[$"):  # A currency and its locale, as in [$€-407].
        return token[2:-1].partition("-")[0]
    if token[0] in '"\\':
        return token[1:].removesuffix('"')
    return "" if token[0] in "[_*" else token
