"""Durable runs, on both stores. Kills of real processes are in test_crashes.py."""

import contextlib
import dataclasses
import os
import pickle
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st

import reasonix
from reasonix import Agent, ApprovalPending, ConfigError, Context, Journal, ReasonixError, Usage
from reasonix.agent.tools import NotRun
from reasonix.errors import original_id
from reasonix.testing import ScriptedProvider, call, finish, hang, refuse

from ..observe import PATIENCE, collect_garbage, eventually

FORMATS = Path(__file__).parent.with_name("formats")


class Killed(BaseException):
    pass


@dataclasses.dataclass
class Order:
    number: int


@pytest.fixture
def journal(store):
    with Journal(store) as opened:
        yield opened


@pytest.fixture
def run(journal):
    return lambda agent, **options: agent.run("Go.", journal=journal, id="1", **options)


def pause_of(run, agent, **options):
    with pytest.raises(ApprovalPending) as caught:
        run(agent, **options)
    return caught.value


def ask(call):
    raise ApprovalPending


def look() -> str:
    return "nothing"


def charging(*failures, repeatable=False):
    """Return a tool that raises each of `failures` in turn, and the keys that it was given."""
    keys = []

    def charge(context: Context) -> str:
        keys.append(context.key)
        if len(keys) <= len(failures):
            raise failures[len(keys) - 1]
        return "charged"

    return reasonix.tool(charge, repeatable=repeatable), keys


def test_a_pause_lists_every_call_that_waits_and_runs_none_out_of_order(run, journal):
    ran = []

    def pay(cents: int) -> None:
        ran.append(cents)

    model = ScriptedProvider([call("pay", {"cents": n}) for n in (1, 200, 3, 400)], "Done.")
    agent = Agent(model, tools=[pay], approve=lambda c: c.arguments["cents"] < 99 or ask(c))
    pause = pause_of(run, agent)
    assert [c.arguments["cents"] for c in pause.calls] == [200, 400] and ran == [1]
    assert pause.call == pause.calls[0] and "needs approval" in str(pause)
    assert original_id(pause.call) == pause.messages[1].tool_calls[1].id
    for copy in pickle.loads(pickle.dumps(pause)), reasonix.loads(reasonix.dumps(pause)):
        assert copy.calls == pause.calls
    assert not journal.decide("1", original_id(pause.call), True)
    assert not journal.decide("2", pause.call.id, True)
    assert journal.decide("1", pause.calls[1].id, True)
    assert pause_of(run, agent).calls == pause.calls[:1] and ran == [1]
    assert journal.decide("1", pause.call.id, True)
    assert (journal.get("1").status, journal.get("1").error) == ("interrupted", None)
    assert run(agent).text == "Done." and ran == [1, 200, 3, 400]


def test_a_run_that_reuses_an_id_has_its_own_waits_and_keys(run, journal):
    charge, keys = charging()
    waits = []
    for _ in range(2):
        agent = Agent(ScriptedProvider(call("charge"), "Done."), tools=[charge], approve=ask)
        waiting = pause_of(run, agent).call
        assert not any(journal.decide("1", stale.id, True) for stale in waits)
        waits.append(waiting)
        assert journal.decide("1", waiting.id, True) and run(agent).text == "Done."
        journal.delete("1")
    assert len(set(keys)) == 2


def test_of_decisions_at_once_one_counts(run, journal):
    waiting = pause_of(run, Agent(ScriptedProvider(call("look")), tools=[look], approve=ask)).call
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: journal.decide("1", waiting.id, True), range(8))) == 1


def test_a_repeatable_tool_that_raises_runs_again_with_its_key(run, journal):
    charge, keys = charging(TimeoutError("password=hunter2"), repeatable=True)
    model = ScriptedProvider(call("charge"), "Done.")
    agent = Agent(model, tools=[charge])
    with pytest.raises(TimeoutError):
        run(agent)
    assert str(journal.get("1").error) == "the run ended with TimeoutError"
    assert run(agent).text == "Done." and keys == [keys[0]] * 2 and len(model.requests) == 2
    assert journal.get("1").error is None


