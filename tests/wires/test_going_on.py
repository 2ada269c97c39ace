"""Turns that go on: prefill, pauses, summaries, and the blocks that must go back."""

import json
from pathlib import Path

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reasonix
from reasonix import Message, Tool
from reasonix.broker import Broker
from reasonix.messages import is_paused, prefill
from reasonix.testing import ScriptedProvider, finish, raw
from reasonix.wires.history import arrange
from reasonix.wires.state import answer_of, is_signed_summary, summary_request
from reasonix.wires.turn import Overlap
from reasonix.wires.wire import Target

from ..observe import Seen
from ..sockets import delta
from .replay import replay, sse

ASKED = Message("user", "Colour?")
CUT = [ASKED, prefill("The sky ")]
SONNET = "anthropic/claude-sonnet-5-5"


@pytest.mark.parametrize(
    "ref, flags, fields",
    [
        ("deepseek", {"prefix": True}, {}),
        ("mistral", {"prefix": True}, {}),
        ("moonshot", {"partial": True}, {}),
        ("alibaba", {"partial": True}, {}),
        ("vllm", {}, {"continue_final_message": True, "add_generation_prompt": False}),
        ("groq", {}, {}),
        ("openrouter/google/gemini-2.5-flash", {}, {}),
    ],
)
def test_a_prefill_has_its_vendors_flags(sent, ref, flags, fields):
    body = sent(ref, CUT)
    assert body["messages"][-1] == {"role": "assistant", "content": "The sky", **flags}
    assert body.items() >= fields.items()
    unasked = sent(ref, [ASKED, Message("assistant", "The sky")])
    assert len(unasked["messages"][-1]) == 2 and not unasked.keys() & fields.keys()


@pytest.mark.parametrize("base", ["", "/v1", "/beta"])
def test_deepseek_continues_on_its_beta_path(posted, base):
    request = posted("deepseek", CUT, options={"base_url": f"https://api.deepseek.com{base}"})
    assert request.url == "https://api.deepseek.com/beta/chat/completions"


@pytest.mark.parametrize(
    "ref", ["anthropic/claude-haiku-4-5", "gemini/gemini-2.5-flash", "lmstudio"]
)
def test_only_the_continuation_is_yielded(server, ref):
    server.play([" ", "is blue."])
    seen = Seen(server.connect(ref).stream(CUT))
    assert seen.text == seen.reply.text == "is blue." and b'"The sky"' in server.requests[0].body


def test_the_scripted_provider_continues_as_well():
    assert ScriptedProvider(" is blue.").complete(CUT).text == "is blue."


@pytest.mark.parametrize(
    "said, new", [("The sky is blue.", "is blue."), ("The sea", "The sea"), ("The", "The")]
)
def test_mistrals_echo_is_dropped_and_what_only_looks_like_one_is_not(server, said, new):
    server.play(list(said))
    assert server.connect("mistral").complete(CUT).text == new


@given(text=st.text("ab \n", max_size=12), echoes=st.booleans(), data=st.data())
def test_nothing_is_lost_or_doubled_at_any_cut_or_chunking(text, echoes, data):
    shown = text[: data.draw(st.integers(0, len(text)))]
    answer = text if echoes else text[len(shown.rstrip()) :]
    edges = sorted(data.draw(st.sets(st.integers(0, len(answer)))) | {0, len(answer)})
    overlap = Overlap(shown, echoes)
    new = [overlap.strip(answer[start:end]) for start, end in zip(edges, edges[1:])]
    assert shown + "".join(new) + overlap.give_up() == text


@pytest.mark.parametrize(
    "ref, settings",
    [
        *[(ref, {}) for ref in ("openai", "openai-responses", "azure", "ollama", "xai", SONNET)],
        *[(ref, {}) for ref in ("anthropic", "gemini/gemini-3.8-flash", "openrouter")],
        ("deepseek", {"tools": [Tool("a")]}),
        ("llamacpp", {"tools": [Tool("a")], "tool_choice": "a"}),
        ("llamacpp", {"schema": {"type": "object"}}),
        ("alibaba", {"effort": "low"}),
        ("anthropic/claude-haiku-4-5", {"effort": "low"}),
    ],
)
def test_a_prefill_that_may_not_work_is_refused_first(server, ref, settings):
    with pytest.raises(reasonix.ConfigError, match="prefill"):
        server.connect(ref).stream(CUT, **settings)
    assert not server.requests


def test_a_prefill_with_reasoning_goes_only_where_that_is_unsigned(sent):
    thought = [ASKED, attrs.evolve(prefill("The sky"), reasoning="Hm.")]
    for ref in ("deepseek", "llamacpp"):
        assert sent(ref, thought)["messages"][-1]["reasoning_content"] == "Hm."
    for ref in ("mistral", "anthropic/claude-haiku-4-5", "gemini/gemini-2.5-flash"):
        with pytest.raises(reasonix.ConfigError, match="reasoning"):
            sent(ref, thought)


