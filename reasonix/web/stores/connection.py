"""A connection to an SQLite file that threads may share, and that no fork inherits.

A child gets SQLite's memory of the parent's file locks, but not the locks. Even its own new
connections would then trust locks that nobody holds. So all are closed before a fork, and each
opens again at its next use.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator

from ...formats import database


class Connection:
    def __init__(self, path: str, format: database.Format) -> None:
        self._path = path
        self._format = format
        self._lock = threading.Lock()  # Guards _db; it is held while SQLite works, and over a fork.
        self._db: sqlite3.Connection | None = None
        with _forking:
            _connections.add(self)

    @contextlib.contextmanager
    def use(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            if self._db is None:
                self._db = database.open(self._path, self._format)
                self._db.execute("PRAGMA foreign_keys = ON")
                self._db.execute("PRAGMA secure_delete = ON")
            yield self._db

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None


_forking = threading.Lock()  # Guards _connections and _held; it is held over a fork.
_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
_held: list[Connection] = []


def _before_fork() -> None:
    _forking.acquire()
    for connection in list(_connections):
        connection._lock.acquire()
        _held.append(connection)
        connection._disconnect()


def _after_fork() -> None:
    while _held:
        _held.pop()._lock.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
