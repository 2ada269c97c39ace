import subprocess
import sys
import threading

import pytest
import responses

import reasonix
from reasonix import Agent, Pool, Retry
from reasonix.agent.run import AgentRun
from reasonix.broker import Broker
from reasonix.context import CallContext
from reasonix.routing import pacing
from reasonix.routing.pacing import Pacer, RateLimiter
from reasonix.testing import call, cut, hang, pause, refuse

from ..observe import PATIENCE, Seen, eventually
from .models import asked, model

pytestmark = pytest.mark.usefixtures("clock")


def limited(seconds=None):
    return refuse(429, "slow down", {"Retry-After": str(seconds)} if seconds else {})


def row(agent, pacer, cancel=None, **options):
    """Return the chunks of one run that `pacer` paces, as a batch would start it."""
    config, context = agent._config, CallContext.of(cancel)
    return AgentRun(config, config.template("row", None), context, pacer=pacer, **options).chunks()


def rows(agent, pacer, count=1, **options):
    return [list(row(agent, pacer, **options))[-1].result.text for _ in range(count)]


def in_thread(work, *args):
    results = []
    thread = threading.Thread(target=lambda: results.append(work(*args)), daemon=True)
    thread.start()
    return lambda: thread.join(PATIENCE) or results[0]


@pytest.fixture
def waits(monkeypatch, clock):
    """Turns take no time, but move the clock. This is the list of how long each was waited for."""
    seen, wait = [], RateLimiter.wait

    class Skips(CallContext):
        def wait(self, seconds):
            clock.now += seconds

    def timed(limiter, attempt, cancel, leave):
        start = clock.now
        taken = wait(limiter, attempt, Skips(), leave)
        seen.append((attempt.provider.name, round(clock.now - start, 3)))
        return taken

    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(RateLimiter, "wait", timed)
    return seen


def test_every_request_takes_a_turn_be_it_a_retry_a_replay_or_a_step(server, waits):
    server.play(refuse(503), cut(), call("nothing"), "done")
    assert rows(Agent(server.connect(), replay=Retry(delay=0)), Pacer(30)) == ["done"]
    assert [seconds for _, seconds in waits] == [0, 2, 2, 2]


def test_providers_are_paced_apart_even_under_one_name(waits):
    pacer, one, other = Pacer(30), Agent(model("a", "ok")), Agent(model("a", "ok"))
    for agent in one, other, one:
        rows(agent, pacer)
    assert [seconds for _, seconds in waits] == [0, 0, 2]


@pytest.mark.parametrize(
    "reply, held", [(limited(7), 7), (limited(), 1), (limited(999), 60), (refuse(402), 0)]
)
def test_with_no_fallback_all_rows_wait_out_a_429(server, waits, reply, held):
    server.play(reply, "ok")
    agent, pacer = Agent(server.connect(retry=Retry(attempts=1))), Pacer()
    with pytest.raises(reasonix.RateLimitError):
        rows(agent, pacer)
    assert rows(agent, pacer, 2) == ["ok"] * 2
    assert [seconds for _, seconds in waits] == [0, held, 0]


def test_a_429_that_is_being_retried_holds_the_other_rows(server, waits):
    server.play(limited(30), "ok")
    pacer, cancel = Pacer(), threading.Event()
    agent = Agent(server.connect(retry=Retry(notify=lambda *wait: cancel.set())))
    with pytest.raises(reasonix.CancelledError):
        rows(agent, pacer, cancel=cancel)
    assert rows(agent, pacer) == ["ok"] and waits[-1][1] == 30


def test_a_long_retry_after_sends_all_rows_to_the_fallback_until_it_is_over(server, waits, clock):
    server.play(limited(10), "first")
    agent, pacer = Agent(server.connect(retry=Retry()), fallback=[model("b", "b")]), Pacer()
    assert rows(agent, pacer, 20) == ["b"] * 20 and asked(server) == [1]
    clock.now += 10.5
    assert rows(agent, pacer, 2) == ["first"] * 2
    assert not any(seconds for _, seconds in waits)


def test_the_first_row_has_all_its_retries_and_a_probe_has_none(server, clock):
    server.play(refuse(503))
    agent, pacer = Agent(server.connect(), fallback=[model("b", "b")]), Pacer()
    counts = []
    for seconds in 0, 1.9, 0.2, 3.9, 0.2:
        clock.now += seconds
        assert rows(agent, pacer, 3) == ["b"] * 3
        counts += asked(server)
    assert counts == [4, 4, 5, 5, 6]


