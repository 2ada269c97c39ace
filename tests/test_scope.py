"""`scope` stops, caps and counts every call that starts in it, and each attempt once."""

import contextvars
import os
import subprocess
import sys
import threading
from decimal import Decimal
from pathlib import Path

import pytest

import reasonix as rx
from reasonix import mcp
from reasonix.broker import Broker
from reasonix.testing import (
    ScriptedBatchService,
    ScriptedProvider,
    ScriptedServer,
    call,
    cut,
    finish,
    hang,
    refuse,
)
from reasonix.web import Runs

from .mcp.conftest import Stdio
from .observe import PATIENCE, collect_garbage, eventually, set_after

PRICE = rx.Price(10, 100)
PAID = finish(usage=rx.Usage(1000, 100))
TURN = Decimal("0.02")


@pytest.fixture(autouse=True)
def in_a_new_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def paid(*replies):
    model = ScriptedProvider(*([reply, PAID] for reply in replies or ["ok"]))
    model.price = PRICE
    return model


def on_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join(PATIENCE)


class Bill(list):
    def __call__(self, name, usage):
        self.append((name, usage))


class Forgetful(rx.Provider):
    """Passes no cancel on, and starts its inner call only when it is read."""

    price = PRICE

    def __init__(self, inner):
        self.inner = inner

    def open(self, request, cancel):
        yield from self.inner.stream(request)


def ask_in_a_tool(model, how):
    def ask(context: rx.Context) -> str:
        reply = model.complete("Hello", cancel=context.cancel if how == "cancel" else None)
        if how == "reported":
            context.add_usage(reply.usage)
        return reply.text

    caller = ScriptedProvider([call("ask", {}), finish(usage=rx.Usage(1, 1))], "Done.")
    caller.price = rx.Price(0, 0)
    return rx.Agent(caller, tools=[ask])


def ask_a_sub_agent(model):
    caller = ScriptedProvider(call("helper", {"task": "Hello"}), "Done.")
    caller.price = rx.Price(0, 0)
    return rx.Agent(caller, tools=[rx.Agent(model).as_tool("helper", "Helps.")]).run("Hello")


def batch(model):
    for outcome in rx.run_many(rx.Agent(model), ["Hello"]):
        if outcome.error:
            raise outcome.error


def web_run(model):
    with Runs("runs.sqlite") as runs:
        list(runs.follow(runs.start(lambda cancel: model.stream("Hello", cancel=cancel))))


WAYS = {
    "complete": lambda model: model.complete("Hello"),
    "its own cancel": lambda model: model.complete("Hello", cancel=threading.Event()),
    "text": lambda model: list(model.stream_text("Hello")),
    "wrapper": lambda model: rx.Wrapper(rx.Wrapper(model)).complete("Hello"),
    "forgetful": lambda model: Forgetful(model).complete("Hello"),
    "hedged pool": lambda model: rx.Pool([model, paid()], hedge=60).complete("Hello"),
    "agent": lambda model: rx.Agent(rx.Pool([model])).run("Hello", max_cost=9),
    "tool": lambda model: ask_in_a_tool(model, "plain").run("Hello"),
    "tool's cancel": lambda model: ask_in_a_tool(model, "cancel").run("Hello"),
    "tool's report": lambda model: ask_in_a_tool(model, "reported").run("Hello"),
    "sub-agent": ask_a_sub_agent,
    "batch": batch,
    "web run": web_run,
}
each_way = pytest.mark.parametrize("way", WAYS)


@each_way
def test_an_attempt_counts_once_in_each_scope(way):
    model, outer_bill, inner_bill = paid(), Bill(), Bill()
    # A call that passes through several providers must not stand in its own way.
    cap = "0.000001" if way in ("wrapper", "forgetful", "agent") else 1
    with (
        rx.scope(on_usage=outer_bill) as outer,
        rx.scope(max_cost=cap) as capped,
        rx.scope(on_usage=inner_bill) as inner,
    ):
        WAYS[way](model)
    assert outer.usage.cost == capped.usage.cost == inner.usage.cost == TURN
    assert outer_bill == inner_bill == [(model.name, rx.Usage(1000, 100))]