def test_a_tool_error_is_a_result(run):
    charge, _ = charging(reasonix.ToolError("declined"))
    result = run(Agent(ScriptedProvider(call("charge"), "Sorry."), tools=[charge]))
    assert result.messages[2].text == "declined"


def test_a_call_that_started_is_never_said_not_to_have_run(run, journal):
    charge, _ = charging(Killed())
    model = ScriptedProvider(call("charge"), "Done.")
    with pytest.raises(Killed):
        run(Agent(model, tools=[charge]))
    assert journal.get("1").error is None
    deployed = Agent(model, tools=[look])
    journal.decide("1", pause_of(run, deployed).call.id, True)
    assert "may or may not have run" in run(deployed).messages[2].text


@pytest.mark.parametrize("repeatable", [False, True])
def test_nor_is_one_whose_tool_now_takes_other_arguments(run, journal, repeatable):
    model = ScriptedProvider(call("charge"), "Done.")
    with pytest.raises(Killed):
        run(Agent(model, tools=[charging(Killed(), repeatable=repeatable)[0]]))

    @reasonix.tool(repeatable=repeatable)
    def charge(cents: int) -> None: ...

    deployed = Agent(model, tools=[charge], approve=lambda call: False)
    if not repeatable:
        journal.decide("1", pause_of(run, deployed).call.id, True)
    told = run(deployed).messages[2].text
    assert "may or may not have run" in told and "Not run" not in told


def test_a_parallel_result_is_stored_while_an_earlier_call_runs(run, journal):
    def slow() -> None:
        eventually(lambda: journal.get("1").messages[-1].text == "nothing")
        raise Killed

    model = ScriptedProvider([call("slow"), call("look")])
    agent = Agent(model, tools=[slow, look], parallel=2)
    with pytest.raises(Killed):
        run(agent)
    assert [each.name for each in pause_of(run, agent).calls] == ["slow"]


def test_a_tool_that_fails_in_an_inner_agent_interrupts_it_as_a_whole(run, journal):
    charge, keys = charging(TimeoutError())
    inner = ScriptedProvider(call("charge"), call("charge"), "Charged.")
    cashier = Agent(inner, tools=[charge]).as_tool("cashier", "Charges.")
    agent = Agent(ScriptedProvider(call("cashier", {"task": "Charge."}), "Done."), tools=[cashier])
    pause = pause_of(run, agent)
    assert (pause.call.name, pause.interrupted, len(inner.requests)) == ("cashier", True, 1)
    journal.decide("1", pause.call.id, True)
    assert run(agent).text == "Done." and keys == [keys[0]] * 2


def test_a_repeatable_agent_starts_over_with_the_keys_that_its_calls_had(run, journal):
    keys = []

    def charge(cents: int, context: Context) -> None:
        keys.append(context.key)
        if len(keys) == 3:
            raise Killed

    def charges(attempt):  # As a real model does, it gives the calls new ids each time.
        return [call("charge", {"cents": n}, id=f"{attempt}{i}") for i, n in enumerate((5, 5, 7))]

    inner = ScriptedProvider(charges("a"), charges("b"), "Charged.", charges("c"), "Charged.")
    cashier = Agent(inner, tools=[charge]).as_tool("cashier", "Charges.", repeatable=True)
    task = call("cashier", {"task": "Charge."})
    agent = Agent(ScriptedProvider(task, task, "Done."), tools=[cashier])
    with pytest.raises(Killed):
        run(agent)
    assert run(agent).text == "Done."
    assert keys[:3] == keys[3:6] and len(keys) == 9 and len(set(keys)) == 6


