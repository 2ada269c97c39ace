"""Text that arrives in pieces."""

from __future__ import annotations

import io
import os

from .values import well_formed


class Prose:
    """JSON may split an escaped surrogate pair between two pieces."""

    def __init__(self) -> None:
        self.buffer = io.StringIO(newline="")
        self._half = ""

    def add(self, piece: str) -> str:
        """Add a piece, and return as much of it as is whole characters."""
        if not piece.isascii() or self._half:
            piece, self._half = self._half + piece, ""
            if "\ud800" <= piece[-1] <= "\udbff":
                piece, self._half = piece[:-1], piece[-1]
            piece = well_formed(piece)
        self.buffer.write(piece)
        return piece


class Overlap:
    """Drops from a continuation what its prefill already has, however the pieces are cut.

    The prefill is sent without its last white space, so the model writes that again. A server that
    `echoes` first repeats all the rest.
    """

    def __init__(self, prefill: str, echoes: bool) -> None:
        self._echo = prefill.strip() if echoes else ""
        self._space = prefill[len(prefill.rstrip()) :]
        self._held: list[str] = []
        self._matched = 0

    def strip(self, piece: str) -> str:
        """Return what is new, of `piece` and of those that were held back."""
        if self._echo:
            piece = self._past_echo(piece)
        if piece and self._space:
            same = len(os.path.commonprefix([piece, self._space]))  # noqa: RUF071  (No paths.)
            piece = piece[same:]
            self._space = "" if piece else self._space[same:]
        return piece

    def give_up(self) -> str:
        """Expect no more echo, and return what looked like the start of one."""
        held, self._held, self._echo = "".join(self._held), [], ""
        return held

    def _past_echo(self, piece: str) -> str:
        self._held.append(piece)
        words = piece if self._matched else piece.lstrip()
        expected = self._echo[self._matched : self._matched + len(words)]
        if not words.startswith(expected):
            return self.give_up()
        self._matched += len(expected)
        if self._matched == len(self._echo):
            self.give_up()
        return words[len(expected) :]
