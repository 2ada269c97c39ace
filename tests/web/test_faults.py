"""Work, callbacks, stores and processes that fail."""

import contextlib
import itertools
import os
import re
import signal
import sqlite3
import subprocess
import sys
import threading

import pytest

import reasonix
from reasonix import CancelledError, ConfigError, ReasonixError, StreamInterruptedError, Text
from reasonix.testing import ScriptedProvider, hang, pause
from reasonix.web import StoreError, limits

from ..observe import PATIENCE, Seen, eventually
from ..sockets import free_port, redis_server, running
from .conftest import agent, done, on_both_stores, on_redis


def test_a_foreign_exception_reaches_on_end_the_log_and_followers(runs, ends, caplog):
    def work(cancel):
        yield from [Text("a"), done("a")]
        raise KeyError("order")

    seen = Seen(runs.follow(runs.start(work, on_end=ends)))
    assert seen.kinds == ["Text", "Done"] and type(ends.wait()) is KeyError
    assert (type(seen.error), str(seen.error)) == (ReasonixError, "KeyError: 'order'")
    assert caplog.records[0].exc_info[1] is ends.all[0]


@pytest.mark.parametrize(
    "chunks, kind, words",
    [
        ([], StreamInterruptedError, "without Done or Finished"),
        ([done(), Text("a")], StreamInterruptedError, "without Done or Finished"),
        ([Text("a"), "b", done()], ConfigError, "must yield chunks, not a str"),
        ([Text("a"), Text(object()), done()], ConfigError, "cannot write"),
        ([Text("a"), Text("b" * 2**20), done()], reasonix.ProtocolError, "limit of 1 MiB"),
        (done().reply, ConfigError, "must return chunks"),
    ],
)
def test_work_that_is_not_a_whole_stream_is_no_answer(runs, ends, monkeypatch, chunks, kind, words):
    monkeypatch.setattr(limits, "RUN_SIZE", 2**20)
    seen = Seen(runs.follow(runs.start(lambda cancel: chunks, on_end=ends)))
    assert type(seen.error) is type(ends.wait()) is kind and words in str(seen.error)
    assert seen.text == ("a" if isinstance(chunks, list) and chunks else "")


def test_work_that_just_returns_at_a_stop_was_cancelled(runs):
    run = runs.start(lambda cancel: [Text(str(cancel.wait(PATIENCE)))])
    runs.stop(run)
    error = Seen(runs.follow(run)).error
    assert type(error) is CancelledError and error.partial.text == "True"


def test_an_on_end_that_raises_is_logged_and_changes_nothing(runs, caplog):
    seen = Seen(runs.follow(runs.start(lambda cancel: [done("a")], on_end=lambda _: 1 / 0)))
    assert seen.reply.text == "a" and caplog.records[0].exc_info[0] is ZeroDivisionError


def test_ctrl_c_ends_the_run_and_goes_on_up(runs, ends):
    def work(cancel):
        yield Text("a")
        raise KeyboardInterrupt

    run = runs.new_id()
    with pytest.raises(KeyboardInterrupt):
        runs.run(work, id=run, on_end=ends)
    assert Seen(runs.follow(run)).interrupted and "KeyboardInterrupt" in str(ends.wait())


@pytest.mark.parametrize("name", ["reasonix-run", "reasonix-runs-poller"])
def test_a_shortage_of_threads_leaves_nothing_behind(runs, monkeypatch, name):
    def start(thread, start=threading.Thread.start):
        if thread.name == name:
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch, pytest.raises(reasonix.ConnectError, match="new thread"):
        patch.setattr(threading.Thread, "start", start)
        runs.start(lambda cancel: [done()])
    assert Seen(runs.follow(runs.start(lambda cancel: [done("a")]))).reply.text == "a"
    assert not runs._coordinator()._producers


def test_a_redis_that_goes_down_ends_a_silent_run(make, server, ends, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "STORE_WAIT", 0.05)
    server.play(["a", hang()])
    with redis_server(tmp_path) as (url, process):
        runs = make(url)
        run = runs.start(agent(server.connect()), on_end=ends)
        chunks, body = make(url).follow(run), make(url).sse(run, after=1)
        assert next(chunks) == Text("a")
        process.kill()
    assert server.disconnected.wait(PATIENCE)
    error = ends.wait()
    assert type(error) is type(Seen(chunks).error) is StoreError and "store failed" in str(error)
    assert error.messages[0].text == "hi" and error.usage.output_tokens
    assert list(body)[-1] == b'data: {"type":"error","error":"StoreError"}\n\n'


