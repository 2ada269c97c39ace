"""A call's arguments, from their fragments."""

from __future__ import annotations

import io
import json
from typing import Any

from ..formats import jsontext
from .values import well_formed


class Arguments:
    def __init__(self) -> None:
        self._buffer = io.StringIO(newline="")
        self._last = ""
        self._growing = 0  # How many fragments in a row extended the one before; -1 if any did not.

    @property
    def raw(self) -> str:
        return self._buffer.getvalue()

    def __len__(self) -> int:
        return self._buffer.tell()

    def is_complete(self) -> bool:
        return self._last.rstrip().endswith("}") and jsontext.parse_object(self.raw) is not None

    def add(self, fragment: str) -> bool:
        """Add a fragment, unless it only repeats the finished arguments. Return whether it did."""
        if fragment.startswith("{") and 2 * len(fragment) >= len(self) and self.is_complete():
            so_far = jsontext.parse_object(self.raw)
            if jsontext.parse_object(fragment) == so_far:
                return False
            if not so_far:  # "{}" was a placeholder.
                self._buffer, self._last = io.StringIO(newline=""), ""
        extends = len(fragment) > len(self._last) and fragment.startswith(self._last)
        self._growing = self._growing + 1 if extends and self._growing >= 0 else -1
        self._last = fragment
        self._buffer.write(fragment)
        return True

    def parse(self, *, finished: bool) -> dict[str, Any] | None:
        """Return the arguments, or None. `finished` says that the server itself saw no cut."""
        text = well_formed(self.raw)
        if text.strip() in ("", "null"):
            return {} if finished else None
        arguments = jsontext.parse_object(text)
        if arguments is None and finished and self._growing > 2:
            arguments = jsontext.parse_object(self._last)  # Each fragment held all the text so far.
        return _repaired(text) if arguments is None and finished else arguments


def _repaired(text: str) -> dict[str, Any] | None:
    """Read what has one reading only: raw newlines in strings, and an object encoded twice."""
    try:
        value = json.loads(text, strict=False)
        if isinstance(value, str):
            value = json.loads(value, strict=False)
        return jsontext.parse_object(json.dumps(value))
    except (ValueError, RecursionError):
        return None
