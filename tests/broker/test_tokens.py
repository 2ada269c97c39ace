"""Scoped tokens. Every test runs on SQLite and on a real Redis, with two replicas."""

import concurrent.futures
import contextlib
import sqlite3
import threading
import time

import pytest
import redis
import requests

import reasonix
from reasonix.broker.limits import Limits
from reasonix.broker.stores import Admission, Charge, Cost, Lease, StoreDown, open_store
from reasonix.broker.tokens import mint
from reasonix.testing import cut, hang, pause, refuse

from ..observe import Seen, eventually, is_private
from ..sockets import free_port, redis_server
from .conftest import add_token, charges, remote


@pytest.fixture
def replicas(server, store, start, where):
    """Returns a provider on each of two brokers, for a new token with this scope."""

    def make(limits=None, **scope):
        server.play("hello")
        secret, token = mint("ci", **scope)
        assert store.add(token)
        return [remote(start(token=None, store=where, limits=limits), secret) for _ in range(2)]

    return make


def refusal(provider):
    return Seen(lambda: provider.stream("hi")).error


def test_a_revocation_applies_to_the_next_request(replicas, store):
    one, two = replicas()
    assert refusal(one) is None and not store.add(mint("ci")[1])
    assert store.revoke("ci") and not store.revoke("ci")
    assert all("revoked" in str(refusal(provider)) for provider in (one, two))
    assert store.add(mint("ci")[1]) and isinstance(refusal(one), reasonix.AuthError)
    assert sorted(token.revoked for token in store.tokens()) == [False, True]


def test_an_expired_token_is_refused(replicas):
    assert "expired" in str(refusal(replicas(expires=time.time() - 1)[0]))


def test_a_token_sees_and_uses_only_its_models(replicas):
    one, _ = replicas(models=["oth*"])
    assert one.models() == ["other"] and refusal(one).code == "model_not_allowed"


def test_the_rate_holds_across_replicas_and_its_window_moves(replicas, store, where):
    one, two = replicas(per_minute=2)
    assert refusal(one) is refusal(two) is None
    error = refusal(one)
    assert isinstance(error, reasonix.RateLimitError) and 0 < error.retry_after <= 60
    assert error.code == "broker_rate_limit"
    with contextlib.closing(open_store(where, Limits(rate_window=0))) as later:
        assert later.admit(Lease("third", store.tokens()[0])) == Admission()


def test_slots_hold_across_replicas_and_come_back(replicas, server):
    one, two = replicas(streams=1)
    assert [refusal(provider) for provider in (one, two, one)] == [None] * 3
    server.play(["a", hang()], "hello")
    stream = one.stream("hi")
    assert refusal(two).code == "broker_stream_limit"
    stream.close()
    eventually(lambda: refusal(two) is None)


def test_racing_requests_get_exactly_the_limit(store, where):
    token = mint("ci", streams=5)[1]
    store.add(token)
    with (
        contextlib.closing(open_store(where)) as other,
        concurrent.futures.ThreadPoolExecutor(8) as pool,
    ):
        leases = [Lease(str(n), token) for n in range(20)]
        verdicts = list(pool.map(lambda one, lease: one.admit(lease), [store, other] * 10, leases))
    assert verdicts.count(Admission()) == 5


@pytest.mark.parametrize("scope, limit", [({"streams": 1}, "streams"), ({"budget": 9}, "reserved")])
def test_a_lease_lapses_and_a_renewal_restores_it(store, where, scope, limit):
    token = mint("ci", **scope)[1]
    store.add(token)
    alive, other = Lease("alive", token, tokens=9), Lease("other", token, tokens=9)
    with contextlib.closing(open_store(where, Limits(lease=-1))) as lapsing:
        assert lapsing.admit(alive) == lapsing.admit(other) == Admission()
    store.renew({"alive": alive})
    assert store.admit(Lease("third", token)).limit == limit
    store.settle(alive, Charge("2030-01-01", "ci", "m", 1, 0, 0), Cost())
    assert store.admit(Lease("third", token)) == Admission()


def test_a_broker_renews_the_slots_of_its_streams(replicas, server, store, monkeypatch):
    renewed = []
    monkeypatch.setattr(type(store), "renew", lambda self, leases: renewed.extend(leases.values()))
    one, _ = replicas(Limits(lease=0.03), streams=1)
    server.play(["a", hang()])
    with contextlib.closing(one.stream("hi")):
        assert eventually(lambda: renewed)[0].token.name == "ci"


def test_the_budget_is_spent_across_replicas_and_reported(replicas, store):
    one, two = replicas(budget=20)
    assert refusal(one) is refusal(two) is None
    error = refusal(one)
    assert isinstance(error, reasonix.RateLimitError) and error.code == "insufficient_quota"
    today = time.strftime("%Y-%m-%d", time.gmtime())
    assert charges(store) == [Charge(today, "ci", "m", 2, 20, 10)] and store.tokens()[0].spent == 30


