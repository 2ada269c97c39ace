"""Our tables in a PostgreSQL database. psycopg is imported only here, and only when one is opened.

Each statement commits by itself and leaves nothing in its session, so a pooler in transaction mode
can stand in between. No error quotes the URL, which may hold a password.
"""

from __future__ import annotations

import collections
import contextlib
import os
import re
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import ConfigError
from ..imports import importing
from ..threads import watcher
from .sql import Format

#: The seconds to wait for a connection, and for each reply.
TIMEOUT = 10
#: The most connections that one process has open for one store.
MAX_CONNECTIONS = 4

# A server may be set to confirm a commit before it is on the disk. This undoes that for one.
_SYNC = (
    "CASE current_setting('synchronous_commit') WHEN 'off'"
    " THEN set_config('synchronous_commit', 'on', true) END"
)


class Postgres:
    """Runs statements as `sql.Database` does. Every failure is raised as ``error(why)``.

    A statement whose connection breaks is sent once more, so it must be safe to repeat.
    """

    NOW = "extract(epoch FROM clock_timestamp())::float8"
    FOR_SHARE = "FOR SHARE"

    def __init__(self, url: str, format: Format, *, error: Callable[[str], Exception]) -> None:
        self._format, self._error = format, error
        self._psycopg, self._options = _parse(url, format.name)
        # A forked child makes its own pool, and neither uses nor closes its parent's connections.
        self._pools: dict[int, _Pool] = {}
        weakref.finalize(self, _close_idle, self._pools)

    def open(self) -> None:
        """Connect, make the tables if the database has none, and check their version."""
        format = self._format
        table = f"reasonix_{format.name}_format"
        if not self.rows(f"SELECT to_regclass('{table}') IS NOT NULL")[0][0]:
            # Workers that start together queue at the lock, and all but the first find the table.
            self.rows(
                f"DO $$ BEGIN PERFORM pg_advisory_xact_lock({format.application_id});"
                f" BEGIN CREATE TABLE {table} AS SELECT {format.version} AS version;"
                f" EXCEPTION WHEN duplicate_table THEN RETURN; END; {'; '.join(format.tables)};"
                " END $$"
            )
        ((version,),) = self.rows(f"SELECT max(version) FROM {table}")
        if version != format.version:
            raise ConfigError(
                f"this database has a {format.name} of version {version}. Upgrade reasonix."
            )

    def rows(self, statement: str, *values: object) -> list[Any]:
        """Run one statement, and return its rows."""
        return self._execute(statement, values)[0]

    def change(self, statement: str, *values: object, sync: bool = False) -> int:
        """Run one statement, and return how many rows it changed. With `sync`, on the disk."""
        return self._execute(f"{statement} RETURNING {_SYNC}" if sync else statement, values)[1]

    def close(self) -> None:
        """Disconnect. A later use connects again."""
        _close_idle(self._pools)

    def _execute(self, statement: str, values: tuple[object, ...]) -> tuple[list[Any], int]:
        pool = self._pools.get(os.getpid()) or self._pools.setdefault(os.getpid(), _Pool())
        if not pool.slots.acquire(timeout=2 * TIMEOUT):
            raise self._error("it is busy")
        try:
            with contextlib.suppress(_Broken, IndexError):
                return self._run(pool, pool.idle.pop(), statement, values)
            db = self._psycopg.connect(**self._options, autocommit=True, prepare_threshold=None)
            return self._run(pool, db, statement, values)
        except (self._psycopg.Error, _Broken, OSError, UnicodeError, RuntimeError) as error:
            why = str(error).strip().partition("\n")[0]  # The other lines may quote a row.
        finally:
            pool.slots.release()
        raise self._error(why)

    def _run(
        self, pool: _Pool, db: Any, statement: str, values: tuple[object, ...]
    ) -> tuple[list[Any], int]:
        started = time.monotonic()
        try:
            with _cut_after(TIMEOUT, db.fileno()):
                cursor = db.execute(statement.replace("?", "%s"), values or None)
                outcome = cursor.fetchall() if cursor.description else [], cursor.rowcount
        except BaseException as error:
            is_broken = db.broken and isinstance(error, self._psycopg.Error)
            db.close()
            if is_broken and time.monotonic() - started >= TIMEOUT:
                raise TimeoutError(f"it did not answer in {TIMEOUT} s") from None
            if is_broken:
                raise _Broken(error) from None
            raise
        pool.idle.append(db)
        return outcome


class _Broken(Exception):
    """The connection has ended, as an idle one does when the server restarts."""


class _Pool:
    def __init__(self) -> None:
        self.idle: collections.deque[Any] = collections.deque()
        self.slots = threading.Semaphore(MAX_CONNECTIONS)


def _close_idle(pools: dict[int, _Pool]) -> None:
    with contextlib.suppress(KeyError, IndexError):
        while True:
            pools[os.getpid()].idle.pop().close()


@contextlib.contextmanager
def _cut_after(seconds: float, descriptor: int) -> Iterator[None]:
    """Shut a socket down if the block takes too long. libpq would wait for a reply for ever."""
    deadline = time.monotonic() + seconds
    with socket.socket(fileno=socket.dup(descriptor)) as duplicate:

        def check(now: float) -> None:
            if now >= deadline:
                with contextlib.suppress(OSError):
                    duplicate.shutdown(socket.SHUT_RDWR)

        try:
            watcher().add(check, None)
            yield
        finally:
            watcher().remove(check)


def _parse(url: str, what: str) -> tuple[Any, dict[str, Any]]:
    """Return the psycopg module, and the arguments for a connection to `url`."""
    scheme, _, rest = url.strip().partition("://")
    if scheme.lower() not in ("postgresql", "postgres", "postgresql+psycopg"):
        raise ConfigError(f"a {what} is the path of an SQLite file, or a postgresql:// URL")
    try:
        with importing:
            import psycopg
    except ModuleNotFoundError:
        raise ConfigError(
            f'a {what} on PostgreSQL needs psycopg 3: pip install "reasonix[postgres]"'
        ) from None
    except ImportError as error:
        raise ConfigError(
            "psycopg cannot load PostgreSQL's client library, libpq. Install that, or "
            'pip install "psycopg[binary]", which has its own.'
        ) from error
    with contextlib.suppress(psycopg.Error, ValueError):  # Its message quotes the URL.
        given = psycopg.conninfo.conninfo_to_dict(f"postgresql://{rest}")
        # A bare @ or / in a password puts a part of it elsewhere, where errors would quote it.
        place = "".join(str(given.get(name, "")) for name in ("host", "port", "dbname"))
        # With no host after it, the password is taken for the port.
        if "@" not in place and re.fullmatch("[0-9,]*", str(given.get("port", ""))):
            return psycopg, {"connect_timeout": TIMEOUT, **given, "client_encoding": "utf8"}
    raise ConfigError(
        f"the {what}'s URL is not valid: use postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with "
        "any @, / or % in the password written as %40, %2F or %25"
    )
