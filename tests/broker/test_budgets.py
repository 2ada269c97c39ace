"""Budgets, on SQLite and on a real Redis, with two replicas."""

import concurrent.futures
import contextlib
import http.client
import json
import shutil
import socket
import sqlite3
import threading
from decimal import Decimal
from pathlib import Path

import pytest
import redis

import reasonix
from reasonix.broker import tokens
from reasonix.broker.stores import Admission, Charge, Cost, Lease, open_store
from reasonix.broker.tokens import mint, today
from reasonix.testing import finish, pause, refuse

from ..observe import PATIENCE, Seen, eventually, set_after
from .conftest import add_token, change, charges, costs, remote

FORMATS = Path(__file__).parents[1] / "formats"
#: A tenth of a cent for each token.
PRICE = reasonix.Price(1000, 1000)


@pytest.fixture
def replicas(server, store, start, where):
    def make(price=PRICE, **scope):
        secret, token = mint("ci", **scope)
        store.add(token)
        return [remote(start(server.connect(price=price), store=where), secret) for _ in range(2)]

    return make


def code_of(provider, **settings):
    error = Seen(lambda: provider.stream("hi", **settings)).error
    return error and error.code


def test_dollars_are_spent_across_replicas_until_the_limit_is_raised(server, replicas, store):
    one, two = replicas(spend="0.03", per="month")
    server.play("hello")
    assert [code_of(provider) for provider in (one, two, one)] == [None, None, "insufficient_quota"]
    assert "$0.03 a month" in str(Seen(lambda: two.stream("hi")).error)
    assert costs(store) == {(today(), "ci", "m"): Cost(Decimal("0.03"), 2)}
    assert change(store, "ci", spend=Decimal("0.04")) and not change(store, "nobody")
    assert code_of(one) is None and store.spending(store.tokens()[0]) == Decimal("0.045")


@pytest.mark.parametrize("scope", [{"spend": "0.3"}, {"budget": 300}], ids=["dollars", "tokens"])
@pytest.mark.parametrize("max_tokens, admitted", [(100, 3), (None, 1)])
def test_fifty_at_once_overshoot_by_less_than_one_request(
    server, replicas, store, scope, max_tokens, admitted
):
    providers, go = replicas(**scope), threading.Event()
    server.play(["a", pause(go), finish(usage=reasonix.Usage(5, 100))])

    def begin(number):
        with contextlib.suppress(reasonix.RateLimitError):
            return providers[number % 2].stream("hi", max_tokens=max_tokens)

    with concurrent.futures.ThreadPoolExecutor(50) as pool:
        streams = list(filter(None, pool.map(begin, range(50))))
    assert len(streams) == admitted and code_of(providers[0]) == "broker_budget_reserved"
    go.set()
    assert all(Seen(stream).reply for stream in streams)
    assert store.tokens()[0].spent == 105 * admitted < 300 + 105
    assert code_of(providers[1]) == ("insufficient_quota" if admitted == 3 else None)


@pytest.mark.parametrize(
    "config", [{"maxOutputTokens": 500}, {"maxOutputTokens": None}, {"candidateCount": 8}, None]
)
def test_a_share_is_that_of_the_output_that_extra_allows(server, replicas, config):
    one, two = replicas(budget=300)
    server.play(["a", pause(PATIENCE)])
    first = one.stream("hi", max_tokens=50, extra={"generationConfig": config})
    with contextlib.closing(first), pytest.raises(reasonix.RateLimitError, match="reserved"):
        two.stream("hi")


def test_a_modest_budget_lets_a_batchs_workers_run_at_once(server, replicas):
    one, _ = replicas(budget=30_000)
    server.play(["a", pause(PATIENCE)])
    with contextlib.ExitStack() as streams:
        for _ in range(8):
            streams.enter_context(contextlib.closing(one.stream("hi")))
        assert code_of(one) == "broker_budget_reserved"


@pytest.mark.parametrize("per, left", [("day", [0, 1, 1]), ("month", [0, 0, 1]), (None, [0, 0, 0])])
def test_a_period_starts_afresh(store, monkeypatch, per, left):
    token = mint("ci", spend=1, per=per)[1]
    store.add(token)
    store.settle(Lease("a", token), Charge("2030-01-30", "ci", "m", 1, 1, 1), Cost(Decimal(1), 1))
    for day, has_some in zip(["2030-01-30", "2030-01-31", "2030-02-01"], left):
        monkeypatch.setattr(tokens, "today", lambda day=day: day)
        assert store.admit(Lease(day, token)) == (Admission() if has_some else Admission("spend"))


def test_a_budget_in_dollars_needs_a_price(server, replicas):
    with pytest.raises(reasonix.ConfigError, match=r"^this broker token .* has no price"):
        replicas(price=None, spend=5)[0].stream("hi")
    assert server.requests == []


def test_embeddings_are_charged_and_counting_takes_no_slot(server, replicas, store):
    one, _ = replicas(spend=5, streams=1)
    made = one.embed(["a", "b"])
    assert store.spending(store.tokens()[0]) == made.usage.cost > 0
    server.play(["a", pause(PATIENCE)])
    with contextlib.closing(one.stream("hi")):
        assert one.count_tokens("hi") > 0 and charges(store)[0].requests == 1


