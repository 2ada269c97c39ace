"""A store in an SQLite file, for the brokers and commands of one machine."""

from __future__ import annotations

import functools
import math
import sqlite3
import time
from collections.abc import Mapping, Sequence
from decimal import Decimal

import attrs

from ...storage.sql import Database
from ..limits import Limits
from ..tokens import MASTER, PERIODS, Token, read_token, today
from .sqlite_format import CHARGES, FORMAT, SUMS
from .store import (
    KEYS,
    Admission,
    Charge,
    Cost,
    FailedRequest,
    Lease,
    NameState,
    StoreDown,
    TokenStore,
    Total,
    limit_in_units,
    to_dollars,
    to_units,
)

_SPENDING = "SELECT total(units) FROM spending WHERE digest = ? AND period = ? AND user = ?"
#: The tables that count something: the columns that name a row, and those that are added to.
_COUNTERS = {
    "usage": ("day token model", "requests input_tokens output_tokens"),
    "costs": ("digest day model token", "requests units"),
    "user_usage": ("day token model user", "requests input_tokens output_tokens units priced"),
    "spending": ("digest period user", "units"),
    "strangers": ("day", "requests"),
}
_FAILURE = ", ".join(FailedRequest._fields)


class SQLiteStore(TokenStore):
    def __init__(self, path: str, limits: Limits) -> None:
        self._limits = limits
        # Looking a token up must queue neither behind a write that is stuck nor behind a report.
        self._writer, self._reader, self._reports = (
            Database(path, FORMAT, error=_down, shed=True) for _ in range(3)
        )
        for database in (self._writer, self._reader, self._reports):
            database.open()

    def _state_of(self, name: str) -> NameState:
        with self._reader.connection() as db:
            return _state_in(db, name)

    def _swap(self, name: str, expected: NameState, token: Token | None, account: str) -> bool:
        with self._writer.transaction() as db:
            if _state_in(db, name) != expected:
                return False
            if token is not None and token.digest == expected.digest:
                change = "UPDATE tokens SET scope = ? WHERE digest = ?"
                db.execute(change, [token.stored(), token.digest])
                return True
            if expected.digest:
                db.execute("UPDATE tokens SET revoked = 1 WHERE digest = ?", [expected.digest])
                db.execute("REPLACE INTO accounts (name, account) VALUES (?, ?)", [name, account])
            if token is not None:
                row = [token.digest, name, token.stored()]
                db.execute("INSERT INTO tokens (digest, name, scope) VALUES (?, ?, ?)", row)
        return True

    def find(self, digest: str) -> Token | None:
        # After each write, every other connection has to read its pages anew.
        database = self._reader if self._writer.in_use else self._writer
        rows = database.rows("SELECT scope, revoked FROM tokens WHERE digest = ?", digest)
        return read_token(rows[0][0], digest, bool(rows[0][1])) if rows else None

    def tokens(self) -> list[Token]:
        rows = self._reports.rows("SELECT scope, digest, revoked, spent FROM tokens")
        spent = {digest: count for _, digest, _, count in rows}
        tokens = [read_token(scope, digest, bool(revoked)) for scope, digest, revoked, _ in rows]
        return [attrs.evolve(token, spent=spent.get(token.account, 0)) for token in tokens]

    def admit(self, lease: Lease) -> Admission:
        token = lease.token
        if not token.is_limited:
            # Each statement gives up the GIL while others wait for our lock, so we run few.
            if token.name == MASTER:  # Any other was just found here, so the store is up.
                self._reader.rows("SELECT 1 FROM tokens LIMIT 0")
            return Admission()
        with self._writer.transaction() as db:
            now, mine = time.time(), [token.account]
            if (verdict := _check_budgets(db, lease, now)).limit:
                return verdict
            if token.per_minute is not None:
                start = now - self._limits.rate_window
                db.execute("DELETE FROM requests WHERE digest = ? AND at <= ?", [*mine, start])
                recent = "SELECT count(*), min(at) FROM requests WHERE digest = ?"
                count, oldest = db.execute(recent, mine).fetchone()
                if count >= token.per_minute:
                    return Admission("per_minute", oldest - start)
            if lease.takes_slot:
                db.execute("DELETE FROM slots WHERE expires <= ?", [now])
                taken = "SELECT count(*) FROM slots WHERE digest = ?"
                if db.execute(taken, mine).fetchone()[0] >= token.streams:
                    return Admission("streams", 1)
            if token.per_minute is not None:
                db.execute("INSERT INTO requests (digest, at) VALUES (?, ?)", [*mine, now])
            self._grant(db, lease)
        return Admission()

    def renew(self, leases: Mapping[str, Lease]) -> None:
        with self._writer.transaction() as db:
            # Read only now: a lease that leaves `leases` later is also settled later.
            for lease in list(leases.values()):
                self._grant(db, lease)

    def settle(self, lease: Lease, charge: Charge, cost: Cost) -> None:
        account, units = lease.token.account, to_units(cost.dollars)
        day, token, model = charge[:3]
        with self._writer.transaction() as db:
            if lease.takes_slot:
                db.execute("DELETE FROM slots WHERE lease = ?", [lease.id])
            if lease.reserves:
                release = "DELETE FROM reservations WHERE digest = ? AND lease = ?"
                db.execute(release, [account, lease.id])
            tokens = charge.input_tokens + charge.output_tokens
            db.execute("UPDATE tokens SET spent = spent + ? WHERE digest = ?", [tokens, account])
            _add(db, "usage", *charge)
            if any(cost):
                row = (account, day, model, token, cost.requests, units)
                _add(db, "costs", *row)
            if lease.user:
                counts = (*charge[3:], units, cost.requests)
                _add(db, "user_usage", day, token, model, lease.user, *counts)
                for length in PERIODS.values():
                    key = (account, day[:length], lease.user)
                    _add(db, "spending", *key, units)

    def usage(
        self, by: Sequence[str] = KEYS, since: str = "", until: str = ""
    ) -> dict[tuple[str, ...], Total]:
        if "user" in by:
            source = "user_usage"
        elif "token" in by and "model" in by:
            source = CHARGES
        else:
            kind = "token" if "token" in by else "model"
            source = f"(SELECT *, name AS {kind} FROM totals WHERE kind = '{kind}')"
        keys = ", ".join(by)
        query = f"SELECT {keys}, {SUMS} FROM {source} WHERE day BETWEEN ? AND ? GROUP BY {keys}"
        rows = self._reports.rows(query, since, f"{until}~")  # A tilde sorts after every date.
        return {row[: len(by)]: Total(*row[len(by) :]) for row in rows}

    def spending(self, token: Token) -> Decimal:
        return to_dollars(self._reports.rows(_SPENDING, token.account, token.period, "")[0][0])

    def user_spending(self, token: Token) -> dict[str, Decimal]:
        query = "SELECT user, units FROM spending WHERE digest = ? AND period = ? AND user > ''"
        rows = self._reports.rows(query, token.account, token.period)
        return {user: to_dollars(units) for user, units in rows}

    def add_failures(self, failures: Sequence[FailedRequest], strangers: int) -> None:
        with self._writer.transaction() as db:
            db.executemany(f"INSERT INTO failures ({_FAILURE}) VALUES (?,?,?,?,?,?,?,?)", failures)
            db.executemany(
                "DELETE FROM failures WHERE rowid IN (SELECT rowid FROM failures"
                " WHERE token = ? AND (status = 401) = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
                {(each.token, each.status == 401, self._limits.failures) for each in failures},
            )
            if strangers:
                _add(db, "strangers", today(), strangers)

    def failures(self) -> list[FailedRequest]:
        return [
            FailedRequest(*row) for row in self._reports.rows(f"SELECT {_FAILURE} FROM failures")
        ]

    def strangers(self) -> dict[str, int]:
        return dict(self._reports.rows("SELECT day, requests FROM strangers"))

    def check_writable(self) -> None:
        # A slot of no token, which has lapsed already.
        self._writer.rows("REPLACE INTO slots VALUES ('health', '', ?)", time.time() - 1)

    def close(self) -> None:
        for database in (self._reports, self._reader, self._writer):
            database.close()

    def _grant(self, db: sqlite3.Connection, lease: Lease) -> None:
        row = [lease.id, lease.token.account, time.time() + self._limits.lease]
        if lease.takes_slot:
            db.execute("REPLACE INTO slots (lease, digest, expires) VALUES (?, ?, ?)", row)
        if lease.reserves:
            db.execute(
                "REPLACE INTO reservations (lease, digest, expires, tokens, units, user)"
                " VALUES (?, ?, ?, ?, ?, ?)",
                [*row, lease.tokens, to_units(lease.cost), lease.user],
            )


