"""The vectors that ``reasonix embed`` has paid for. docs/embeddings.rst describes the file."""

from __future__ import annotations

import contextlib
import hashlib
import json
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import ConfigError
from ..formats import database

FORMAT = database.Format(
    "journal of vectors",
    int.from_bytes(b"rxEV", "big"),
    1,
    [
        "CREATE TABLE vectors (asked BLOB NOT NULL, text BLOB NOT NULL, vector BLOB NOT NULL, "
        "UNIQUE (asked, text))"
    ],
)


class Journal:
    """Vectors by their text. `asked` is all else that they depend on, such as the model."""

    def __init__(self, path: str, asked: Sequence[object]) -> None:
        self.path = path
        self._asked = _digest(json.dumps(asked))
        with self._using():
            self._db = database.open(path, FORMAT, exclusive=True)
            self._earlier = self._db.execute("SELECT max(rowid) FROM vectors").fetchone()[0] or 0

    def __contains__(self, text: str) -> bool:
        return self._find("rowid", text) is not None

    def had(self, text: str) -> bool:
        """Tell whether an earlier run embedded `text`."""
        row = self._find("rowid", text)
        return row is not None and row <= self._earlier

    def get(self, text: str) -> list[float] | None:
        data = self._find("vector", text)
        if data is None:
            return None
        with self._using():
            return list(struct.unpack(f"<{len(data) // 8}d", data))

    def size(self) -> int | None:
        """Return how many numbers the vectors have, if there are any."""
        with self._using():
            query = "SELECT length(vector) / 8 FROM vectors WHERE asked = ? LIMIT 1"
            row = self._db.execute(query, (self._asked,)).fetchone()
        return row[0] if row else None

    def add(self, texts: list[str], vectors: list[list[float]]) -> None:
        rows = (
            (self._asked, _digest(text), struct.pack(f"<{len(vector)}d", *vector))
            for text, vector in zip(texts, vectors)
        )
        with self._using(), self._db:
            self._db.execute("BEGIN")
            self._db.executemany("INSERT INTO vectors VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        self._db.close()

    def _find(self, column: str, text: str) -> Any:
        with self._using():
            query = f"SELECT {column} FROM vectors WHERE asked = ? AND text = ?"
            row = self._db.execute(query, (self._asked, _digest(text))).fetchone()
        return row[0] if row else None

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        try:
            yield
        except (*database.ERRORS, struct.error) as error:
            why = "another run is using it" if database.is_busy(error) else error
            raise ConfigError(f"cannot use {self.path}: {why}") from None


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()[:16]