@each_way
def test_cancel_closes_the_socket(way, server):
    server.play(["So far", hang()])
    stop, other = set_after(server.asked), threading.Event()
    with rx.scope(cancel=stop), rx.scope(cancel=other), pytest.raises(rx.CancelledError):
        WAYS[way](server.connect(price=PRICE))
    assert server.disconnected.wait(PATIENCE) and len(server.requests) == 1


@each_way
def test_a_spent_cap_refuses(way):
    model = paid()
    with rx.scope(max_cost=TURN), rx.scope(max_cost=9):
        model.complete("Hello")
        with pytest.raises(rx.CostLimitError):
            WAYS[way](model)
    assert len(model.requests) == 1


def test_a_calls_own_cancel_still_works_and_sets_no_other(server):
    server.play([hang()])
    ours = threading.Event()
    with rx.scope(cancel=ours), pytest.raises(rx.CancelledError):
        server.connect().complete("Hello", cancel=set_after(server.asked))
    assert not ours.is_set()


def test_cancel_ends_the_wait_for_a_retry(server):
    server.play(refuse(503, headers={"Retry-After": "50"}))
    with rx.scope(cancel=set_after(server.asked)), pytest.raises(rx.CancelledError):
        server.connect().complete("Hello", cancel=threading.Event())


def test_embeddings_and_counts(server):
    model, stop = rx.Pool([server.connect(price=PRICE)]), threading.Event()
    with rx.scope(cancel=stop, max_cost="0.000001") as scope:
        made = model.embed(["one two"])
        with pytest.raises(rx.CostLimitError):
            model.embed(["three"])
        assert model.count_tokens("It costs nothing.") > 0
        stop.set()
        for work in model.embed, model.count_tokens:
            with pytest.raises(rx.CancelledError):
                work("Hello")
    assert scope.usage.cost == made.usage.cost > 0


def test_a_vendors_batch_is_capped_billed_once_and_stopped():
    bill = Bill()
    with ScriptedBatchService(["ok", PAID]) as service:
        agent = rx.Agent(service.connect("anthropic", price=PRICE))

        def run(*rows):
            return list(rx.run_many(agent, rows, journal="journal", vendor_batch=True))

        with rx.scope(max_cost="0.000001"), pytest.raises(rx.CostLimitError):
            run("a", "b")
        assert not service.jobs
        with rx.scope(on_usage=bill) as scope:
            run("a", "b")
            run("a", "b")
        assert len(bill) == 2 and scope.usage.cost == TURN  # At half the price.
        service.hold, stop = True, threading.Event()
        threading.Thread(target=lambda: (eventually(lambda: service.jobs[1:]), stop.set())).start()
        with rx.scope(cancel=stop), pytest.raises(rx.CancelledError):
            run("c")


def test_a_vendors_batch_gets_what_the_tightest_scope_has_left():
    with ScriptedBatchService(["ok", PAID]) as service:

        def run(*rows):
            agent = rx.Agent(service.connect("anthropic", price=PRICE), max_tokens=1)
            return list(rx.run_many(agent, rows, journal="journal", vendor_batch=True, max_cost=9))

        with rx.scope(max_cost=TURN), rx.scope(max_cost=9):
            run("a", "b")
            with pytest.raises(rx.CostLimitError, match=r"leaves \$0,"):
                run("c")
            assert all(outcome.resumed for outcome in run("a", "b"))
        with rx.scope(max_cost=9), pytest.raises(rx.ConfigError, match="needs a price"):
            agent = rx.Agent(service.connect("anthropic"))
            list(rx.run_many(agent, ["d"], journal="journal", vendor_batch=True))
        assert len(service.jobs) == 1


def test_cancel_reaches_an_mcp_server(tmp_path):
    far, stop = Stdio("new", tmp_path / "log"), threading.Event()

    def sent(method):
        return eventually(lambda: [each for each in far.messages if each.get("method") == method])

    with mcp.connect(far.where, timeout=999) as server:
        agent = rx.Agent(ScriptedProvider(call("hang"), "Done."), tools=server.tools())
        threading.Thread(target=lambda: (sent("tools/call"), stop.set())).start()
        with rx.scope(cancel=stop):
            with pytest.raises(rx.CancelledError):
                agent.run("Go.")
            assert sent("notifications/cancelled")
        assert server.tools()


