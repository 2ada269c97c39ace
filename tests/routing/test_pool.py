import contextlib
import gc
import json
import os
import pickle
import threading

import pytest

import reasonix
from reasonix import Agent, ConfigError, Message, Pool, Price, Retry, Usage
from reasonix.broker import Broker
from reasonix.errors import add_paid_vectors, paid_vectors
from reasonix.routing.pool import member_states
from reasonix.testing import call, cut, fail, hang, pause, raw, refuse, reset, think

from ..observe import PATIENCE, Seen, set_after
from ..sockets import answers, free_port
from .models import DOLLAR, asked, model

pytestmark = pytest.mark.usefixtures("clock")


class Raises(reasonix.Provider):
    def __init__(self, error):
        self.error = error

    def open(self, request, cancel):
        raise self.error

    def models(self):
        raise self.error

    def _learn(self, cancel):
        raise self.error


def served(pool, times=1, request="hi"):
    return [pool.complete(request).text for _ in range(times)]


def resting(pool):
    return [state.resting for state in member_states(pool)]


@pytest.mark.parametrize(
    "fault",
    [reset(), cut(), fail(503), *map(refuse, (401, 402, 403, 404, 408, 410, 429, 500, 529))],
    ids=str,
)
def test_it_moves_on_without_a_retry_and_remembers(serve, fault):
    down, up = serve(fault), serve("up")
    pool = Pool([down.connect(), up.connect("anthropic")])
    assert served(pool, 3) == ["up"] * 3 and asked(down, up) == [1, 3]
    assert member_states(pool) == [("openai/scripted", True, 0), ("anthropic/scripted", False, 0)]


def test_it_moves_on_from_a_closed_port_and_from_a_stall(serve):
    dead = reasonix.connect("openai/m", base_url=f"127.0.0.1:{free_port()}")
    stalled = serve([raw(b": wait\n\n"), hang()]).connect(timeouts=reasonix.Timeouts(stall=0.05))
    pool = Pool([dead, stalled, model("up", "up")])
    assert served(pool) == ["up"] and resting(pool) == [True, True, False]


def retired(serve, status, error):
    body = json.dumps({"error": error}).encode()
    head = b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n" % (status, len(body))
    return serve(answers(head + body)).connect("openai/old")


@pytest.mark.parametrize(
    "status, error",
    [
        (404, {"type": "not_found_error", "message": "model: old"}),
        (404, {"code": "DeploymentNotFound", "message": "No such deployment"}),
        (404, {"message": "This model does not take a file, and is retired"}),
        (400, {"code": "model_decommissioned", "message": "It is retired"}),
        (400, {"type": "invalid_model", "code": "1500", "message": "No such one"}),
        (403, {"code": "model_not_found", "message": "The project has no access"}),
    ],
)
def test_a_pool_and_a_fallback_move_on_from_a_model_that_is_gone(raw_server, status, error):
    gone, spare = retired(raw_server, status, error), model("b", "b")
    pool = Pool([gone, spare])
    assert served(pool) == ["b"] and resting(pool) == [True, False]
    assert Agent(gone, fallback=[spare]).run("hi").text == "b"
    assert Seen(lambda: Pool([gone]).stream("hi")).error.status == status
    assert Seen(Agent(gone).stream("hi")).error.status == status


def test_so_they_do_from_one_that_a_broker_no_longer_offers():
    token, spare = "t" * 20, model("b", "b")
    with Broker({"new": model("a", "a")}, token=token) as broker:
        gone = reasonix.connect("broker/old", base_url=broker.url, api_key=token)
        pool = Pool([gone, spare])
        assert served(pool) == ["b"] and resting(pool) == [True, False]
        assert Agent(gone, fallback=[spare]).run("hi").text == "b"


def test_the_members_are_seen_through_wrappers(tmp_path):
    pool = Pool([model("a", refuse(503)), model("b", ["b", hang()])])
    outer = reasonix.Wrapper(reasonix.Cached(pool, tmp_path / "cache"))
    with contextlib.closing(outer.stream("hi")):
        assert member_states(outer) == [("a", True, 0), ("b", False, 1)]


