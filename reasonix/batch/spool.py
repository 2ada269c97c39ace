"""A list that lives on the disk."""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Spool(Generic[T]):
    """Values in a private file without a name, so that not even kill -9 leaves it behind.

    Several iterations may be under way at once, on one thread.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._size = 0
        self._at_end = True
        self.close = weakref.finalize(self, self._file.close)

    def append(self, value: T) -> None:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if not self._at_end:
            self._file.seek(0, os.SEEK_END)
            self._at_end = True
        self._file.write(len(data).to_bytes(8, "big") + data)
        self._size += 1

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[T]:
        offset = 0
        for _ in range(self._size):
            self._at_end = False
            self._file.seek(offset)
            size = int.from_bytes(self._file.read(8), "big")
            offset += 8 + size
            yield pickle.loads(self._file.read(size))
