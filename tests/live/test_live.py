"""The core, against a real server."""

import json
import subprocess
import sys
import threading
from typing import Literal
from urllib.parse import urlsplit

import attrs
import openai
import pytest

import reasonix
from reasonix.broker import Broker

from ..observe import Seen, eventually
from ..sockets import pipe, port_of, program
from .conftest import MODEL, URL, connect, every_wire, get, llamacpp

TOKEN = "live-token-0123456789"
QUESTION = "What is the weather in Paris?"
SHORT = {"temperature": 0, "max_tokens": 60}
ENDLESS = {"max_tokens": 1500, "extra": {"ignore_eos": True}}


def weather(city: Literal["Paris", "Oslo"]) -> str:
    """Get the weather in a city."""
    return f"It is sunny in {city}."


CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


@every_wire
def test_ask_streams_an_answer(vendor):
    flags = ["-m", f"{vendor}/{MODEL}", "--base-url", URL, "--key-env", "REASONIX_LIVE_KEY"]
    command = [sys.executable, "-m", "reasonix", "ask", *flags, "--max-tokens", "20", "Say hello."]
    assert subprocess.check_output(command, stdin=subprocess.DEVNULL).strip()
    assert MODEL in connect(vendor).models()


@every_wire
def test_a_tool_call_arrives_whole(vendor):
    seen = Seen(connect(vendor).stream(QUESTION, tools=[TOOL], **SHORT))
    assert seen.calls[0] in [("weather", {"city": city}) for city in ("Paris", "Oslo")]
    assert seen.reply.usage.input_tokens > 0 and seen.reply.usage.output_tokens > 0


@every_wire
def test_a_tool_loop(vendor):
    try:
        agent = reasonix.Agent(connect(vendor), tools=[weather], max_steps=2, **SHORT)
        result = agent.run(QUESTION)
    except reasonix.StepLimitError as limit:  # A tiny model calls a tool whenever it has one.
        result = reasonix.Agent(connect(vendor), **SHORT).run(limit.messages)
    assert "sunny" in result.messages[2].text and result.text


@every_wire
def test_a_bad_key_is_an_auth_error(vendor):
    with pytest.raises(reasonix.AuthError):
        reasonix.connect(f"{vendor}/{MODEL}", base_url=URL, api_key="wrong-key").complete("hi")


@attrs.define
class Capital:
    city: Literal["Paris", "Oslo"]
    certain: bool


def test_typed_output():
    result = reasonix.Agent(connect(), **SHORT).run("The capital of France?", output=Capital)
    assert result.output.city in ("Paris", "Oslo") and isinstance(result.output.certain, bool)


@pytest.mark.skipif(urlsplit(URL).hostname != "127.0.0.1", reason="the relay stays on loopback")
@every_wire
def test_a_run_finishes_through_a_relay_that_cuts_the_first_attempt(vendor, raw_server):
    pieces = iter(range(99))
    relay = raw_server(
        lambda sock: pipe(
            sock, port_of(URL), cut=lambda data: b"data:" in data and next(pieces) == 3
        ),
        lambda sock: pipe(sock, port_of(URL)),
    )
    seen = Seen(reasonix.Agent(connect(vendor, relay.url), **SHORT).stream("Describe the sea."))
    assert seen.kinds.count("Restart") == 1 and seen.chunks[-1].result.text


@llamacpp
@every_wire
def test_a_prompt_that_is_too_long(vendor):
    with pytest.raises(reasonix.ContextOverflowError):
        connect(vendor).complete("word " * 5000)


@llamacpp
@pytest.mark.parametrize("route", ["direct", "broker"])
@every_wire
def test_a_cancel_stops_generation_on_the_server(vendor, route):
    cancel = threading.Event()
    with Broker({"m": connect(vendor)}, token=TOKEN) as broker:
        remote = reasonix.connect("broker/m", base_url=broker.url, api_key=TOKEN)
        stream = (remote if route == "broker" else connect(vendor)).stream(
            "Go.", cancel=cancel, **ENDLESS
        )
        next(stream)
        assert get("/slots").json()[0]["is_processing"]
        cancel.set()
        eventually(lambda: not get("/slots").json()[0]["is_processing"])
        assert get("/slots").json()[0]["next_token"][0]["n_decoded"] < 100
        assert isinstance(Seen(stream).error, reasonix.CancelledError)


@llamacpp
@every_wire
def test_ending_the_server_mid_answer_interrupts(vendor, process):
    stream = connect(vendor).stream("Go.", **ENDLESS)
    next(stream)
    process.kill()
    seen = Seen(stream)
    assert seen.interrupted and seen.error.partial.text


@pytest.mark.parametrize("client", ["sdk", "curl"])
@every_wire
def test_a_tool_round_trip_through_the_door(vendor, client):
    def deltas(**body):
        body = {"model": "m", "stream": True, "tools": [TOOL], **SHORT, **body}
        if client == "sdk":
            with openai.OpenAI(base_url=f"{broker.url}/v1", api_key=TOKEN) as sdk:
                return [c.choices[0].delta.to_dict() for c in sdk.chat.completions.create(**body)]
        curl = [
            program("curl"),
            "-sSN",
            f"{broker.url}/v1/chat/completions",
            "-d",
            json.dumps(body),
        ]
        text = subprocess.check_output([*curl, "-H", f"Authorization: Bearer {TOKEN}"], text=True)
        lines = [line[6:] for line in text.splitlines() if line.startswith("data: ")]
        assert lines.pop() == "[DONE]"
        return [json.loads(line)["choices"][0]["delta"] for line in lines]

    with Broker({"m": connect(vendor)}, token=TOKEN) as broker:
        messages = [{"role": "user", "content": QUESTION}]
        calls = [
            call for delta in deltas(messages=messages) for call in delta.get("tool_calls", ())
        ]
        messages.append({"role": "assistant", "tool_calls": calls})
        for call in calls:
            result = weather(**json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        answer = deltas(messages=messages, tools=[])
        assert calls and sum(bool(delta.get("content")) for delta in answer) > 1
