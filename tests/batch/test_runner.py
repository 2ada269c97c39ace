import contextvars
import itertools
import subprocess
import sys
import threading
import time

import pytest

import reasonix
from reasonix import Agent, run_many
from reasonix.batch import runner, workers
from reasonix.batch.plan import BatchListener, BatchPlan
from reasonix.testing import ScriptedProvider, call, hang, pause, refuse

from ..observe import PATIENCE, Seen, eventually, set_after

#: For a process that has to start Python first.
FOREVER = 10 * PATIENCE


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    """Neither a row nor a worker that is merely slow may change what a test sees."""
    monkeypatch.setattr(workers, "SLOW_ROW_WAIT", 3600)
    monkeypatch.setattr(workers, "WORKER_GRACE", PATIENCE)


def echo(request):
    return request.messages[-1].text


def test_outcomes_come_in_input_order():
    last_asked = threading.Event()

    def reply(request):
        if echo(request) == "c":
            last_asked.set()
        return [pause(last_asked), echo(request)]

    outcomes = run_many(Agent(ScriptedProvider(reply)), ["a", "b", "c"])
    assert [(o.index, o.result.text) for o in outcomes] == [(0, "a"), (1, "b"), (2, "c")]


def test_an_endless_input_is_read_a_window_at_a_time():
    counter, before = itertools.count(), set(threading.enumerate())
    outcomes = run_many(Agent(ScriptedProvider(echo)), counter, prepare=str, workers=2)
    assert [next(outcomes).result.text for _ in range(3)] == ["0", "1", "2"]
    started = [t for t in set(threading.enumerate()) - before if t.name == "reasonix-batch"]
    outcomes.close()
    assert next(counter) == 2 + 2 * workers.WINDOW
    assert len(started) == 2 and not any(thread.is_alive() for thread in started)


def test_a_rows_error_is_its_own_and_prepare_runs_on_a_worker_with_the_context():
    tenant = contextvars.ContextVar("tenant")
    tenant.set("acme")

    def prepare(item):
        assert threading.current_thread() is not threading.main_thread()
        return f"{tenant.get()} {10 // item}"

    provider = ScriptedProvider(lambda r: refuse(400) if "5" in echo(r) else echo(r))
    first, second, third = run_many(Agent(provider), [0, 2, 1], prepare=prepare)
    assert isinstance(first.error, ZeroDivisionError) and first.result is None
    assert isinstance(second.error, reasonix.APIError) and third.result.text == "acme 10"


def test_rows_before_a_failing_input_are_finished():
    def items():
        yield "a"
        raise OSError("the cursor died")

    outcomes = run_many(Agent(ScriptedProvider(echo)), items())
    assert next(outcomes).result.text == "a"
    with pytest.raises(OSError, match="cursor"):
        next(outcomes)


@pytest.mark.parametrize(
    "status, kind", [(401, reasonix.AuthError), (402, reasonix.RateLimitError)]
)
def test_a_bad_key_or_no_credit_stops_the_run_at_once(status, kind, monkeypatch):
    monkeypatch.setattr(workers, "QUOTA_GRACE", 0 if status == 402 else 3600)
    provider = ScriptedProvider(hang(), refuse(status))
    seen = Seen(run_many(Agent(provider), ["row"] * 999, workers=2))
    assert (seen.chunks, type(seen.error), len(provider.requests)) == ([], kind, 2)


def test_cancel_raises_and_closes_the_streams(server):
    server.play(hang())
    cancel = set_after(server.asked)
    with pytest.raises(reasonix.CancelledError):
        list(run_many(Agent(server.connect()), ["row"] * 99, cancel=cancel))
    assert server.disconnected.wait(PATIENCE)


def test_the_timeout_is_each_rows():
    start = time.monotonic()
    outcomes = run_many(Agent(ScriptedProvider(hang())), ["a", "b"], workers=1, timeout=0.05)
    assert [type(outcome.error) for outcome in outcomes] == [reasonix.DeadlineError] * 2
    assert time.monotonic() - start >= 2 * 0.05