def test_a_row_comes_back_to_a_provider_that_it_left_early(server, waits):
    server.play(limited(10), "first")
    spare = model("b", refuse(503))
    assert rows(Agent(server.connect(), fallback=[spare]), Pacer()) == ["first"]
    assert waits == [("openai/scripted", 0), ("b", 0), ("openai/scripted", 10)]


def test_when_all_are_down_the_error_is_the_last_ones_in_any_order_of_asking():
    first, spare, pacer = model("a", refuse(402)), model("b", "b", refuse(503)), Pacer()
    agent = Agent(first, fallback=[spare])
    rows(agent, pacer)
    for count in 2, 3:
        assert Seen(lambda: rows(agent, pacer)).error.status == 503
        assert asked(first, spare) == [count, count]


def test_a_rows_own_mistake_marks_nobody_down():
    agent, pacer = Agent(model("a", refuse(400), "a"), fallback=[model("b", "b")]), Pacer()
    assert Seen(lambda: rows(agent, pacer)).error.status == 400 and rows(agent, pacer) == ["a"]


def test_a_tools_429_holds_nobody(server, waits):
    def look(context: reasonix.Context) -> str:
        return repr(Seen(lambda: other.stream("x", cancel=context.cancel)).error)

    server.play(limited(0.01), limited(999))
    other, heard = server.connect(), []
    agent = Agent(model("a", call("look"), "done"), tools=[look])
    assert rows(agent, Pacer(None, lambda *news: heard.append(news))) == ["done"]
    assert (waits, heard, asked(server)) == ([("a", 0)] * 2, [], [2])


def test_a_pool_is_one_provider_and_only_its_last_members_429_holds(serve, waits):
    first, second = serve(limited(50)), serve(limited(0.01), "ok")
    heard = []
    pool = Pool([first.connect(), second.connect()], name="pool")
    assert rows(Agent(pool), Pacer(None, lambda *news: heard.append(news[2]))) == ["ok"]
    assert (waits, heard) == ([("pool", 0), ("pool", 0.01)], [0.01])


def test_the_batch_hears_of_retries_replays_and_fallbacks(server):
    server.play(refuse(503), cut(), refuse(402))
    heard = []
    pacer = Pacer(None, lambda name, error, seconds: heard.append((name, type(error).__name__)))
    rows(Agent(server.connect(), fallback=[model("b", "b")], replay=Retry(delay=0)), pacer)
    kinds = ["APIError", "StreamInterruptedError", "RateLimitError"]
    assert heard == [("openai/scripted", kind) for kind in kinds]


def held(pacer, provider):
    limiter = pacer.limiter(provider)
    limiter.hold_for(reasonix.RateLimitError(), 999)
    return limiter


def test_turns_go_in_the_order_of_coming_and_a_quitter_wastes_none(monkeypatch, clock):
    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(pacing, "_LEAVE_POLL", 0.01)
    limiter, order = held(Pacer(60), model("a")), []
    stops = [CallContext() for _ in range(5)]
    for number, stop in enumerate(stops):
        in_thread(lambda n, stop: limiter.wait(n, stop, bool) and order.append(n), number, stop)
        eventually(lambda: len(limiter._queue) == number + 1)  # noqa: B023
    stops[2].set()
    clock.now += 999
    for count in range(1, 5):
        eventually(lambda: len(order) == count)  # noqa: B023
        clock.now += 1
    assert order == [0, 1, 3, 4]


def test_a_cancel_runs_down_the_queue(monkeypatch):
    monkeypatch.setattr(pacing, "_LEAVE_POLL", 999)
    provider, pacer, cancel = model("a", "a"), Pacer(), threading.Event()
    limiter, agent, stop = held(pacer, provider), Agent(provider), CallContext(cancel)
    results = [in_thread(lambda: Seen(row(agent, pacer, stop)).error) for _ in range(8)]
    eventually(lambda: len(limiter._queue) == 8)
    cancel.set()
    assert all(isinstance(result(), reasonix.CancelledError) for result in results)
    assert not provider.requests


@pytest.mark.parametrize("before", [[], [refuse(503)]])
def test_a_row_leaves_the_queue_of_a_provider_that_goes_down(server, monkeypatch, before):
    monkeypatch.setattr(pacing, "_LEAVE_POLL", 0.01)
    server.play(*before, "first")
    provider, pacer = server.connect(), Pacer(per_minute=0.01)
    limiter = pacer.limiter(provider) if before else held(pacer, provider)
    result = in_thread(rows, Agent(provider, fallback=[model("b", "b")]), pacer)
    eventually(lambda: limiter._queue and len(server.requests) == len(before))
    pacer.breaker(provider).admit().failed(reasonix.ConnectError())
    assert result() == ["b"] and asked(server) == [len(before)]


