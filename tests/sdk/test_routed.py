"""Requests whose model is a key of `models`."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import openai
import pytest

import reasonix
from reasonix.testing import ScriptedServer, call, cut, hang, refuse

from ..observe import PATIENCE, set_after
from .conftest import (
    HELLO,
    KEY,
    PAID,
    PRICE,
    SDK_ERRORS,
    chat,
    claude,
    code_of,
    each_api,
    gpt,
    messages,
    text_in,
    text_of,
)  # fmt: skip


@pytest.fixture
def home():
    """The SDK's own address, which nothing may reach."""
    with ScriptedServer("wrong") as running:
        yield running.url
        assert not running.requests


@each_api
@pytest.mark.parametrize("vendor", ["openai", "anthropic", "gemini"])
def test_any_sdk_reaches_any_vendor_without_its_key(server, home, client, ask, vendor):
    server.play(["Hi.", PAID])
    http = client({"m": server.connect(vendor, price=PRICE)})
    with reasonix.scope() as scope:
        assert text_of(ask(home, http)) == "Hi."
        assert "Hi." in ask(home, http, stream=False).to_json()
    assert scope.usage.cost == Decimal("0.04")
    assert not any(KEY in f"{each.path}{dict(each.headers)}{each.body}" for each in server.requests)


def test_embeddings_counts_and_tools(server, home, client):
    http = client({"m": server.connect()})
    assert len(gpt(home, http).embeddings.create(model="m", input=["a", "b"]).data) == 2
    assert claude(home, http).messages.count_tokens(model="m", messages=HELLO).input_tokens > 0
    server.play(call("now", {"zone": "UTC"}))
    tools = [{"name": "now", "input_schema": {"type": "object"}}]
    made = claude(home, http).messages.create(model="m", max_tokens=9, messages=HELLO, tools=tools)
    assert (made.content[-1].name, made.content[-1].input) == ("now", {"zone": "UTC"})


def test_azures_paths_are_routed(server, home, client):
    server.play("Hi.")
    http = client({"m": server.connect()})
    sdk = openai.AzureOpenAI(azure_endpoint=home, api_key=KEY, api_version="1", http_client=http)
    assert text_of(sdk.chat.completions.create(model="m", messages=HELLO, stream=True)) == "Hi."


def test_a_route_that_the_doors_lack_is_refused(server, home, client):
    http = client({"m": server.connect()})
    row = {"custom_id": "1", "params": {"model": "m", "max_tokens": 9, "messages": HELLO}}
    for ask in (
        lambda: gpt(home, http).images.generate(model="m", prompt="Hi"),
        lambda: gpt(home, http).audio.transcriptions.create(model="m", file=b"sound"),
        lambda: claude(home, http).messages.batches.create(requests=[row]),
    ):
        with pytest.raises(SDK_ERRORS, match="is routed to") as raised:
            ask()
        assert raised.value.status_code == 400
    assert not server.requests


def test_an_unknown_field_reaches_only_a_model_of_the_same_protocol(server, home, client):
    server.play("ok")
    http = client({"near": server.connect("vllm"), "far": server.connect("anthropic")})
    asked = {"messages": HELLO, "store": True, "extra_body": {"guided_regex": "ok"}}
    gpt(home, http).chat.completions.create(model="near", **asked)
    assert server.requests[0].json["guided_regex"] == "ok"
    assert "store" not in server.requests[0].json
    with pytest.raises(openai.BadRequestError, match="guided_regex") as raised:
        gpt(home, http).chat.completions.create(model="far", **asked)
    assert "broker" not in str(raised.value) and "allow-extra" not in str(raised.value)


@pytest.mark.parametrize(
    "fields, said",
    [
        ({"n": 2}, "this endpoint gives one choice: n must be 1"),
        ({"the broker": 1}, "the field 'the broker' cannot be passed on to anthropic/scripted"),
    ],
)
def test_a_refusal_speaks_of_no_broker_and_quotes_the_caller(server, home, client, fields, said):
    sdk = gpt(home, client({"m": server.connect("anthropic")}))
    with pytest.raises(openai.BadRequestError) as raised:
        sdk.chat.completions.create(model="m", messages=HELLO, extra_body=fields)
    assert raised.value.body["message"] == said and not server.requests


