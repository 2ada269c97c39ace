"""Parsing a stream's events, which mostly begin alike.

Before its ``choices``, each event of a chat completion repeats the same id, model and so on. That
is half of its text, and parsing is half of a chunk's cost. So that opening is parsed only once.
"""

from __future__ import annotations

import contextlib
import json
import json.scanner

from .wire import Json

#: ``raw_decode`` without its Python frame. Where no value begins, it raises StopIteration.
scan = json.scanner.make_scanner(json.JSONDecoder(strict=False))  # type: ignore[arg-type]
NOT_JSON = (StopIteration, ValueError, RecursionError)

_CHOICES = '"choices"'
_REOPENED = "{" + _CHOICES
#: Of so many events with another opening, one is learnt. An opening that holds the time changes.
_LEARN_EVERY = 8


class Scanner:
    """Parses the events of one response."""

    def __init__(self) -> None:
        self._opening = ""  # Up to and with _CHOICES.
        self._fields: Json = {}
        self._others = 0

    def object_in(self, data: str) -> Json | None:
        """Return what `json.loads` would, or None unless `data` is just one object."""
        rest = data.removeprefix(self._opening)
        known = len(rest) < len(data)
        text = _REOPENED + rest if known else data
        try:
            value, end = scan(text, 0)
        except NOT_JSON:
            return None
        if end != len(text) or type(value) is not dict:
            return None
        if known:
            return self._fields | value
        self._others += 1
        if self._others % _LEARN_EVERY == 0 and "choices" in value:
            self._learn(data)
        return value

    def _learn(self, data: str) -> None:
        """The opening closes as an object only if ``choices`` is the name of its next field."""
        before, found, _ = data.partition(_CHOICES)
        with contextlib.suppress(*NOT_JSON):
            if found and before.rstrip().endswith(","):
                self._fields = json.loads(before.rstrip()[:-1] + "}", strict=False)
                self._opening = before + _CHOICES
