"""Providers that call other providers: what is forwarded, and who is charged."""

import pickle
import threading
from decimal import Decimal

import attrs
import pytest

import reasonix
from reasonix import Agent, Done, Message, Price, Reply, Text, Usage, Wrapper
from reasonix.broker import Broker
from reasonix.providers.provider import addresses_of
from reasonix.testing import ScriptedProvider, call, cut, hang, refuse

from .observe import PATIENCE, Seen

PRICE = Price(1_000_000, 0)
TURN = Usage(10, 5)


def model(*replies):
    provider = ScriptedProvider(*replies)
    provider.price, provider.context_window = PRICE, 5000
    return provider


class Own(reasonix.Provider):
    """A user's provider, whose `open` is `script(inner, request, cancel)`."""

    price = Price(2_000_000, 0)

    def __init__(self, inner, script):
        self.inner, self.script = inner, script

    def open(self, request, cancel):
        return self.script(self.inner, request, cancel)


def answer(usage):
    return [Text("mine"), Done(Reply(Message("assistant", "mine"), "stop", usage))]


def forwards(inner, request, cancel):
    return inner.stream(request, cancel=cancel)


def relays(inner, request, cancel):
    for chunk in inner.stream(request, cancel=cancel):  # noqa: UP028  (It throws nothing on.)
        yield chunk


def asks_twice(inner, request, cancel):
    inner.complete(request, cancel=cancel)
    return inner.stream(request, cancel=cancel)


def rewrites(inner, request, cancel):
    return answer(inner.complete(request, cancel=cancel).usage)


def rewrites_without_usage(inner, request, cancel):
    inner.complete(request, cancel=cancel)
    return answer(None)


def sums(inner, request, cancel):
    first, second = (inner.complete(request, cancel=cancel).usage for _ in range(2))
    return answer(first + second)


def checks_and_answers(inner, request, cancel):
    inner.complete(request, cancel=cancel)
    return answer(Usage(7, 3))


def keeps_cancel_back(inner, request, cancel):
    return inner.stream(request)


@pytest.mark.parametrize(
    ("script", "charges", "cost"),
    [
        (forwards, {"scripted": TURN}, 10),
        (asks_twice, {"scripted": TURN + TURN}, 20),
        (rewrites, {"scripted": TURN}, 10),
        (rewrites_without_usage, {"scripted": TURN}, 10),
        (sums, {"scripted": TURN + TURN}, 20),
        (checks_and_answers, {"scripted": TURN, "Own": Usage(7, 3)}, 24),
        (keeps_cancel_back, {"Own": TURN}, 10),
    ],
)
def test_each_call_is_charged_once_under_the_name_that_made_it(script, charges, cost):
    result = Agent(Wrapper(Own(model("ok"), script))).run("hi")
    assert (result.usage_by_model, result.usage.cost) == (charges, cost)


@pytest.mark.parametrize("script", [forwards, relays])
@pytest.mark.parametrize("end", ["cut", "close", "cancel"])
def test_a_turn_that_ends_early_is_charged_once(script, end):
    cancel = threading.Event()
    inner = model(["half", cut() if end == "cut" else "more", hang()])
    with reasonix.scope() as bill:
        stream = Wrapper(Own(inner, script)).stream("hi", cancel=cancel)
    next(stream)
    if end == "close":
        stream.close()
    else:
        if end == "cancel":
            cancel.set()
        assert Seen(stream).error.usage == bill.usage
    assert list(bill.usage_by_model) == ["scripted"] and bill.usage.cost == 5


def test_a_wrappers_canned_answer_is_free():
    class Blocks(Wrapper):
        def open(self, request, cancel):
            return answer(None)

    assert Agent(Blocks(model())).run("hi").usage_by_model == {}


def test_a_cost_that_is_unknown_inside_is_not_made_up_outside():
    reply = Own(ScriptedProvider("ok"), forwards).complete("hi")
    assert (reply.usage, reply.usage.cost, reply.provider) == (TURN, None, "scripted")


def test_a_wrapper_forwards_everything(monkeypatch):
    inner, closed = model("ok"), []
    monkeypatch.setattr(inner, "close", lambda: closed.append(True))
    with Wrapper(inner) as wrapper:
        assert (wrapper.name, wrapper.price, wrapper.context_window) == ("scripted", PRICE, 5000)
        assert (wrapper.provider, wrapper.complete("hi").text) == (inner, "ok")
        assert wrapper.models() == inner.models()
        assert wrapper.count_tokens("hi") == inner.count_tokens("hi")
        with reasonix.scope() as bill:
            made = wrapper.embed(["a", "b"])
    assert made == inner.embed(["a", "b"]) and closed == [True]
    assert bill.usage_by_model == {"scripted": made.usage}
    assert bill.usage.cost == made.usage.cost == Decimal(made.usage.input_tokens)


