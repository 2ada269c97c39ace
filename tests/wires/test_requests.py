"""The bodies that go out."""

import base64
import json
import re

import attrs
import pytest

import reasonix
from reasonix import File, Image, InvalidToolCall, Message, Tool, ToolCall
from reasonix.testing import call, raw, refuse, think

from ..observe import PDF, PNG, VENDORS
from ..sockets import delta
from .replay import replay, sse

PNG64, PDF64 = base64.b64encode(PNG).decode(), base64.b64encode(PDF).decode()
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = Tool("weather", "Look it up.", CITY)
CALL = ToolCall("c1", "weather", {"city": "Oslo"})
CONVERSATION = [
    Message("system", "Be brief."),
    Message("user", ["Look:", Image(PNG), File(PDF, name="a.pdf")]),
    Message("assistant", "Checking.", tool_calls=[CALL]),
    Message.tool_result(CALL, ["4 degrees", Image(PNG)]),
]
SETTINGS = {"tools": [WEATHER], "tool_choice": "weather", "temperature": 0, "max_tokens": 5000}
SETTINGS |= {"schema": CITY, "effort": "low"}
MARK = {"cache_control": {"type": "ephemeral"}}


def test_chat(sent):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG64}"}}
    file = {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{PDF64}"}
    function = {"name": "weather", "arguments": '{"city":"Oslo"}'}
    tool = {"name": "weather", "description": "Look it up.", "parameters": CITY}
    assert sent("openai", CONVERSATION, stop="END", **SETTINGS) == {
        "model": "m",
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": [{"type": "function", "function": tool}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "temperature": 0,
        "stop": ["END"],
        "max_completion_tokens": 5000,
        "reasoning_effort": "low",
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": CITY, "strict": True},
        },
        "messages": [
            {"role": "system", "content": "Be brief."},
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "Look:"},
                    image,
                    {"type": "file", "file": file},
                ],
            },
            {
                "role": "assistant",
                "content": "Checking.",
                "tool_calls": [{"id": "c1", "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": "c1", "content": "4 degrees"},
            {
                "role": "user",
                "content": [{"type": "text", "text": "Attached to the result of call c1:"}, image],
            },
        ],
    }


def test_messages(sent):
    def text(words):
        return {"type": "text", "text": words}

    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": PNG64},
    }
    pdf = {"type": "base64", "media_type": "application/pdf", "data": PDF64}
    use = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [text("4 degrees"), image]}
    history = [*CONVERSATION, Message("user", "Thanks")]
    assert sent("anthropic/claude-sonnet-5", history, stop="END", **SETTINGS) == {
        "model": "claude-sonnet-5",
        "stream": True,
        "max_tokens": 5000,
        "temperature": 0,
        "stop_sequences": ["END"],
        "thinking": {"type": "adaptive", "display": "summarized"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": CITY}},
        "tool_choice": {"type": "tool", "name": "weather"},
        "tools": [{"name": "weather", "description": "Look it up.", "input_schema": CITY}],
        "system": [text("Be brief.") | MARK],
        "messages": [
            {
                "role": "user",
                "content": [text("Look:"), image, {"type": "document", "source": pdf}],
            },
            {"role": "assistant", "content": [text("Checking."), use]},
            {"role": "user", "content": [result, text("Thanks") | MARK]},
        ],
    }


def test_responses(sent):
    def text(words):
        return {"type": "input_text", "text": words}

    image = {"type": "input_image", "image_url": f"data:image/png;base64,{PNG64}", "detail": "auto"}
    file = {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{PDF64}"}
    function = {"call_id": "c1", "name": "weather", "arguments": '{"city":"Oslo"}'}
    assert sent("openai-responses", CONVERSATION, **SETTINGS) == {
        "model": "m",
        "stream": True,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": 5000,
        "temperature": 0,
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {
            "format": {"type": "json_schema", "name": "answer", "schema": CITY, "strict": True}
        },
        "tool_choice": {"type": "function", "name": "weather"},
        "tools": [{"type": "function", **attrs.asdict(WEATHER)}],
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [text("Look:"), image, {"type": "input_file", **file}]},
            {"type": "message", "role": "assistant", "content": "Checking."},
            {"type": "function_call", **function},
            {"type": "function_call_output", "call_id": "c1", "output": [text("4 degrees"), image]},
        ],
    }