def test_a_run_that_is_stopped_before_it_goes_on_has_its_cost_and_records_the_stop(run, journal):
    charge, keys = charging()
    model = ScriptedProvider([call("charge"), finish(usage=Usage(10, 5))], "Done.")
    agent, stop = Agent(model, tools=[charge], approve=ask), threading.Event()
    journal.decide("1", pause_of(run, agent).call.id, True)
    stop.set()
    with pytest.raises(reasonix.CancelledError) as caught:
        run(agent, cancel=stop)
    record = journal.get("1")
    assert isinstance(record.error, reasonix.CancelledError)  # Else a sweeper would go on with it.
    assert caught.value.usage == record.usage == Usage(10, 5)
    assert caught.value.messages == record.messages and not keys and len(model.requests) == 1


def test_a_cancel_inside_a_tool_is_a_cancel_and_then_a_pause(run):
    stop = threading.Event()

    def charge() -> None:
        stop.set()
        raise TimeoutError

    agent = Agent(ScriptedProvider(call("charge")), tools=[charge])
    with pytest.raises(reasonix.CancelledError):
        run(agent, cancel=stop)
    assert pause_of(run, agent).interrupted


def test_a_call_that_did_nothing_keeps_its_decision_while_another_is_interrupted(run, journal):
    threads, tries = [], []

    def send() -> None:
        tries.append(1)
        if len(tries) == 1:
            raise Killed
        eventually(lambda: threads and not threads[0].is_alive())
        raise NotRun(reasonix.CancelledError("it was not sent"))

    def charge() -> None:
        threads.append(threading.current_thread())
        raise TimeoutError

    model = ScriptedProvider([call("send"), call("charge")])
    with pytest.raises(Killed):
        run(Agent(model, tools=[send, charge]))
    agent = Agent(model, tools=[send, charge], parallel=2)
    journal.decide("1", pause_of(run, agent).call.id, True)
    assert [each.name for each in pause_of(run, agent).calls] == ["charge"]


def test_a_compacted_history_goes_on_as_it_was(run, journal, server):
    server.play(call("look"), call("look"), "The summary.", refuse(400), "Done.")

    def wordy() -> str:
        return "word " * 400

    agent = Agent(server.connect(), tools=[reasonix.tool(wordy, name="look")], compact=900)
    with pytest.raises(reasonix.APIError) as caught:
        run(agent)
    assert "The summary." in caught.value.messages[0].text
    assert journal.get("1").messages == caught.value.messages
    assert journal.get("1").error.status == 400
    assert run(agent).messages[:-1] == caught.value.messages and len(server.requests) == 5


def test_steps_and_repairs_cover_all_attempts(run):
    model = ScriptedProvider(call("look"), "no", "no", '{"number": 7}')
    for _ in range(2):
        with pytest.raises(reasonix.StepLimitError):
            run(Agent(model, tools=[look], max_steps=1), output=Order)
    for _ in range(2):
        with pytest.raises(reasonix.OutputError):
            run(Agent(model, tools=[look], repairs=1), output=Order)
    assert len(model.requests) == 3
    assert run(Agent(model, tools=[look], repairs=2), output=Order).output == Order(7)


def test_an_answer_that_was_cut_off_is_asked_for_again(run):
    model = ScriptedProvider(['{"num', finish("length")], '{"number": 7}')
    with pytest.raises(reasonix.OutputError):
        run(Agent(model), output=Order)
    assert len(run(Agent(model), output=Order, max_tokens=99).messages) == 2


def test_a_stream_closed_after_its_answer_needs_no_request(run, journal):
    model = ScriptedProvider("Done.")
    with contextlib.closing(Agent(model).stream("Go.", journal=journal, id="1")) as chunks:
        next(chunk for chunk in chunks if isinstance(chunk, reasonix.Done))
    assert isinstance(journal.get("1").error, reasonix.CancelledError)
    (finished,) = Agent(model).stream("Go.", journal=journal, id="1")
    assert finished.result.text == "Done." and len(model.requests) == 1
    assert list(journal.unfinished()) == []


def test_a_dropped_stream_gives_back_its_lease(journal):
    next(Agent(ScriptedProvider(["So", " far"])).stream("Go.", journal=journal, id="1"))
    collect_garbage()
    assert journal.get("1").status == "interrupted"


