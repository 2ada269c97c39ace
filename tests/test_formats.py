"""What a release stored opens in every later one. Never change a file in formats/."""

import contextlib
import dataclasses
import functools
import json
import pickle
import shutil
from decimal import Decimal
from pathlib import Path

import pytest
import redis

import reasonix
import reasonix.web
from reasonix.broker import Broker
from reasonix.broker.stores import open_store
from reasonix.config.connect import load_config
from reasonix.doors import signatures
from reasonix.testing import ScriptedProvider, cut, raw

from .agent import test_stored
from .codec.test_tagged import VALUES
from .observe import PDF, PNG, VENDORS, Seen
from .wires.replay import sse
from .wires.test_outcomes import claude_usage

FORMATS = Path(__file__).with_name("formats")
CONVERSATION = (FORMATS / "conversation-1.json").read_text()


def test_values():
    assert reasonix.loads((FORMATS / "values-1.json").read_text()) == VALUES


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_conversation_goes_on_with_its_signatures(server, vendor):
    history = reasonix.loads(CONVERSATION)
    assert history[1].content == ("Look:", reasonix.Image(PNG), reasonix.File(PDF, name="a.pdf"))
    server.play("hello")
    server.connect(vendor).complete(history)
    body = server.requests[0].body.decode()
    proof = {"gemini": "signed weather", "openai": '"by openai"'}.get(vendor, f"signed by {vendor}")
    assert proof in body and body.count("Oslo") == 4


def test_a_call_id_from_the_door():
    sealed = reasonix.ToolCall(
        (FORMATS / "call-id-1.txt").read_text().strip(), "weather", {"city": "Oslo"}
    )
    returned = reasonix.Message("assistant", "Checking.", tool_calls=[sealed])
    assert signatures.unseal([returned]) == [reasonix.loads(CONVERSATION)[2]]


@dataclasses.dataclass
class Forecast:
    city: str
    celsius: float


def weather(user: int, city: str) -> float:
    """Look it up."""
    return 4.5


def journaled(path, *replies):
    tools = [functools.partial(weather, user=7)]
    agent = reasonix.Agent(
        ScriptedProvider(*replies), tools=tools, system="Be brief.", temperature=0
    )
    rows = ["Oslo?", [reasonix.Message("user", reasonix.Image(PNG))], "Oslo?"]
    return list(reasonix.run_many(agent, rows, output=Forecast, journal=path))


def test_a_journal_still_knows_its_rows(tmp_path):
    outcomes = journaled(shutil.copy(FORMATS / "journal-1.sqlite", tmp_path))
    assert [(o.resumed, o.result.output) for o in outcomes] == [(True, Forecast("Oslo", 4.5))] * 3
    assert outcomes[0].result.usage == reasonix.Usage(10, 5)


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_brokers_store(kind, request, tmp_path):
    if kind == "sqlite":
        where = shutil.copy(FORMATS / "broker-1.sqlite", tmp_path)
    else:
        where = request.getfixturevalue("redis_url")
        with contextlib.closing(redis.Redis.from_url(where)) as client:
            for key, value in json.loads((FORMATS / "broker-1.redis.json").read_text()).items():
                if isinstance(value, dict):
                    client.hset(key, mapping=value)
                else:
                    client.set(key, value)
    with contextlib.closing(open_store(where)) as store:
        assert store.usage() == {("2026-12-25", "ci", "m"): (1, 10, 5, 0, 0)}
        (token,) = (token for token in store.tokens() if not token.revoked)
        limits = [value for value in token.scope().values() if value]
        assert [*limits, token.spent] == ["ci", ("m*",), 4102444800, 60, 4, 1000, 15]
    with Broker({"m": ScriptedProvider("hello")}, store=where) as broker:
        connect = functools.partial(reasonix.connect, "broker/m", base_url=broker.url)
        assert connect(api_key="rx-fixture-0123456789").complete("hi").text == "hello"
        assert "revoked" in str(
            Seen(lambda: connect(api_key="rx-revoked-0123456789").stream("hi")).error
        )


def test_a_config_file(server, monkeypatch):
    monkeypatch.setenv("REASONIX_CONFIG", str(FORMATS / "config-1.toml"))
    monkeypatch.setenv("WORK_KEY", "work-key")
    config = load_config()
    assert (config.default, config.broker_models) == ("fast", ("fast", "smart=work/opus"))
    assert config.endpoints["work"].base_url == "https://work.test"
    monkeypatch.setenv("WORK_BASE_URL", server.url)
    server.play("hello")
    reasonix.connect("fast").complete("hi")
    headers = server.requests[0].headers
    assert (headers["x-api-key"], headers["x-team"]) == ("work-key", "search")


def test_pickles_of_version_1_get_the_later_fields_at_their_defaults():
    stored = pickle.loads((FORMATS / "values-1.pickle").read_bytes())
    reply, request, timeouts, retry, error = stored
    assert (reply.usage, reply.usage.cost) == (reasonix.Usage(9, 8, 7, 1, 2), None)
    assert (reply.provider, reply.citations, error.partial) == (None, (), reply)
    assert request == reasonix.Request("hi", effort="low")
    assert (timeouts, retry) == (reasonix.Timeouts(idle=3), reasonix.Retry(attempts=2))


def test_pickles_of_version_2(server):
    stored = pickle.loads((FORMATS / "values-2.pickle").read_bytes())
    assert stored["values"] == test_stored.VALUES and stored["timeouts"].stall == 3
    kinds = [reasonix.CostLimitError, reasonix.web.UnknownRunError, reasonix.web.StoreError]
    assert list(map(type, stored["errors"])) == kinds
    assert stored["errors"][0].usage.cost == Decimal("0.25")
    # A price from the catalog keeps the rates that it does not show: here, an hour's caching.
    event = claude_usage(
        input_tokens=0,
        output_tokens=0,
        cache_creation_input_tokens=10**5,
        cache_creation={"ephemeral_1h_input_tokens": 10**5},
    )
    server.play([raw(sse(event)), cut()])
    reply = server.connect("anthropic", price=stored["listed"]).complete("hi")
    assert reply.usage.cost == Decimal("0.4")
