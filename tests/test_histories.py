"""Histories of other libraries go in, and OpenAI's dicts come out."""

import base64
import contextlib
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import reasonix as rx
from reasonix.testing import ScriptedProvider, ScriptedServer

from .observe import PDF, PNG

PICTURE, PAPER = (base64.b64encode(data).decode() for data in (PNG, PDF))
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "sig"}
USE = {"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo", "day": None}}
CALL = rx.ToolCall("t1", "weather", USE["input"])
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}}


def read(*messages):
    return list(rx.Request(messages).messages)


def sent_to(model, history):
    with ScriptedServer("ok") as server:
        server.connect(model).complete(history)
        return server.requests[0].json


@pytest.fixture
def lc():
    return pytest.importorskip("langchain_core.messages")


needs_standard_blocks = pytest.mark.skipif(
    sys.version_info < (3, 10), reason="they came with LangChain 1, which needs Python 3.10"
)
in_both_spellings = pytest.mark.parametrize(
    "standard", [False, pytest.param(True, marks=needs_standard_blocks)]
)


def test_anthropics_results_come_before_the_rest_of_their_turn():
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [IMAGE], "is_error": True}
    assert read(
        {"role": "assistant", "content": [{"type": "text", "text": "Looking."}, USE]},
        {"role": "user", "content": [result, {"type": "text", "text": "And?"}]},
    ) == [
        rx.Message("assistant", "Looking.", tool_calls=[CALL]),
        rx.Message.tool_result(CALL, rx.Image(PNG), is_error=True),
        rx.Message("user", "And?"),
    ]


@pytest.mark.parametrize("whole", [False, True], ids=["its content", "the response"])
def test_the_sdks_thinking_goes_back_to_anthropic_alone(whole):
    types = pytest.importorskip("anthropic.types")
    usage = {"input_tokens": 1, "output_tokens": 1}
    response = types.Message(
        id="m", type="message", role="assistant", model="c", usage=usage, content=[THINKING, USE]
    )
    history = [
        {"role": "user", "content": "Weather?"},
        response if whole else {"role": "assistant", "content": response.content},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "4"}]},
    ]
    assert sent_to("anthropic/m", history)["messages"][1]["content"] == [THINKING, USE]
    assert "sig" not in json.dumps(sent_to("openai/m", history))
    assert rx.loads(rx.dumps(read(*history))) == read(*history)


@pytest.mark.parametrize(
    ("block", "named"),
    [
        ({"type": "image", "source": {"type": "file", "file_id": "f"}}, "'file'"),
        ({"type": "image", "source": {"type": "url", "url": "chart.png"}}, "URL"),
        ({"type": "container_upload", "file_id": "f"}, "container_upload"),
        ({"type": "document", "source": {}, "citations": {"enabled": True}}, "citations"),
        (USE, "tool_use"),
    ],
)
def test_a_block_that_cannot_be_carried_is_named(block, named):
    with pytest.raises(rx.ConfigError, match=named):
        read({"role": "user", "content": [block]})


def test_langchains_messages(lc):
    broken = {"id": "t2", "name": "weather", "args": "{", "error": None}
    calls = [{"id": "t1", "name": "weather", "args": USE["input"]}]
    assert read(
        lc.SystemMessage("Be brief."),
        lc.HumanMessage("Weather?", name="ann"),
        lc.AIMessage(["Looking.", USE], tool_calls=calls, invalid_tool_calls=[broken]),
        lc.ToolMessage("Down.", tool_call_id="t1", name="weather", status="error"),
        lc.AIMessageChunk("Co") + lc.AIMessageChunk("ld."),
        lc.ChatMessage("Thanks.", role="user"),
    ) == [
        rx.Message("system", "Be brief."),
        rx.Message("user", "Weather?", name="ann"),
        rx.Message(
            "assistant",
            "Looking.",
            tool_calls=[CALL],
            invalid_tool_calls=[rx.InvalidToolCall("t2", "weather", "{")],
        ),
        rx.Message.tool_result(CALL, "Down.", is_error=True),
        rx.Message("assistant", "Cold."),
        rx.Message("user", "Thanks."),
    ]


@needs_standard_blocks
def test_langchains_attachments_in_each_spelling(lc):
    content = [
        lc.content.create_image_block(base64=PICTURE, mime_type="image/png"),
        {"type": "image", "source_type": "base64", "data": PICTURE, "mime_type": "image/png"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE}"}},
        IMAGE,
        lc.content.create_file_block(base64=PAPER, mime_type="application/pdf", filename="a.pdf"),
        lc.content.create_plaintext_block("Notes", title="n"),
    ]
    (message,) = read(lc.HumanMessage(content))
    notes = rx.File(b"Notes", media_type="text/plain", name="n")
    assert message.content == (*[rx.Image(PNG)] * 4, rx.File(PDF, name="a.pdf"), notes)


