"""A way to break a store at any one of its writes, and a world that remembers what really happened.

The writes are caught in the database drivers, so none can be missed, whatever the journal does.
"""

import contextlib
import gc
import json
import os
import re
import sqlite3
import threading
import traceback
import warnings
from decimal import Decimal

import reasonix
from reasonix.testing import ScriptedProvider, call, finish

_WRITE = re.compile(r"\b(INSERT|UPDATE|DELETE|REPLACE)\b", re.I)


class Writes:
    """Calls `hook(moment, number)` at each write: at its "start", "before" its commit, and "after".

    A hook raises `Refused` to have the driver raise an error of its own. Renewals are left out.
    """

    def __init__(self, monkeypatch, store):
        self._hook, self._lock, self.count = None, threading.Lock(), 0
        (self._catch_postgres if "://" in store else self._catch_sqlite)(monkeypatch)

    @contextlib.contextmanager
    def hooked(self, hook):
        """Count the writes in the block from 1. Without a hook, let them pass uncounted."""
        outer, self._hook = self._hook, hook
        self.count = 0 if hook else self.count
        try:
            yield
        finally:
            self._hook = outer

    def _start(self):
        if self._hook is None or threading.current_thread().name == "reasonix-lease":
            return None
        with self._lock:
            number = self.count = self.count + 1
        self._at("start", number)
        return number

    def _at(self, moment, number):
        try:
            if number and self._hook:
                self._hook(moment, number)
        except Refused:
            raise self._error() from None

    def _commit(self, number, commit):
        self._at("before", number)
        result = commit()
        self._at("after", number)
        return result

    def _catch_sqlite(self, monkeypatch):
        writes, connect = self, sqlite3.connect
        self._error = lambda: sqlite3.OperationalError("disk I/O error")

        class Connection(sqlite3.Connection):
            number = None

            def execute(self, sql, *values):
                execute = super().execute
                if sql.startswith("PRAGMA synchronous ="):
                    sql = "PRAGMA synchronous = OFF"  # Only a power cut could tell, and it is slow.
                elif sql == "BEGIN IMMEDIATE":
                    self.number = writes._start()
                elif _WRITE.search(sql) and not self.in_transaction:
                    return writes._commit(writes._start(), lambda: execute(sql, *values))
                return execute(sql, *values)

            def __exit__(self, kind, *error):
                number, self.number = self.number, None
                try:
                    if kind is None:
                        writes._commit(number, self.commit)
                finally:
                    self.rollback()

        monkeypatch.setattr(
            sqlite3, "connect", lambda *args, **more: connect(*args, factory=Connection, **more)
        )

    def _catch_postgres(self, monkeypatch):
        import psycopg

        execute = psycopg.Cursor.execute
        self._error = lambda: psycopg.OperationalError("the server went away")

        def caught(cursor, sql, *values, **more):
            number = self._start() if _WRITE.search(str(sql)) else None
            self._at("before", number)
            execute(cursor, sql, *values, **more)
            try:
                self._at("after", number)
            except psycopg.Error:
                cursor.connection.pgconn.finish()  # As when the link drops before the reply comes.
                raise
            return cursor

        monkeypatch.setattr(psycopg.Cursor, "execute", caught)


class Refused(Exception):
    pass


def forked(work):
    """Run `work` in a child process, and return its id."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        try:
            gc.disable()  # A collection would copy the parent's whole heap.
            work()
            os._exit(0)
        except BaseException:  # noqa: BLE001
            traceback.print_exc()
        finally:
            os._exit(1)
    return child


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


class World:
    """Tools and models that note what they do in a file, which outlives their process.

    Each reply costs exactly $1, and the estimate of a lost one is a fraction of a cent. So a run's
    cost tells how many replies it counts, and whether it counts a lost request besides.
    """

    def __init__(self, path):
        self._path = path
        self._writing = threading.Lock()  # On Windows, two appends at once can overlap.
        path.write_text("")

    def note(self, kind, value, **more):
        """Note the events in one write, so that a kill cannot come between them."""
        with self._writing, open(self._path, "a") as file:
            file.write("".join(f"{json.dumps(each)}\n" for each in [(kind, value), *more.items()]))

    @property
    def events(self):
        return [json.loads(line) for line in self._path.read_text().splitlines()]

    def all(self, kind):
        return [value for each, value in self.events if each == kind]

    def act(self, name: str, context: reasonix.Context) -> str:
        """Do something that must not be done twice."""
        self.note("ran", name, key=[name, context.key])
        return f"did {name}"

    def model(self, *turns, padding=0):
        """Return a model that plays `turns`: text, or a list of the names to `act` on.

        Like a real one it knows only the request. It plays the turn after the last that is in it.
        """

        labels = [turn if isinstance(turn, str) else " ".join(turn) for turn in turns]

        def reply(request):
            if request.tool_choice == "none" or "summar" in request.messages[-1].text.lower():
                return self._paid("summary", "Some things were done.")
            said = [label_of(each) for each in request.messages if each.role == "assistant"]
            place = labels.index(said[-1]) + 1 if said else 0
            if isinstance(turns[place], str):
                return self._paid(labels[place], turns[place])
            return self._paid(labels[place], "So. " * padding, *map(_call_of, turns[place]))

        return self.priced(reply)

    def _paid(self, label, *steps):
        self.note("asked", label)
        return [*steps, finish(usage=reasonix.Usage(10, 5, cost=Decimal(1)))]

    @staticmethod
    def priced(reply):
        model = ScriptedProvider(reply)
        model.price = reasonix.Price(1, 1)
        return model


def _call_of(name):
    """A name such as "helper:a" is a task for the agent `helper`."""
    tool, _, task = name.partition(":")
    return call(tool, {"task": name}) if task else call("act", {"name": name})


def label_of(step):
    """Return the name in a call. For a turn, return those of its calls, or else its text."""
    if isinstance(step, reasonix.Message):
        return " ".join(map(label_of, step.tool_calls)) or step.text
    (name,) = step.arguments.values()
    return name