def _down(why: str) -> StoreDown:
    return StoreDown(f"the store failed: {why}")


def _state_in(db: sqlite3.Connection, name: str) -> NameState:
    live = db.execute("SELECT digest, scope FROM tokens WHERE name = ? AND NOT revoked", [name])
    digest, scope = live.fetchone() or ("", "")
    former = db.execute("SELECT account FROM accounts WHERE name = ?", [name]).fetchone()
    return NameState(digest, scope, former[0] if former else "")


def _check_budgets(db: sqlite3.Connection, lease: Lease, now: float) -> Admission:
    token, mine = lease.token, [lease.token.account]
    tokens_left = units_left = user_left = math.inf
    if token.budget is not None:
        spent = db.execute("SELECT total(spent) FROM tokens WHERE digest = ?", mine).fetchone()
        if (tokens_left := token.budget - spent[0]) <= 0:
            return Admission("budget")
    if token.spend is not None:
        spent = db.execute(_SPENDING, [*mine, token.period, ""]).fetchone()
        if (units_left := limit_in_units(token.spend) - spent[0]) <= 0:
            return Admission("spend")
    if lease.user and token.user_spend is not None:
        spent = db.execute(_SPENDING, [*mine, token.period, lease.user]).fetchone()
        if (user_left := limit_in_units(token.user_spend) - spent[0]) <= 0:
            return Admission("user_spend")
    if lease.reserves:
        db.execute("DELETE FROM reservations WHERE digest = ? AND expires <= ?", [*mine, now])
        tokens, units, by_user = db.execute(
            "SELECT total(tokens), total(units), total(units * (user = ?)) FROM reservations"
            " WHERE digest = ?",
            [lease.user, *mine],
        ).fetchone()
        if tokens >= tokens_left or units >= units_left:
            return Admission("reserved", 1)
        if by_user >= user_left:
            return Admission("user_reserved", 1)
    return Admission()


def _add(db: sqlite3.Connection, table: str, *row: object) -> None:
    """Add to the counts of a row of `table`. `row` has the keys and the counts of `_COUNTERS`."""
    keys, update, insert = _statements(table)
    if not db.execute(update, row[keys:] + row[:keys]).rowcount:
        db.execute(insert, row)


@functools.cache
def _statements(table: str) -> tuple[int, str, str]:
    keys, counts = map(str.split, _COUNTERS[table])
    sums = ", ".join(f"{name} = {name} + ?" for name in counts)
    found = " AND ".join(f"{name} = ?" for name in keys)
    columns = keys + counts
    return (
        len(keys),
        f"UPDATE {table} SET {sums} WHERE {found}",
        f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})",
    )
