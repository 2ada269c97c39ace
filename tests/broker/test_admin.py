"""The admin API, end users' budgets and the list of failures, on SQLite and on a real Redis."""

import concurrent.futures
import contextlib
import json
import logging
import sqlite3
import threading
from decimal import Decimal
from pathlib import Path

import hypothesis
import pytest
import redis
import requests
from hypothesis import strategies as st

import reasonix
from reasonix.broker import reports
from reasonix.broker.limits import Limits
from reasonix.broker.manage import FIELDS, TokenManager
from reasonix.broker.stores import Charge, Cost, Lease, StoreDown, open_store
from reasonix.broker.tokens import digest_of, mint, read_token, today
from reasonix.testing import ScriptedProvider, call, cut, finish, pause, refuse

from ..observe import PATIENCE, Seen, eventually
from .conftest import TOKEN, remote
from .test_budgets import PRICE, stored

PROMPT = "my salary is 9000"
HELLO = {"model": "m", "max_tokens": 5, "messages": [{"role": "user", "content": PROMPT}]}


class Gateway:
    """A broker on which one answer costs $0.015."""

    def __init__(self, broker, store):
        self.broker, self.tokens = broker, TokenManager(store, is_command=True)
        self.admin = self.tokens.add("boss", {}, admin=True)

    def send(self, method, path, token, body=None, headers=None):
        headers = {"X-Api-Key": token, **(headers or {})}
        return requests.request(method, self.broker.url + path, json=body, headers=headers)

    def api(self, method, path, **body):
        return self.send(method, f"/admin/{path}", self.admin, body or None)

    def ask(self, token, path="/v1/chat/completions", headers=None, **fields):
        return self.send("POST", path, token, HELLO | fields, headers)

    def failures(self, count):
        return eventually(lambda: len(rows := self.api("GET", "errors").json()) == count and rows)


@pytest.fixture
def gateway(server, start, store, where):
    server.play("hello")
    provider = server.connect(price=PRICE, retry=reasonix.Retry(attempts=1))
    return Gateway(start(provider, Limits(failures=5), store=where, allow_origins="*"), store)


def code(response):
    return response.json().get("error", {}).get("code")


def test_only_an_admin_token_opens_the_api_and_it_opens_nothing_else(gateway, server):
    plain, page = gateway.tokens.add("team", {"metrics": True}), {"Origin": "https://a.test"}
    for route in ("GET tokens", "POST tokens/team/rotate", "OPTIONS usage", "GET status", "GET x"):
        method, path = route.split()
        got = [gateway.send(method, f"/admin/{path}", t, None, page) for t in ("", plain, TOKEN)]
        assert [response.status_code for response in got] == [401, 403, 403]
        assert not any("Access-Control-Allow-Origin" in response.headers for response in got)
    assert gateway.ask(gateway.admin).status_code == 403 and not server.requests
    assert gateway.send("GET", "/v1/models", gateway.admin).status_code == 403
    assert gateway.api("POST", "tokens", name="b", admin=True).status_code == 400
    assert code(gateway.api("POST", "tokens/boss/rotate")) == "command_only"
    assert code(gateway.api("PATCH", "tokens/boss", expires=None)) == "command_only"
    assert gateway.api("DELETE", "tokens/boss").ok and not gateway.api("GET", "tokens").ok


def test_the_page_needs_no_token_and_loads_nothing_from_elsewhere(broker):
    for path in ("", "/page.js", "/page.css", "/icon.svg"):
        response = requests.get(f"{broker.url}/admin{path}")
        assert response.ok and "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert requests.get(f"{broker.url}/admin/index.html").status_code == 401