def test_waiting_for_a_turn_is_no_part_of_the_timeout(monkeypatch, clock):
    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr("reasonix.context.time", clock)
    monkeypatch.setattr(pacing, "_LEAVE_POLL", 0.01)

    def slow(request):
        clock.now += 6
        return hang()

    provider, pacer = model("a", call("nothing"), "done", slow), Pacer(per_minute=1)
    limiter, agent = held(pacer, provider), Agent(provider)
    waiting, wait = threading.Event(), CallContext.wait

    def skip(event, seconds):
        waiting.set()
        clock.now += 100
        return wait(event, 0)

    monkeypatch.setattr(CallContext, "wait", skip)
    assert rows(agent, pacer, timeout=5) == ["done"] and waiting.is_set() and not limiter._queue
    with pytest.raises(reasonix.DeadlineError):
        rows(agent, pacer, timeout=5)


def token_in(store, *limits):
    command = [sys.executable, "-m", "reasonix", "broker", "token", "add", "t", "--store", store]
    return subprocess.check_output([*command, *limits], text=True).strip()


@pytest.mark.parametrize("reconnect", [None, 30])
@pytest.mark.parametrize("limit", [("--spend", "0.40"), ("--streams", "1")])
def test_rows_wait_for_the_room_that_their_own_batch_takes_at_a_broker(tmp_path, limit, reconnect):
    """The first row stays open until another is refused. No row has a retry to spend on that."""
    refused = threading.Event()

    class Watched(reasonix.Wrapper):
        def open(self, request, cancel):
            try:
                return super().open(request, cancel)
            except reasonix.RateLimitError:
                refused.set()
                raise

    vendor, spare = model("a", [pause(refused), "a"], price=reasonix.Price(3, 15)), model("b", "b")
    token = token_in(tmp_path / "db", *limit)
    with Broker({"m": vendor}, store=tmp_path / "db") as broker:
        options = {"api_key": token, "retry": Retry(attempts=1), "reconnect": reconnect}
        remote = Watched(reasonix.connect("broker/m", base_url=broker.url, **options))
        outcomes = list(reasonix.run_many(Agent(remote, fallback=[spare]), list("abcdef")))
    assert [outcome.result.text for outcome in outcomes] == ["a"] * 6 and asked(vendor) == [6]


def test_rows_fail_when_someone_else_has_the_room(tmp_path, monkeypatch):
    monkeypatch.setattr(pacing, "MAX_RETRY_AFTER", 0)
    token = token_in(tmp_path / "db", "--streams", "1")
    with Broker({"m": model("a", ["a", hang()])}, store=tmp_path / "db") as broker:
        once = Retry(attempts=1)
        remote = reasonix.connect("broker/m", base_url=broker.url, api_key=token, retry=once)
        other = remote.stream("hi")
        errors = [outcome.error for outcome in reasonix.run_many(Agent(remote), list("abcdef"))]
        other.close()
    assert [error.code for error in errors] == ["broker_stream_limit"] * 6


def test_the_limit_falls_to_what_fitted_and_grows_again():
    slots, full = pacing.ConcurrencyLimit(), reasonix.RateLimitError(code="broker_stream_limit")
    assert all(map(slots.take, "abc")) and slots.failed("c", full) and not slots.take("c")
    for holder in "abab":
        slots.completed(holder)
        assert slots.take(holder)
    assert slots.take("c") and not slots.take("d")
    assert not slots.failed("c", reasonix.RateLimitError(code="broker_rate_limit"))


@responses.activate
@pytest.mark.parametrize("reconnect", [None, 60])
def test_a_retry_after_a_brokers_own_refusal_takes_a_turn_too(waits, reconnect):
    refused = responses.post("http://127.0.0.1:9/v1/stream", status=429, json={"error": "wait"})
    options = {"base_url": "http://127.0.0.1:9/v1", "api_key": "t" * 16, "retry": Retry(2, delay=0)}
    agent = Agent(reasonix.connect("broker/m", reconnect=reconnect, **options))
    with pytest.raises(reasonix.RateLimitError):
        rows(agent, Pacer(30))
    assert [seconds for _, seconds in waits] == [0, 2] and refused.call_count == 2
