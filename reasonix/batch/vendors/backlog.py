"""The rows that are still to be sent, and how many of them the next job may take.

A vendor limits each job's rows and bytes, and those limits are known. It also limits the work that
an account may have queued, and tells that only by refusing a job. `QueueLimit` learns it from that.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from ...errors import ConfigError
from ...wires.body import Prepared, encode
from ..journal import RowId
from ..spool import Spool
from .api import BatchAPI, JobRows

#: The share of a stated limit that we fill, since our counts of tokens are estimates.
HEADROOM = 0.9
#: After each job that was accepted we try this much more, since others' jobs may have left.
GROWTH = 1.25

#: Stands for a row's id until the row has a job. No real id is longer.
_NO_ID = "reasonix-" + "x" * 34


class JobEntry(NamedTuple):
    """A row in a job. `turn` is how many replies came before, and `tokens` its estimated input."""

    row: RowId
    turn: int
    tokens: int
    #: What `reading_settings` returned for its request.
    settings: str | None


class JobDraft(NamedTuple):
    """A job that is ready to be sent: its lines, and what the journal is to know of each."""

    rows: JobRows
    entries: Spool[JobEntry]


def row_number(label: str, id: str) -> int | None:
    """Return a row's place in the job `label`, or None if `id` is not of that job."""
    start, _, number = id.rpartition("-")
    return int(number) if start == label and number.isdecimal() and len(number) < 10 else None


@attrs.define
class QueueLimit:
    """What refusals have shown of the account's queue. Tokens are input tokens, by our estimate."""

    #: How many tokens we let ourselves have queued. It is infinite until a job is refused.
    allowed: float = math.inf
    #: The limit that the vendor named, if it did.
    stated: float = math.inf
    #: How often in a row it refused a single row, while nothing else of ours was queued.
    lone_refusals: int = 0

    def refused(self, queued: int, stated: int | None, *, lone: bool) -> None:
        """Note that the vendor would not have `queued` tokens of ours in its queue at once."""
        self.stated = stated or self.stated
        fits = HEADROOM * self.stated
        self.allowed = fits if queued > fits else queued / 2
        self.lone_refusals += lone

    def accepted(self) -> None:
        """Note that a job has run."""
        # If even one row was refused before, the size of our jobs was not the cause.
        grown = math.inf if self.lone_refusals else self.allowed * GROWTH
        self.allowed, self.lone_refusals = min(grown, HEADROOM * self.stated), 0


class _Lines:
    """Rows for one endpoint with the same headers. All are added before the first is taken."""

    def __init__(self, wire: str, headers: dict[str, str]) -> None:
        self.wire, self.headers = wire, headers
        self.spool: Spool[tuple[JobEntry, bytes]] = Spool()
        self._reader: Iterator[tuple[JobEntry, bytes]] | None = None
        self._first: tuple[JobEntry, bytes] | None = None

    def peek(self) -> tuple[JobEntry, bytes] | None:
        self._reader = self._reader or iter(self.spool)
        self._first = self._first or next(self._reader, None)
        return self._first

    def pop(self) -> None:
        self._first = None


class Backlog:
    """Rows that wait on the disk for a job. A job has one endpoint and one set of headers."""

    def __init__(self, api: BatchAPI) -> None:
        self._api = api
        self._by_kind: dict[object, _Lines] = {}
        #: How many rows wait.
        self.size = 0

    def add(self, prepared: Prepared, entry: JobEntry) -> None:
        line = encode(self._api.row(_NO_ID, prepared))
        if len(line) >= self._api.max_bytes:
            raise ConfigError(f"the row is over a job's limit of {self._api.max_bytes:,} bytes")
        kind = prepared.wire.name, frozenset(prepared.headers.items())
        if kind not in self._by_kind:
            self._by_kind[kind] = _Lines(prepared.wire.name, prepared.headers)
        self._by_kind[kind].spool.append((entry, line))
        self.size += 1

    @contextlib.contextmanager
    def take(self, tokens: float) -> Iterator[JobDraft]:
        """Take the rows of the next job: one, and as many more as fit in `tokens` and in a job."""
        api, lines = self._api, next(each for each in self._by_kind.values() if each.peek())
        rows = JobRows(f"reasonix-{os.urandom(12).hex()}", lines.wire, lines.headers)
        entries: Spool[JobEntry] = Spool()
        with contextlib.closing(rows), contextlib.closing(entries):
            while (first := lines.peek()) and rows.count < api.max_rows:
                entry, line = first
                tokens -= entry.tokens
                if entries and (tokens < 0 or rows.size + len(line) >= api.max_bytes):
                    break
                rows.add(line.replace(_NO_ID.encode(), f"{rows.label}-{rows.count}".encode(), 1))
                entries.append(entry)
                lines.pop()
            self.size -= rows.count
            yield JobDraft(rows, entries)

    def clear(self) -> None:
        """Drop all rows, and close their files."""
        for lines in self._by_kind.values():
            lines.spool.close()
        self._by_kind, self.size = {}, 0
