"""The official SDK, through the chat door."""

import base64
import json

import openai
import pytest

from reasonix import Citation, File, Image, Logprob, Message
from reasonix.testing import call, cut, fail, finish, refuse, think

from ..observe import PNG
from . import conftest
from .conftest import WIRES, Says, ignored

HI = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


@pytest.fixture
def sdk(server, start, gpt):
    return lambda vendor="openai": gpt(start(server.connect(vendor)))


def post(broker, **body):
    return conftest.post(broker, "chat/completions", **body)


@pytest.mark.parametrize("vendor", WIRES)
def test_text_and_usage_stream_from_any_wire(server, sdk, vendor):
    server.play([think("hm"), "hel", "lo"])
    options = {"stream": True, "stream_options": {"include_usage": True}, "n": 1, "top_p": 1}
    *chunks, last = sdk(vendor).chat.completions.create(model="m", messages=HI, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "hello"
    assert (chunks[-1].choices[0].finish_reason, last.usage.total_tokens) == ("stop", 15)
    assert "top_p" not in server.requests[0].json


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("vendor", [*WIRES, "deepseek"])
def test_signatures_survive_a_client_that_keeps_only_the_standard_fields(
    server, sdk, vendor, stream
):
    turn = [think("deep"), call("weather", {"city": "Oslo"}, id="a"), call("weather", id="b")]
    server.play(turn, "Cold.")
    answer = sdk(vendor).chat.completions.create(model="m", messages=HI, tools=TOOLS, stream=stream)
    if stream:
        calls = [c for chunk in answer for c in chunk.choices[0].delta.tool_calls or ()]
    else:
        calls = answer.choices[0].message.tool_calls
    assert json.loads(calls[0].function.arguments) == {"city": "Oslo"}
    kept = [{"id": c.id, "type": "function", "function": c.function.model_dump()} for c in calls]
    results = [{"role": "tool", "tool_call_id": c.id, "content": "4 degrees"} for c in calls]
    history = [*HI, {"role": "assistant", "tool_calls": kept}, *results]
    other_replica = sdk(vendor).chat.completions.create(model="m", messages=history, tools=TOOLS)
    assert other_replica.choices[0].message.content == "Cold."
    body = server.requests[1].body
    assert body.count(b"4 degrees") == 2 and b"__rx" not in body
    assert (
        b'"reasoning_content":"deep"' if vendor in ("openai", "deepseek") else b"signed"
    ) in body


def test_images_formats_and_settings_reach_the_vendor(server, sdk):
    url = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    server.play("{}")
    client = sdk("gemini")
    client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}],
        response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
        max_completion_tokens=9,
        seed=1,
    )
    client.chat.completions.create(model="m", messages=HI, response_format={"type": "json_object"})
    first, second = (request.json for request in server.requests)
    as_json = {"responseMimeType": "application/json"}
    assert first["generationConfig"] == as_json | {
        "responseJsonSchema": schema,
        "maxOutputTokens": 9,
        "seed": 1,
    }
    assert (
        "inlineData" in first["contents"][0]["parts"][0] and second["generationConfig"] == as_json
    )
    assert [model.id for model in client.models.list()] == ["m", "other"]


@pytest.mark.parametrize("end", [cut(), fail()])
def test_a_cut_upstream_makes_the_sdk_raise_and_shows_no_call(server, sdk, broker, end):
    server.play(["half", call("weather", {"city": "Oslo"}), end])
    for stream in (True, False):
        with pytest.raises(openai.APIError):
            list(sdk().chat.completions.create(model="m", messages=HI, stream=stream))
    text = post(broker, stream=True).text
    assert "half" in text and text.splitlines()[-2].startswith('data: {"error"')
    assert "[DONE]" not in text and "weather" not in text and 'finish_reason": "' not in text


def test_a_call_cut_by_the_length_limit_is_left_out(server, broker):
    server.play([call("wipe", ""), finish("length")])
    (choice,) = post(broker).json()["choices"]
    assert choice["finish_reason"] == "length" and "tool_calls" not in choice["message"]


@pytest.mark.parametrize(
    "reply, status, code",
    [
        (refuse(401), 502, "upstream_auth_error"),
        (refuse(500, "prompt is too long"), 400, "context_length_exceeded"),
        (refuse(402), 429, "insufficient_quota"),
        (refuse(404), 404, "upstream_error"),
        (refuse(302), 502, "upstream_error"),
    ],
)
def test_a_refusal_keeps_a_fitting_status(server, broker, reply, status, code):
    server.play(reply)
    response = post(broker, stream=True)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert response.headers["X-Should-Retry"] == "false"


