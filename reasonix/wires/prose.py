"""Text that arrives in pieces."""

from __future__ import annotations

import io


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
            piece = piece.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        self.buffer.write(piece)
        return piece