@pytest.mark.parametrize(
    "end, tokens", [(cut(), 129), (hang(), 129), (None, 0)], ids=["cut", "cancelled", "refused"]
)
def test_a_stream_that_did_not_end_is_charged_by_estimate(replicas, server, store, end, tokens):
    one, _ = replicas()
    server.play(["x" * 100, end] if end else refuse(400))
    with contextlib.suppress(reasonix.APIError):
        next(one.stream("x" * 200, schema={"title": "x" * 187}))
    eventually(lambda: charges(store))
    assert store.tokens()[0].spent == tokens


def test_the_file_is_private_and_holds_neither_secret_nor_prompt(server, start, tmp_path):
    secret = add_token(tmp_path / "db", "ci")
    server.play("the answer")
    remote(start(store=tmp_path / "db"), secret).complete("the prompt")
    for path in tmp_path.glob("db*"):
        assert is_private(path)
        assert not any(text.encode() in path.read_bytes() for text in (secret, "prompt", "answer"))


def test_a_store_that_is_down_means_503_and_no_charge_is_lost(
    server, start, store, where, monkeypatch
):
    def down(*args):
        raise StoreDown("gone")

    broker = start(store=where, limits=Limits(lease=0.03))
    server.play("hello")
    with monkeypatch.context() as patch:
        patch.setattr(type(store), "settle", down)
        assert refusal(remote(broker)) is None and charges(store) == []
        patch.setattr(type(store), "admit", down)
        assert refusal(remote(broker)).status == 503 and len(server.requests) == 1
    assert eventually(lambda: charges(store))[0].input_tokens == 10


def test_a_broker_outlives_its_redis(server, start, tmp_path):
    port = free_port()
    broker = start(store=f"valkey://127.0.0.1:{port}")
    server.play("hello")
    for _ in range(2):
        assert refusal(remote(broker)).status == 503
        assert requests.get(f"{broker.url}/healthz").status_code == 503
        with redis_server(tmp_path, port):
            eventually(lambda: refusal(remote(broker)) is None)


def test_healthz_fails_while_redis_takes_no_writes(start, tmp_path):
    port = free_port()
    with redis_server(tmp_path, port), redis.Redis("127.0.0.1", port) as admin:
        url = f"{start(store=f'redis://127.0.0.1:{port}').url}/healthz"
        assert requests.get(url).ok
        admin.config_set("min-replicas-to-write", 1)
        eventually(lambda: requests.get(url).status_code == 503)
        admin.config_set("min-replicas-to-write", 0)
        assert requests.get(url).ok


def test_healthz_fails_while_an_sqlite_store_takes_no_writes(start, tmp_path):
    url = f"{start(store=tmp_path / 'db').url}/healthz"
    with contextlib.closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as db:
        db.execute("CREATE TRIGGER t BEFORE INSERT ON slots BEGIN SELECT raise(FAIL, 'full'); END")
        assert requests.get(url).status_code == 503
        db.execute("DROP TRIGGER t")
    assert requests.get(url).ok


def test_a_broken_sqlite_store_means_503(start, tmp_path):
    broker = start(store=tmp_path / "db")
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as store:
        store.execute("DROP TABLE tokens")
    assert refusal(remote(broker, "x" * 20)).status == 503


def test_redis_counts_a_repeated_charge_once_and_knows_its_version(redis_url):
    token, charge = mint("ci")[1], Charge("2030-01-01", "ci", "m", 1, 2, 3)
    store = open_store(redis_url)
    for _ in range(2):
        store.settle(Lease("lease", token), charge, Cost())
    assert charges(store) == [charge]
    redis.Redis.from_url(redis_url).set("reasonix:version", 4)
    with pytest.raises(StoreDown, match="Upgrade"):
        open_store(redis_url).usage()


def test_charges_that_a_closing_broker_cannot_store_are_in_its_log(
    server, start, tmp_path, monkeypatch, caplog
):
    def down(*args):
        raise StoreDown("gone")

    go, broker = threading.Event(), start(store=tmp_path / "db")
    server.play(["a", pause(go), "b"])
    streams = [remote(broker).stream("hi") for _ in range(2)]
    with contextlib.closing(open_store(tmp_path / "db")) as store:
        monkeypatch.setattr(type(store), "settle", down)
    go.set()
    assert [Seen(stream).reply.text for stream in streams] == ["ab", "ab"]
    broker.close()
    lost = [line for line in caplog.messages if line.startswith("a charge is lost")]
    assert len(lost) == 2 and all("input_tokens=10 output_tokens=5" in line for line in lost)


def test_of_two_operators_who_add_one_name_at_once_only_one_succeeds(store, where, monkeypatch):
    first, second, state_of = mint("ci")[1], mint("ci")[1], store._state_of

    def overtaken(name):
        state = state_of(name)
        with contextlib.closing(open_store(where)) as other:
            other.add(first)
        return state

    monkeypatch.setattr(store, "_state_of", overtaken)
    assert not store.add(second)
    assert [token.digest for token in store.tokens()] == [first.digest]
