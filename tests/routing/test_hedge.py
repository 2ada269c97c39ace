import contextvars
import threading

import pytest

import reasonix
from reasonix import Agent, Done, Message, Pool, Reply, Retry, Text, Usage
from reasonix.broker import Broker
from reasonix.routing.pool import member_states
from reasonix.testing import hang, pause, raw, refuse

from ..observe import PATIENCE, Seen, eventually, our_threads, set_after
from ..sockets import until_closed
from .models import DOLLAR, asked, model

TOKEN = "sk-test-0123456789abcdef"
#: What "hi" is estimated at.
INPUT = Usage(5)


def after(server, *steps):
    return [pause(server.asked), *steps]


@pytest.mark.parametrize("silence", [hang(), [raw(b": wait\n\n"), hang()]])
def test_the_first_to_speak_wins_and_the_loser_is_closed_and_charged_once(serve, silence):
    slow = serve(silence)
    members = [slow.connect(price=DOLLAR), model("b", after(slow, "fast"), price=DOLLAR)]
    pool = Pool(members, hedge=0.01)
    with reasonix.scope() as bill:
        stream = pool.stream("hi")
    assert slow.disconnected.wait(PATIENCE)  # Before the caller has read anything.
    reply = Seen(stream).reply
    eventually(lambda: "reasonix-hedge" not in our_threads())
    assert bill.usage_by_model == {"openai/scripted": INPUT, "b": Usage(10, 5)}
    assert (reply.text, reply.provider, reply.usage) == ("fast", "b", bill.usage)
    assert (reply.usage.cost, reply.usage.estimated) == (20, True)
    assert not any(state.resting for state in member_states(pool))


def test_the_first_member_may_still_win_and_no_third_starts(serve):
    second, third = serve(hang()), model("c", "c")
    pool = Pool([model("a", after(second, pause(0.05), "a")), second.connect(), third], hedge=0)
    assert pool.complete("hi").text == "a" and not third.requests
    assert second.disconnected.wait(PATIENCE)


def test_a_prompt_answer_starts_no_hedge_and_a_failure_does_not_wait_for_one():
    pool = Pool([model("a", "a", refuse(503)), model("b", "b")], hedge=999)
    assert [pool.complete("hi").usage for _ in range(2)] == [Usage(10, 5)] * 2
    assert asked(*pool.members) == [2, 1]


def test_a_hedge_that_fails_gives_way_to_the_next():
    pool = Pool([model("a", hang()), model("b", refuse(503)), model("c", "c")], hedge=0.01)
    with reasonix.scope() as bill:
        assert pool.complete("hi").text == "c"
    assert sorted(bill.usage_by_model) == ["a", "c"]


def test_a_hedge_that_is_refused_does_not_end_the_first(serve):
    second = serve(refuse(400, "prompt is too long"))
    members = [model("a", after(second, pause(0.05), "a")), second.connect(), model("c", "c")]
    assert Pool(members, hedge=0).complete("hi").text == "a"


def test_a_member_at_rest_is_no_hedge():
    pool = Pool([model("a", refuse(503)), model("b", "b", [pause(0.05), "b"])], hedge=999)
    pool.complete("hi")
    pool._hedge = 0
    assert pool.complete("hi").text == "b" and asked(*pool.members) == [1, 2]


def test_when_both_fail_only_the_last_has_retried(serve):
    second = serve(refuse(502))
    first = serve(after(second, refuse(503)))
    pool = Pool([first.connect(), second.connect()], hedge=0)
    assert Seen(lambda: pool.stream("hi")).error.status == 502 and asked(first, second) == [1, 4]


def test_a_loser_that_was_waiting_to_retry_costs_nothing(serve):
    waiting = threading.Event()
    retry = Retry(delay=999, max_delay=999, notify=lambda *wait: waiting.set())
    members = [model("a", [pause(waiting), "a"]), serve(refuse(503)).connect(retry=retry)]
    assert Pool(members, hedge=0).complete("hi").usage == Usage(10, 5)
    eventually(lambda: "reasonix-hedge" not in our_threads())