@pytest.mark.parametrize(
    "mistake", [refuse(400), refuse(404, "File not found: f1"), refuse(400, "prompt is too long")]
)
def test_a_callers_mistake_is_raised_and_rests_nobody(mistake):
    pool = Pool([model("a", mistake, "a"), model("b", "b")])
    assert isinstance(Seen(lambda: pool.stream("hi")).error, reasonix.APIError)
    assert served(pool) == ["a"] and asked(*pool.members) == [2, 0]


def test_a_cancel_and_a_deadline_rest_nobody(serve):
    slow, spare = serve(hang()), model("b", "b")
    pool = Pool([slow.connect(), spare])
    with pytest.raises(reasonix.CancelledError):
        pool.stream("hi", cancel=set_after(slow.asked))
    timed = Pool([slow.connect(timeouts=reasonix.Timeouts(total=0.05)), spare])
    with pytest.raises(reasonix.DeadlineError):
        timed.stream("hi")
    assert resting(pool) + resting(timed) == [False] * 4 and not spare.requests


def test_a_cancel_between_two_members_is_a_cancel():
    cancel = threading.Event()
    pool = Pool([model("a", lambda request: cancel.set() or refuse(503)), model("b", "b")])
    with pytest.raises(reasonix.CancelledError):
        pool.stream("hi", cancel=cancel)
    assert asked(*pool.members) == [1, 0]


def test_our_own_lack_of_threads_rests_nobody():
    shortage = reasonix.ConnectError("no thread")
    shortage.__cause__ = RuntimeError()
    pool = Pool([Raises(shortage), model("b", "b")])
    assert served(pool) == ["b"] and resting(pool) == [False, False]


def test_only_the_last_retries_and_its_error_is_raised(serve):
    servers = serve(refuse(503)), serve(refuse(429)), serve(refuse(502))
    pool = Pool(server.connect() for server in servers)
    for rounds in 1, 2:  # The second time all are resting, and are tried anyway.
        assert Seen(lambda: pool.stream("hi")).error.status == 502
        assert asked(*servers) == [rounds, rounds, 4 * rounds]


def test_the_last_that_is_well_retries_before_one_at_rest_is_asked(serve):
    first, second = serve(refuse(503), refuse(503), "first"), serve("second")
    pool = Pool([first.connect(), second.connect()])
    served(pool)
    second.play(refuse(502), "second", refuse(502))
    assert served(pool) == ["second"] and asked(first, second) == [1, 2]
    assert Seen(lambda: pool.stream("hi")).error.status == 502
    assert asked(first, second) == [2, 6]
    assert served(pool, 2) == ["first"] * 2  # It answered, so it is well again.


def test_a_member_whose_rest_ends_takes_over_from_one_that_is_retrying(serve, clock):
    def time_passes(*wait):
        clock.now += 31

    first, second = serve(refuse(503), refuse(503), "first"), serve("second", refuse(503))
    pool = Pool([first.connect(), second.connect(retry=Retry(delay=0, notify=time_passes))])
    assert served(pool, 2) == ["second", "first"] and asked(first, second) == [3, 3]


@pytest.mark.parametrize(
    "headers, rest", [({}, 30), ({"Retry-After": "3"}, 3), ({"Retry-After": "99999"}, 3600)]
)
def test_a_rest_lasts_the_cooldown_or_as_long_as_the_server_asks(serve, clock, headers, rest):
    pool = Pool([serve(refuse(429, "", headers), "first").connect(), model("b", "second")])
    served(pool)
    clock.now += rest - 0.5
    assert served(pool) == ["second"]
    clock.now += 1
    assert served(pool, 2) == ["first"] * 2


def test_one_request_probes_while_the_others_stay_away(serve, clock):
    go = threading.Event()
    first = serve(refuse(503))
    pool = Pool([first.connect(), model("b", "second")])
    served(pool)
    first.play([pause(go), "first"])
    clock.now += 31
    probe = threading.Thread(target=served, args=[pool])
    probe.start()
    assert first.asked.wait(PATIENCE) and served(pool, 3) == ["second"] * 3
    go.set()
    probe.join()
    assert served(pool) == ["first"] and asked(first) == [2]


@pytest.mark.parametrize("outcome, then", [(refuse(503), "b"), (refuse(400), "a")])
def test_a_failed_probe_rests_it_again_and_an_idle_one_frees_the_way(clock, outcome, then):
    pool = Pool([model("a", refuse(503), outcome, "a"), model("b", "b")])
    served(pool)
    clock.now += 31
    Seen(lambda: pool.stream("hi"))
    assert served(pool) == [then]
    clock.now += 31
    assert served(pool) == ["a"]


