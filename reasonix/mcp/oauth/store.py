"""Where logins are kept: in memory, or in an SQLite file that processes share.

A refresh token may work only once, and a server that sees one twice ends the login. So whoever
refreshes first takes the login's lease, and reads the login again under it. No file is locked
meanwhile: a lease is a row's mark, which lapses if its holder is killed.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import threading
import time
from typing import Optional, Protocol

import attrs

from ...errors import ConfigError
from ...storage.sql import Database, Format
from ...textfile import make_private
from .grants import OAuthClient, Tokens

#: Seconds after which a lease lapses. It outlasts the one request that is made under it.
LEASE = 30.0

FORMAT = Format(
    "store of logins",
    application_id=0x52784C31,
    version=1,
    tables=[
        "CREATE TABLE logins (key TEXT PRIMARY KEY, login TEXT NOT NULL,"
        " holder TEXT, held_since REAL)"
    ],
)


@attrs.frozen(repr=False, kw_only=True)
class StoredLogin:
    """One login, with all that a refresh needs but the user's own client secret.

    `id` tells it from other logins, and outlasts its tokens. Before the first login it is all there
    is, so that rows which a batch began before it belong to that login.
    """

    id: str = attrs.Factory(lambda: secrets.token_hex(16))
    issuer: str = ""
    resource: str = ""
    token_url: str = ""
    revocation_url: Optional[str] = None
    #: What we asked for, which may be more than was granted.
    scopes: tuple[str, ...] = ()
    client: Optional[OAuthClient] = None
    tokens: Optional[Tokens] = None
    #: How often it got more scope with tokens that did not show whether the account is the same.
    unverified: int = 0


class LoginStore(Protocol):
    """Holds one login."""

    def load(self) -> StoredLogin | None: ...

    def load_or_add(self) -> StoredLogin:
        """Return the record, after adding an empty one if there is none."""

    def save(self, record: StoredLogin) -> None:
        """Put a new login in the place of the old one, and end any lease on that."""

    def take_lease(self, holder: str) -> bool:
        """Take the lease unless someone has it. With no record there is nothing to guard: True."""

    def end_lease(self, holder: str, record: StoredLogin | None) -> None:
        """Give up the lease and save `record`, if any. Do nothing if it is no longer ours."""


class MemoryStore:
    """A login that lasts as long as this process."""

    def __init__(self, record: StoredLogin | None = None) -> None:
        self._lock = threading.Lock()  # Guards the two below.
        self._record = record or StoredLogin()
        self._holder: str | None = None

    def load(self) -> StoredLogin:
        return self._record

    load_or_add = load

    def save(self, record: StoredLogin) -> None:
        with self._lock:
            self._record, self._holder = record, None

    def take_lease(self, holder: str) -> bool:
        with self._lock:
            self._holder = self._holder or holder
            return self._holder == holder

    def end_lease(self, holder: str, record: StoredLogin | None) -> None:
        with self._lock:
            if self._holder == holder:
                self._record, self._holder = record or self._record, None


class LoginFile:
    """The file, for its owner alone. It is made when there is first something to keep."""

    def __init__(self, path: str) -> None:
        self.path = path
        # With no log beside it and deleted rows overwritten, an old token stays nowhere.
        self._database = Database(
            path, FORMAT, error=self._error, mode="one_file", setup=["PRAGMA secure_delete = ON"]
        )

    def rows(self, statement: str, *values: object) -> list[tuple[str]]:
        try:
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
            with self._database.connection():
                if os.stat(self.path).st_mode & 0o077:  # As a copy or a backup leaves it.
                    make_private(self.path)
                with self._database.transaction() as db:
                    return db.execute(statement, values).fetchall()
        except OSError as error:
            raise self._error(error.strerror or "") from None

    def records(self, where: str = "1", *values: object) -> list[StoredLogin]:
        if not os.path.exists(self.path):
            return []
        rows = self.rows(f"SELECT login FROM logins WHERE {where}", *values)
        with contextlib.suppress(ValueError, TypeError, KeyError):
            return [_decoded(text) for (text,) in rows]
        raise self._error("it is damaged. Delete it, and log in again")

    def clear(self) -> list[StoredLogin]:
        """Delete every login, and return them."""
        records = self.records()
        if records:
            self.rows("DELETE FROM logins")
        return records

    def _error(self, why: str) -> ConfigError:
        return ConfigError(f"cannot use the store of logins {self.path}: {why}")


class FileStore:
    """The login that has `key` in a file."""

    def __init__(self, file: LoginFile, key: str) -> None:
        self._file = file
        self._key = key

    def load(self) -> StoredLogin | None:
        return next(iter(self._file.records("key = ?", self._key)), None)

    def load_or_add(self) -> StoredLogin:
        new = StoredLogin()
        self._write("INSERT OR IGNORE", new)
        return self.load() or new

    def save(self, record: StoredLogin) -> None:
        self._write("INSERT OR REPLACE", record)

    def take_lease(self, holder: str) -> bool:
        self._file.rows(
            "UPDATE logins SET holder = ?1, held_since = ?2 WHERE key = ?3"
            " AND (holder IS NULL OR abs(?2 - held_since) > ?4)",  # The clock may be set back.
            holder,
            time.time(),
            self._key,
            LEASE,
        )
        return self._file.rows("SELECT holder FROM logins WHERE key = ?", self._key) in (
            [],
            [(holder,)],
        )

    def end_lease(self, holder: str, record: StoredLogin | None) -> None:
        self._file.rows(
            "UPDATE logins SET holder = NULL, login = coalesce(?, login)"
            " WHERE key = ? AND holder = ?",
            record and _encoded(record),
            self._key,
            holder,
        )

    def _write(self, verb: str, record: StoredLogin) -> None:
        self._file.rows(
            f"{verb} INTO logins (key, login) VALUES (?, ?)", self._key, _encoded(record)
        )


def _encoded(record: StoredLogin) -> str:
    return json.dumps(attrs.asdict(record))


def _decoded(text: str) -> StoredLogin:
    fields = json.loads(text)
    client, tokens = fields["client"], fields["tokens"]
    parts = {"client": client and OAuthClient(**client), "tokens": tokens and Tokens(**tokens)}
    return StoredLogin(**{**fields, **parts, "scopes": tuple(fields["scopes"])})