def test_only_the_request_and_the_output_are_compared(journal):
    model = ScriptedProvider('{"number": 7}')
    request = reasonix.Request("Go.", extra={"a": (1, 2), "b": 3})
    Agent(model).run(request, output=Order, journal=journal, id="1")
    reworded = dataclasses.make_dataclass("Order", [("number", int)], namespace={"__doc__": "New."})
    again = {"journal": journal, "id": "1", "system": "New.", "temperature": 1}
    assert Agent(model).run(journal.get("1").request, output=reworded, **again).output.number == 7
    with pytest.raises(ConfigError, match="another output"):
        Agent(model).run(request, **again)


def test_earlier_attempts_are_not_billed_to_a_scope_again(run, server):
    paid = finish(usage=Usage(1000, 100))
    server.play([call("look"), paid], refuse(400), ["Done.", paid])
    agent = Agent(reasonix.Pool([server.connect(price=reasonix.Price(10, 100))]), tools=[look])
    with pytest.raises(reasonix.APIError):
        run(agent)
    with reasonix.scope() as scope:
        results = run(agent), run(agent)
    assert [result.usage.cost for result in results] == [Decimal("0.04")] * 2
    assert scope.usage.cost == Decimal("0.02") and results[0] == results[1]


def test_waiting_for_a_holder_ends_at_the_timeout(run, journal, server):
    server.play([call("look"), finish(usage=Usage(10, 5))], ["So far", hang()])
    agent = Agent(server.connect(), tools=[look])
    with contextlib.closing(agent.stream("Go.", journal=journal, id="1")) as chunks:
        next(chunk for chunk in chunks if isinstance(chunk, reasonix.Text))
        with pytest.raises(reasonix.DeadlineError) as caught:
            run(agent, timeout=0.05)
        assert journal.get("1").status == "running" and caught.value.usage == Usage(10, 5)


def test_deleting_a_run_stops_its_holder_in_mid_stream(store, server):
    server.play(["So far", hang()])
    with Journal(store, lease=0.2) as journal:
        chunks = Agent(server.connect()).stream("Go.", journal=journal, id="1", timeout=PATIENCE)
        next(chunks)
        journal.delete("1")
        with pytest.raises(ReasonixError, match="was deleted"):
            next(chunks)
        assert journal.get("1") is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_its_own_connections_and_leaves_its_parents_run(journal):
    chunks = Agent(ScriptedProvider(["So", " far"])).stream("Go.", journal=journal, id="1")
    next(chunks)
    if (child := os.fork()) == 0:
        try:
            chunks.close()
            Agent(ScriptedProvider("Child.")).run("Go.", journal=journal, id="2")
            journal.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert [journal.get(id).status for id in "12"] == ["running", "finished"]
    assert list(chunks)[-1].result.text == "So far"


def test_any_text_is_stored_as_it_is(journal):
    id, text = "'; ? %s é\U0001f600".ljust(256), "\0 \ud800 %s ?"
    Agent(ScriptedProvider("Done.")).run(text, journal=journal, id=id)
    assert journal.get(id).messages[0].text == text and journal.get(id.strip()) is None


@pytest.mark.parametrize("id", [7, "", "x" * 257, "\0", None])
def test_a_wrong_id_is_refused_at_once(tmp_path, id):
    with Journal(tmp_path / "j") as journal, pytest.raises(ConfigError, match="id"):
        Agent(ScriptedProvider()).stream("Go.", journal=journal, id=id)


def test_wrong_arguments(tmp_path):
    with pytest.raises(ConfigError, match=r"reasonix\.Journal"):
        Agent(ScriptedProvider()).stream("Go.", journal="runs.db", id="1")
    with Journal(tmp_path / "j") as journal, pytest.raises(ConfigError, match="True or False"):
        journal.decide("1", "1", "deny")
    for where in ":memory:", "redis://127.0.0.1/0", tmp_path / "missing" / "j":
        with pytest.raises(ConfigError):
            Journal(where)


