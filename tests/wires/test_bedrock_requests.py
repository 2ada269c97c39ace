import base64
import functools
import json

import pytest

import reasonix
from reasonix import ConfigError, File, Image, Message, Tool, ToolCall
from reasonix.messages import prefill
from reasonix.testing import refuse, think
from reasonix.wires.wire import HINTS

from ..observe import PDF, PNG

CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
NOVA, LLAMA = "us.amazon.nova-2-lite-v1:0", "meta.llama4-scout-17b-instruct-v1:0"
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = Tool("weather", "Says the weather.", CITY)
CALL = ToolCall("a", "weather", {"city": "Oslo"})
ASKED = [Message("user", "Weather?"), Message("assistant", tool_calls=[CALL])]
POINT = {"cachePoint": {"type": "default"}}
WORD = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"


@functools.cache
def validator():
    """Checks a request against botocore's own model of the API, unless it is absent or too old."""
    try:
        import botocore.session
        import botocore.validate
    except ImportError:
        return None
    if tuple(map(int, botocore.__version__.split(".")[:2])) < (1, 45):
        return None
    operation = botocore.session.Session().get_service_model("bedrock-runtime").operation_model
    shape = operation("ConverseStream").input_shape
    return functools.partial(botocore.validate.validate_parameters, shape=shape)


@pytest.fixture
def body(server):
    """Returns the body that a request gets."""

    def send(model, request, **settings):
        server.play("ok")
        server.connect(f"bedrock/{model}").complete(request, **settings)
        sent = server.requests[0].json
        if validate := validator():
            validate({"modelId": model, **sent})
        return sent

    return send


def encoded(data):
    return {"bytes": base64.b64encode(data).decode()}