def claude_turn(blocks, reason="end_turn", vendor="anthropic"):
    starts = [
        {"type": "content_block_start", "index": index, "content_block": block}
        for index, block in enumerate(blocks)
    ]
    end = {"type": "message_delta", "delta": {"stop_reason": reason}}
    return replay(vendor, sse(*starts, end, {"type": "message_stop"}))


SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "sky"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
COMPACTED = {"type": "compaction", "content": "So far."}
MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.mark.parametrize("block, reason", [(SEARCH, "pause_turn"), (COMPACTED, "compaction")])
def test_a_paused_turn_goes_back_even_without_text(sent, block, reason):
    reply = claude_turn([block], reason).reply
    assert reply.finish_reason == "other" and is_paused(reply.message)
    last = sent("anthropic", [ASKED, reply.message])["messages"][-1]
    assert last == {"role": "assistant", "content": [block | MARK]}


def test_another_vendor_is_asked_to_go_on(sent):
    paused = claude_turn([{"type": "text", "text": "Let me see."}], "pause_turn").reply.message
    messages = sent("openai", [ASKED, paused])["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "user"]


def test_gemini_goes_on_from_its_token(server):
    server.play(["The sky", finish("paused")])
    provider = server.connect("gemini")
    reply = provider.complete([ASKED])
    assert reply.finish_reason == "length" and is_paused(reply.message)
    provider.complete([ASKED, reply.message, reply.message])
    assert server.requests[1].json == {**server.requests[0].json, "continuationToken": "scripted"}
    provider.complete([ASKED, attrs.evolve(reply.message, state={"paused": True})])
    assert [turn["role"] for turn in server.requests[2].json["contents"]][1:] == ["model", "user"]


def test_a_pause_can_be_scripted_in_memory():
    assert is_paused(ScriptedProvider(["So", finish("paused")]).complete("hi").message)


def test_claudes_own_summary_is_asked_for_and_sent_back(posted, sent):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    asking = [ASKED, summary_request("Sum up.")]
    request = posted(SONNET, asking, schema=schema, stop=".", effort="low")
    body = json.loads(request.body)
    assert body["compaction"] == {"type": "summarize", "instructions": "Sum up."}
    assert request.headers["anthropic-beta"] == "compact-2026-09-04"
    assert "Sum up." not in str(body["messages"]) and "stop_sequences" not in body
    assert body["output_config"] == {"effort": "low"}

    block = {**COMPACTED, "signature": "signed"}
    reply = claude_turn([block], "compaction").reply
    assert (reply.text, reply.finish_reason) == ("So far.", "stop")
    assert is_signed_summary(reply.message) and not is_paused(reply.message)
    request = posted(SONNET, [reply.message, ASKED])
    assert json.loads(request.body)["messages"][0] == {"role": "assistant", "content": [block]}
    assert request.headers["anthropic-beta"] == "compact-2026-09-04"
    for other in ("openai", "anthropic/claude-haiku-4-5"):
        first = sent(other, [reply.message, ASKED])["messages"][0]
        assert first["role"] == "user" and "So far." in str(first) and "signed" not in str(first)
        assert sent(other, asking) == sent(other, [ASKED, Message("user", "Sum up.")])


def test_claudes_own_summary_passes_the_broker(server):
    block = {**COMPACTED, "signature": "signed"}
    server.play(raw(sse({"type": "message", "content": [block], "stop_reason": "compaction"})))
    with Broker({"m": server.connect(SONNET)}, token="t" * 32) as broker:
        remote = reasonix.connect("broker/m", base_url=broker.url, api_key="t" * 32)
        assert is_signed_summary(remote.complete([ASKED, summary_request("Sum up.")]).message)
    assert server.requests[0].json["compaction"]["type"] == "summarize"


def test_a_summary_sees_the_system_text_of_the_other_turns(sent):
    free = {"type": "object"}
    asking = attrs.evolve(summary_request("Sum up."), state={"summarize": True, "schema": free})
    assert sent(SONNET, [ASKED, asking])["system"] == sent(SONNET, schema=free)["system"]


def test_after_a_fallback_the_first_models_thinking_and_calls_stay_behind(sent):
    thinking = {"type": "thinking", "thinking": "hm", "signature": "s"}
    listing = {"type": "mcp_tool_listing", "mcp_server_name": "m", "tools": []}
    fallback = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
    declined = {"type": "tool_use", "id": "c", "name": "launch", "input": {}}
    kept = [listing, SEARCH, FOUND, {"type": "text", "text": "One"}]
    after = [fallback, thinking, {"type": "text", "text": " two"}]
    seen = claude_turn([thinking, *kept, {**SEARCH, "id": "open"}, declined, *after])
    assert (seen.calls, seen.reply.finish_reason, seen.reply.model) == ([], "stop", "b")
    back = sent("anthropic", [ASKED, seen.reply.message, ASKED])["messages"][1]
    assert back["content"] == [*kept, *after]


def responses_turn(*items):
    events = [
        {"type": f"response.output_item.{phase}", "output_index": index, "item": item}
        for index, item in enumerate(items)
        for phase in ("added", "done")
    ]
    end = {"type": "response.completed", "response": {"output": list(items)}}
    return replay("openai-responses", sse(*events, end)).reply.message


def said(text, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": text}], **fields}


def test_responses_items_go_back_with_the_ids_that_pair_them(sent):
    thought = {"type": "reasoning", "summary": [], "encrypted_content": "x"}
    search = {"type": "web_search_call", "id": "ws", "action": {"type": "search", "query": "q"}}
    code = {"type": "code_interpreter_call", "id": "ci", "container_id": "box"}
    first, second = thought | {"id": "r1"}, thought | {"id": "r2"}
    history = [
        ASKED,
        responses_turn(first, search, second, code, thought | {"id": "r3"}, said("a")),
    ]
    assert sent("openai-responses", history)["input"][1:-1] == [first, search, thought, thought]
    with_tool = sent("openai-responses", history, extra={"tools": [{"type": "code_interpreter"}]})
    assert with_tool["input"][1:-1] == [first, search, second, code, thought]


def test_a_compaction_item_goes_back_even_alone(sent):
    item = {"type": "compaction", "id": "c", "encrypted_content": "x"}
    turn = responses_turn(item | {"created_by": "server"}, {"type": "computer_call"})
    assert sent("openai-responses", [ASKED, turn])["input"][1:] == [item]


def test_commentary_is_in_the_text_and_not_in_the_answer():
    message = responses_turn(
        said("Counting. ", phase="commentary"), said("4", phase="final_answer")
    )
    assert (message.text, answer_of(message)) == ("Counting. 4", "4")
    assert answer_of(attrs.evolve(message, content="edited")) == "edited"


def test_mistrals_signed_thinking_goes_back(server, sent):
    def thinking(text, **fields):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}], **fields}

    pieces = [thinking("one "), thinking("two", signature="s"), thinking("", signature="s")]
    server.play([*(raw(delta(content=[piece])) for piece in pieces), "Blue."])
    message = server.connect("mistral").complete("hi").message
    assert sent("mistral", [ASKED, message, ASKED])["messages"][1]["content"] == [
        thinking("one two", signature="s"),
        {"type": "text", "text": "Blue."},
    ]


