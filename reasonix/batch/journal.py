"""The journal of a batch: an SQLite file of finished rows, known by their content.

SQLite gives us commits that survive ``kill -9`` and a full disk, an index that keeps memory flat,
and a lock that ends with the process that holds it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import sqlite3
from typing import Any, NamedTuple

import attrs

from ..agent.durable.store import SQLITE_SETUP, JournalStore
from ..agent.log import JournalError
from ..codec import Mismatch, dumps, loads
from ..errors import ConfigError, ProtocolError
from ..messages import Message
from ..providers.provider import addresses_of
from ..request import Request
from ..results import Reply, Result
from ..storage.address import Addresses
from ..storage.sql import Database
from .identity import Identity
from .migrations import FORMAT, version_1_identity
from .row_log import RowLog
from .task import RowTask, Verdict, is_empty

_DAMAGE = (ProtocolError, LookupError, TypeError, ValueError, StopIteration)
_WHICH_ACCOUNT = (
    "the journal {} has rows from before a login to an MCP server was given more permissions, and "
    "the tokens do not show whether that was for the same account. If it was, say so once with "
    "run_many(server_moved=True). If not, start anew with another journal or another key."
)


class RowId(NamedTuple):
    """The hash of a row's content, and how many equal rows came before it."""

    key: bytes
    copy: int

    @property
    def run(self) -> str:
        """The id under which the row's steps are stored."""
        return f"{self.key.hex()}-{self.copy}"


class BatchJournal:
    """The rows of one task in the file at `path`. Workers' threads share it.

    If another server wrote the file's answers, opening it is a `ConfigError`, unless `moved` says
    that it is the same one. So it is if a tool's login may now be another account's. A `dry_run`
    does not store what `moved` says. A journal that is opened `beside` another task's shares its
    connection, and a failure to open it closes both.
    """

    def __init__(
        self,
        path: str,
        task: RowTask,
        identity: Identity,
        *,
        moved: bool,
        dry_run: bool = False,
        beside: BatchJournal | None = None,
    ) -> None:
        def unusable(why: str) -> JournalError:
            return JournalError(f"cannot use the journal {path}: {why}. Rows in it are kept.")

        self.path = path
        self._task = task
        self._servers = _servers_of(task)
        self._salt = hashlib.sha256(identity.text().encode())
        # The accounts belong to this task's rows, as addresses belong to a provider's name.
        accounts = Addresses(self._salt.hexdigest(), identity.accounts)
        if identity.accounts:
            self._servers.append(accounts)
        self._db: Database = (
            beside._db
            if beside
            else Database(path, FORMAT, error=unusable, mode="exclusive", setup=SQLITE_SETUP)
        )
        self._db.open()
        self._runs = JournalStore(self._db)
        try:
            self.execute(
                "CREATE TEMP TABLE IF NOT EXISTS seen (key BLOB PRIMARY KEY, copies INTEGER)"
            )
            with self.transaction() as db:
                self._runs.release_all()
                if not (moved or accounts.match(db)):
                    raise ConfigError(_WHICH_ACCOUNT.format(path))
                for server in self._servers:
                    server.check(db, path, moved=moved, write=not dry_run)
                #: Those under whose names no answer is known to be stored.
                self._unclaimed = [each for each in self._servers if not each.is_claimed(db)]
            old = version_1_identity(identity) if self.execute("SELECT 1 FROM upgraded") else None
        except BaseException:
            self.close()
            raise
        self._version_1_salt = hashlib.sha256(old.encode()) if old else None

    def identify(self, request: Request) -> RowId:
        """Return the id of the next row with this request."""
        key = _key(self._salt, request)
        with self._db.connection() as db:
            (copy,) = db.execute("SELECT copies FROM seen WHERE key = ?", [key]).fetchone() or [0]
            db.execute("REPLACE INTO seen VALUES (?, ?)", [key, copy + 1])
        return RowId(key, copy)

    def result(self, row: RowId, request: Request) -> Result[Any] | None:
        """Return the row's result if it is finished, by a worker or by a vendor's job."""
        query = "SELECT result, origins FROM rows WHERE key = ? AND copy = ?"
        found = self.execute(query, *row)
        if not found and self._version_1_salt is not None:
            found = self.execute(query, _key(self._version_1_salt, request), row.copy)
        if found and (result := self._restore(request, *found[0])):
            return result
        verdict = self.verdict(row, request)
        return verdict.result if verdict.is_final else None

    def verdict(self, row: RowId, request: Request) -> Verdict:
        """Return what the replies of vendors' jobs to this row come to."""
        return self._task.judge(request, self.replies(row))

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

    def log(self, row: RowId, request: Request) -> RowLog | None:
        """Return where the row's steps are stored until it is finished, if it can call tools."""
        if not self._task.has_tools:
            return None
        return RowLog(self._runs, row.run, request, self.path, self._claim_for_steps)

    def _claim_for_steps(self) -> None:
        if self._unclaimed:
            with self.transaction() as db:
                self.claim(db)

    def record(self, row: RowId, request: Request, result: Result[Any]) -> None:
        """Store a result durably. The prompt stays out, and so do tools' attachments."""
        given, origins = request.messages, None
        added = list(result.messages[len(given) :])
        if result.messages[: len(given)] != given:
            places = [given.index(m) if m in given else None for m in result.messages]
            added = [m for m, place in zip(result.messages, places) if place is None]
            origins = json.dumps(places)
        stored = attrs.evolve(result, output=None, messages=list(map(_without_attachments, added)))
        text = dumps(stored)
        with self.transaction() as db:
            self.claim(db)
            db.execute("REPLACE INTO rows VALUES (?, ?, ?, ?)", [*row, text, origins])
            if self._task.has_tools:
                self._runs.delete(row.run)

    def record_failure(self, row: RowId) -> bool:
        """Note that a row has failed, and return whether it had failed before."""
        with self._db.connection() as db:
            return db.execute("INSERT OR IGNORE INTO failed VALUES (?, ?)", row).rowcount == 0

    def claim(self, db: sqlite3.Connection, *, answered: bool = True) -> None:
        """Note, in a transaction, that the task's servers have stored an answer or got a job."""
        for server in self._servers:
            server.claim(db)
        if answered:
            self._unclaimed = []

    def withdraw_claim(self) -> None:
        """Undo the claim for a job that was never made: the address may have been mistyped."""
        with self.transaction() as db:
            for server in self._unclaimed:
                server.release(db)

    def execute(self, statement: str, *values: Any) -> list[Any]:
        return self._db.rows(statement, *values)

    def transaction(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return self._db.transaction()

    def close(self) -> None:
        self._db.close()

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
            result = self._task.with_output(attrs.evolve(stored, messages=messages))
        except (Mismatch, *_DAMAGE):
            return None
        return None if is_empty(result, request) else result


def _servers_of(task: RowTask) -> list[Addresses]:
    """Return the addresses behind each provider that may answer, sub-agents' included."""
    by_name: dict[str, set[str | None]] = {}
    for provider in task.config.all_providers:
        by_name.setdefault(provider.name, set()).update(addresses_of(provider))
    return [Addresses(name, addresses) for name, addresses in by_name.items()]


def _key(salt: hashlib._Hash, request: Request) -> bytes:
    digest = salt.copy()
    digest.update(dumps(request).encode())
    return digest.digest()


def _without_attachments(message: Message) -> Message:
    if isinstance(message.content, str) or message.role == "assistant":  # Its image is the answer.
        return message
    parts = [p if isinstance(p, str) else f"[{p.media_type} left out]" for p in message.content]
    return attrs.evolve(message, content=parts)