def test_a_cap_refuses_what_it_cannot_price():
    priced, unpriced = paid(), ScriptedProvider("ok")
    with rx.scope(max_cost=1):
        for work in unpriced.complete, unpriced.embed, rx.Pool([priced, unpriced]).complete:
            with pytest.raises(rx.ConfigError, match="needs a price"):
                work("Hello")
        with pytest.raises(rx.ConfigError, match="search"):
            priced.complete("Hello", search=True)
    assert not priced.requests and not unpriced.requests


def test_input_in_flight_counts_until_its_stream_ends():
    model = paid()
    with rx.scope(max_cost="0.03"):
        first = model.stream("x" * 16_000)  # Estimated at $0.04, and charged $0.02.
        with pytest.raises(rx.CostLimitError, match="in flight"):
            model.complete("Hello")
        list(first)
        model.complete("Hello")


def test_replays_and_a_hedges_loser_are_each_reported():
    bill, flaky, slow = Bill(), ScriptedProvider(["Half", cut()], ["ok", PAID]), paid(hang())
    flaky.price, slow.name = PRICE, "slow"
    with rx.scope(on_usage=bill) as scope:
        result = rx.Agent(flaky, replay=rx.Retry(2, 0)).run("Hello")
        reply = rx.Pool([slow, flaky], hedge=0.01).complete("Hello")
    assert [usage.estimated for _, usage in bill] == [True, False, True, False]
    assert scope.usage.cost == result.usage.cost + reply.usage.cost
    assert set(scope.usage_by_model) == {flaky.name, "slow"}


def test_what_is_free_is_not_reported(tmp_path):
    bill, model = Bill(), rx.Cached(paid(), tmp_path / "cache")
    with rx.scope(on_usage=bill) as scope:
        model.complete("Hello")
        model.complete("Hello")
        with pytest.raises(rx.APIError):
            ScriptedProvider(refuse(400)).complete("Hello")
    assert len(bill) == 1 and scope.usage.cost == TURN


def test_a_failing_on_usage_is_logged_and_loses_nothing(caplog):
    bill = Bill()
    with rx.scope(on_usage=bill), rx.scope(on_usage=lambda name, usage: 1 / 0) as scope:
        assert paid().complete("Hello").text == "ok"
    assert len(bill) == 1 and scope.usage.cost == TURN and "ZeroDivisionError" in caplog.text


def test_on_usage_may_read_its_scope():
    seen = []
    with rx.scope(on_usage=lambda name, usage: seen.append(scope.usage.cost)) as scope:
        rx.Agent(rx.Pool([paid()])).run("Hello")
    assert seen == [TURN]


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: rx.Pool([model])])
def test_the_garbage_collector_never_calls_on_usage_itself(wrap):
    threads, model = [], wrap(paid())
    with rx.scope(on_usage=lambda name, usage: threads.append(threading.get_ident())):
        model.stream("Closed").close()
        assert threads == [threading.get_ident()]
        cycle = [model.stream("Left in a cycle")]
        cycle.append(cycle)
    del cycle
    collect_garbage()
    eventually(lambda: len(threads) == 2)
    assert threads[1] != threading.get_ident()


@pytest.mark.parametrize(
    "start",
    [
        lambda model: model.stream("Hello"),
        lambda model: Forgetful(model).stream("Hello"),
        lambda model: ask_in_a_tool(model, "plain").stream("Hello"),
        lambda model: rx.run_many(ask_in_a_tool(model, "plain"), ["Hello"]),
    ],
    ids=["stream", "provider's own call", "tool's own call", "batch"],
)
def test_a_generator_stays_in_the_scope_that_it_started_in(start):
    with rx.scope() as first:
        chunks = start(paid())
    with rx.scope() as second:
        list(chunks)
    assert (first.usage.cost, second.usage_by_model) == (TURN, {})


def test_a_stream_is_cancelled_after_its_block():
    stop = threading.Event()
    with rx.scope(cancel=stop):
        chunks = paid(hang()).stream("Hello")
    stop.set()
    assert paid().complete("Outside").text == "ok"
    with pytest.raises(rx.CancelledError):
        list(chunks)


def holding(scopes):
    with rx.scope() as scope:
        scopes.append(scope)
        yield


