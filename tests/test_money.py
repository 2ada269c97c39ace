"""Prices, the cost on every Usage, and estimates."""

import decimal
import pickle
import threading
from decimal import Decimal
from pathlib import Path

import pytest

import reasonix
from reasonix import Price, Usage
from reasonix.testing import ScriptedProvider, call, cut, fail, finish, hang, raw, refuse

from .observe import PNG, VENDORS, Seen
from .sockets import delta
from .wires.replay import sse
from .wires.test_outcomes import claude_usage

PRICE = Price(1, 10, cached=0.1)
WORDS = "word " * 400


@pytest.mark.parametrize(
    "wrong", [-1, "-0.1", float("nan"), float("inf"), "cheap", None, True, 1e99]
)
def test_a_wrong_price_is_refused(wrong):
    with pytest.raises(reasonix.ConfigError, match="US dollars"):
        Price(wrong, 1)


def test_a_price_is_what_was_typed():
    assert Price(0.1, "0.30") == Price(Decimal("0.1"), Decimal("0.3"))
    assert reasonix.loads(reasonix.dumps(PRICE)) == pickle.loads(pickle.dumps(PRICE)) == PRICE


def charged(usage, price):
    provider = ScriptedProvider(["ok", finish(usage=usage)])
    provider.price = price
    return provider.complete("hi").usage


def test_cache_rates_default_to_the_input_rate():
    usage = Usage(1000, 100, cached_tokens=400, cache_write_tokens=100)
    assert charged(usage, Price(1, 10)).cost == Decimal("0.002")
    assert charged(usage, Price(1, 10, cached=0, cache_write=2)).cost == Decimal("0.0017")


def test_cost_is_exact_whatever_the_applications_precision():
    with decimal.localcontext(decimal.Context(prec=2)):
        one = charged(Usage(123_457), Price("1.11", 0))
        assert (one + one).cost == Decimal("0.27407454")


def test_an_unknown_cost_makes_a_sum_unknown_and_nothing_adds_nothing():
    known, unknown = Usage(1, cost=Decimal(2)), Usage(1, estimated=True)
    assert (known + known).cost == 4 and (Usage() + known + Usage()).cost == 2
    assert (known + unknown).cost is None and (unknown + known).estimated
    assert (Usage() + Usage()).cost is None and (Usage(cost=Decimal(0)) + Usage()).cost == 0


def test_dumps_keeps_the_cost_of_usage_that_has_no_tokens():
    result = reasonix.Result("", None, usage=Usage(cost=Decimal("0.5"), estimated=True))
    usage = reasonix.loads(reasonix.dumps(result)).usage
    assert (usage.cost, usage.estimated) == (Decimal("0.5"), True)


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_whole_turn_is_priced_exactly(server, vendor):
    server.play(["hi", finish(usage=Usage(1000, 100, cached_tokens=400))])
    reply = server.connect(vendor, price=PRICE).complete("hi")
    assert (reply.usage.cost, reply.usage.estimated) == (Decimal("0.00164"), False)
    assert reply.provider == f"{vendor}/scripted"


def test_a_catalog_price_is_only_for_the_vendors_own_service(server):
    ref = "anthropic/claude-haiku-4-5"
    assert reasonix.connect(ref, api_key="unused").price.input == 1
    assert reasonix.connect(ref, base_url=server.url).price is None


def test_a_subclass_is_priced_by_its_attribute():
    provider = ScriptedProvider("hi")
    provider.price = PRICE
    assert provider.complete("hi").usage.cost == Decimal("0.00006")


@pytest.mark.parametrize("end", [cut(), fail(503), fail(400, "bad")])
def test_a_turn_that_broke_off_is_estimated(server, end):
    server.play([WORDS, call("f", "x" * 400), end])
    usage = Seen(server.connect(price=PRICE).stream("x" * 400)).error.usage
    assert (usage, usage.estimated, usage.cost) == (Usage(104, 600), True, Decimal("0.006104"))


def test_a_cancelled_turn_keeps_the_counts_that_were_reported(server):
    start = b'data: {"type":"message_start","message":{"usage":{"input_tokens":77}}}\n\n'
    text = (
        b'data: {"type":"content_block_delta","delta":{"type":"text_delta","text":"12345678"}}\n\n'
    )
    server.play([raw(start + text), hang()])
    stop = threading.Event()
    stream = server.connect("anthropic").stream("hi", cancel=stop)
    next(stream)
    stop.set()
    usage = Seen(stream).error.usage
    assert (usage, usage.estimated, usage.cost) == (Usage(77, 2), True, None)


@pytest.mark.parametrize("reply", [refuse(400), refuse(503), fail(429), fail(400, "bad")])
def test_a_refusal_costs_nothing(server, reply):
    server.play(reply)
    assert Seen(lambda: server.connect(price=PRICE).stream("hi")).error.usage is None


def test_unreported_usage_stays_none_on_the_reply_and_is_estimated_in_a_run(server):
    server.play([raw(delta("stop", content=WORDS)), cut()])
    model = server.connect(price=PRICE)
    assert model.complete("hi").usage is None
    usage = reasonix.Agent(model).run("hi").usage
    assert (usage, usage.estimated, usage.cost) == (Usage(5, 500), True, Decimal("0.005005"))


def test_an_estimate_counts_all_that_is_sent():
    count = ScriptedProvider().count_tokens
    plain = count("hi")
    assert count("語" * 100) - plain == 99
    assert count([reasonix.Message("user", ["hi", reasonix.Image(PNG)])]) == plain + 1500
    assert count([reasonix.Message("user", ["hi", reasonix.File(b"x" * 400)])]) == plain + 100
    assert count("hi", tools=[reasonix.Tool("f", "x" * 400)]) > plain + 100
    assert count("\ud800") == plain


def test_counting_obeys_a_cancel():
    stop = threading.Event()
    stop.set()
    with pytest.raises(reasonix.CancelledError):
        ScriptedProvider().count_tokens("hi", cancel=stop)


FORMATS = Path(__file__).parent / "formats"


@pytest.mark.parametrize("name", ["values-3.json", "values-3.pickle"])
def test_stored_values_of_version_3_keep_their_fees_and_ids(server, name):
    load = pickle.loads if name.endswith("pickle") else reasonix.loads
    price, reply, start = load((FORMATS / name).read_bytes())
    assert price == Price(1, 5, cached=0.1, cache_write=1.25, search=10)
    event = claude_usage(
        input_tokens=10**6, output_tokens=0, server_tool_use={"web_search_requests": 100}
    )
    server.play([raw(sse(event)), cut()])
    assert server.connect("anthropic", price=price).complete("hi").usage.cost == 2
    assert (reply.usage.cost, reply.usage.partial_cost) == (None, Decimal("0.5"))
    assert (reply.response_id, reply.stop_sequence, reply.context_tokens) == ("msg_1", "END", 0)
    assert start == reasonix.ToolCallStart("a", "screenshot", toolset="computer")