def test_other_rows_go_on_past_a_slow_one_while_memory_allows(monkeypatch):
    class Releasing(BatchListener):
        def finished(self, outcome, failed_before):
            finished.append(outcome.index)

        def waiting(self):
            if len(finished) == len(taken) - 1 > 100:  # All that it will take, but for the first.
                most.append(len(taken))
                release.set()

    monkeypatch.setattr(workers, "SLOW_ROW_WAIT", 0)
    monkeypatch.setattr(workers, "MAX_HELD", 200 * 4096)
    release, taken, finished, most = threading.Event(), [], [], []
    provider = ScriptedProvider(lambda r: [pause(release if echo(r) == "0" else 0), echo(r)])
    items = (taken.append(n) or str(n) for n in range(400))
    unused = dict.fromkeys(
        ["prepare", "output", "per_minute", "journal", "cancel", "timeout", "max_cost"]
    )
    plan = BatchPlan(Agent(provider), workers=2, vendor_batch=False, listener=Releasing(), **unused)
    assert [o.result.text for o in runner.outcomes(plan, items)] == list(map(str, range(400)))
    assert 150 < most[0] <= 200 + 2 * workers.WINDOW


def test_a_tool_gets_the_batchs_data_and_its_own_calls_are_not_paced():
    inner = Agent(ScriptedProvider(echo))

    def whose(context: reasonix.Context):
        return "".join(inner.run(letter, cancel=context.cancel).text for letter in context.data)

    # At the batch's pace, the inner runs would take 200 seconds.
    provider = ScriptedProvider(lambda r: echo(r) if len(r.messages) > 1 else call("whose"))
    data, cancel = "acme" * 500, threading.Event()
    timer = threading.Timer(2 * PATIENCE, cancel.set)
    timer.start()
    agent = Agent(provider, tools=[whose])
    (outcome,) = run_many(agent, ["?"], data=data, per_minute=600, cancel=cancel)
    timer.cancel()
    assert outcome.result.text == data


def priced(*replies):
    """Each reply costs a dollar, and its input nothing."""
    provider = ScriptedProvider(*replies)
    provider.price = reasonix.Price(0, 200_000)
    return provider


def test_max_cost_covers_the_batch_and_rows_in_flight_are_recorded(tmp_path):
    def reply(request):
        if echo(request) == "2":
            eventually(lambda: len(provider.requests) == 4)  # So row 3 starts below the cap.
        elif echo(request) == "3":
            eventually(lambda: "5" in prepared)  # So row 4 was refused, with this one in flight.
        return "ok"

    def run(cap):
        options = {"workers": 2, "journal": tmp_path / "journal", "max_cost": cap}
        rows = run_many(Agent(provider), range(8), prepare=prepare, **options)
        return Seen(rows)

    def prepare(number):
        prepared.append(str(number))
        return str(number)

    prepared, provider = [], priced(reply)
    first = run(3)
    assert isinstance(first.error, reasonix.CostLimitError) and first.error.messages
    assert first.error.usage.cost == len(provider.requests) == 4
    assert [o.index for o in first.chunks if o.result] == [0, 1, 2, 3]
    assert run(8).error is None and len(provider.requests) == 8
    assert [o.resumed for o in run(0).chunks] == [True] * 8


def test_without_a_journal_a_row_paid_for_after_the_capped_one_is_still_yielded():
    def prepare(item):
        if item == "late":
            eventually(lambda: "last" in prepared)
        prepared.append(item)
        return item

    prepared, items = [], ["late", "paid", "last"]
    seen = Seen(run_many(Agent(priced("ok")), items, prepare=prepare, workers=2, max_cost=1))
    assert [type(o.error) for o in seen.chunks] == [reasonix.CostLimitError, type(None)]
    assert seen.error.usage.cost == 1


def test_out_of_quota_the_rows_in_flight_finish_and_all_that_were_paid_for_are_yielded():
    def reply(request):
        return {"0": [pause(refused), "slow"], "5": refuse(402)}.get(echo(request), "ok")

    def prepare(number):
        if number == 6:
            refused.set()
        return str(number)

    refused, provider = threading.Event(), priced(reply)
    seen = Seen(run_many(Agent(provider), range(99), prepare=prepare, workers=2))
    assert [o.result.text for o in seen.chunks] == ["slow", *["ok"] * 4]
    assert (seen.error.code, seen.error.usage.cost) == ("insufficient_quota", 5)
    assert len(provider.requests) == 6