def test_blocks_in_generators_may_end_out_of_order_or_on_another_thread():
    scopes = []
    first, second = holding(scopes), holding(scopes)
    next(first), next(second)
    first.close()
    paid().complete("In the second alone")
    on_a_thread(second.close)
    paid().complete("In neither")
    assert [len(scope.usage_by_model) for scope in scopes] == [0, 1]
    assert scopes[1].usage.cost == TURN


def test_a_users_thread_is_inside_through_copy_context():
    with rx.scope() as scope:
        inside = contextvars.copy_context()
    on_a_thread(lambda: inside.run(paid().complete, "Hello"))
    on_a_thread(lambda: paid().complete("Hello"))
    assert scope.usage.cost == TURN


def test_a_broker_in_this_process_is_outside():
    stop, token = threading.Event(), "t" * 20
    with rx.scope(cancel=stop) as scope:
        broker = Broker({"m": paid()}, token=token).__enter__()
        remote = rx.connect("broker/m", base_url=broker.url, api_key=token)
        remote.complete("Hello")
    stop.set()
    try:
        assert remote.complete("Outside").text == "ok"
    finally:
        broker.close()
    assert scope.usage.cost == TURN


@pytest.mark.parametrize("bad", [{"cancel": True}, {"max_cost": -1}, {"on_usage": []}])
def test_bad_arguments(bad):
    with pytest.raises(rx.ConfigError, match=next(iter(bad))), rx.scope(**bad):
        pass


def in_new_process(scene, first=""):
    code = f"{first}\nfrom {__name__} import {scene}\n{scene}()"
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code]
    return subprocess.check_output(command, cwd=Path(__file__).parents[1], timeout=6 * PATIENCE)


def forked():
    model, bill = paid(), Bill()
    with rx.scope(max_cost=1, on_usage=bill) as scope:
        chunks = model.stream("The parent's")
        if os.fork() == 0:
            chunks.close()
            model.complete("The child's")
            os._exit(0 if len(bill) == 1 and scope.usage.cost == TURN else 1)
        assert os.wait()[1] == 0
        list(chunks)
    print(len(bill), scope.usage.cost == TURN)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_goes_on_in_the_scope_and_bills_only_its_own_calls():
    assert in_new_process("forked").split() == [b"1", b"True"]


def tenants():
    import gevent

    def tenant(turns):
        with ScriptedServer(*[["ok", PAID]] * turns, [hang()]) as server:
            stop, model = threading.Event(), rx.Pool([server.connect(price=PRICE)])
            with rx.scope(cancel=stop) as scope:
                for _ in range(turns):
                    model.complete("Hello")
                cost = scope.usage.cost
                gevent.spawn_later(0.05, stop.set)
                with pytest.raises(rx.CancelledError):
                    model.complete("Hello")
        return cost / TURN

    print(*(int(each.get()) for each in [gevent.spawn(tenant, n) for n in (1, 2, 3)]))


def test_each_greenlet_has_its_own():
    pytest.importorskip("gevent")
    patch = "from gevent import monkey; monkey.patch_all()"
    assert in_new_process("tenants", patch).split() == [b"1", b"2", b"3"]


def test_a_scopes_repr_has_its_usage():
    with rx.scope() as scope:
        paid().complete("Hello")
    assert repr(scope) == f"<Scope {scope.usage!r}>" and scope.usage.cost == TURN


def test_a_scope_inside_a_provider_and_the_run_around_it_both_count_a_call_once():
    class Meters(rx.Wrapper):
        def open(self, request, cancel):
            with rx.scope(on_usage=bill):
                return self.provider.stream(request, cancel=cancel)

    bill = Bill()
    assert rx.Agent(Meters(paid())).run("Go.").usage.cost == TURN
    assert [usage.cost for _, usage in bill] == [TURN]


def test_a_cancel_ends_a_provider_whose_chunks_are_a_plain_list():
    class Listed(rx.Provider):
        def open(self, request, cancel):
            reply = rx.Reply(rx.Message("assistant", "ab"), "stop")
            return [rx.Text("a"), rx.Text("b"), rx.Done(reply)]

    stop = threading.Event()
    with rx.scope(cancel=stop):
        stream = Listed().stream("Hello")
    next(stream)
    stop.set()
    with pytest.raises(rx.CancelledError) as caught:
        next(stream)
    assert caught.value.partial.text == "a"
