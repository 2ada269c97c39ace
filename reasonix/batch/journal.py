"""The journal of a batch: an SQLite file of finished rows, known by their content.

SQLite gives us commits that survive ``kill -9`` and a full disk, an index that keeps memory flat,
and a lock that ends with the process that holds it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sqlite3
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs

from ..agent.job import Job
from ..codec import Mismatch, dumps, loads
from ..errors import ConfigError, ProtocolError, ReasonixError
from ..formats import database
from ..messages import Message
from ..request import Request
from ..results import Reply, Result
from .answers import Verdict, is_empty, judge

FORMAT = database.Format(
    name="batch journal",
    application_id=0x52784A31,
    version=2,
    tables=["CREATE TABLE rows (key BLOB, copy INTEGER, result TEXT, PRIMARY KEY (key, copy))"],
    migrations=[
        [
            # Of a compacted history: each message's index in the request, or null if it is stored.
            "ALTER TABLE rows ADD COLUMN origins TEXT",
            # It has a row if version 1 had any, whose keys may be hashes of an older identity.
            "CREATE TABLE upgraded AS SELECT 1 AS version FROM rows LIMIT 1",
            "CREATE TABLE failed (key BLOB, copy INTEGER, PRIMARY KEY (key, copy)) WITHOUT ROWID",
            # The other three are for vendors' jobs, and vendor/store.py describes them.
            "CREATE TABLE jobs (label TEXT PRIMARY KEY, provider TEXT, wire TEXT, size INTEGER,"
            " state TEXT, since REAL, file TEXT, id TEXT, tidy INTEGER DEFAULT 0)",
            "CREATE TABLE sent (job TEXT, number INTEGER, key BLOB, copy INTEGER, turn INTEGER,"
            " tokens INTEGER, done INTEGER DEFAULT 0, error TEXT, PRIMARY KEY (job, number))",
            "CREATE UNIQUE INDEX sent_rows ON sent (key, copy)",
            "CREATE TABLE replies (key BLOB, copy INTEGER, turn INTEGER, reply TEXT,"
            " PRIMARY KEY (key, copy, turn))",
        ]
    ],
)
_DAMAGE = (ProtocolError, LookupError, TypeError, ValueError, StopIteration)


class RowId(NamedTuple):
    """The hash of a row's content, and how many equal rows came before it."""

    key: bytes
    copy: int


class JournalError(ReasonixError):
    """The journal cannot be read or written, so the run must not go on paying for rows."""