@each_api
def test_failures_are_the_sdks_errors_and_are_not_tried_again(server, home, client, ask):
    http = client({"m": server.connect(retry=reasonix.Retry(attempts=1))})
    server.play(refuse(429))
    with pytest.raises(SDK_ERRORS) as raised:
        ask(home, http)
    assert (raised.value.status_code, len(server.requests)) == (429, 1)
    server.play(["Half", cut()])
    with pytest.raises(SDK_ERRORS):
        list(ask(home, http))


def test_the_sdks_timeout_ends_a_silence_as_it_does_without_us(server, home, client):
    server.play(["So far", hang()])

    def kind_of_error(stream):
        with pytest.raises(Exception, match=r"(?i)timed out|silent") as raised:
            list(stream)
        return raised.type

    ways = (home, client({"m": server.connect()})), (server.url, None)
    with ThreadPoolExecutor(2) as threads:
        ours, theirs = threads.map(kind_of_error, [chat(*way, timeout=1.5) for way in ways])
    assert ours is theirs


def test_the_sdks_timeout_spares_a_slow_reader(server, home, client):
    server.play(["a", "b"])
    stream, text = messages(home, client({"m": server.connect()}), timeout=1.5), ""
    for event in stream:
        text += text_in(event)
        if text_in(event) == "a":
            threading.Event().wait(1.7)
    assert text == "ab"


def test_a_stream_may_have_no_timeout(server, home, client):
    server.play("Hi.")
    assert text_of(chat(home, client({"m": server.connect()}), timeout=None)) == "Hi."


def test_a_body_of_the_wrong_shape_is_the_callers_mistake(server, home, client):
    sdk = gpt(home, client({"m": server.connect()}))
    with pytest.raises(openai.BadRequestError, match="temperature"):
        sdk.chat.completions.create(model="m", messages=HELLO, temperature="warm")
    assert not server.requests


def test_a_cache_answers_the_second_time(server, home, client, tmp_path):
    server.play(["Hi.", PAID])
    with reasonix.Cached(server.connect(), tmp_path / "cache.db") as cached:
        http = client({"m": cached})
        assert [text_of(chat(home, http)) for _ in range(2)] == ["Hi.", "Hi."]
    assert len(server.requests) == 1


@each_api
def test_a_cancel_stops_both_legs_of_a_hedge_under_a_cap(server, home, client, ask):
    server.play(hang())
    with ScriptedServer(hang()) as spare:
        members = [server.connect("openai/a", price=PRICE), spare.connect("openai/b", price=PRICE)]
        http = client({"m": reasonix.Pool(members, hedge=0.01)})
        stop = set_after(spare.asked)
        with reasonix.scope(cancel=stop, max_cost=1), pytest.raises(SDK_ERRORS) as raised:
            list(ask(home, http))
        assert code_of(raised.value) == "cancelled"
        assert spare.disconnected.wait(PATIENCE)
        assert not server.requests or server.disconnected.wait(PATIENCE)


@pytest.mark.parametrize("host", ["threads", "fork", "gevent"])
def test_a_hedged_pool_under_a_cap_in_each_host(host):
    if host == "gevent":
        pytest.importorskip("gevent")
    if host == "fork" and not hasattr(os, "fork"):
        pytest.skip("needs fork")

    def script(request):
        return (
            hang() if b"Wait" in request.body or request.json["model"] == "slow" else ["ok", PAID]
        )

    with ScriptedServer(script) as server:
        command = [sys.executable, os.path.join(os.path.dirname(__file__), "hedged_app.py")]
        printed = subprocess.check_output([*command, host, server.url], timeout=4 * PATIENCE)
    assert json.loads(printed) == [["ok", "ok", "cost_limit", "cancelled", "cancelled"]] * 3