def test_an_answer_from_before_the_rest_does_not_end_it():
    pool = Pool([model("a", ["slow", " answer"], refuse(429)), model("b", "b")])
    early = pool.stream("hi")
    served(pool)
    assert Seen(early).text == "slow answer" and resting(pool) == [True, False]


def test_it_never_switches_after_the_first_chunk_but_rests_who_cuts_twice_running():
    half = ["half", cut()]
    pool = Pool([model("a", half, "a", half, half), model("b", "b")])
    seen = [Seen(pool.stream("hi")) for _ in range(5)]
    assert [each.text for each in seen] == ["half", "a", "half", "half", "b"]
    assert seen[0].interrupted and seen[0].error.partial.provider == "a"


def test_quota_that_ends_in_mid_answer_rests_the_member_at_once():
    pool = Pool([model("a", ["half", fail(402)]), model("b", "b")])
    assert isinstance(Seen(pool.stream("hi")).error, reasonix.RateLimitError)
    assert served(pool) == ["b"]


def test_an_agents_replay_reaches_the_next_member():
    pool = Pool([model("a", ["half", cut()]), model("b", "whole")])
    result = Agent(pool, replay=Retry(delay=0)).run("hi")
    assert result.text == "whole" and list(result.usage_by_model) == ["a", "b"]


def test_balance_asks_the_least_busy_and_takes_turns_among_equals():
    pool = Pool([model(name, name) for name in "abc"], balance=True)
    assert served(pool, 4) == list("abca")
    held = pool.stream("hi")
    assert served(pool, 4) == list("caca")
    held.close()
    assert served(pool) == ["b"]


@pytest.mark.parametrize("hedge", [None, 60])
def test_a_dropped_stream_closes_without_a_collection_and_is_charged(serve, hedge):
    server = serve(["half", hang()])
    pool = Pool([model("a", refuse(503)), server.connect()], hedge=hedge)
    gc.disable()
    try:
        with reasonix.scope() as bill:
            pool.stream("hi")
        assert server.disconnected.wait(PATIENCE)
    finally:
        gc.enable()
    assert bill.usage_by_model["openai/scripted"].estimated
    assert [state.in_flight for state in member_states(pool)] == [0, 0]


@pytest.mark.parametrize("inner", ["pool", "cache"])
def test_a_cancel_says_what_it_cost_inside_a_pool_or_a_cache(serve, tmp_path, inner):
    served_by, cancel = serve(["half", hang()]).connect(), threading.Event()
    member = Pool([served_by]) if inner == "pool" else reasonix.Cached(served_by, tmp_path / "c")
    with reasonix.scope() as bill:
        stream = Pool([member]).stream("hi", cancel=cancel)
    cancel.set()
    assert Seen(stream).error.usage == bill.usage == Usage(5, 1)


@pytest.mark.parametrize("read", [0, 1])
def test_a_cancel_after_the_first_chunk_says_what_it_cost(serve, read):
    server, cancel = serve(["half", hang()]), threading.Event()
    with reasonix.scope() as bill:
        stream = Pool([model("a", cut()), server.connect()]).stream("hi", cancel=cancel)
    shown = [next(stream).text for _ in range(read)]
    cancel.set()
    error = Seen(stream).error
    assert isinstance(error, reasonix.CancelledError) and error.partial.text == "".join(shown)
    assert error.usage == bill.usage and len(bill.usage_by_model) == 2
    assert server.disconnected.wait(PATIENCE)


def test_usage_names_the_member_and_the_reply_has_what_the_others_cost():
    pool = Pool([model("a", cut(), price=DOLLAR), model("b", "b", price=DOLLAR)], name="fast")
    with reasonix.scope() as bill:
        reply = pool.complete("hi")
    assert bill.usage_by_model == {"a": Usage(5), "b": Usage(10, 5)}
    assert (reply.provider, reply.usage.cost, reply.usage.estimated) == ("b", 20, True)
    alone = pool.complete("hi").usage
    assert (pool.name, alone.cost, alone.estimated) == ("fast", 15, False)