class Journal:
    """Without `create`, a file that is not there reads as an empty one."""

    def __init__(self, path: str, job: Job, *, create: bool = True) -> None:
        self.path = path
        self._job = job
        self._salt = hashlib.sha256(job.identity().encode())
        self._lock = threading.RLock()  # Guards _db and the two flags; held while SQLite writes.
        self._in_use = self._closing = False
        self._db = _open(path, create)
        try:
            self.execute("CREATE TEMP TABLE seen (key BLOB PRIMARY KEY, copies INTEGER)")
            released = job.released_identity() if self.execute("SELECT 1 FROM upgraded") else None
        except BaseException:
            self.close()
            raise
        self._released_salt = hashlib.sha256(released.encode()) if released else None

    def identify(self, request: Request) -> RowId:
        """Return the id of the next row with this request."""
        key = _key(self._salt, request)
        with self._using() as db:
            (copy,) = db.execute("SELECT copies FROM seen WHERE key = ?", [key]).fetchone() or [0]
            db.execute("REPLACE INTO seen VALUES (?, ?)", [key, copy + 1])
        return RowId(key, copy)

    def result(self, row: RowId, request: Request) -> Result[Any] | None:
        """Return the row's result if it is finished, by a worker or by a vendor's job."""
        query = "SELECT result, origins FROM rows WHERE key = ? AND copy = ?"
        found = self.execute(query, *row)
        if not found and self._released_salt is not None:
            found = self.execute(query, _key(self._released_salt, request), row.copy)
        if found and (result := self._restore(request, *found[0])):
            return result
        verdict = self.verdict(row, request)
        return verdict.result if verdict.is_final else None

    def verdict(self, row: RowId, request: Request) -> Verdict:
        return judge(self._job, request, self.replies(row))

    def replies(self, row: RowId) -> list[Reply]:
        """Return what vendors' jobs have answered, oldest first; nothing, if one is damaged."""
        query = "SELECT reply FROM replies WHERE key = ? AND copy = ? ORDER BY turn"
        stored = self.execute(query, *row)
        with contextlib.suppress(*_DAMAGE):
            replies = [loads(text) for (text,) in stored]
            if all(isinstance(reply, Reply) for reply in replies):
                return replies
        return []

    def is_at_vendor(self, row: RowId) -> bool:
        """Tell whether a job that we have not collected may have this row."""
        query = "SELECT 1 FROM sent JOIN jobs ON job = label WHERE key = ? AND copy = ?"
        return bool(self.execute(f"{query} AND state IN ('creating', 'running')", *row))

    def record(self, row: RowId, request: Request, result: Result[Any]) -> None:
        """Store a result durably. The prompt stays out, and so do tools' attachments."""
        given, origins = request.messages, None
        added = list(result.messages[len(given) :])
        if result.messages[: len(given)] != given:
            places = [given.index(m) if m in given else None for m in result.messages]
            added = [m for m, place in zip(result.messages, places) if place is None]
            origins = json.dumps(places)
        stored = attrs.evolve(result, output=None, messages=list(map(_without_attachments, added)))
        self.execute("REPLACE INTO rows VALUES (?, ?, ?, ?)", *row, dumps(stored), origins)

    def record_failure(self, row: RowId) -> bool:
        """Tell whether the row had failed before."""
        with self._using() as db:
            return db.execute("INSERT OR IGNORE INTO failed VALUES (?, ?)", row).rowcount == 0

    def execute(self, statement: str, *values: Any) -> list[Any]:
        with self._using() as db:
            return db.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._using() as db, db:
            db.execute("BEGIN")
            yield db

    def close(self) -> None:
        # At exit, a worker may be frozen with the lock. The process's end unlocks the file.
        if self._lock.acquire(timeout=0 if sys.is_finalizing() else database.BUSY_TIMEOUT):
            try:
                self._closing = True
                if not self._in_use:  # Else a collection has called this in mid-statement.
                    self._db.close()
            finally:
                self._lock.release()

    def _restore(self, request: Request, text: Any, origins: Any) -> Result[Any] | None:
        """Return None for a row that is damaged or empty, or that today's validators refuse."""
        try:
            stored = loads(text)
            if not isinstance(stored, Result):
                return None
            messages = [*request.messages, *stored.messages]
            if origins is not None:
                added = iter(stored.messages)
                places = json.loads(origins)
                messages = [next(added) if i is None else request.messages[i] for i in places]
            result = self._job.restore(attrs.evolve(stored, messages=messages))
        except (Mismatch, *_DAMAGE):
            return None
        return None if is_empty(result, request) else result

    @contextlib.contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                self._in_use = True
                yield self._db
            except database.ERRORS as error:
                raise JournalError(
                    f"cannot use the journal {self.path}: {error}. Rows already in it are kept."
                ) from None
            finally:
                self._in_use = False
                if self._closing:
                    self._db.close()


def _open(path: str, create: bool) -> sqlite3.Connection:
    try:
        if create or os.path.exists(path):
            return database.open(path, FORMAT, exclusive=True)
        return database.open_to_read(path, FORMAT)
    except database.ERRORS as error:
        busy = database.is_busy(error)
        why = "another run is using it" if busy else getattr(error, "strerror", error)
        raise ConfigError(f"cannot open the journal {path}: {why}") from None


def _key(salt: hashlib._Hash, request: Request) -> bytes:
    digest = salt.copy()
    digest.update(dumps(request).encode())
    return digest.digest()


def _without_attachments(message: Message) -> Message:
    if isinstance(message.content, str) or message.role == "assistant":  # Its image is the answer.
        return message
    parts = [p if isinstance(p, str) else f"[{p.media_type} left out]" for p in message.content]
    return attrs.evolve(message, content=parts)
