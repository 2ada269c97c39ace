"""Our SQLite files: private, marked with their kind and version, and safe for threads and forks.

A forked child gets SQLite's memory of the parent's file locks, but not the locks. Even its own new
connections would then wait for ever, or trust locks that nobody holds. So connections are closed
before a fork, and each opens again at its next use. An exclusive one stays with the parent.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Union

from ..errors import ConfigError
from ..textfile import copy_access, make_private

#: The seconds that a statement waits for another connection's lock, unless told otherwise.
LOCK_WAIT = 5.0

#: What using a file may raise. The sqlite3 module fails to decode an error that quotes damage.
_ERRORS = (sqlite3.Error, OSError, UnicodeError)
_LOCKED = "database is locked"
#: A closed connection keeps its file and locks until its last statement is freed. A free-threaded
#: Python leaves that to the thread that made the statement, which may sleep for ever.
_CACHED_STATEMENTS = 0 if "free-threading" in sys.version else 128

#: A statement, or a function for what no statement can do.
Step = Union[str, Callable[[sqlite3.Connection], None]]
Mode = Literal["shared", "exclusive", "one_file", "read_only"]


class Format(NamedTuple):
    """A kind of file. `name` is what messages call it, and `application_id` marks the file."""

    name: str
    application_id: int
    version: int
    #: The statements that make version 1.
    tables: Sequence[str]
    #: The steps from version 1 to 2, from 2 to 3, and so on. A new file runs them all too.
    migrations: Sequence[Sequence[Step]] = ()
    #: Other kinds of file that have these tables too: the version that does, by application id.
    also_in: Mapping[int, int] = {}


class Database:
    """A connection to one file, which threads take in turn. It connects at its first use.

    =============  ===========================================================================
    `mode`
    =============  ===========================================================================
    ``shared``     Many processes use the file. A commit survives a kill, but not a power cut.
    ``exclusive``  It keeps all other connections out, and syncs each commit to the disk.
    ``one_file``   No log lies beside the file and no connection stays, so it can be copied.
    ``read_only``  As ``one_file``, but nothing changes. A missing file reads as an empty one.
    =============  ===========================================================================

    Every failure is raised as ``error(why)``. A statement waits `wait` seconds for another
    connection's lock. Threads queue for their turn as long as the file works; with `shed`, for
    at most `wait` seconds. `setup` runs on each new connection.
    """

    #: The SQL for the time in seconds since 1970. Writers take turns, so no row needs a lock.
    NOW = "(julianday('now') - 2440587.5) * 86400"
    FOR_SHARE = ""

    def __init__(
        self,
        path: str,
        format: Format,
        *,
        error: Callable[[str], Exception],
        mode: Mode = "shared",
        wait: float | None = None,
        shed: bool = False,
        setup: Sequence[str] = (),
    ) -> None:
        self.path = path
        self._format = format
        self._error = error
        self._mode = mode
        self._wait = (0 if mode == "exclusive" else LOCK_WAIT) if wait is None else wait
        self._queue_wait = self._wait if shed else -1
        self._setup = setup
        # Guards the four below. It is held while SQLite works, and over a fork. It is reentrant
        # because the garbage collector may call `close` in the middle of a statement.
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._users = 0
        self._closing = False
        self._timeouts = 0
        if mode != "exclusive":
            with _fork_lock:
                _closed_at_fork.add(self)

    @property
    def in_use(self) -> bool:
        """Whether a thread has the connection. It may have changed by the time that it is read."""
        return self._users > 0

    def open(self) -> None:
        """Connect now, so that a path that cannot be used is a `ConfigError` before any work."""
        with self._lock:
            try:
                self._db = self._db or self._connect()
            except _ERRORS as error:
                name, why = self._format.name, self._explain(error)
                raise ConfigError(f"cannot open the {name} {self.path}: {why}") from None
            self._end_use()

    def rows(self, statement: str, *values: object) -> list[Any]:
        """Run one statement, which commits by itself, and return its rows."""
        with self.connection() as db:
            return db.execute(statement, values).fetchall()

    def change(self, statement: str, *values: object, sync: bool = False) -> int:
        """Run one statement, and return how many rows it changed. With `sync`, on the disk."""
        with self.connection() as db:
            if not sync or self._mode != "shared":  # The other modes sync every commit.
                return db.execute(statement, values).rowcount
            db.execute("PRAGMA synchronous = FULL")
            try:
                return db.execute(statement, values).rowcount
            finally:
                db.execute("PRAGMA synchronous = NORMAL")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection with the file's write lock taken. An exception undoes the block."""
        with self.connection() as db, db:
            db.execute("BEGIN IMMEDIATE")
            exposed = sys.platform == "win32" and self._mode == "one_file"
            with _private_rollback_file(self.path) if exposed else contextlib.nullcontext():
                yield db

    @contextlib.contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection for this thread alone. Each statement commits by itself."""
        timeouts = self._timeouts
        if not self._lock.acquire(timeout=self._queue_wait):
            raise self._error("it is busy")
        self._users += 1
        try:
            # Else each thread in the queue would wait for a locked file anew, one after another.
            if self._timeouts > timeouts:
                raise self._error(_LOCKED)
            yield self._db or self._reconnect()
        except _ERRORS as error:
            self._timeouts += _is_locked(error)
            raise self._error(self._explain(error)) from None
        finally:
            self._users -= 1
            self._end_use()
            self._lock.release()

    def close(self) -> None:
        """Disconnect. A later use connects again, unless the mode is ``exclusive``."""
        # At exit, a thread may be frozen with the lock. The process's end unlocks the file.
        if self._lock.acquire(timeout=0 if sys.is_finalizing() else 2 * LOCK_WAIT):
            try:
                self._closing = True
                self._end_use()
            finally:
                self._lock.release()

    def _end_use(self) -> None:
        if not self._users and (self._closing or self._mode in ("one_file", "read_only")):
            self._disconnect()

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        self._closing = self._closing and self._mode == "exclusive"
        if db is not None:
            db.close()

    def _reconnect(self) -> sqlite3.Connection:
        if self._closing:
            raise self._error("it is closed")
        try:
            self._db = self._connect()
        except ConfigError as error:
            raise self._error(str(error)) from None
        return self._db

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(
            self._address(),
            timeout=self._wait,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=_CACHED_STATEMENTS,
            uri=self._mode == "read_only",
        )
        try:
            if self._mode == "exclusive":
                db.execute("PRAGMA locking_mode = EXCLUSIVE")
            if self._mode == "read_only":
                self._check_version(db)
            else:
                with db:  # So that a crash in a migration leaves the file as it was.
                    db.execute("BEGIN EXCLUSIVE")
                    self._migrate(db, self._check_version(db))
            if self._mode in ("shared", "exclusive"):
                self._use_write_ahead_log(db)
                db.execute(f"PRAGMA synchronous = {'NORMAL' if self._mode == 'shared' else 'FULL'}")
            if sys.platform == "win32" and self._mode != "read_only":  # Elsewhere SQLite does it.
                db.execute("PRAGMA user_version").fetchall()  # The first read makes the two.
                for ending in ("-wal", "-shm"):
                    copy_access(self.path, self.path + ending)
            for statement in self._setup:
                db.execute(statement)
        except BaseException:
            db.close()
            raise
        return db

    def _address(self) -> str:
        """Return what to connect to. A new file is made here, for its owner alone."""
        if self._mode == "read_only":
            has_content = os.path.exists(self.path) and os.path.getsize(self.path) > 0
            return f"{Path(self.path).absolute().as_uri()}?mode=ro" if has_content else ":memory:"
        # Only a new file is opened: closing any descriptor drops this process's locks on a file.
        with contextlib.suppress(FileExistsError):
            flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
            os.close(os.open(os.path.realpath(self.path), flags, 0o600))
            if sys.platform != "win32":  # Windows ignores that mode.
                return self.path
        if os.path.isfile(self.path) and not os.path.getsize(self.path):
            make_private(self.path)  # Someone may have made it for us, as `touch` does.
        return self.path

    def _check_version(self, db: sqlite3.Connection) -> int:
        """Return the file's version. An empty file gets its tables first."""
        format = self._format
        (kind,) = db.execute("PRAGMA application_id").fetchone()
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if not kind and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            for table in format.tables:
                db.execute(table)
            db.execute(f"PRAGMA application_id = {format.application_id}")
            db.execute("PRAGMA user_version = 1")
            self._migrate(db, 1)
            return format.version
        if format.also_in.get(kind) == version:
            self._mode = "one_file"  # Its owner may need it for itself at any time.
            return format.version
        if kind != format.application_id:
            raise ConfigError(f"{self.path} is not a reasonix {format.name}")
        if not 1 <= version <= format.version:
            raise ConfigError(
                f"{self.path} is a {format.name} of version {version}. Upgrade reasonix."
            )
        return int(version)

    def _migrate(self, db: sqlite3.Connection, version: int) -> None:
        for older in range(version, self._format.version):
            for step in self._format.migrations[older - 1]:
                if isinstance(step, str):
                    db.execute(step)
                else:
                    step(db)
            db.execute(f"PRAGMA user_version = {older + 1}")

    def _use_write_ahead_log(self, db: sqlite3.Connection) -> None:
        """SQLite does not wait for this lock, and workers that start together meet at it."""
        deadline = time.monotonic() + self._wait
        while True:
            try:
                db.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if not _is_locked(error) or time.monotonic() >= deadline:
                    raise
            time.sleep(0.005)

    def _explain(self, error: Exception) -> str:
        if self._mode == "exclusive" and _is_locked(error):
            return "another run is using it"
        return str(getattr(error, "strerror", None) or error)


@contextlib.contextmanager
def _private_rollback_file(path: str) -> Iterator[None]:
    """Make the file in which SQLite keeps what a write replaces. The caller has the write lock.

    On Windows, SQLite would give it the folder's permissions, and not those of `path`.
    """
    rollback = Path(f"{path}-journal")
    with contextlib.suppress(OSError):  # SQLite will meet the same, and say so.
        rollback.touch()
    copy_access(path, str(rollback))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if not rollback.stat().st_size:  # Else it is in use, and SQLite deletes it.
                rollback.unlink()


def _is_locked(error: Exception) -> bool:
    return isinstance(error, sqlite3.OperationalError) and _LOCKED in str(error)


_fork_lock = threading.Lock()  # Guards the two below; it is held over a fork.
_closed_at_fork: weakref.WeakSet[Database] = weakref.WeakSet()
_held: list[Database] = []


def _before_fork() -> None:
    _fork_lock.acquire()
    for database in list(_closed_at_fork):
        database._lock.acquire()
        _held.append(database)
        database._disconnect()


def _after_fork() -> None:
    while _held:
        _held.pop()._lock.release()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