@pytest.mark.parametrize("reply", [refuse(400), refuse(429, headers={"Retry-After": "30"})])
def test_a_refusal_and_a_client_that_leaves_during_a_back_off_cost_nothing(
    server, start, store, where, reply
):
    waiting = threading.Event()
    retry = reasonix.Retry(notify=lambda *_: waiting.set())
    server.play(reply)
    provider = remote(start(server.connect(price=PRICE, retry=retry), store=where))
    assert Seen(lambda: provider.stream("x" * 4000, cancel=set_after(waiting))).error
    waiting.set()
    assert eventually(lambda: charges(store)) == [Charge(today(), "(master)", "m", 1, 0, 0)]
    assert list(costs(store).values()) == [Cost(Decimal(0), 1)]


def stored(version, where):
    """Put a store that an earlier release wrote at `where`."""
    if isinstance(where, Path):
        shutil.copy(FORMATS / f"broker-{version}.sqlite", where)
        return
    with contextlib.closing(redis.Redis.from_url(where)) as client:
        for key, value in json.loads(
            (FORMATS / f"broker-{version}.redis.json").read_text()
        ).items():
            if isinstance(value, dict):
                client.hset(key, mapping=value)
            elif isinstance(value, list):
                (client.rpush if "failures:" in key else client.sadd)(key, *value)
            else:
                client.set(key, value)


def test_a_store_of_version_1_keeps_all_and_takes_a_budget_in_dollars(server, start, where):
    stored(1, where)
    server.play("hello")
    provider = remote(start(server.connect(price=PRICE), store=where), "rx-fixture-0123456789")
    with contextlib.closing(open_store(where)) as store:
        assert charges(store) == [("2026-12-25", "ci", "m", 1, 10, 5)] and costs(store) == {}
        assert change(store, "ci", spend=Decimal("0.01"))
        assert [code_of(provider) for _ in range(2)] == [None, "insufficient_quota"]
        assert [(t.spent, t.streams) for t in store.tokens() if t.name == "ci"] == [(30, 4)]


def test_a_store_of_version_2_opens(where):
    stored(2, where)
    with contextlib.closing(open_store(where)) as store:
        (token,) = store.tokens()
        assert (token.spend, token.per, token.metrics) == (Decimal("50.25"), "ever", True)
        assert costs(store) == {("2026-12-25", "ci", "m"): Cost(Decimal("0.0000375"), 1)}
        assert store.spending(token) == Decimal("0.0000375")


def test_fields_of_a_later_release_are_skipped_and_kept(store, where):
    token = mint("ci")[1]
    store.add(token)
    assert change(store, "ci", unknown={"novel": 1}) and change(store, "ci", streams=2)
    store.settle(Lease("a", token), Charge("2030-01-01", "ci", "m", 1, 2, 3), Cost())
    if isinstance(where, Path):
        with contextlib.closing(sqlite3.connect(where)) as db:
            db.execute("ALTER TABLE usage ADD COLUMN novel")
            (scope,) = db.execute("SELECT scope FROM tokens").fetchone()
    else:
        with contextlib.closing(redis.Redis.from_url(where)) as client:
            client.hset("reasonix:usage", json.dumps(["day", "ci", "m", "novel"]), "?")
            scope = client.hget("reasonix:tokens", token.digest)
    assert json.loads(scope)["novel"] == 1 and store.find(token.digest).streams == 2
    assert charges(store) == [("2030-01-01", "ci", "m", 1, 2, 3)]


def test_only_the_requests_that_bring_an_unknown_fee_are_refused(server, start, where):
    secret = add_token(where, "ci", "--spend", 5)
    server.play("hello")

    def client(price):
        model = server.connect("anthropic", price=price)
        return remote(start(model, store=where, allow_extra=["search"]), secret)

    with pytest.raises(reasonix.ConfigError, match="no price for web searches"):
        client(PRICE).complete("hi", search=True)
    assert not server.requests and code_of(client(PRICE)) is None
    assert code_of(client(reasonix.Price(1, 1, search=10)), search=True) is None


def test_the_known_part_of_a_cost_is_charged_and_the_request_counts_as_unpriced(
    start, store, where
):
    secret = add_token(where, "ci", "--spend", "0.25")

    class Partly(reasonix.Provider):
        price = PRICE

        def open(self, request, cancel):
            usage = reasonix.Usage(10, 5, partial_cost=Decimal("0.3"))
            yield reasonix.Done(reasonix.Reply(reasonix.Message("assistant", "a"), "stop", usage))

    provider = remote(start(Partly(), store=where), secret)
    assert [code_of(provider), code_of(provider)] == [None, "insufficient_quota"]
    assert costs(store) == {(today(), "ci", "m"): Cost(Decimal("0.3"), 0)}


def test_a_request_that_is_cancelled_before_the_vendors_head_is_charged_its_input(
    start, store, where
):
    secret, token = mint("ci", spend="50")
    store.add(token)
    with socket.create_server(("127.0.0.1", 0)) as vendor:
        url = f"http://127.0.0.1:{vendor.getsockname()[1]}"
        broker = start(reasonix.connect("vllm/m", base_url=url, price=PRICE), store=where)
        headers, body = {"X-Api-Key": secret}, {"model": "m", "input": "word " * 400 + "END"}
        with contextlib.closing(http.client.HTTPConnection(broker.url[7:])) as client:
            client.request("POST", "/v1/responses", json.dumps(body), headers)
            upstream, got = vendor.accept()[0], b""
            while b"END" not in got:
                got += upstream.recv(65536)
        with upstream:
            (charge,) = eventually(lambda: charges(store))
    assert charge.input_tokens >= 500 and store.spending(token) >= Decimal("0.5")