def test_an_app_starts_before_its_redis(make, monkeypatch):
    monkeypatch.setattr(limits, "STORE_WAIT", 0.05)
    port, provider = free_port(), ScriptedProvider("a")
    runs = make(f"valkey://:secret@127.0.0.1:{port}")
    with pytest.raises(StoreError, match="store failed") as caught:
        runs.start(agent(provider))
    assert not provider.requests and "secret" not in f"{caught.value} {runs!r}"


@on_redis
def test_a_dropped_connection_to_redis_costs_nothing(runs, other, gate, empty_redis):
    chunks = other.follow(runs.start(agent(ScriptedProvider(["a", pause(gate), "b"]))))
    assert next(chunks) == Text("a")
    assert empty_redis.client_kill_filter(_type="normal", skipme=True)
    gate.set()
    assert Seen(chunks).text == "b"


@on_redis
def test_a_run_outlives_a_redis_that_refuses_writes_for_a_while(runs, gate, empty_redis):
    def refusals():
        stated = empty_redis.info("errorstats").get("errorstat_NOREPLICAS", 0)
        return int(re.sub(r"\D", "", str(stated)))  # It is text in redis-py 4.2, and later a dict.

    chunks = runs.follow(runs.start(agent(ScriptedProvider(["a", pause(gate), "b"]))))
    assert next(chunks) == Text("a")
    empty_redis.config_set("min-replicas-to-write", 1)
    try:
        gate.set()
        eventually(lambda: refusals() >= 12)
    finally:
        empty_redis.config_set("min-replicas-to-write", 0)
    seen = Seen(chunks)
    assert seen.error is None and seen.text == "b" and seen.kinds[-1] == "Finished"


def test_a_run_past_the_limit_is_refused_and_stays_pending(make, gate, ends):
    runs = make(max_runs=1)
    runs.start(agent(ScriptedProvider(["a", pause(gate)])))
    pending, work = runs.new_id(), agent(ScriptedProvider("b"))
    with pytest.raises(reasonix.ConnectError, match=r"already has 1 .* max_runs"):
        runs.start(work)
    with pytest.raises(reasonix.ConnectError, match="max_runs"):
        runs.run(work, id=pending)
    gate.set()

    def run_it():
        with contextlib.suppress(reasonix.ConnectError):
            runs.run(work, id=pending, on_end=ends)
        return ends.all

    eventually(run_it)
    assert ends.wait().text == "b"


def test_a_claim_that_fails_gives_its_place_back(make):
    runs = make(max_runs=1)
    run = runs.new_id()
    runs.run(lambda cancel: [done()], id=run)
    for _ in range(2):
        with pytest.raises(ConfigError, match="claimed before"):
            runs.run(lambda cancel: [done()], id=run)


def test_runs_that_are_due_are_deleted_in_short_writes(make, store, monkeypatch):
    monkeypatch.setattr(limits, "SWEEP_BATCHES", 10)
    with make() as runs:
        run = runs.new_id()
    for number in range(1, 36):
        change(store, f"INSERT INTO batches VALUES ('{run}', {number}, 'text')")
    change(store, "UPDATE runs SET deadline = 0")
    sweeper, left = runs._coordinator().store, []
    with contextlib.closing(sqlite3.connect(store)) as db:
        while sweeper.sweep() == "due":
            left += db.execute("SELECT count(*) FROM batches").fetchone()
        assert left == [25, 15, 5, 0] and not db.execute("SELECT * FROM runs").fetchall()


@on_redis
def test_a_full_redis_ends_the_run_and_says_so_everywhere(runs, other, server, ends, empty_redis):
    server.play(["a", hang()])
    run = runs.start(agent(server.connect()), on_end=ends)
    assert next(other.follow(run)) == Text("a")
    empty_redis.config_set("maxmemory", 1)
    assert server.disconnected.wait(PATIENCE) and "maxmemory" in str(ends.wait())
    seen = Seen(other.follow(run))
    assert seen.text == "a" and type(seen.error) is StoreError and "maxmemory" in str(seen.error)


@on_redis
def test_a_run_that_redis_evicts_is_interrupted(runs, other, server, ends, empty_redis):
    server.play(["a", hang()])
    chunks = other.follow(runs.start(agent(server.connect()), on_end=ends))
    assert next(chunks) == Text("a")
    empty_redis.flushall()
    assert Seen(chunks).interrupted and server.disconnected.wait(PATIENCE)
    assert "no longer in the store" in str(ends.wait())


def change(path, statement):
    with contextlib.closing(sqlite3.connect(path, timeout=PATIENCE)) as db, db:
        db.execute(statement)


