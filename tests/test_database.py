"""Our SQLite files, where threads and processes meet at one."""

import concurrent.futures
import contextlib
import sqlite3
import threading

import pytest

from reasonix.formats import database
from reasonix.formats.shared_connection import SharedConnection

from .observe import PATIENCE, eventually

FORMAT = database.Format("notebook", 1, 1, ["CREATE TABLE notes (text)"])


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "notes.sqlite")


def test_a_new_file_that_another_worker_opens_meanwhile_is_waited_for(path, monkeypatch):
    other, tries, connect = sqlite3.connect(path, isolation_level=None), [], sqlite3.connect

    class Meets(sqlite3.Connection):
        def execute(self, statement):
            if "journal_mode" in statement:
                other.execute("COMMIT" if tries else "BEGIN IMMEDIATE")
                tries.append(statement)
            return super().execute(statement)

    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, factory=Meets, **k))
    monkeypatch.setattr(database, "BUSY_TIMEOUT", PATIENCE)
    with contextlib.closing(other), contextlib.closing(database.open(path, FORMAT)) as db:
        assert len(tries) == 2 and db.cursor().execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_a_file_that_is_made_through_a_link_is_private(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    database.open(str(tmp_path / "link"), FORMAT).close()
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_threads_that_queue_for_a_locked_file_wait_for_it_once(path, monkeypatch):
    monkeypatch.setattr(database, "BUSY_TIMEOUT", 0)
    queued, tries = [], []

    class CountingLock:
        lock = threading.Lock()

        def __enter__(self):
            queued.append(self)
            self.lock.acquire()

        def __exit__(self, *exception):
            self.lock.release()

    def connect():
        tries.append(eventually(lambda: len(queued) >= 4))
        return database.open(path, FORMAT)

    def read():
        with shared.use() as db:
            return db.execute("SELECT count(*) FROM notes").fetchone()

    shared = SharedConnection(connect, stay_open=False)
    monkeypatch.setattr(shared, "_lock", CountingLock())
    holder = database.open(path, FORMAT, exclusive=True)
    with contextlib.closing(holder), concurrent.futures.ThreadPoolExecutor(4) as threads:
        errors = [reading.exception() for reading in [threads.submit(read) for _ in range(4)]]
    assert all(map(database.is_busy, errors)) and len(tries) == 1
    assert read() == (0,)