def test_a_subclass_overrides_what_it_needs(server):
    class Shouts(Wrapper):
        context_window = 10

        def open(self, request, cancel):
            return super().open(attrs.evolve(request, temperature=1), cancel)

    inner = model("ok")
    wrapper = Shouts(inner)
    wrapper.name, wrapper.price = "loud", None
    wrapper.complete("hi")
    assert (wrapper.name, wrapper.price, wrapper.context_window) == ("loud", None, 10)
    assert (inner.name, inner.price, inner.requests[0].temperature) == ("scripted", PRICE, 1)
    assert pickle.loads(pickle.dumps(Wrapper(server.connect("openai/m")))).name == "openai/m"
    with pytest.raises(reasonix.ConfigError, match="Shouts takes a provider"):
        Shouts("openai/m")


@pytest.mark.parametrize(
    ("name", "base_url", "address"),
    [
        ("openai/m", None, None),
        ("openai/m", "https://api.openai.com/v1", None),
        ("openai/m", "https://GW.test:443/v1/", "https://gw.test/v1"),
        ("openai/m", "https://gw.test/v1?team=a&key=secret", "https://gw.test/v1?team=a"),
        ("ollama/m", "http://localhost:9/v1", "http://localhost:9/v1"),
        ("azure/m", "https://a.openai.azure.com", "https://a.openai.azure.com/openai/v1"),
    ],
)
def test_an_address_has_one_spelling_and_no_secret(name, base_url, address):
    provider = reasonix.connect(name, base_url=base_url, api_key="k")
    assert addresses_of(provider) == addresses_of(Own(Wrapper(provider), forwards)) == {address}


def test_a_pool_has_the_addresses_of_its_members(server):
    pool = reasonix.Pool([server.connect(), reasonix.connect("openai/m", api_key="k")])
    assert addresses_of(pool) == {server.url, None}


def test_behind_a_broker_an_inner_call_does_not_hold_back_the_stream(server):
    server.play(call("route"), ["So far", hang()])
    with Broker({"m": Own(server.connect(), asks_twice)}, token="t" * 16) as broker:
        limit = reasonix.Timeouts(total=PATIENCE)
        remote = reasonix.connect("broker/m", base_url=broker.url, api_key="t" * 16, timeouts=limit)
        stream = remote.stream("hi")
        assert next(stream) == Text("So far")
        stream.close()


def test_an_input_limit_is_the_catalogs_unless_a_window_is_given():
    assert Wrapper(reasonix.connect("openai/gpt-5", api_key="k")).input_limit == 272_000
    assert reasonix.connect("openai/gpt-5", api_key="k", context_window=999).input_limit is None


def test_a_broker_goes_through_a_stream_method_that_is_overridden():
    class Redirects(Wrapper):
        def stream(self, request, **options):
            return model("redirected").stream(request, **options)

    with Broker({"m": Redirects(model("plain"))}, token="t" * 16) as broker:
        remote = reasonix.connect("broker/m", base_url=broker.url, api_key="t" * 16)
        assert remote.complete("hi").text == "redirected"


def test_a_cancel_that_comes_with_the_last_chunk_keeps_the_turns_usage():
    def stops_at_the_end(inner, request, cancel):
        text, done = answer(TURN)
        yield text
        stop.set()
        yield done

    stop = threading.Event()
    error = Seen(Own(None, stops_at_the_end).stream("hi", cancel=stop)).error
    assert isinstance(error, reasonix.CancelledError)
    assert (error.usage, error.usage.cost) == (TURN, 20)


def test_the_usage_of_a_failure_before_any_stream_is_priced():
    def refuses(inner, request, cancel):
        raise reasonix.APIError("no", status=400, usage=TURN)

    assert Seen(lambda: Own(None, refuses).stream("hi")).error.usage.cost == 20


def test_no_texts_need_no_request(server):
    assert server.connect().embed([]).vectors == [] and not server.requests


@pytest.mark.parametrize("base", [reasonix.Pool, reasonix.Cached])
def test_a_broker_goes_through_the_open_method_of_a_subclass(base, tmp_path):
    class Cold(base):
        def open(self, request, cancel):
            return super().open(attrs.evolve(request, temperature=0), cancel)

    inner = model("ok")
    cold = Cold([inner]) if base is reasonix.Pool else Cold(inner, tmp_path / "cache")
    with Broker({"m": cold}, token="t" * 16) as broker:
        remote = reasonix.connect("broker/m", base_url=broker.url, api_key="t" * 16)
        assert remote.complete("hi").text == "ok" and inner.requests[0].temperature == 0


def test_a_name_that_is_only_the_classs_is_pickled_as_text():
    assert pickle.loads(pickle.dumps(Own.name)) == "Own"
    assert b"reasonix" not in pickle.dumps(Own.name)


def test_a_members_failure_to_count_comes_through_a_broker(server):
    server.play(refuse(400, "no such model"))
    with Broker({"m": server.connect("anthropic")}, token="t" * 16) as broker:
        remote = reasonix.connect("broker/m", base_url=broker.url, api_key="t" * 16)
        with pytest.raises(reasonix.APIError, match="no such model"):
            remote.count_tokens("hi")


def test_a_brokers_stream_needs_no_idle_timeout():
    with Broker({"m": model("ok")}, token="t" * 16) as broker:
        options = {"api_key": "t" * 16, "timeouts": reasonix.Timeouts(idle=None)}
        remote = reasonix.connect("broker/m", base_url=broker.url, **options)
        assert remote.complete("hi").text == "ok"