def test_a_cap_that_a_cut_member_reached_stops_the_next():
    pool = Pool([model("a", cut(), price=DOLLAR), model("b", "b", price=DOLLAR)])
    with reasonix.scope(max_cost=5):
        error = Seen(lambda: pool.stream("hi")).error
    assert isinstance(error, reasonix.CostLimitError) and error.usage.cost == 5
    assert asked(*pool.members) == [1, 0]


@pytest.mark.parametrize("wrap", [lambda p: p, lambda p: Pool([p], name="inner")])
def test_a_history_with_signatures_prefers_their_vendor(serve, wrap):
    first, second = serve("first"), serve([think("hm"), call("look")], "second", refuse(503))
    signed = second.connect("anthropic").complete("hi").message
    history = [Message("user", "hi"), signed, Message.tool_result(signed.tool_calls[0], "seen")]
    pool = Pool([first.connect(), wrap(second.connect("anthropic"))])
    assert served(pool) + served(pool, 2, history) == ["first", "second", "first"]


def test_whose_signatures_a_wrapper_takes_is_learnt_from_its_answers(serve):
    class Wrapper(reasonix.Provider):
        def open(self, request, cancel):
            return inner.stream(request, cancel=cancel)

    inner = serve([think("hm"), "signed"]).connect("anthropic")
    pool = Pool([model("a", refuse(503), "a"), Wrapper()], cooldown=0)
    history = [Message("user", "hi"), pool.complete("hi").message, Message("user", "more")]
    assert served(pool, 1, history) + served(pool) == ["signed", "a"]


def test_what_one_member_cannot_do_another_does_and_nobody_rests():
    unable = Raises(ConfigError("no audio"))
    pool = Pool([unable, model("b", "b")])
    assert served(pool) == ["b"] and resting(pool) == [False, False]
    with pytest.raises(ConfigError, match="no audio"):
        Pool([unable, Raises(ConfigError("other"))]).stream("hi")
    assert Seen(lambda: Pool([model("a", refuse(503)), unable]).stream("hi")).error.status == 503


def test_the_last_that_is_able_retries(serve):
    able, unable = serve(refuse(503), "able"), serve("unable")
    pool = Pool([able.connect(), unable.connect("anthropic")])
    assert pool.complete([Message("user", "hi", name="Ann")]).text == "able"


def test_a_foreign_exception_passes_and_leaves_nobody_busy():
    pool = Pool([Raises(KeyError("bug")), model("b", "b")])
    with pytest.raises(KeyError):
        pool.stream("hi")
    assert member_states(pool)[0].in_flight == 0


def test_in_nested_pools_only_the_very_last_retries(serve):
    servers = [serve(refuse(503)) for _ in range(4)]
    a, b, c, d = (server.connect() for server in servers)
    pool = Pool([Pool([a, b]), Pool([c, d])])
    assert Seen(lambda: pool.stream("hi")).error.status == 503
    assert asked(*servers) == [1, 1, 1, 4] and resting(pool) == [True] * 4
    assert member_states(a) == []


def test_embeddings_move_only_to_the_same_model(serve):
    down, other, same = serve(refuse(503)), serve(), serve()
    members = [down.connect("openai/small"), other.connect("openai/large")]
    with pytest.raises(reasonix.APIError):
        Pool(members).embed("text")
    assert asked(down, other) == [4, 0]
    pool = Pool([*members, same.connect("openai/small")])
    with reasonix.scope() as bill:
        made = [pool.embed(["a", "b"]) for _ in range(2)]
    assert len(made[0].vectors) == 2 and asked(down, other, same) == [5, 0, 2]
    assert bill.usage_by_model == {"openai/small": made[0].usage + made[1].usage}


def test_the_next_member_embeds_only_the_texts_that_are_not_paid_for(serve):
    texts = [f"row {number}" for number in range(20)]

    class GetsHalfway(reasonix.Wrapper):
        def _embed(self, texts, dimensions, purpose, context):
            error = reasonix.APIError("overloaded", status=503)
            add_paid_vectors(error, zip(texts, self.provider.embed(texts[:10]).vectors))
            raise error

    servers = serve(), serve(refuse(503)), serve()
    first, second, third = (server.connect() for server in servers)
    first = GetsHalfway(first)
    made = Pool([first, third]).embed(texts)
    assert [request.json["input"] for request in servers[2].requests] == [texts[10:]]
    assert made.vectors == third.embed(texts).vectors
    with pytest.raises(reasonix.APIError) as caught:
        Pool([first, second]).embed(texts)
    assert list(paid_vectors(caught.value)) == texts[:10]