def test_forged_state_cannot_name_a_file_on_gemini(sent):
    file = {"fileData": {"fileUri": "files/secret"}}
    state = {"vendor": "gemini", "layout": [{"with": file}, {"text": 1, "with": file}]}
    assert "secret" not in json.dumps(sent("gemini", [Message("assistant", "a", state=state)]))


#: By model, what its history in formats/turns-2.json must bring back.
STORED_MARKS = {
    SONNET: ['"signature": "summary"', '"ttl": "1h"', '"encrypted_index"', '"server_tool_use"'],
    "gemini/m": ['"thoughtSignature": "signed image"', '"continuationToken": "scripted"'],
    "mistral/m": ['"signature": "thought"'],
    "openai-responses/m": ['"id": "r"', '"id": "ws"', '"commentary"', '"prompt_cache_breakpoint"'],
    "bedrock/m": ['"signature": "sig"', '"redactedContent"', '"server_tool_use"', '"toolResult"'],
}


@pytest.mark.parametrize("ref", STORED_MARKS)
def test_turns_that_a_release_stored_go_back_with_their_state(server, ref):
    stored = (Path(__file__).parent.parent / "formats/turns-2.json").read_text()
    history = reasonix.loads(json.dumps(json.loads(stored)[ref]))
    server.play("ok")
    server.connect(ref).complete(history, tools=[Tool("a")])
    body = json.dumps(server.requests[0].json)
    assert [mark for mark in STORED_MARKS[ref] if mark not in body] == []


def test_each_call_takes_one_slot_and_none_is_searched_for():
    compared = []

    class Id(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared.append(other)
            return str.__eq__(self, other)

    calls = [reasonix.ToolCall(Id(n // 2), "f", {"n": n}) for n in range(200)]
    layout = [{"call": name} for name in (*["lost"] * 200, ["0"], "7", "7", "7")]
    turn = Message("assistant", tool_calls=calls, state={"vendor": "v", "layout": layout})
    order = [call.arguments["n"] for call, _ in arrange(turn, Target("v", "m"))]
    assert order == [14, 15, *range(14), *range(16, 200)] and len(compared) < 400


def test_a_cache_mark_goes_on_the_last_block_that_may_have_one(sent):
    thinking = {"type": "thinking", "thinking": "hm", "signature": "s"}
    listing = {"type": "mcp_tool_listing", "mcp_server_name": "m", "tools": []}
    paused = claude_turn([thinking, SEARCH, listing], "pause_turn").reply.message
    last = sent("anthropic", [ASKED, paused])["messages"][-1]
    assert last["content"] == [thinking, SEARCH | MARK, listing]


def test_reasoning_that_responses_could_not_read_back_stays_behind(sent):
    turn = responses_turn({"type": "reasoning", "id": "r", "summary": []}, said("a"))
    assert "reasoning" not in json.dumps(sent("openai-responses", [ASKED, turn, ASKED])["input"])
