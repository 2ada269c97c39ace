"""`PartialOutput` chunks, from the text of an answer as it arrives."""

from __future__ import annotations

import copy
import io
from collections.abc import Iterator
from typing import Any

from ..chunks import Chunk, PartialOutput, Restart, Text
from ..formats.partial_json import PartialJSON

#: Each value is made anew, so one is made only when the text has grown by this share of itself.
GROWTH = 1 / 32


class Partials:
    """`wrapped` says that the output was asked for as ``{"value": ...}``."""

    def __init__(self, wrapped: bool) -> None:
        self._wrapped = wrapped
        self._text = io.StringIO(newline="")
        self._earlier = 0  # The length of the paused pieces before this turn.
        self._start_over()

    def _start_over(self) -> None:
        self._json = PartialJSON()
        self._due = 0.0
        self._shown = ""

    def begin_turn(self, *, continued: bool) -> None:
        if not continued:
            self._text = io.StringIO(newline="")
            self._start_over()
        self._earlier = self._text.tell()

    def after(self, chunk: Chunk) -> Iterator[PartialOutput]:
        if isinstance(chunk, Restart):
            self._text.truncate(self._text.seek(self._earlier))
            self._start_over()
        if not isinstance(chunk, Text):
            return
        self._text.write(chunk.text)
        if self._text.tell() < self._due:
            return
        self._due = self._text.tell() * (1 + GROWTH)
        value = self._json.value(self._text.getvalue())
        if self._wrapped and isinstance(value, dict) and value.keys() <= {"value"}:
            value = value.get("value")
        if value is not None:
            yield from self._if_new(value)

    def whole(self, data: Any) -> Iterator[PartialOutput]:
        return self._if_new(copy.deepcopy(data))

    def _if_new(self, value: Any) -> Iterator[PartialOutput]:
        shown = repr(value)  # The caller may change the value itself.
        if shown != self._shown:
            self._shown = shown
            yield PartialOutput(value)