def test_hints_are_translated_or_named(server, behind):
    hints = {"parallel_tool_calls": False, "seed": 1, "presence_penalty": 0.1, "top_p": 0.5}
    response = post(behind("anthropic"), tools=TOOLS, user="u", service_tier="flex", **hints)
    assert ignored(response) == ["presence_penalty", "seed", "service_tier", "user"]
    sent = server.requests[0].json
    assert sent["tool_choice"]["disable_parallel_tool_use"] and hints.keys() & sent == {"top_p"}
    assert ignored(post(behind("deepseek"), tools=TOOLS, **hints)) == []
    assert hints.items() <= server.requests[1].json.items()


def test_an_answer_without_usage_says_so(start):
    broker = start(Says(usage=None))
    assert post(broker).json()["usage"] is None
    assert conftest.post(broker, "responses").json()["usage"] is None


def test_a_users_own_provider_gets_hints_and_safe_fields_in_extra(start):
    says = Says()
    assert ignored(post(start(says), seed=1, enable_thinking=True, n=1)) == []
    assert says.requests[0].extra == {"seed": 1, "enable_thinking": True}


def test_a_clients_own_fields_on_a_message_are_left_out(server, behind):
    mark = {"cache_control": {"type": "ephemeral"}}
    own = {**HI[0], "id": 5, "opts": {"shown": True}, "pinned": None, **mark}
    response = post(behind("openai"), messages=[own])
    assert ignored(response) == ["cache_control", "messages.id", "messages.opts"]
    assert server.requests[0].json["messages"] == HI


def test_a_name_goes_into_the_text_where_the_wire_has_none(server, behind):
    image = {"type": "image_url", "image_url": {"url": "https://x.test/a.png", "detail": "low"}}
    messages = [
        {"role": "user", "name": "ann", "content": "Plan."},
        {"role": "assistant", "name": "bot", "content": "Done."},
        {"role": "user", "name": "bob", "content": [image]},
    ]
    assert ignored(post(behind("openai"), messages=messages)) == []
    assert server.requests[0].json["messages"] == messages
    assert ignored(post(behind("anthropic"), messages=messages)) == ["detail", "messages.name"]
    first = [message["content"][0]["text"] for message in server.requests[1].json["messages"]]
    assert first == ["ann: Plan.", "Done.", "bob:"]


def test_audio_a_subset_of_tools_and_an_allowed_search_are_read(start):
    says = Says()
    audio = {"type": "input_audio", "input_audio": {"format": "mp3", "data": "SUQz"}}
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS}}
    post(
        start(says, allow_extra=["search"]),
        messages=[{"role": "user", "content": [audio]}],
        tools=[*TOOLS, {"name": "wind"}],
        tool_choice=subset,
        web_search_options={},
    )
    (request,) = says.requests
    assert request.messages[0].content == (File(b"ID3", media_type="audio/mpeg"),)
    assert (len(request.tools), request.tool_choice, request.search) == (1, "required", True)


@pytest.mark.parametrize("stream", [False, True])
def test_citations_log_probabilities_and_images_pass(start, gpt, stream):
    says = Says(
        Message("assistant", ["Cold.", Image(PNG)]),
        citations=(Citation("https://x.test"),),
        logprobs=(Logprob("é", -0.5, {"e": float("-inf")}),),
    )
    asked = {"model": "m", "messages": HI, "logprobs": True, "top_logprobs": 1, "stream": stream}
    answer = gpt(start(says)).chat.completions.create(**asked)
    choice = (list(answer)[-2] if stream else answer).model_dump()["choices"][0]
    message, (scored,) = choice["delta" if stream else "message"], choice["logprobs"]["content"]
    cited = {"url": "https://x.test", "title": "", "start_index": 0, "end_index": 5}
    assert message["annotations"] == [{"type": "url_citation", "url_citation": cited}]
    assert Image(message["images"][0]["image_url"]["url"]) == Image(PNG)
    assert (scored["bytes"], scored["top_logprobs"][0]["logprob"]) == ([195, 169], -9999)
    assert says.requests[0].logprobs == 1


@pytest.mark.parametrize(
    "body, said",
    [
        ({"n": 2}, "n must be 1"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "function_call"),
        ({"web_search_options": {}}, "--allow-extra search"),
        ({"messages": [{"role": "assistant"}]}, "nothing to send"),
        ({"stream": "yes"}, "must be a bool"),
    ],
)
def test_a_wrong_request_is_a_400(server, broker, body, said):
    response = post(broker, **body)
    assert response.status_code == 400 and said in response.json()["error"]["message"]
    assert server.requests == []


def test_a_filtered_answer_says_so(server, sdk):
    server.play(["So", finish("content_filter")])
    (choice,) = sdk().chat.completions.create(model="m", messages=HI).choices
    assert (choice.message.content, choice.finish_reason) == ("So", "content_filter")


def test_a_whole_call_whose_arguments_are_not_json_arrives_as_it_was_written(server, sdk):
    server.play(call("weather", "{city: Oslo}"))
    (choice,) = sdk().chat.completions.create(model="m", messages=HI, tools=TOOLS).choices
    assert [made.function.arguments for made in choice.message.tool_calls] == ["{city: Oslo}"]
