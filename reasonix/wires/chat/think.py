"""Reasoning that a server leaves in the text, as a leading ``<think>`` block."""

from __future__ import annotations

from collections.abc import Callable

from ..turn import Turn

_OPEN, _CLOSE = "<think>", "</think>"
_MAX_LEAD = 64  # Blank characters that may come before the tag.


class ThinkTags:
    """`write` takes each piece of content; it is rebound as the block opens and closes."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._held = ""
        self.started = False
        self._flush_to = turn.text
        self.write: Callable[[str], None] = self._before

    def flush(self) -> None:
        """Hand over what looked like the start of a tag and was none."""
        held, self._held = self._held, ""
        self._flush_to(held)

    def _before(self, piece: str) -> None:
        self._turn.withdraw()
        self.started = True
        self._held += piece
        start = self._held.lstrip()
        if start.startswith(_OPEN):
            self._held, self.write, self._flush_to = "", self._inside, self._turn.reasoning
            self._inside(start[len(_OPEN) :])
        elif not _OPEN.startswith(start) or len(self._held) > _MAX_LEAD:
            self.write = self._turn.text
            self.flush()

    def _inside(self, piece: str) -> None:
        self._turn.withdraw()
        text, closed, rest = (self._held + piece).partition(_CLOSE)
        tag = text.rfind("<", -len(_CLOSE))
        hold = not closed and tag >= 0 and _CLOSE.startswith(text[tag:])
        text, self._held = (text[:tag], text[tag:]) if hold else (text, "")
        self._turn.reasoning(text)
        if closed:
            self.write = self._after
            self._after(rest)

    def _after(self, piece: str) -> None:
        if piece := piece.lstrip():
            self.write = self._turn.text
            self._turn.text(piece)