@pytest.mark.parametrize("limit", [{"spend": "0.01"}, {"budget": 10}, {"per_minute": 1}], ids=str)
def test_no_limit_is_reset_by_rotating_or_by_adding_again(gateway, limit):
    first = gateway.api("POST", "tokens", name="team", **limit).json()["token"]
    assert [gateway.ask(first).status_code for _ in range(2)] == [200, 429]
    second = gateway.api("POST", "tokens/team/rotate").json()["token"]
    assert [gateway.ask(token).status_code for token in (first, second)] == [401, 429]
    assert gateway.api("DELETE", "tokens/team").json()["state"] == "revoked"
    third = gateway.api("POST", "tokens", name="team", **limit).json()["token"]
    assert gateway.ask(third).status_code == 429
    assert gateway.api("PATCH", "tokens/team", **dict.fromkeys(limit)).ok and gateway.ask(third).ok
    listed = gateway.api("GET", "tokens")
    _, team = listed.json()
    assert (team["state"], team["tokens_used"], team["dollars_used"]) == ("active", 30, 0.03)
    assert third not in listed.text and digest_of(third) not in listed.text


def test_the_period_stays_while_either_budget_does(gateway):
    gateway.api("POST", "tokens", name="app", spend=5, user_spend=1, per="day")
    assert gateway.api("PATCH", "tokens/app", spend=None).json()["per"] == "day"
    assert gateway.api("PATCH", "tokens/app", user_spend=None).json()["per"] is None
    assert gateway.api("PATCH", "tokens/app", spend=5).json()["per"] == "ever"


def test_each_mistake_is_named_and_changes_nothing(gateway):
    before = gateway.api("GET", "tokens").json()
    for route, body, status, said in [
        ("POST tokens", {"name": "a", "spnd": 1}, 400, "'spend'"),
        ("POST tokens", {"name": "a", "spend": True}, 400, "dollars"),
        ("POST tokens", {"name": "a", "models": []}, 400, "list"),
        ("POST tokens", {"name": "a", "models": "m"}, 400, "list"),
        ("POST tokens", {"name": "a", "budget": 10**30}, 400, "at most"),
        ("POST tokens", {"name": "a", "per": "day"}, 400, "neither"),
        ("POST tokens", {"name": "a" * 70_000}, 413, "64 KiB"),
        ("POST tokens", {"spend": 1}, 400, "name"),
        ("POST tokens", {"name": "boss"}, 409, "already"),
        ("PATCH tokens/nobody", {"spend": 1}, 404, "no active token"),
        ("DELETE tokens/%ff%00", {}, 404, "no active token"),
        ("PUT tokens", {}, 405, "GET or POST"),
        ("GET usage?by=colour", {}, 400, "by takes"),
        ("GET usage?snice=7d", {}, 400, "since"),
        ("GET errors?since=soon", {}, 400, "15m"),
        ("GET errors?limit=-1", {}, 400, "whole number"),
        ("GET usage?by=day&by=token", {}, 400, "given twice"),
        ("GET tokens/nobody", {}, 404, "no token has this name"),
        ("POST tokens/boss/rotate", {"spend": 1}, 400, "takes no field"),
        ("GET secrets", {}, 404, "no such route"),
    ]:
        response = gateway.api(*route.split(), **body)
        assert response.status_code == status and said in response.json()["error"]["message"]
    assert gateway.api("GET", "tokens").json() == before


WORDS = st.text(max_size=12) | st.from_regex(
    r"[0-9]{1,7}[sdh]|[0-9]{4}-[01][0-9](-31)?", fullmatch=True
)
VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | WORDS, st.lists)


def test_any_fields_and_filters_are_taken_or_refused_by_name(store):
    manager = TokenManager(store, is_command=False)
    manager.add("a", {})

    @hypothesis.given(st.dictionaries(st.sampled_from([*FIELDS]), VALUES, max_size=2), WORDS)
    def check(fields, word):
        for attempt in (
            lambda: manager.change("a", fields),
            lambda: reports.failures(store, word),
            lambda: reports.strangers(store, word),
            lambda: reports.usage(store, ["token"], word, word),
        ):
            with contextlib.suppress(reasonix.ConfigError):
                attempt()
        assert json.dumps(reports.tokens(store), default=float, allow_nan=False)

    check()


