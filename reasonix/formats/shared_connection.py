"""A connection to an SQLite file that threads may share, and that no fork inherits.

A child gets SQLite's memory of the parent's file locks, but not the locks. Even its own new
connections would then wait for ever, or trust locks that nobody holds. So all are closed before a
fork, and each opens again at its next use.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator

from .database import is_busy


class SharedConnection:
    """It calls `connect` at its first use or, unless it may `stay_open`, at each."""

    def __init__(
        self, connect: Callable[[], sqlite3.Connection], *, stay_open: bool = True
    ) -> None:
        self._connect = connect
        self._stay_open = stay_open
        self._lock = threading.Lock()  # Guards the two below; held while SQLite works, and a fork.
        self._db: sqlite3.Connection | None = None
        self._timeouts = 0
        with _forking:
            _connections.add(self)

    @contextlib.contextmanager
    def use(self) -> Iterator[sqlite3.Connection]:
        timeouts = self._timeouts
        with self._lock:
            # Else each thread in the queue would wait for a locked file anew, one after another.
            if self._timeouts > timeouts:
                raise sqlite3.OperationalError("database is locked")
            try:
                if self._db is None:
                    self._db = self._connect()
                yield self._db
            except sqlite3.OperationalError as error:
                if is_busy(error):
                    self._timeouts += 1
                raise
            finally:
                if not self._stay_open:
                    self._disconnect()

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None


_forking = threading.Lock()  # Guards _connections and _held; it is held over a fork.
_connections: weakref.WeakSet[SharedConnection] = weakref.WeakSet()
_held: list[SharedConnection] = []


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