@in_both_spellings
def test_langchains_thinking_keeps_its_signature(lc, standard):
    calls = [{"id": "t1", "name": "weather", "args": USE["input"]}]
    made = lc.AIMessage(
        [{**THINKING, "index": 0}, USE],
        tool_calls=calls,
        response_metadata={"model_provider": "anthropic"},
    )
    turn = lc.AIMessage(made.content_blocks, tool_calls=calls) if standard else made
    history = [lc.HumanMessage("Weather?"), turn, lc.ToolMessage("4", tool_call_id="t1")]
    assert read(turn)[0].reasoning == "Hm."
    assert sent_to("anthropic/m", history)["messages"][1]["content"] == [THINKING, USE]


def langchains(lc, provider, content, standard, **more):
    """Return a history in which `provider` has called for the weather, as LangChain keeps it."""
    calls = [{"id": "t1", "name": "weather", "args": USE["input"]}]
    fields = {"tool_calls": calls, "response_metadata": {"model_provider": provider}, **more}
    turn = lc.AIMessage(content, **fields)
    turn = lc.AIMessage(turn.content_blocks, **fields) if standard else turn
    return [lc.HumanMessage("Weather?"), turn, lc.ToolMessage("4", tool_call_id="t1")]


@in_both_spellings
def test_langchains_calls_keep_their_place(lc, standard):
    content = [THINKING, USE, {**THINKING, "signature": "two"}, {"type": "text", "text": "So."}]
    history = langchains(lc, "anthropic", content, standard)
    assert sent_to("anthropic/m", history)["messages"][1]["content"] == content


@in_both_spellings
def test_langchains_signatures_go_back_to_gemini_alone(lc, standard):
    content = [
        {"type": "thinking", "thinking": "Hm.", "signature": "sig1"},
        {"type": "text", "text": "Looking.", "extras": {"signature": "sig2"}},
    ]
    more = {"__gemini_function_call_thought_signatures__": {"t1": "sig3"}}
    for kwargs, last in (({}, None), (more, "sig3")):
        history = langchains(lc, "google_genai", content, standard, additional_kwargs=kwargs)
        thought, text, call = sent_to("gemini/m", history)["contents"][1]["parts"]
        assert thought == {"text": "Hm.", "thought": True, "thoughtSignature": "sig1"}
        assert text == {"text": "Looking.", "thoughtSignature": "sig2"}
        assert call["functionCall"]["name"] == "weather"
        assert last is None or call["thoughtSignature"] == last
        assert "sig1" not in json.dumps(sent_to("anthropic/m", history))


@in_both_spellings
def test_langchains_encrypted_reasoning_goes_back_to_openai_alone(lc, standard):
    summary = [{"type": "summary_text", "text": "Hm."}]
    content = [
        {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "sig"},
        {"type": "text", "text": "Looking.", "id": "msg_1", "phase": "commentary"},
        {"type": "function_call", "id": "fc_1", "call_id": "t1", "name": "w", "arguments": "{}"},
    ]
    history = langchains(lc, "openai", content, standard)
    _, thought, text, call, _ = sent_to("openai-responses", history)["input"]
    assert (thought["encrypted_content"], text["phase"]) == ("sig", "commentary")
    assert call["call_id"] == "t1" and read(history[1])[0].reasoning == "Hm."
    assert "sig" not in json.dumps(sent_to("anthropic/m", history))


def test_half_a_call_that_a_library_has_closed_never_runs(lc):
    ran = []

    def remove(path: str) -> None:
        ran.append(path)

    def piece(id, args):
        chunk = {"id": id, "name": "remove", "args": args, "index": ord(id)}
        return lc.AIMessageChunk("", tool_call_chunks=[chunk])

    uses = [
        {"type": "tool_use", "id": id, "name": "remove", "input": {"path": path}}
        for id, path in (("a", "/tmp/a"), ("b", "/tmp"))
    ]
    calls = [{"id": use["id"], "name": "remove", "args": use["input"]} for use in uses]
    for turn in (
        piece("a", '{"path": "/tmp/a"}') + piece("b", '{"path": "/tmp'),
        {"type": "message", "role": "assistant", "content": uses, "stop_reason": "max_tokens"},
        lc.AIMessage(uses, tool_calls=calls, response_metadata={"stop_reason": "max_tokens"}),
    ):
        agent = rx.Agent(ScriptedProvider("Done."), tools=[remove])
        result = agent.run([{"role": "user", "content": "Clean up."}, turn])
        assert ran == ["/tmp/a"] and "cut off" in result.messages[3].text
        ran.clear()