def test_a_whole_request_for_claude(body, server):
    history = [Message("system", "Be brief."), *ASKED, Message.tool_result(CALL, "4 °C")]
    settings = {"max_tokens": 9000, "temperature": 1, "stop": ["END"], "effort": "low"}
    sent = body(CLAUDE, history, tools=[TOOL], schema=CITY, extra={"top_p": 0.5}, **settings)
    named = sent["outputConfig"]["textFormat"]["structure"]["jsonSchema"]
    assert json.loads(named["schema"]) == CITY
    spec = {"name": "weather", "description": "Says the weather.", "inputSchema": {"json": CITY}}
    use = {"toolUseId": "a", "name": "weather", "input": {"city": "Oslo"}}
    result = {"toolUseId": "a", "content": [{"text": "4 °C"}], "status": "success"}
    assert sent == {
        "inferenceConfig": {
            "maxTokens": 9000,
            "temperature": 1,
            "stopSequences": ["END"],
            "topP": 0.5,
        },
        "additionalModelRequestFields": {"thinking": {"type": "enabled", "budget_tokens": 2048}},
        "outputConfig": {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": named}}},
        "toolConfig": {"tools": [{"toolSpec": spec}]},
        "system": [{"text": "Be brief."}, POINT],
        "messages": [
            {"role": "user", "content": [{"text": "Weather?"}]},
            {"role": "assistant", "content": [{"toolUse": use}]},
            {"role": "user", "content": [{"toolResult": result}, POINT]},
        ],
    }
    assert server.requests[0].path == f"/v1/model/{CLAUDE.replace(':', '%3A')}/converse-stream"


def test_another_makers_request_has_nothing_of_claudes(body):
    assert body(LLAMA, "Hi") == {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
    sent = body(LLAMA, "Hi", schema=CITY)
    assert "outputConfig" not in sent and '"city"' in sent["system"][0]["text"]


@pytest.mark.parametrize(
    "model, effort, fields",
    [
        (
            "global.anthropic.claude-sonnet-5-5",
            "high",
            {
                "thinking": {"type": "adaptive", "display": "summarized"},
                "output_config": {"effort": "high"},
            },
        ),
        (NOVA, "max", {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": "high"}}),
        (NOVA, "none", None),
        ("openai.gpt-oss-120b-1:0", "minimal", {"reasoning_effort": "low"}),
        ("us.openai.gpt-6-luna", "xhigh", {"reasoning": {"effort": "xhigh"}}),
    ],
)
def test_effort_goes_in_the_makers_own_field(body, model, effort, fields):
    assert body(model, "Hi", effort=effort).get("additionalModelRequestFields") == fields


@pytest.mark.parametrize(
    "choice, sent",
    [("auto", None), ("required", {"any": {}}), ("weather", {"tool": {"name": "weather"}})],
)
def test_tool_choice(body, choice, sent):
    assert (
        body(NOVA, "Hi", tools=[TOOL], tool_choice=choice)["toolConfig"].get("toolChoice") == sent
    )


@pytest.mark.parametrize("settings", [{}, {"tools": [TOOL], "tool_choice": "none"}])
def test_without_tools_a_history_of_calls_goes_as_text(body, settings):
    sent = body(NOVA, [*ASKED, Message.tool_result(CALL, "down", is_error=True)], **settings)
    assert "toolConfig" not in sent
    assert [turn["content"] for turn in sent["messages"][1:]] == [
        [{"text": '[Called weather with {"city":"Oslo"}]'}],
        [{"text": "[weather returned: Error: down]"}],
    ]


def test_a_results_status_and_image_go_where_the_model_takes_them(body):
    other = ToolCall("b", "weather", {})
    history = [
        ASKED[0],
        Message("assistant", tool_calls=[CALL, other]),
        Message.tool_result(CALL, ["down", Image(PNG)], is_error=True),
        Message.tool_result(other, " "),
    ]
    image, nothing = {"image": {"format": "png", "source": encoded(PNG)}}, [{"text": "(no output)"}]
    assert body(NOVA, history, tools=[TOOL])["messages"][2]["content"] == [
        {"toolResult": {"toolUseId": "a", "content": [{"text": "down"}, image], "status": "error"}},
        {"toolResult": {"toolUseId": "b", "content": nothing, "status": "success"}},
    ]
    assert body(LLAMA, history, tools=[TOOL])["messages"][2]["content"] == [
        {"toolResult": {"toolUseId": "a", "content": [{"text": "Error: down"}]}},
        {"toolResult": {"toolUseId": "b", "content": nothing}},
        image,
    ]


def test_documents_get_names_that_bedrock_takes_and_some_text(body):
    files = [File(PDF, name=name) for name in ("Q3_€  report.pdf", "a (3)", "a", "a", "a (3)", "€")]
    *documents, text = body(NOVA, [Message("user", files)])["messages"][0]["content"]
    names = [block["document"]["name"] for block in documents]
    assert names == ["Q3 report pdf", "a (3)", "a", "a (4)", "a (3) (5)", "document"]
    assert documents[0]["document"]["source"] == encoded(PDF) and "text" in text


@pytest.mark.parametrize(
    "media_type, kind, name",
    [
        ("audio/x-wav", "audio", "wav"),
        ("video/quicktime", "video", "mov"),
        (WORD, "document", "docx"),
    ],
)
def test_files_go_by_their_type(body, media_type, kind, name):
    message = Message("user", ["See", File(b"\0data", media_type=media_type)])
    assert body(NOVA, [message])["messages"][0]["content"][1][kind]["format"] == name


def test_a_cache_point_does_not_follow_a_converted_document(body):
    message = Message("user", ["See", File(b"\0data", media_type=WORD)])
    assert body(CLAUDE, [message])["messages"][0]["content"][1] == POINT


def test_turns_alternate_and_start_with_the_user(body):
    roles = ["assistant", "user", "user", "assistant", "user"]
    history = [Message(role, text) for role, text in zip(roles, ["Hello", "A", "B", " ", "C"])]
    sent = body(NOVA, history)["messages"]
    assert [turn["role"] for turn in sent] == ["user", "assistant", "user"]
    assert sent[2]["content"] == [{"text": "A"}, {"text": "B"}, {"text": "C"}]


def test_claudes_reasoning_does_not_go_to_a_model_that_refuses_it(body, server):
    server.play([think("Hm."), "Hi."])
    reply = server.connect(f"bedrock/{CLAUDE}").complete("Hi")
    history = [Message("user", "Hi"), reply.message, Message("user", "More")]
    assert body(LLAMA, history)["messages"][1]["content"] == [{"text": "Hi."}]


@pytest.mark.parametrize(
    "said, field",
    [
        ("This model doesn't support the outputConfig field.", b"outputConfig"),
        ("Your request did not allow prompt caching.", b"cachePoint"),
    ],
)
def test_a_field_that_the_model_refuses_is_left_out_from_then_on(server, said, field):
    server.play(refuse(400, said), "{}")
    provider = server.connect(f"bedrock/{CLAUDE}")
    for _ in range(2):
        provider.complete("Hi", schema=CITY)
    assert [field in request.body for request in server.requests] == [True, False, False]
    assert b"city" in server.requests[2].body


def test_any_other_refusal_is_raised(server):
    server.play(refuse(400, "The provided model identifier is invalid."))
    with pytest.raises(reasonix.APIError, match="identifier is invalid"):
        server.connect("bedrock").complete("Hi")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "content, settings, said",
    [
        ([Image("https://h.test/a.png")], {}, "by URL"),
        ([File(b"\0", media_type="application/zip")], {}, "application/zip"),
        (" ", {}, "blank"),
        ("Hi", {"effort": "high"}, "effort"),
        ("Hi", {"logprobs": 0}, "log"),
        ("Hi", {"search": True}, "search"),
    ],
)
def test_what_converse_cannot_take_is_refused_first(server, content, settings, said):
    with pytest.raises(ConfigError, match=said):
        server.connect(f"bedrock/{LLAMA}").complete([Message("user", content)], **settings)
    assert not server.requests


def test_only_a_claude_that_continues_gets_a_prefill(body, server):
    history = [Message("user", "Count."), prefill("One, two, ")]
    assert body(CLAUDE, history)["messages"][-1]["content"][0] == {"text": "One, two,"}
    for model in (NOVA, "us.anthropic.claude-sonnet-5-5"):
        with pytest.raises(ConfigError, match="prefill"):
            server.connect(f"bedrock/{model}").complete(history)


def test_a_hint_goes_only_to_a_model_that_takes_it(body):
    extra = {HINTS: {"top_p": 0.5, "top_k": 5, "seed": 1}}
    assert body(CLAUDE, "Hi", extra=extra)["additionalModelRequestFields"] == {"top_k": 5}
    assert body(LLAMA, "Hi", extra=extra).keys() == {"messages", "inferenceConfig"}
    assert "topP" not in body("anthropic.claude-sonnet-5-5", "Hi", extra=extra)["inferenceConfig"]


def test_a_schema_does_not_keep_another_makers_model_from_its_tools(body):
    assert "outputConfig" in body("qwen.qwen3-32b-v1:0", "Hi", schema=CITY)
    assert "outputConfig" not in body("qwen.qwen3-32b-v1:0", "Hi", schema=CITY, tools=[TOOL])


def test_no_two_documents_have_one_name(body):
    files = [File(PDF, name=name) for name in ("a (3)", "a", "a")]
    content = body(CLAUDE, [Message("user", ["Compare.", *files])])["messages"][0]["content"]
    assert len({block["document"]["name"] for block in content if "document" in block}) == 3