def test_racing_changes_are_all_kept(store):
    manager = TokenManager(store, is_command=True)
    manager.add("a", {})
    names = ["per_minute", "streams", "budget", "spend", "user_spend"]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        rotations = [pool.submit(manager.rotate, "a") for _ in range(3)]
        list(pool.map(lambda name: manager.change("a", {name: 7}), names))
    (live,) = (token for token in store.tokens() if not token.revoked)
    assert [getattr(live, name) for name in names] == [7] * 5
    assert live.digest in [digest_of(rotation.result()) for rotation in rotations]


# End users


def test_a_user_is_the_same_in_the_header_and_in_each_doors_field(gateway):
    app = gateway.tokens.add("app", {"user_spend": "0.01", "per": "day"})
    assert gateway.ask(app, user="zoë").ok
    embed = {"model": "m", "input": "a", "user": "zoë"}
    again = [
        gateway.ask(app, safety_identifier="zoë", user="other"),
        gateway.ask(app, headers={"Reasonix-User": "zoë".encode()}, user="other"),
        gateway.ask(app, headers={"Reasonix-User": "zoë".encode("latin-1")}),
        gateway.ask(app, "/v1/messages", metadata={"user_id": "zoë"}),
        gateway.send("POST", "/v1/responses", app, embed),
        gateway.send("POST", "/v1/embeddings", app, embed),
    ]
    assert {(r.status_code, r.headers["X-Should-Retry"]) for r in again} == {(429, "false")}
    native = remote(gateway.broker, app)
    error = Seen(lambda: native.stream("hi", extra={"safety_identifier": "zoë"})).error
    assert error.code == "user_budget_spent" and native.count_tokens("hi")
    assert code(gateway.ask(app)) == "user_required"
    for user in ("x" * 257, "a\nb", 7, ["a"]):
        assert code(gateway.ask(app, user=user)) == "invalid_user"
    assert gateway.ask(app, user="x" * 256).ok


def test_users_spend_inside_their_token_and_no_other_tokens_are_recorded(gateway):
    app = gateway.tokens.add("app", {"user_spend": 1, "spend": "0.03"})
    assert [code(gateway.ask(app, user=user)) for user in "abc"] == [
        None,
        None,
        "insufficient_quota",
    ]
    assert gateway.ask(gateway.tokens.add("plain", {}), user="d").ok
    rows = gateway.api("GET", "usage?by=user,token").json()
    assert [(r["user"], r["token"], r["cost"]) for r in rows] == [(u, "app", 0.015) for u in "ab"]
    assert {row["user"] for row in gateway.api("GET", "users").json()} == {"a", "b"}


def test_thirty_at_once_overshoot_a_users_budget_by_less_than_one(server, start, store, where):
    secret, go = TokenManager(store, True).add("app", {"user_spend": "0.3"}), threading.Event()
    brokers = [start(server.connect(price=PRICE), store=where) for _ in range(2)]
    server.play(["a", pause(go), finish(usage=reasonix.Usage(5, 100))])

    def begin(number, user="ada"):
        provider = remote(brokers[number % 2], secret, headers={"Reasonix-User": user})
        with contextlib.suppress(reasonix.RateLimitError):
            return provider.stream("hi", max_tokens=100)

    with concurrent.futures.ThreadPoolExecutor(30) as pool:
        streams = [*filter(None, pool.map(begin, range(30))), begin(0, "grace")]
    go.set()
    assert all(Seen(stream).reply for stream in streams)
    spent = store.user_spending(store.tokens()[0])
    assert spent == {"ada": Decimal("0.315"), "grace": Decimal("0.105")}


def test_a_users_reservation_lapses_and_is_renewed(store, where):
    token = mint("app", user_spend=1)[1]
    one, two, three = (Lease(name, token, cost=Decimal(1), user="ada") for name in "123")
    with contextlib.closing(open_store(where, Limits(lease=-1))) as lapsing:
        assert not lapsing.admit(one).limit and not lapsing.admit(two).limit
    store.renew({"1": one})
    assert store.admit(three).limit == "user_reserved"