@pytest.mark.parametrize("status", [401, 402])
@pytest.mark.parametrize("journal", [None, "journal"])
def test_rows_behind_one_that_hangs_outlive_a_refusal(status, journal, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "QUOTA_GRACE", 0)
    provider = priced(lambda r: {"0": hang(), "3": refuse(status)}.get(echo(r), "ok"))
    options = {"workers": 2, "journal": journal and tmp_path / journal}
    seen = Seen(run_many(Agent(provider), map(str, range(9)), **options))
    assert seen.error.status == status and seen.error.usage.cost >= 2
    if journal:
        again = run_many(Agent(priced("new")), ["0", "1", "2", "3"], **options)
        assert seen.chunks == [] and [o.resumed for o in again] == [False, True, True, False]
    else:
        gap, *paid = seen.chunks
        assert gap.error.status == status and [o.result.text for o in paid] == ["ok", "ok"]


def test_a_cap_refuses_at_once_what_every_row_would_ask_for_at_an_unknown_fee():
    with pytest.raises(reasonix.ConfigError, match="web searches"):
        run_many(Agent(priced("ok"), search=True), ["a"], max_cost=1)


HALF_READ = """
import sys, threading, reasonix, reasonix.testing
from reasonix.batch import journal, workers
from reasonix.storage import sql
workers.WORKER_GRACE = sql.LOCK_WAIT = 3600
record, held = journal.BatchJournal.record, threading.Event()
def stuck(self, row, request, result):
    if request.messages[0].text == "b":
        first_yielded.wait()
        with self.transaction():
            held.set()
            threading.Event().wait()
    record(self, row, request, result)
journal.BatchJournal.record, first_yielded = stuck, threading.Event()
agent = reasonix.Agent(reasonix.testing.ScriptedProvider("ok"))
sys.rows = reasonix.run_many(agent, ["a", "b"], journal=sys.argv[1])
next(sys.rows), first_yielded.set(), held.wait()
"""


def test_a_half_read_batch_does_not_delay_the_exit(tmp_path):
    command = [sys.executable, "-c", HALF_READ, tmp_path / "journal"]
    assert subprocess.run(command, capture_output=True, check=True, timeout=FOREVER).stderr == b""


def test_a_403_for_one_row_is_that_rows_but_a_run_of_them_is_a_bad_key():
    provider = ScriptedProvider(*[refuse(403), "fine"] * 6, refuse(403))
    seen = Seen(run_many(Agent(provider), ["row"] * 99, workers=1))
    assert len(seen.chunks) == 12 + 4 and isinstance(seen.error, reasonix.AuthError)


@pytest.mark.parametrize(
    "options",
    [
        {"agent": None},
        {"items": "ab"},
        {"workers": 0},
        {"per_minute": 0},
        {"output": time},
        {"key": 7},
        {"server_moved": "no"},
    ],
)
def test_a_mistake_is_refused_by_the_call(options):
    with pytest.raises(reasonix.ConfigError):
        run_many(**{"agent": Agent(ScriptedProvider()), "items": [], **options})


AT_EXIT = """
import os, time, reasonix
from reasonix.testing import ScriptedProvider, hang
class Late:
    def __del__(self, write=os.write):
        for rows in self.batches:
            try:
                list(rows)
            except Exception as error:
                write(1, type(error).__name__.encode() + b" ")
provider, late = ScriptedProvider("ok", hang()), Late()
agent = reasonix.Agent(provider)
late.batches = [reasonix.run_many(agent, ["a", "b"], workers=1) for _ in range(2)]
next(late.batches[0])
while len(provider.requests) < 2:  # Until the worker is in the row that hangs.
    time.sleep(0.005)
"""


def test_a_batch_that_a_finalizer_reads_or_starts_at_exit_raises_at_once():
    done = subprocess.run([sys.executable, "-c", AT_EXIT], capture_output=True, timeout=FOREVER)
    assert done.stdout.split() == [b"ConnectError"] * 2


def test_an_error_whose_messages_are_not_ours_fails_only_its_row():
    class InvalidError(Exception):
        messages = ("Enter a number.",)  # As Django's ValidationError has.

    def prepare(item):
        if item == "bad":
            raise InvalidError
        return item

    bad, good = run_many(Agent(ScriptedProvider("ok")), ["bad", "good"], prepare=prepare)
    assert isinstance(bad.error, InvalidError) and good.result.text == "ok"