def test_gemini(sent):
    image = {"inlineData": {"mimeType": "image/png", "data": PNG64}}
    pdf = {"inlineData": {"mimeType": "application/pdf", "data": PDF64}}
    function = {"name": "weather", "description": "Look it up.", "parametersJsonSchema": CITY}
    made_elsewhere = {
        "functionCall": {"id": "c1", "name": "weather", "args": {"city": "Oslo"}},
        "thoughtSignature": "skip_thought_signature_validator",
    }
    result = {"id": "c1", "name": "weather", "response": {"output": "4 degrees"}}
    assert sent(
        "gemini/gemini-3-pro", CONVERSATION, stop="END", extra={"top_p": 0.5}, **SETTINGS
    ) == {
        "generationConfig": {
            "temperature": 0,
            "topP": 0.5,
            "maxOutputTokens": 5000,
            "stopSequences": ["END"],
            "responseMimeType": "application/json",
            "responseJsonSchema": CITY,
            "thinkingConfig": {"thinkingLevel": "LOW", "includeThoughts": True},
        },
        "toolConfig": {
            "functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["weather"]}
        },
        "tools": [{"functionDeclarations": [function]}],
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Look:"}, image, pdf]},
            {"role": "model", "parts": [{"text": "Checking."}, made_elsewhere]},
            {"role": "user", "parts": [{"functionResponse": result}, image]},
        ],
    }