KINDS = [
    "text", "image", "document", "search_result", "tool_use", "tool_result", "thinking",
    "reasoning", "non_standard", "file", "text-plain", "image_url", "function_call", "base64",
    "url", "content", "message", "ai", "human", "tool", "chat", "user", "assistant", "max_tokens",
    "google_genai", "openai", "t1", "image/png", "https://x.test/a.png",
]  # fmt: skip
FIELDS = [
    "id", "name", "role", "text", "content", "source", "input", "args", "extras", "summary",
    "signature", "data", "media_type", "mime_type", "url", "title", "value", "tool_use_id",
    "tool_call_id", "stop_reason", "model_provider", "tool_calls", "citations",
    "invalid_tool_calls", "tool_call_chunks", "response_metadata", "encrypted_content", "caller",
    "metadata",
]  # fmt: skip


def dicts_of(values):
    typed = st.fixed_dictionaries({"type": st.sampled_from(KINDS)})
    return st.builds(
        dict.__or__, typed, st.dictionaries(st.sampled_from(FIELDS), values, max_size=4)
    )


VALUES = st.recursive(
    st.sampled_from([*KINDS, None, True, 0, 1.5, "", "{", "\ud800", [], {}]),
    lambda values: st.lists(values, max_size=2) | dicts_of(values),
    max_leaves=4,
)
OPENINGS = [
    *({"type": "message", "role": role} for role in ("user", "assistant")),
    *({"type": kind, "additional_kwargs": {}} for kind in ("ai", "human", "tool", "chat")),
]


@given(
    st.sampled_from(OPENINGS),
    st.lists(dicts_of(VALUES), max_size=2),
    st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=1),
)
def test_any_dict_is_read_into_what_can_be_stored_or_is_refused_by_name(opening, content, more):
    with contextlib.suppress(rx.ConfigError):
        messages = read({**opening, "content": content, **more})
        assert rx.loads(rx.dumps(messages)) == messages
        json.dumps(rx.to_openai(messages))


def test_what_langchain_has_and_we_cannot_carry_is_named(lc):
    for message, named in [
        (lc.FunctionMessage("4", name="f"), "function"),
        (lc.RemoveMessage(id="1"), "remove"),
        (lc.AIMessage("", additional_kwargs={"audio": {"id": "a"}}), "audio"),
        (lc.AIMessage("", additional_kwargs={"function_call": {"name": "f"}}), "function_call"),
        (lc.AIMessage([{"type": "server_tool_call", "id": "s"}]), "server_tool_call"),
        (lc.HumanMessage([{"type": "file", "file_id": "f"}]), "file_id"),
    ]:
        with pytest.raises(rx.ConfigError, match=named):
            read(message)


def test_dicts_are_what_openai_is_sent_and_read_back_alike():
    history = [
        rx.Message("system", "Be brief."),
        rx.Message("user", ["Look.", rx.Image(PNG), rx.File(PDF), rx.File(b"text", name="a.txt")]),
        rx.Message("assistant", tool_calls=[CALL], reasoning="Hm."),
        rx.Message.tool_result(CALL, ["Down.", rx.Image(PNG)], is_error=True),
        rx.Message("assistant", "Cold."),
    ]
    dicts = rx.to_openai(history)
    assert dicts == sent_to("openai/m", history)["messages"] == rx.to_openai(dicts)


def test_a_history_can_be_written_a_message_at_a_time():
    call = rx.ToolCall("x" * 41, "weather")
    (asked,) = rx.to_openai([rx.Message("assistant", tool_calls=[call])])
    (answered,) = rx.to_openai([rx.Message.tool_result(call, "4")])
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"]
    assert len(answered["tool_call_id"]) == 40 and rx.to_openai([]) == []


def test_an_assistants_image_waits_for_the_results_of_its_calls():
    turn = rx.Message("assistant", rx.Image(PNG), tool_calls=[CALL])
    dicts = rx.to_openai([turn, rx.Message.tool_result(CALL, "4")])
    assert [each["role"] for each in dicts] == ["assistant", "tool", "user"]
    assert PICTURE in dicts[2]["content"][1]["image_url"]["url"]


def test_what_openai_cannot_take_is_named():
    with pytest.raises(rx.ConfigError, match="video"):
        rx.to_openai([rx.Message("user", rx.File(b"\0", media_type="video/mp4"))])


def test_a_turn_that_claude_paused_is_known_for_one():
    text = {"type": "text", "text": "The sky"}
    paused = {
        "type": "message",
        "role": "assistant",
        "content": [text],
        "stop_reason": "pause_turn",
    }
    history = read({"role": "user", "content": "Colour?"}, paused)
    assert "paused" in history[1].state
    assert rx.Agent(ScriptedProvider(" is blue.")).run(history).text == "The sky is blue."


def test_a_call_that_claudes_own_code_made_is_refused():
    use = {**USE, "caller": {"type": "code_execution_20260120", "tool_id": "s"}}
    with pytest.raises(rx.ConfigError, match="'caller'"):
        read({"role": "assistant", "content": [use]})


def test_an_image_in_claudes_turn_is_kept():
    turn = {"role": "assistant", "content": [IMAGE, {"type": "text", "text": "Here."}]}
    assert read(turn)[0].content == (rx.Image(PNG), "Here.")