# Why it failed


def test_each_kind_of_failure_is_kept_with_its_reason_and_no_prompt(gateway, server, caplog):
    caplog.set_level(logging.INFO, "reasonix.broker")
    team = gateway.tokens.add("team", {})
    assert gateway.ask(team).headers["Reasonix-Cost"] == "0.015"
    assert "Reasonix-Cost" not in gateway.ask(team, model="other").headers
    server.play(["a", cut()])
    first = gateway.ask(team, stream=True)
    assert Seen(remote(gateway.broker, team, reconnect=5).stream(PROMPT)).interrupted
    server.play(call("f", "[1]"))
    gateway.ask(team, "/v1/messages", stream=True)
    server.play(refuse(400, PROMPT))
    assert Seen(lambda: remote(gateway.broker, team).stream(PROMPT)).error
    gateway.tokens.revoke("team")
    gateway.ask(team)
    rows = gateway.failures(5)
    assert sorted((row["status"], row["code"], row["member"]) for row in rows) == [
        (400, "upstream_error", "openai/scripted"),
        (401, "token_revoked", None),
        (502, "stream_interrupted", "openai/scripted"),
        (502, "stream_interrupted", "openai/scripted"),
        (502, "upstream_error", "openai/scripted"),
    ]
    request_id = first.headers["Reasonix-Request-Id"]
    (row,) = gateway.api("GET", f"errors?request_id={request_id}&since=1h").json()
    assert (row["token"], row["model"]) == ("team", "m")
    line = eventually(lambda: [text for text in caplog.messages if request_id in text])[0]
    assert "code=stream_interrupted" in line and "cost=0.0" in line
    assert PROMPT not in json.dumps(rows) + "".join(caplog.messages)


def test_a_flood_pushes_no_other_tokens_failures_out(gateway):
    quiet, noisy = (gateway.tokens.add(name, {}) for name in ("quiet", "noisy"))
    gateway.ask(quiet, model=PROMPT)
    ids = set()
    for number in range(12):
        ids.add(gateway.ask(f"stranger-{number}").headers["Reasonix-Request-Id"])
        gateway.ask(noisy, model="none")
    rows = gateway.failures(6)
    assert [row["token"] for row in rows] == ["noisy"] * 5 + ["quiet"] and len(ids) == 12
    assert rows[-1]["model"] is None
    eventually(lambda: gateway.api("GET", "status").json()["unknown_token_requests"] == 12)


def test_a_failure_waits_for_a_store_that_is_down(gateway, store, monkeypatch):
    team, tried = gateway.tokens.add("team", {}), threading.Event()

    def down(*args):
        tried.set()
        raise StoreDown("gone")

    with monkeypatch.context() as patch:
        patch.setattr(type(store), "add_failures", down)
        gateway.ask(team, model="none")
        assert tried.wait(PATIENCE) and code(gateway.api("GET", "errors")) == "store_unavailable"
    assert eventually(store.failures)[0].code == "model_not_found"


def test_status_shows_the_members_at_rest(gateway):
    gateway.broker.reload(
        {"m": reasonix.Pool([ScriptedProvider(refuse(503)), ScriptedProvider("a")])}
    )
    assert gateway.ask(TOKEN).ok
    (model,) = gateway.api("GET", "status").json()["models"]
    assert [member["resting"] for member in model["members"]] == [True, False]


# Reports and formats


