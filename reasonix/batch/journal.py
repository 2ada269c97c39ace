"""The journal of a batch: an SQLite file of finished rows, known by their content.

SQLite gives us commits that survive ``kill -9`` and a full disk, an index that keeps memory flat,
and a lock that ends with the process that holds it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sqlite3
import threading
from collections.abc import Iterator
from typing import Any, get_args

import attrs

from ..agent.output import Output
from ..agent.run import Plan
from ..codec import Mismatch, dumps, loads
from ..errors import ConfigError, ProtocolError, ReasonixError
from ..formats import database
from ..messages import Message
from ..request import Request
from ..results import Result

FORMAT = database.Format(
    name="batch journal",
    application_id=0x52784A31,
    version=1,
    tables=["CREATE TABLE rows (key BLOB, copy INTEGER, result TEXT, PRIMARY KEY (key, copy))"],
)

#: The hash of a row's content, and how many equal rows came before it.
RowId = tuple[bytes, int]


class JournalError(ReasonixError):
    """The journal cannot be read or written, so the run must not go on paying for rows."""


class Journal:
    def __init__(self, path: str | os.PathLike[str], plan: Plan, output: Any) -> None:
        self._path = os.fspath(path)
        self._output = None if output is None else Output(output)
        self._salt = _identity(plan, output, self._output)
        self._lock = threading.Lock()  # Guards _db; it is held while SQLite writes.
        try:
            self._db = database.open(self._path, FORMAT, exclusive=True)
        except database.ERRORS as error:
            busy = "locked" in str(error)
            why = "another run is using it" if busy else getattr(error, "strerror", error)
            raise ConfigError(f"cannot open the journal {self._path}: {why}") from None
        with self._using() as db:
            db.execute("CREATE TEMP TABLE seen (key BLOB PRIMARY KEY, copies INTEGER)")

    def find(self, request: Request) -> tuple[RowId, Result[Any] | None]:
        """Return the id of the next row with this request, and its result if it has one."""
        key = hashlib.sha256((self._salt + dumps(request)).encode()).digest()
        with self._using() as db:
            (copy,) = db.execute("SELECT copies FROM seen WHERE key = ?", [key]).fetchone() or [0]
            db.execute("REPLACE INTO seen VALUES (?, ?)", [key, copy + 1])
            found = db.execute("SELECT result FROM rows WHERE key = ? AND copy = ?", [key, copy])
            stored = found.fetchone()
        return (key, copy), self._restore(stored[0], request) if stored else None

    def record(self, row: RowId, request: Request, result: Result[Any]) -> None:
        """Store a result durably. The prompt stays out, and so does any attachment."""
        added = [_without_attachments(m) for m in result.messages[len(request.messages) :]]
        text = dumps(attrs.evolve(result, output=None, messages=added))
        with self._using() as db:
            db.execute("REPLACE INTO rows VALUES (?, ?, ?)", [*row, text])

    def close(self) -> None:
        # Collection may call this on the very thread that holds the lock.
        if self._lock.acquire(timeout=database.BUSY_TIMEOUT):
            try:
                self._db.close()
            finally:
                self._lock.release()

    def _restore(self, text: Any, request: Request) -> Result[Any] | None:
        """Return None for a row that is damaged, or that today's validators refuse."""
        with contextlib.suppress(ProtocolError, Mismatch):
            result = loads(text)
            if isinstance(result, Result):
                output = self._output.parse(result.text) if self._output else None
                messages = request.messages + result.messages
                return attrs.evolve(result, output=output, messages=messages)
        return None

    @contextlib.contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                yield self._db
        except database.ERRORS as error:
            raise JournalError(
                f"cannot use the journal {self._path}: {error}. Rows already in it are kept."
            ) from None


def _identity(plan: Plan, wanted: Any, output: Output | None) -> str:
    """Return all that decides an answer, besides the request. Changing this orphans journals."""
    bound = {
        name: {k: v for k, v in tool.bound.items() if isinstance(v, (str, int, float))}
        for name, tool in plan.toolbox.tools.items()
    }
    kind = wanted.__name__ if isinstance(wanted, type) and not get_args(wanted) else None
    settings = Request([*plan.system, Message("user")], **plan.settings)
    return dumps([plan.providers[0].name, settings, bound, kind, output and output.schema])


def _without_attachments(message: Message) -> Message:
    if isinstance(message.content, str):
        return message
    parts = [p if isinstance(p, str) else f"[{p.media_type} left out]" for p in message.content]
    return attrs.evolve(message, content=parts)
