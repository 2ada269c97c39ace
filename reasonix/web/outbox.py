"""The records of a run that the store does not have yet."""

from __future__ import annotations

import threading

from . import limits
from .stores import Batch


class Outbox:
    """Filled by the run's thread, and emptied by the process's writer."""

    def __init__(self, run: str, filled: threading.Event) -> None:
        self._run = run
        self._filled = filled
        self._changed = threading.Condition()  # Guards what follows.
        self._records: list[str] = []
        self._size = 0
        self._writing = False
        self._closed = False
        self._stored = 0

    def put(self, record: str) -> None:
        """Add a record, then wait until there is room again."""
        with self._changed:
            self._records.append(record)
            self._size += len(record)
            if len(self._records) == 1:
                self._filled.set()
            while self._size > limits.UNWRITTEN and not self._closed:
                self._changed.wait()

    def take(self) -> Batch | None:
        """Return the next batch, if there is one. The writer must then call `settle`."""
        with self._changed:
            if self._closed or not self._records:
                return None
            batch = Batch(self._run, self._stored + 1, "\n".join(self._records))
            self._records, self._size, self._writing = [], 0, True
            self._changed.notify()
            return batch

    def settle(self, stored: bool) -> None:
        with self._changed:
            self._writing = False
            if stored:
                self._stored += 1
            else:
                self._closed = True  # A later batch would leave a hole in the answer.
            self._changed.notify()

    def close(self) -> None:
        """Give up the records that wait, and all later ones."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def drain(self) -> int:
        """Wait until the writer is through with this run. Return how many batches are stored."""
        with self._changed:
            while self._writing or (self._records and not self._closed):
                self._changed.wait()
            return self._stored