def test_a_cancel_closes_both_sockets(serve):
    first = serve(hang())
    second = serve(lambda request: (first.asked.wait(PATIENCE) and cancel.set()) or hang())
    cancel = threading.Event()
    with pytest.raises(reasonix.CancelledError):
        Pool([first.connect(), second.connect()], hedge=0).stream("hi", cancel=cancel)
    assert first.disconnected.wait(PATIENCE) and second.disconnected.wait(PATIENCE)


def test_a_cancel_before_the_hedge_starts_none(serve):
    first, second = serve(hang()), model("b", "b")
    with pytest.raises(reasonix.CancelledError):
        Pool([first.connect(), second], hedge=999).stream("hi", cancel=set_after(first.asked))
    assert not second.requests


def test_a_loser_that_ignores_its_cancel_holds_nobody_and_is_closed_later():
    entered, go, closed = threading.Event(), threading.Event(), threading.Event()

    class Deaf(reasonix.Provider):
        def open(self, request, cancel):
            try:
                entered.set()
                go.wait(PATIENCE)
                yield Text("late")
            finally:
                closed.set()

    pool = Pool([Deaf(), model("b", [pause(entered), "b"])], hedge=0)
    with reasonix.scope() as bill:
        assert pool.complete("hi").text == "b" and not closed.is_set()
    go.set()
    assert closed.wait(PATIENCE) and eventually(lambda: "reasonix-hedge" not in our_threads())
    assert bill.usage_by_model["Deaf"] == INPUT


def test_a_foreign_exception_reaches_the_caller_and_closes_the_other(serve):
    slow = serve(hang())
    pool = Pool([slow.connect(), model("b", lambda r: slow.asked.wait(PATIENCE) / 0)], hedge=0)
    with pytest.raises(ZeroDivisionError):
        pool.stream("hi")
    assert slow.disconnected.wait(PATIENCE)


def test_members_see_the_callers_context():
    tenant = contextvars.ContextVar("tenant")
    tenant.set("acme")
    pool = Pool([model("a", lambda request: tenant.get()), model("b", hang())], hedge=999)
    assert pool.complete("hi").text == "acme"


def test_without_threads_it_fails_as_any_call_does_and_rests_nobody(monkeypatch):
    def start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", start)
    pool = Pool([model("a", "a"), model("b", "b")], hedge=1)
    with pytest.raises(reasonix.ConnectError, match="new thread"):
        pool.stream("hi")
    assert member_states(pool) == [("a", False, 0), ("b", False, 0)]


def test_no_hedge_starts_beyond_the_cap():
    members = [model("a", [pause(0.05), "a"], price=DOLLAR), model("b", "b", price=DOLLAR)]
    assert Agent(Pool(members, hedge=0)).run("hi", max_cost=5).text == "a"
    assert asked(*members) == [1, 0]


def test_a_winner_that_reports_no_usage_still_shows_the_losers():
    class Silent(reasonix.Provider):
        def open(self, request, cancel):
            yield Done(Reply(Message("assistant", "four")))

    usage = Pool([model("a", hang()), Silent()], hedge=0).complete("hi").usage
    assert usage == INPUT + Usage(5, 1) and usage.estimated


def test_a_brokers_client_sees_what_the_loser_cost(serve):
    slow = serve(hang())
    members = [slow.connect(price=DOLLAR), serve(after(slow, "fast")).connect(price=DOLLAR)]
    with Broker({"fast": Pool(members, hedge=0)}, token=TOKEN) as broker:
        remote = reasonix.connect("broker/fast", base_url=broker.url, api_key=TOKEN)
        with remote:
            result = Agent(remote).run("hi")
    assert (result.text, result.usage.cost, result.usage.estimated) == ("fast", 20, True)


@pytest.mark.parametrize("price, cost", [(DOLLAR, 20), (None, None)])
@pytest.mark.parametrize("inside", [None, "pool", "cache"])
def test_a_silent_broker_is_not_asked_for_its_price(raw_server, tmp_path, inside, price, cost):
    silent = raw_server(until_closed)
    loser = silent.connect("broker/m", api_key=TOKEN, price=price)
    if inside:
        loser = Pool([loser]) if inside == "pool" else reasonix.Cached(loser, tmp_path / "c")
    winner = model("b", [pause(silent.accepted), "b"], price=DOLLAR)
    assert Pool([loser, winner], hedge=0).complete("hi").usage.cost == cost
    assert len(silent.connections) == 1