@pytest.mark.parametrize(
    "ref, effort, fields",
    [
        ("openrouter", "high", {"reasoning": {"effort": "high"}}),
        ("deepseek", "high", {"thinking": {"type": "enabled"}, "reasoning_effort": "high"}),
        ("deepseek", "none", {"thinking": {"type": "disabled"}, "reasoning_effort": None}),
        ("alibaba", "low", {"enable_thinking": True, "thinking_budget": 2048}),
        ("llamacpp", "none", {"chat_template_kwargs": {"enable_thinking": False}}),
        (
            "anthropic/claude-opus-5",
            "none",
            {"thinking": {"type": "disabled"}, "max_tokens": 32000},
        ),
        (
            "anthropic/claude-haiku-4-5",
            "high",
            {"thinking": {"type": "enabled", "budget_tokens": 16384}},
        ),
        ("anthropic/other", "low", {"max_tokens": 10240, "output_config": None}),
        (
            "gemini/gemini-2.5-flash",
            "none",
            {"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}},
        ),
    ],
)
def test_effort_takes_each_vendors_form(sent, ref, effort, fields):
    body = sent(ref, effort=effort)
    assert {name: body.get(name) for name in fields} == fields


RECURSIVE = {
    "type": "object",
    "properties": {"next": {"$ref": "#/$defs/a"}},
    "$defs": {"a": {"type": "array", "items": {"$ref": "#/$defs/a"}}},
}


@pytest.mark.parametrize(
    "ref, schema",
    [
        ("deepseek", CITY),
        ("openai", {"type": "object"}),
        ("anthropic/claude-sonnet-4-20250514", CITY),
        ("anthropic/claude-sonnet-5", RECURSIVE),
        (
            "anthropic/claude-sonnet-5",
            {"type": "object", "additionalProperties": {"type": "string"}},
        ),
        ("gemini/gemini-2.5-pro", CITY),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_asked_for_in_words(sent, ref, schema):
    body = sent(
        ref, [Message("system", "Mine."), Message("user", "hi")], schema=schema, tools=[WEATHER]
    )
    system = json.dumps(body.get("system") or body.get("systemInstruction") or body["messages"][0])
    assert "Mine." in system and json.dumps(json.dumps(schema, separators=",:"))[1:-1] in system
    assert body.get("response_format", {"type": "json_object"}) == {"type": "json_object"}
    assert "output_config" not in body and "generationConfig" not in body


def test_anthropic_gets_closed_objects_and_bounds_in_prose(sent):
    age = {"oneOf": [{"type": "integer", "minimum": 0}, {"type": "null"}]}
    schema = {"$schema": "draft", "type": "object", "properties": {"age": age}}
    bounded = {"type": "integer", "description": '{"minimum":0}'}
    assert sent("anthropic", schema=schema)["output_config"]["format"]["schema"] == {
        "type": "object",
        "properties": {"age": {"anyOf": [bounded, {"type": "null"}]}},
        "additionalProperties": False,
    }
    assert sent("openai", schema=schema)["response_format"]["json_schema"]["strict"] is False


@pytest.mark.parametrize("vendor", [*VENDORS, "mistral", "openrouter"])
def test_urls_are_passed_on_and_text_files_go_as_text(sent, vendor):
    urls = [Image("https://pictures.test/a.webp"), File("https://papers.test/b")]
    parts = [
        *urls[: 1 if vendor == "openai" else 2],
        File("é".encode("cp1252"), media_type="text/csv", encoding="cp1252"),
    ]
    body = json.dumps(sent(vendor, [Message("user", parts)]), ensure_ascii=False)
    assert all(part.url in body for part in parts[:-1]) and "\\né\\n</file>" in body


@pytest.mark.parametrize(
    "vendor, messages, settings, said",
    [
        ("openai", "hi", {"max_tokens": 0}, "max_tokens=0"),
        ("openai", "hi", {"extra": {"max_cost": 1}}, "would limit nothing"),
        ("openai", [Message("user", File("https://papers.test/a.pdf"))], {}, "by URL"),
        ("deepseek", [Message("user", File(PDF))], {}, "PDF"),
        ("openai", [Message("system", Image(PNG))], {}, "role 'system'"),
        ("anthropic", [Message("user", "hi", name="ann")], {}, "name"),
        ("gemini", [Message("user", Image(PNG, detail="low"))], {}, "detail"),
        ("gemini", [Message("system", "only")], {}, "system text alone"),
        ("anthropic", " ", {}, "blank"),
        ("anthropic", "hi", {"effort": "low", "max_tokens": 100}, "max_tokens"),
        ("openai", [Message("assistant")], {}, "nothing to send"),
        ("openai", "hi", {"extra": {"when": object()}}, "not valid JSON"),
        (
            "gemini",
            [Message("assistant", "a", state={"vendor": "gemini", "layout": 1})],
            {},
            "damaged",
        ),
    ],
)
def test_what_a_wire_cannot_express_is_refused(sent, vendor, messages, settings, said):
    with pytest.raises(reasonix.ConfigError, match=said):
        sent(vendor, messages, **settings)


def test_extra_merges_adds_tools_and_removes(sent):
    extra = {"reasoning": {"summary": None}, "store": True, "tools": [{"type": "web_search"}]}
    body = sent("openai-responses", tools=[WEATHER], effort="low", extra=extra)
    assert (body["reasoning"], body["store"]) == ({"effort": "low"}, True)
    assert [tool["type"] for tool in body["tools"]] == ["function", "web_search"]


@pytest.mark.parametrize(
    "vendor, word", list(zip(VENDORS, ['"required"', '"any"', '"required"', '"ANY"']))
)
def test_tool_choice_and_strict_tools(sent, vendor, word):
    assert word in json.dumps(sent(vendor, tools=[Tool("a")], tool_choice="required"))
    assert "none" not in json.dumps(sent(vendor, tool_choice="none")).lower()
    assert re.search(
        '"strict": true|VALIDATED', json.dumps(sent(vendor, tools=[Tool("a", strict=True)]))
    )


def turn_of(server, vendor):
    server.play([think("deep"), "Checking.", call("weather", {"city": "Oslo"}, id="c1")])
    message = server.connect(vendor).complete("hi").message
    stored = reasonix.dumps([Message("user", "hi"), message, Message.tool_result(CALL, "4")])
    return reasonix.loads(stored)


SIGNED = {
    "anthropic": '{"type": "thinking", "thinking": "deep", "signature": "signed deep"}, {',
    "openai-responses": '"encrypted_content": "signed deep"}, {"type": "message"',
    "gemini": '"args": {"city": "Oslo"}}, "thoughtSignature": "signed weather"}',
    "deepseek": '"reasoning_content": "deep"',
    "openai": '"reasoning_content": "deep"',
    "groq": '"reasoning": "deep"',
}


@pytest.mark.parametrize("maker", SIGNED)
def test_reasoning_goes_back_to_its_maker_alone(server, sent, maker):
    history = turn_of(server, maker)
    for vendor in SIGNED:
        body = json.dumps(sent(vendor, history))
        assert "Checking." in body and "Oslo" in body
        assert SIGNED[maker] in body if vendor == maker else not re.search('deep"|signed', body)


def test_deepseek_needs_reasoning_content_even_if_empty(server, sent):
    assert sent("deepseek", turn_of(server, "gemini"))["messages"][1]["reasoning_content"] == ""


def test_an_edited_turn_keeps_its_signatures(server, sent):
    history = turn_of(server, "anthropic")
    history[1] = attrs.evolve(history[1], content="Edited to be longer.", tool_calls=[])
    blocks = sent("anthropic", history)["messages"][1]["content"]
    assert [block.get("signature") or block["text"] for block in blocks] == [
        "signed deep",
        "Edited to be longer.",
    ]


def test_anthropics_blocks_go_back_whole_and_in_order(sent):
    blocks = [
        {"type": "redacted_thinking", "data": "sealed"},
        {"type": "text", "text": "one"},
        {"type": "server_tool_use", "id": "s", "name": "search", "input": {}},
        {"type": "thinking", "thinking": "hm", "signature": "sig"},
        {"type": "text", "text": "two"},
        {"type": "thinking", "thinking": "cut before its signature"},
    ]
    events = [
        {"type": "content_block_start", "index": i, "content_block": b}
        for i, b in enumerate(blocks)
    ]
    query = {"type": "input_json_delta", "partial_json": '{"q": 1}'}
    events += [
        {"type": "content_block_delta", "index": 2, "delta": query},
        {"type": "message_stop"},
    ]
    history = [
        Message("user", "a"),
        replay("anthropic", sse(*events)).reply.message,
        Message("user", "b"),
    ]
    blocks[2]["input"] = {"q": 1}
    assert sent("anthropic", history)["messages"][1]["content"] == blocks[:-1]


def test_geminis_parts_go_back_with_their_own_signatures(sent):
    parts = [
        {"executableCode": {"code": "1"}, "thoughtSignature": "a"},
        {"text": "one"},
        {"text": "", "thoughtSignature": "b"},
    ]
    event = {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]}
    message = replay("gemini", sse(event)).reply.message
    assert sent("gemini", [Message("user", "a"), message])["contents"][1]["parts"] == parts


def test_reasoning_details_and_extra_content_go_back_as_they_came(server, sent):
    block = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "xyz"}
    pieces = [
        {**block, "text": "one "},
        {**block, "text": "two"},
        {**block, "signature": "s"},
        sealed,
    ]
    function = {"name": "weather", "arguments": "{}"}
    signed = {"id": "c1", "type": "function", "function": function, "extra_content": {"google": 1}}
    server.play(
        [
            *(raw(delta(reasoning_details=[each])) for each in pieces),
            raw(delta(tool_calls=[signed])),
        ]
    )
    message = server.connect("openrouter").complete("hi").message
    assert message.reasoning == "one two"
    back = sent("openrouter", [Message("user", "a"), message])["messages"][1]
    assert back["reasoning_details"] == [{**block, "text": "one two", "signature": "s"}, sealed]
    assert back["tool_calls"] == [signed]
    assert sent("openrouter", [{"role": "user", "content": "a"}, back])["messages"][1] == back


@pytest.mark.parametrize("ref", [*VENDORS, "mistral", "openrouter/anthropic/claude"])
def test_a_longer_history_starts_with_the_same_bytes(sent, ref):
    turn = [Message("assistant", tool_calls=[CALL]), Message.tool_result(CALL, "4")]
    history = [
        Message("system", "s"),
        Message("user", "a"),
        *turn,
        *turn,
        Message("assistant", "b"),
    ]
    history += [Message("system", "later"), Message("user", "c")]

    def prefix(count):
        text = json.dumps(sent(ref, history[:count], tools=[WEATHER]))
        return text.replace(', "cache_control": {"type": "ephemeral"}', "").rstrip("]}")

    assert all(prefix(len(history)).startswith(prefix(count)) for count in (2, 4, 6, 7))


def test_cache_marks_follow_the_tools_and_the_last_message(sent):
    assert sent("anthropic", tools=[Tool("a"), Tool("b")])["tools"][1].items() >= MARK.items()
    marked = sent(
        "openrouter/anthropic/claude", [Message("system", "s"), *[Message("user", "a")] * 2]
    )
    assert ["cache_control" in m["content"][0] for m in marked["messages"]] == [True, False, True]


def test_a_broken_history_is_repaired_and_the_callers_list_left_alone(sent):
    broken = InvalidToolCall("c2", "weather", '{"ci')
    history = [
        Message("tool", "orphan", tool_call_id="c0"),
        Message("user", "a"),
        Message("assistant", tool_calls=[CALL], invalid_tool_calls=[broken]),
        Message("user", "b"),
        Message.tool_result(CALL, "late"),
        Message.tool_result(CALL, "twice"),
        Message("assistant", ""),
    ]
    before = list(history)
    messages = sent("openai", history)["messages"]
    assert [(m["role"], m["content"]) for m in messages] == [
        ("user", "a"),
        ("assistant", None),
        ("tool", "late"),
        ("tool", "Error: No result of this call was recorded. It may or may not have run."),
        ("user", "b"),
    ]
    assert messages[1]["tool_calls"][1]["function"]["arguments"] == "{}" and history == before


@pytest.mark.parametrize(
    "vendor, form", [("mistral", "[a-zA-Z0-9]{9}"), ("anthropic", r"[\w-]+"), ("openai", ".{1,40}")]
)
def test_ids_are_made_to_fit_and_to_differ(sent, vendor, form):
    odd = ToolCall("functions.weather:0" * 3, "weather")
    turn = [Message("assistant", tool_calls=[odd]), Message.tool_result(odd, "4")]
    body = json.dumps(sent(vendor, [Message("user", "a"), *turn, *turn]))
    first, answer, second, next_answer = re.findall(r'id": "(.*?)"', body)
    assert first == answer != second == next_answer and re.fullmatch(form, first)


@pytest.mark.parametrize(
    "vendor, said, gone",
    [
        ("openai", "Unknown field: stream_options", "stream_options"),
        ("openai", "'max_tokens' is not supported. Use 'max_completion_tokens'", "max_tokens"),
        ("openai-responses", "Encrypted content is not supported with this model.", "include"),
    ],
)
def test_a_refused_optional_field_is_dropped_and_remembered(server, vendor, said, gone):
    server.play(refuse(400, said), "hello")
    provider = server.connect(vendor, retry=reasonix.Retry(attempts=1))
    assert [provider.complete("hi", max_tokens=9).text for _ in range(2)] == ["hello"] * 2
    assert [gone in request.json for request in server.requests] == [True, False, False]
    server.play(refuse(400, said))
    with pytest.raises(reasonix.APIError):
        provider.stream("hi")
    assert len(server.requests) == 1


def test_a_refusal_that_only_quotes_a_field_teaches_nothing(server):
    server.play(refuse(400, "bad tool include_usage"), refuse(400), "hello")
    provider = server.connect()
    with pytest.raises(reasonix.APIError):
        provider.stream("hi")
    provider.complete("hi")
    assert "stream_options" in server.requests[2].json


def test_mistral_gets_an_assistant_turn_between_a_result_and_the_user(sent):
    history = [Message("assistant", tool_calls=[CALL]), Message.tool_result(CALL, ["1", "2"])]
    messages = sent("mistral", [*history, Message("user", "a")])["messages"]
    assert [m["role"] for m in messages] == ["assistant", "tool", "assistant", "user"]
    assert messages[1]["content"] == "1\n2"


@pytest.mark.parametrize("vendor", ["anthropic", "openai-responses"])
def test_forged_state_cannot_name_a_file_of_the_account(sent, vendor):
    state = {"vendor": vendor, "layout": [{"with": {"type": "document", "content": "file-1"}}]}
    assert "file-1" not in json.dumps(sent(vendor, [Message("assistant", "a", state=state)]))


@pytest.mark.parametrize("vendor", ["anthropic", "gemini"])
def test_system_text_alone_is_refused_where_it_goes_apart(sent, vendor):
    with pytest.raises(reasonix.ConfigError, match="add a user message"):
        sent(vendor, [Message("system", "Be brief.")])


def test_an_empty_turn_is_left_out_for_gemini(sent):
    history = [Message("user", "a"), Message("assistant", ""), Message("user", "b")]
    contents = sent("gemini", history)["contents"]
    assert [part["text"] for turn in contents for part in turn["parts"]] == ["a", "b"]
    assert all(turn["parts"] for turn in contents)
