"""Opening one of our SQLite files: private, marked with its kind, and versioned."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import ConfigError

BUSY_TIMEOUT = 5.0
#: What using a file may raise. The sqlite3 module fails to decode an error that quotes damage.
ERRORS = (sqlite3.Error, OSError, UnicodeError)


class Format(NamedTuple):
    name: str
    application_id: int
    version: int
    #: The statements that make version 1.
    tables: Sequence[str]
    #: Those that lead from version 1 to 2, from 2 to 3, and so on. A new file runs them all too.
    migrations: Sequence[Sequence[str]] = ()


def open(
    path: str, format: Format, *, exclusive: bool = False, one_file: bool = False
) -> sqlite3.Connection:
    """Return a connection that commits each statement. Its user guards it with a lock.

    An `exclusive` one keeps every other connection out, and syncs each commit to the disk.
    With `one_file` there is no write-ahead log beside it, so it can be copied and read as it is.
    """
    # Only if it is new: closing any descriptor of a file drops this process's locks on it.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(os.path.realpath(path), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    timeout = 0 if exclusive else BUSY_TIMEOUT
    db = sqlite3.connect(path, timeout=timeout, isolation_level=None, check_same_thread=False)
    try:
        if exclusive:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("BEGIN EXCLUSIVE")
        _check_or_create(db, path, format)
        db.execute("COMMIT")
        if not one_file:
            _use_write_ahead_log(db, timeout)
            db.execute(f"PRAGMA synchronous = {'FULL' if exclusive else 'NORMAL'}")
    except BaseException:
        db.close()
        raise
    return db


def open_to_read(path: str, format: Format) -> sqlite3.Connection:
    """Return a connection that changes nothing. A file that is not there reads as an empty one."""
    address = f"{Path(path).absolute().as_uri()}?mode=ro" if _has_content(path) else ":memory:"
    db = sqlite3.connect(address, timeout=BUSY_TIMEOUT, isolation_level=None, uri=True)
    try:
        _check_or_create(db, path, format)
    except BaseException:
        db.close()
        raise
    return db


def is_busy(error: Exception) -> bool:
    """Tell whether another connection held the file for longer than ours would wait."""
    return isinstance(error, sqlite3.OperationalError) and "database is locked" in str(error)


def _use_write_ahead_log(db: sqlite3.Connection, timeout: float) -> None:
    """SQLite does not wait for this lock, and workers that start together meet at a new file."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if not is_busy(error) or time.monotonic() >= deadline:
                raise
        time.sleep(0.005)


def _has_content(path: str) -> bool:
    return os.path.exists(path) and os.path.getsize(path) > 0


def _check_or_create(db: sqlite3.Connection, path: str, format: Format) -> None:
    (kind,) = db.execute("PRAGMA application_id").fetchone()
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if not kind and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        for table in format.tables:
            db.execute(table)
        db.execute(f"PRAGMA application_id = {format.application_id}")
        db.execute("PRAGMA user_version = 1")
        version = 1
    elif kind != format.application_id:
        raise ConfigError(f"{path} is not a reasonix {format.name}")
    if not 1 <= version <= format.version:
        raise ConfigError(f"{path} is a {format.name} of version {version}. Upgrade reasonix.")
    # Inside the caller's transaction, so a crash leaves the file as it was.
    for older in range(version, format.version):
        for statement in format.migrations[older - 1]:
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {older + 1}")