@pytest.mark.parametrize(
    "since, until", [("", ""), ("2030-01-31", "2030-03-01"), ("2030-02", "2030-02")]
)
def test_every_report_agrees_with_the_charges(store, since, until):
    days = ["2030-01-30", "2030-01-31", "2030-02-01", "2030-02-02", "2030-03-01", "2030-03-02"]
    made = [
        (day, name, model, user) for day in days for name, user in ("au", "bv") for model in "m\n"
    ]
    for number, (day, name, model, user) in enumerate(made * 2):
        lease = Lease(str(number), mint(name, user_spend=1)[1], user=user)
        store.settle(lease, Charge(day, name, model, 1, 2, 3), Cost(Decimal("0.1"), 1))
    for by in ("day", "token", "model", "day,token", "model,day", "token,model", "user,day"):
        counts = {}
        for row in made * 2:
            if since <= row[0] and row[0][: len(until)] <= until:
                key = tuple(row[["day", "token", "model", "user"].index(k)] for k in by.split(","))
                counts[key] = counts.get(key, 0) + 1
        expected = {key: (n, 2 * n, 3 * n, n * 10**11, n) for key, n in counts.items()}
        assert store.usage(by.split(","), since, until) == expected


def write_as_version_2(where, digest, name, revoked, units):
    """Add a token that has spent `units` today, as a replica of 0.2 would."""
    scope = json.dumps({"name": name, "spend": "1"})
    if isinstance(where, Path):
        with contextlib.closing(sqlite3.connect(where)) as db, db:
            db.execute("INSERT INTO tokens VALUES (?, ?, ?, 0, ?)", [digest, name, scope, revoked])
            db.execute(
                "INSERT INTO costs VALUES (?, ?, 'm', ?, 1, ?)", [digest, today(), name, units]
            )
        return
    with contextlib.closing(redis.Redis.from_url(where)) as client:
        client.hset("reasonix:tokens", digest, scope)
        if not revoked:
            client.hset("reasonix:names", name, digest)
        client.hset(f"reasonix:spending:{digest}", "", units)
        client.hincrby("reasonix:costs", json.dumps([today(), name, "m", "units"]), units)


def test_a_migration_carries_over_the_live_tokens_spend_alone(where):
    stored(2, where)
    for row in [("d1", "a", True, 5), ("d2", "a", False, 7), ("d3", "b", True, 11)]:
        write_as_version_2(where, *row)
    with contextlib.closing(open_store(where)) as store:
        manager = TokenManager(store, is_command=True)
        manager.rotate("a")
        manager.add("b", {})
        assert store.usage(["token"])["a",].units == 12
        write_as_version_2(where, "d4", "c", False, 13)  # One that is still running.
        used = {row["name"]: row["dollars_used"] * 10**12 for row in reports.tokens(store)}
        assert used == {"a": 7, "b": 0, "c": 13, "ci": 37_500_000}
        assert store.usage(["model"], today(), today())["m",].units == 36


@pytest.mark.parametrize(
    "scope", [{"admin": True}, {"user_spend": 0}, {"account": "a", "spend": 1}]
)
def test_version_2_refuses_a_token_whose_limits_it_would_not_hold(scope):
    token = mint("a", **scope)[1]
    assert json.loads(token.stored())["expires"] == 1 and not token.expired
    assert read_token(token.stored(), token.digest) == token


def test_a_store_of_version_3_opens(where):
    stored(3, where)
    with contextlib.closing(open_store(where)) as store:
        app, boss = reports.tokens(store)
        assert (app["user_spend"], app["dollars_used"], boss["admin"]) == (1, Decimal("0.5"), True)
        assert store.find(digest_of("rx-revoked-0123456789")).revoked
        assert store.user_spending(store.find(digest_of("rx-fixture-0123456789"))) == {"ada": 0.5}
        for by, key in ("user", "ada"), ("token", "app"), ("model", "m"):
            assert store.usage([by]) == {(key,): (1, 10, 5, 5 * 10**11, 1)}
        assert [row["code"] for row in reports.failures(store)] == ["user_budget_spent"]
        assert reports.strangers(store) == 3


def test_a_vendors_code_that_is_a_sentence_is_not_kept(gateway):
    class Quoting(reasonix.Provider):
        def open(self, request, cancel):
            raise reasonix.APIError("no", status=400, code=PROMPT)

    gateway.broker.reload({"m": Quoting()})
    gateway.ask(TOKEN)
    assert gateway.failures(1)[0]["code"] == "upstream_error"
