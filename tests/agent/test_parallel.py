"""Calls on threads: they keep their order, and each runs once however the run ends."""

import contextvars
import os
import threading

import pytest

import reasonix
from reasonix import Agent, ApprovalPending, Context
from reasonix.testing import ScriptedProvider, call

from ..observe import PATIENCE, Seen, our_threads

REQUEST_ID = contextvars.ContextVar("request_id")


@pytest.fixture(autouse=True)
def no_worker_outlives_the_run():
    yield
    assert "reasonix-tool" not in our_threads()


def agent_with(work, count=3, parallel=3):
    calls = [call("work", {"n": n}) for n in range(count)]
    return Agent(ScriptedProvider(calls, "done"), tools=[work], parallel=parallel)


def results(messages):
    return [message.text for message in messages if message.role == "tool"]


def test_results_keep_the_calls_order_though_the_last_finishes_first():
    finished = [threading.Event() for _ in range(4)]
    finished[3].set()

    def work(n: int):
        assert finished[n + 1].wait(PATIENCE)
        finished[n].set()
        return f"{n}{REQUEST_ID.get()}"

    REQUEST_ID.set("x")
    seen = Seen(agent_with(work).stream("hi"))
    assert [chunk.message.text for chunk in seen.of(reasonix.ToolResult)] == ["0x", "1x", "2x"]
    assert results(seen.chunks[-1].result.messages) == ["0x", "1x", "2x"]


def test_no_more_than_so_many_run_at_once():
    pairs = threading.Barrier(2)

    def work(n: int):
        pairs.wait(PATIENCE)
        return our_threads().count("reasonix-tool")

    assert max(results(agent_with(work, 6, parallel=2).run("hi").messages)) == "2"


def test_at_a_pause_those_approved_run_and_later_ones_are_not_asked():
    asked, ran = [], []

    def work(n: int):
        ran.append(n)
        return n

    def approve(call):
        asked.append((call.arguments["n"], threading.current_thread()))
        if call.arguments["n"] == 3:
            raise ApprovalPending
        return call.arguments["n"] != 1

    agent = agent_with(work, 5)
    with pytest.raises(ApprovalPending) as pause:
        agent.run("hi", approve=approve)
    assert asked == [(n, threading.current_thread()) for n in range(4)] and sorted(ran) == [0, 2]
    assert pause.value.call.arguments == {"n": 3} and len(results(pause.value.messages)) == 3
    assert results(agent.run(pause.value.messages).messages)[2:] == ["2", "3", "4"]
    assert sorted(ran) == [0, 2, 3, 4]


def test_a_cancel_while_a_pause_waits_for_tools_wins_and_loses_nothing():
    cancel = threading.Event()

    def work(n: int):
        cancel.set()

    def approve(call):
        if call.arguments["n"] == 1:
            raise ApprovalPending
        return True

    with pytest.raises(reasonix.CancelledError) as caught:
        agent_with(work).run("hi", cancel=cancel, approve=approve)
    assert results(caught.value.messages) == ["null"]


@pytest.mark.parametrize("timeout", [None, 999])
def test_a_stop_waits_for_running_calls_and_the_rest_run_later(timeout, skip_an_hour):
    cancel, both, effects = threading.Event(), threading.Barrier(2), []

    def work(n: int, context: Context):
        if context.data == "first":
            both.wait(PATIENCE)
            if timeout is None:
                cancel.set()
            else:
                skip_an_hour()
            assert context.cancel.wait(PATIENCE)
            if n == 0:
                raise reasonix.CancelledError  # Before its effect.
        effects.append(n)
        return n

    agent = agent_with(work, parallel=2)
    error = Seen(agent.stream("hi", cancel=cancel, timeout=timeout, data="first")).error
    assert type(error) is (reasonix.DeadlineError if timeout else reasonix.CancelledError)
    assert results(error.messages) == ["1"]
    assert results(agent.run(error.messages).messages) == ["0", "1", "2"]
    assert sorted(effects) == [0, 1, 2]


def test_a_crash_is_that_calls_result_alone():
    def work(n: int):
        return 2 // n

    said = results(agent_with(work).run("hi").messages)
    assert said == ["The tool raised ZeroDivisionError.", "2", "1"]


def test_an_exit_in_one_call_is_raised_once_its_siblings_results_are_yielded():
    both, chunks = threading.Barrier(2), []

    def work(n: int):
        both.wait(PATIENCE)
        if n == 0:
            raise SystemExit
        return n

    with pytest.raises(SystemExit):
        for chunk in agent_with(work, 2).stream("hi"):
            chunks.append(chunk)
    assert chunks[-1].message.text == "1"


def test_closing_the_generator_tells_running_calls_and_waits_for_them():
    cancel, ended, started = threading.Event(), [], threading.Barrier(2)

    def work(n: int, context: Context):
        if n < 2:
            started.wait(PATIENCE)
        ended.append((n, n > 0 and context.cancel.wait(PATIENCE)))

    chunks = agent_with(work, 6, parallel=2).stream("hi", cancel=cancel)
    next(chunk for chunk in chunks if isinstance(chunk, reasonix.ToolResult))
    chunks.close()
    assert sorted(ended) == [(0, False), (1, True), (2, True)] and not cancel.is_set()


def test_without_threads_to_be_had_calls_run_on_the_callers(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    def work(n: int):
        return n

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert results(agent_with(work).run("hi").messages) == ["0", "1", "2"]


@pytest.mark.parametrize("pauses", [False, True])
def test_inner_agents_are_approved_on_the_callers_thread_too(pauses):
    def pay():
        return "paid"

    def approve(call):
        threads.append(threading.current_thread())
        if pauses and call.name == "pay":
            raise ApprovalPending
        return True

    def reply(request):
        return request.messages[-1].text if request.messages[-1].role == "tool" else call("pay")

    threads, helper = [], Agent(ScriptedProvider(reply), tools=[pay]).as_tool("helper", "Helps.")
    provider = ScriptedProvider([call("helper", {"task": "Pay."})] * 2, "done")
    seen = Seen(Agent(provider, tools=[helper], parallel=2).stream("hi", approve=approve))
    assert threads == [threading.current_thread()] * 4
    if pauses:
        assert isinstance(seen.error, reasonix.ConfigError)
    else:
        assert results(seen.chunks[-1].result.messages) == ["paid", "paid"]


def test_a_forked_child_does_not_wait_for_its_parents_tools(monkeypatch):
    def work() -> None:
        pass

    agent = reasonix.Agent(ScriptedProvider([call("work")] * 2), tools=[work], parallel=2)
    chunks, child = agent.stream("Go."), os.getpid() + 1
    next(chunk for chunk in chunks if isinstance(chunk, reasonix.ToolResult))
    monkeypatch.setattr(os, "getpid", lambda: child)
    with pytest.raises(reasonix.ConfigError, match="tools belong to the parent process"):
        next(chunks)