def test_a_damaged_run_does_not_hide_the_others(tmp_path, caplog):
    with Journal(tmp_path / "j") as journal:
        for id in "12":
            with pytest.raises(ApprovalPending):
                agent = Agent(ScriptedProvider(call("look")), tools=[look], approve=ask)
                agent.run(f"Go {id}.", journal=journal, id=id)
        with contextlib.closing(sqlite3.connect(tmp_path / "j")) as db, db:
            db.execute("UPDATE reasonix_entries SET value = '{' WHERE value LIKE '%Go 1.%'")
        assert [record.id for record in journal.unfinished()] == ["2"]
        assert "'1' cannot be read" in caplog.text


VALUES = st.recursive(
    st.sampled_from(
        [
            None,
            True,
            -1,
            99,
            "no",
            Usage(1, 1),
            reasonix.Request("x"),
            reasonix.Message("tool", "x", tool_call_id="1"),
        ]
    ),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)
CELLS = st.sampled_from([None, "", "{", b"\xff", 7, "turn", "history"]) | VALUES.map(reasonix.dumps)
COLUMNS = ["runs.error", "entries.kind", "entries.value", "entries.usage"]
COLUMNS += ["waits.call", "waits.starts", "waits.decision"]


def test_a_run_with_any_cell_damaged_is_read_whole_or_is_an_error_and_approves_nothing(tmp_path):
    charge, keys = charging()
    model = ScriptedProvider(call("look"), call("charge"), "Done.")
    agent = Agent(model, tools=[look, charge], approve=lambda c: c.name == "look" or ask(c))
    with Journal(tmp_path / "whole") as journal, pytest.raises(ApprovalPending):
        agent.run("Go.", journal=journal, id="1")
    agent = Agent(ScriptedProvider("Done."), tools=[look, charge], approve=ask)

    @hypothesis.given(st.sampled_from(COLUMNS), st.integers(0, 6), CELLS)
    @hypothesis.example("waits.decision", 0, reasonix.dumps("no"))
    @hypothesis.example("runs.error", 0, "{")
    def check(place, row, cell):
        path = shutil.copy(tmp_path / "whole", tmp_path / "damaged")
        table, column = f"reasonix_{place}".split(".")
        with contextlib.closing(sqlite3.connect(path)) as db, db:
            chosen = f"rowid = 1 + ? % (SELECT count(*) FROM {table})"
            db.execute(f"UPDATE OR IGNORE {table} SET {column} = ? WHERE {chosen}", [cell, row])
        with Journal(path) as journal:
            for record in journal.unfinished():
                assert all(isinstance(each, reasonix.Message) for each in record.messages)
                assert isinstance(record.error, (ReasonixError, type(None)))
            with contextlib.suppress(ReasonixError):
                agent.run("Go.", journal=journal, id="1")
        assert not keys

    check()


def test_a_journal_of_version_1_goes_on(store):
    if "://" in store:
        import psycopg

        with psycopg.connect(store) as db:
            db.execute((FORMATS / "durable-1.postgres.sql").read_text())
    else:
        shutil.copy(FORMATS / "durable-1.sqlite", store)
    charge, keys = charging()
    model = ScriptedProvider("Done.")
    agent = Agent(model, tools=[charge, look])
    with Journal(store) as journal:
        typed = agent.run("Which?", output=Order, journal=journal, id="finished")
        assert (typed.output, typed.usage, len(typed.messages)) == (Order(7), Usage(20, 4), 4)
        (record,) = journal.unfinished()
        assert (record.id, record.status, record.interrupted) == ("interrupted", "waiting", True)
        assert journal.decide(record.id, record.pending[0].id, True)
        assert agent.run(record.request, journal=journal, id=record.id).text == "Done."
    assert keys == ["e2fbb50f8d1f3cf783050b7883449dfd"] and len(model.requests) == 1