def test_a_full_file_closes_even_work_that_ignores_cancel(runs, other, server, ends):
    with runs._coordinator().store._writer.connection() as db:
        db.execute("PRAGMA max_page_count = 40")
    server.play(lambda request: itertools.repeat("word " * 4000))
    provider = server.connect()
    seen = Seen(other.follow(runs.start(lambda cancel: provider.stream("hi"), on_end=ends)))
    assert type(seen.error) is StoreError and "disk is full" in str(seen.error)
    assert server.disconnected.wait(PATIENCE) and type(ends.wait()) is StoreError


def test_an_end_that_cannot_be_stored_is_told_to_this_processs_followers(runs, store, ends):
    change(store, "CREATE TRIGGER t BEFORE INSERT ON batches BEGIN SELECT RAISE(FAIL, 'full'); END")
    run = runs.new_id()
    chunks = runs.follow(run)
    runs.run(agent(ScriptedProvider("a")), id=run, on_end=ends)
    error = ends.wait()
    assert type(error) is type(Seen(chunks).error) is StoreError and error.messages[0].text == "hi"


@pytest.mark.parametrize(
    "damage, kind",
    [
        ("UPDATE batches SET text = 'nonsense'", StoreError),
        ('UPDATE batches SET text = \'!error {"reasonix":1,"value":1}\'', StoreError),
        ("DELETE FROM batches", StreamInterruptedError),
        ("DROP TABLE batches", StoreError),
    ],
)
def test_a_damaged_run_is_no_answer(runs, store, damage, kind):
    run = runs.new_id()
    runs.run(agent(ScriptedProvider("a")), id=run)
    change(store, damage)
    assert type(Seen(runs.follow(run)).error) is kind


WORKER = """
import sys, threading, reasonix, reasonix.web
from reasonix.testing import ScriptedProvider, hang
reasonix.web.limits.LEASE, reasonix.web.limits.RENEW_INTERVAL = float(sys.argv[2]), 0.05
reasonix.web.limits.TIDY_INTERVAL = 0.05
runs, provider = reasonix.web.Runs(sys.argv[1]), ScriptedProvider(["a", hang()])
work = lambda cancel: provider.stream("hi", cancel=cancel)
named = threading.Event()
print(runs.start(work, on_end=lambda error: named.wait() and print(error, flush=True)), flush=True)
named.set()
sys.stdin.read(1)
"""


def worker(store, lease):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return running(sys.executable, "-c", WORKER, store, lease, **pipes)


@on_both_stores
def test_a_process_that_falls_silent_is_dead_for_good(runs, store):
    with worker(store, 1) as process:
        run = process.stdout.readline().strip()
        chunks = runs.follow(run)
        process.send_signal(signal.SIGSTOP)
        try:
            seen = Seen(chunks)
        finally:
            process.send_signal(signal.SIGCONT)
        assert seen.interrupted and "process died" in str(seen.error) and runs.done(run)
        assert process.stdout.readline()
        assert "process died" in str(Seen(runs.follow(run)).error)


def test_a_process_that_exits_ends_its_runs_first(runs, store):
    with worker(store, PATIENCE * 10) as process:
        chunks = runs.follow(process.stdout.readline().strip())
        assert next(chunks) == Text("a")
        process.stdin.write("\n")
        process.stdin.flush()
        assert "shutting down" in str(Seen(chunks).error)
        assert "shutting down" in process.stdout.readline() and process.wait(PATIENCE) == 0


@on_both_stores
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_serves_its_own_runs_and_leaves_its_parents(runs, gate):
    parents = runs.start(agent(ScriptedProvider(["a", pause(gate), "b"])))
    inherited, childs = runs.follow(parents), runs.new_id()
    assert next(inherited) == Text("a")
    list(agent(ScriptedProvider("imports what the child needs"))(threading.Event()))
    if (pid := os.fork()) == 0:
        try:
            refusal = Seen(inherited).error
            runs.run(lambda cancel: [Text(str(refusal)), done()], id=childs)
            runs.close()
        finally:
            os._exit(0)
    assert "belongs to the parent" in Seen(runs.follow(childs)).text
    eventually(lambda: os.waitpid(pid, os.WNOHANG)[0])
    gate.set()
    assert Seen(inherited).text == "b"


def test_a_store_that_can_no_longer_be_asked_for_stops_ends_a_silent_run(runs, store, server, ends):
    server.play(["a", hang()])
    chunks = runs.follow(runs.start(agent(server.connect()), on_end=ends))
    assert next(chunks) == Text("a")
    change(store, "ALTER TABLE runs RENAME TO gone")
    assert type(ends.wait()) is type(Seen(chunks).error) is StoreError
    assert server.disconnected.wait(PATIENCE)
