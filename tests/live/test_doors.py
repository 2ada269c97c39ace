"""The official SDKs at the doors, in front of a real server's chat endpoint."""

import anthropic
import openai
import pytest

from reasonix.broker import Broker

from .conftest import connect, llamacpp

TOKEN = "live-token-0123456789"
HELLO = [{"role": "user", "content": "Say hello."}]


@pytest.fixture
def url():
    with connect("openai") as provider, Broker({"m": provider}, token=TOKEN) as broker:
        yield broker.url


@pytest.fixture
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key=TOKEN, max_retries=0) as client:
        yield client


def test_the_anthropic_sdk_streams(claude):
    with claude.messages.stream(model="m", max_tokens=20, messages=HELLO) as stream:
        pieces = list(stream.text_stream)
        answer = stream.get_final_message()
    assert len(pieces) > 1 and "".join(pieces) == answer.content[-1].text
    assert answer.stop_reason in ("end_turn", "max_tokens")
    assert 0 < answer.usage.output_tokens <= 20


def test_the_openai_sdk_streams_responses_with_log_probabilities(url):
    asked = {"model": "m", "input": HELLO, "max_output_tokens": 20, "top_logprobs": 2}
    with openai.OpenAI(base_url=f"{url}/v1", api_key=TOKEN, max_retries=0) as client:
        *events, last = client.responses.create(stream=True, **asked)
    pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert len(pieces) > 1 and "".join(pieces) == last.response.output_text
    assert len(last.response.output[0].content[0].logprobs[0].top_logprobs) == 2


@llamacpp
def test_a_server_that_dies_makes_the_anthropic_sdk_raise(claude, process):
    asked = {"model": "m", "max_tokens": 1000, "messages": HELLO}
    with claude.messages.stream(**asked, extra_body={"ignore_eos": True}) as stream:
        next(stream.text_stream)
        process.kill()
        with pytest.raises(anthropic.APIStatusError):
            stream.get_final_message()
