"""A store in an SQLite file, for the brokers and commands of one machine."""

from __future__ import annotations

import contextlib
import json
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import ConfigError
from ...formats import database
from .. import limits
from ..tokens import Token
from .store import Charge, StoreDown, Verdict

FORMAT = database.Format(
    name="broker database",
    application_id=0x52784231,
    version=1,
    tables=[
        "CREATE TABLE tokens (digest TEXT PRIMARY KEY, name TEXT, scope TEXT,"
        " spent INTEGER DEFAULT 0, revoked INTEGER DEFAULT 0)",
        "CREATE UNIQUE INDEX live_names ON tokens (name) WHERE NOT revoked",
        "CREATE TABLE slots (lease TEXT PRIMARY KEY, digest TEXT, expires REAL)",
        "CREATE TABLE requests (digest TEXT, at REAL)",
        "CREATE INDEX recent ON requests (digest, at)",
        "CREATE TABLE usage (day TEXT, token TEXT, model TEXT, requests INTEGER,"
        " input_tokens INTEGER, output_tokens INTEGER, PRIMARY KEY (day, token, model))",
    ],
)

_TOKENS = "SELECT scope, digest, spent, revoked FROM tokens"


class SQLiteStore:
    def __init__(self, path: str) -> None:
        self._lock = threading.Lock()  # Guards _db; it is held while SQLite works.
        try:
            self._db = database.open(path, FORMAT)
        except database.ERRORS as error:
            why = getattr(error, "strerror", error)
            raise ConfigError(f"cannot open the store {path}: {why}") from None

    def add(self, token: Token) -> bool:
        row = (token.digest, token.name, json.dumps(token.scope()))
        with self._writing() as db:
            return bool(
                db.execute("INSERT OR IGNORE INTO tokens VALUES (?, ?, ?, 0, 0)", row).rowcount
            )

    def revoke(self, name: str) -> bool:
        with self._writing() as db:
            change = "UPDATE tokens SET revoked = 1 WHERE name = ? AND NOT revoked"
            return bool(db.execute(change, [name]).rowcount)

    def find(self, digest: str) -> Token | None:
        return next(map(_token, self._rows(f"{_TOKENS} WHERE digest = ?", digest)), None)

    def tokens(self) -> list[Token]:
        return [_token(row) for row in self._rows(_TOKENS)]

    def admit(self, token: Token, lease: str) -> Verdict:
        # Each statement gives up the GIL while others wait for our lock, so we run few.
        if (token.budget, token.per_minute, token.streams) == (None, None, None):
            self._rows("SELECT 1 FROM tokens LIMIT 0")  # It must be up all the same.
            return Verdict()
        with self._writing() as db:
            now, mine = time.time(), [token.digest]
            if token.budget is not None:
                (spent,) = db.execute("SELECT spent FROM tokens WHERE digest = ?", mine).fetchone()
                if spent >= token.budget:
                    return Verdict("budget")
            if token.per_minute is not None:
                start = now - limits.RATE_WINDOW
                db.execute("DELETE FROM requests WHERE digest = ? AND at <= ?", [*mine, start])
                recent = "SELECT count(*), min(at) FROM requests WHERE digest = ?"
                count, oldest = db.execute(recent, mine).fetchone()
                if count >= token.per_minute:
                    return Verdict("per_minute", oldest - start)
            if token.streams is not None:
                db.execute("DELETE FROM slots WHERE expires <= ?", [now])
                (count,) = db.execute(
                    "SELECT count(*) FROM slots WHERE digest = ?", mine
                ).fetchone()
                if count >= token.streams:
                    return Verdict("streams", 1)
                db.execute("INSERT INTO slots VALUES (?, ?, ?)", [lease, *mine, now + limits.LEASE])
            if token.per_minute is not None:
                db.execute("INSERT INTO requests VALUES (?, ?)", [*mine, now])
        return Verdict()

    def renew(self, leases: Mapping[str, Token]) -> None:
        with self._writing() as db:
            rows = [(time.time() + limits.LEASE, lease) for lease in leases]
            db.executemany("UPDATE slots SET expires = ? WHERE lease = ?", rows)

    def settle(self, token: Token, lease: str, charge: Charge) -> None:
        cost = charge.input_tokens + charge.output_tokens
        with self._writing() as db:
            if token.streams is not None:
                db.execute("DELETE FROM slots WHERE lease = ?", [lease])
            db.execute("UPDATE tokens SET spent = spent + ? WHERE digest = ?", [cost, token.digest])
            added = db.execute(
                "UPDATE usage SET requests = requests + ?, input_tokens = input_tokens + ?,"
                " output_tokens = output_tokens + ? WHERE day = ? AND token = ? AND model = ?",
                charge[3:] + charge[:3],
            )
            if not added.rowcount:
                db.execute("INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?)", charge)

    def usage(self) -> list[Charge]:
        return [Charge(*row) for row in self._rows("SELECT * FROM usage")]

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._using() as db:
            return db.execute(query, values).fetchall()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._using() as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    @contextlib.contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        # With a timeout, so that requests do not queue up behind a database that is stuck.
        if not self._lock.acquire(timeout=database.BUSY_TIMEOUT):
            raise StoreDown("the store is busy")
        try:
            yield self._db
        except database.ERRORS as error:
            raise StoreDown(f"the store failed: {error}") from None
        finally:
            self._lock.release()


def _token(row: Any) -> Token:
    scope, digest, spent, revoked = row
    return Token(**json.loads(scope), digest=digest, spent=spent, revoked=bool(revoked))