def test_a_decision_takes_text_for_its_call_and_its_reason(run, journal):
    agent = Agent(ScriptedProvider(call("look")), tools=[look], approve=ask)
    waiting = pause_of(run, agent).call
    with pytest.raises(ConfigError, match=r"such as call\.id, not ToolCall"):
        journal.decide("1", waiting, True)
    with pytest.raises(ConfigError, match="reason is text, not int"):
        journal.decide("1", waiting.id, False, reason=403)
    assert list(journal.get("1").pending) == [waiting]


def test_a_journals_repr_has_no_password(store):
    with Journal(store.replace("postgres@", "postgres:secret@")) as journal:
        assert repr(journal).startswith("<Journal ") and "secret" not in repr(journal)


def test_two_waiting_calls_with_one_id_are_refused_before_either_runs(journal):
    charge, keys = charging()
    twice = reasonix.Message("assistant", tool_calls=[reasonix.ToolCall("a", "charge")] * 2)
    history = [reasonix.Message("user", "Go."), twice]
    with pytest.raises(ConfigError, match="two calls with one id"):
        Agent(ScriptedProvider("Done."), tools=[charge]).run(history, journal=journal, id="1")
    assert not keys and journal.get("1") is None


def test_a_run_that_has_lost_an_entry_does_not_go_on(tmp_path):
    agent = Agent(ScriptedProvider(call("look")), tools=[look], approve=ask)
    with Journal(tmp_path / "j") as journal:
        with pytest.raises(ApprovalPending):
            agent.run("Go.", journal=journal, id="1")
        with contextlib.closing(sqlite3.connect(tmp_path / "j")) as db, db:
            db.execute("DELETE FROM reasonix_entries WHERE number = 1")
        with pytest.raises(ReasonixError, match="entry 1 is missing"):
            agent.run("Go.", journal=journal, id="1")


def test_a_renewal_that_fails_is_logged_and_the_next_keeps_the_run(tmp_path, caplog):
    def rename(old, new):
        with contextlib.closing(sqlite3.connect(tmp_path / "j")) as db, db:
            db.execute(f"ALTER TABLE {old} RENAME TO {new}")

    def expiry():
        with contextlib.closing(sqlite3.connect(tmp_path / "j")) as db:
            return db.execute("SELECT expires FROM reasonix_runs").fetchone()

    def outage() -> None:
        before = expiry()
        rename("reasonix_runs", "away")
        eventually(lambda: "lease was not renewed" in caplog.text)
        rename("away", "reasonix_runs")
        eventually(lambda: expiry() > before)

    agent = Agent(ScriptedProvider(call("outage"), "Done."), tools=[outage])
    with Journal(tmp_path / "j", lease=0.2) as journal:
        assert agent.run("Go.", journal=journal, id="1").text == "Done."


def test_a_child_that_reads_on_stores_nothing_and_runs_no_tool(tmp_path, monkeypatch):
    charge, keys = charging()
    with Journal(tmp_path / "j") as journal:
        agent = Agent(ScriptedProvider(call("charge"), "Done."), tools=[charge])
        chunks = agent.stream("Go.", journal=journal, id="1")
        next(chunk for chunk in chunks if isinstance(chunk, reasonix.Done))
        before, child = journal.get("1"), os.getpid() + 1
        with monkeypatch.context() as patch, pytest.raises(ConfigError, match="parent process"):
            patch.setattr(os, "getpid", lambda: child)
            list(chunks)
        assert not keys and journal.get("1") == before and before.status == "running"


def test_a_run_that_ends_while_the_unfinished_are_listed_is_left_out(journal):
    agent = Agent(ScriptedProvider(call("look")), tools=[look], approve=ask)
    for id in "12":
        with pytest.raises(ApprovalPending):
            agent.run("Go.", journal=journal, id=id)
    records = journal.unfinished()
    (other,) = {"1", "2"} - {next(records).id}
    journal.delete(other)
    assert list(records) == []