def test_counting_moves_on_and_rests_nobody(serve):
    down, up = serve(refuse(429)), serve()
    pool = Pool([down.connect("anthropic"), up.connect("anthropic")])
    assert pool.count_tokens("one two") == pool.members[1].count_tokens("one two")
    assert asked(down, up) == [1, 2] and resting(pool) == [False, False]


def test_models_are_those_of_every_member_that_answers():
    extra, dead = model("b"), Raises(reasonix.ConnectError("dead"))
    extra.models = lambda: ["other", "scripted"]
    assert Pool([model("a"), dead, extra]).models() == ["scripted", "other"]
    with pytest.raises(reasonix.ConnectError):
        Pool([dead]).models()


def test_close_reaches_every_member_though_one_fails():
    closed, members = [], [model("a"), model("b"), model("c")]
    members[0].close = members[2].close = lambda: closed.append(1)
    members[1].close = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        Pool(members).close()
    assert closed == [1, 1]


def test_the_price_is_the_dearest_and_the_window_the_smallest():
    cheap, dear, unknown = model("a", price=Price(1, 2)), model("b", price=Price(3, 9)), model("c")
    cheap.context_window, dear.context_window = 8000, 200_000
    assert (Pool([cheap, dear]).price, Pool([cheap, unknown]).price) == (Price(3, 9), None)
    assert Pool([dear, unknown, cheap]).context_window == 8000
    assert Pool([unknown]).context_window is None
    dear.input_limit = 150_000
    assert (Pool([dear, unknown]).input_limit, Pool([dear, cheap]).input_limit) == (150_000, None)


def test_a_member_that_cannot_be_asked_its_window_stops_no_run():
    dead, up = Raises(reasonix.ConnectError("dead")), model("b", "b")
    up._learn = lambda cancel: setattr(up, "context_window", 8000)
    pool = Pool([dead, up])
    pool._learn(threading.Event())
    assert pool.context_window == 8000
    served(pool)
    dead.error = reasonix.CancelledError()
    pool._learn(threading.Event())  # It is at rest now, and so is not asked.
    with pytest.raises(reasonix.CancelledError):
        Pool([dead])._learn(threading.Event())


def test_a_pickled_pool_keeps_its_settings_and_forgets_who_rests(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", serve(refuse(503), "first").url)
    monkeypatch.setenv("DEEPSEEK_BASE_URL", serve("second").url)
    for vendor in "OPENAI", "DEEPSEEK":
        monkeypatch.setenv(f"{vendor}_API_KEY", "secret-key")
    members = map(reasonix.connect, ["openai/m", "deepseek/m"])
    with Pool(members, hedge=60, name="fast") as pool:
        assert served(pool) == ["second"]
        data = pickle.dumps(pool)
    with pickle.loads(data) as copy:
        assert (repr(copy), served(copy)) == ("<Pool fast>", ["first"])
    assert b"secret-key" not in data


@pytest.mark.parametrize(
    "members, options",
    [
        ([], {}),
        ("openai/m", {}),
        (model("a"), {}),
        ([model("a"), None], {}),
        *(([model("a")], {name: -1}) for name in ("balance", "cooldown", "hedge", "name")),
        ([model("a")], {"hedge": True}),
    ],
)
def test_bad_arguments_are_named(members, options):
    with pytest.raises(ConfigError, match=next(iter(options), "list of")):
        Pool(members, **options)


def test_a_member_that_has_spoken_may_retry_to_rejoin_its_stream(serve):
    class Rejoins(reasonix.Provider):
        def open(self, request, cancel):
            yield reasonix.Text("half, ")
            yield from rest.stream(request, cancel=cancel)

    rest = serve(refuse(503), "whole").connect()
    assert Seen(Pool([Rejoins(), model("b", "b")]).stream("hi")).text == "half, whole"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_is_not_held_by_its_parents_streams():
    pool = Pool([model("a", "a"), model("b", "b")], balance=True)
    held = pool.stream("hi")
    if (pid := os.fork()) == 0:
        try:
            held.close()
            os._exit(served(pool, 3) != list("aba"))
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0 and served(pool, 2) == ["b", "b"]
