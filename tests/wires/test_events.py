"""What single events mean, wire by wire."""

import base64
import json

import pytest

import reasonix
from reasonix import InvalidToolCall, Usage
from reasonix.wires import turn

from ..observe import PNG
from ..sockets import DONE, delta
from .replay import replay, sse

STOP = delta("stop")


def piece(name=None, arguments=None, **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def both_ways(**function):
    return delta(function_call=function, tool_calls=[{"index": 0, "function": function}])


WHOLE_AGAIN = sse(
    {"choices": [{"message": {"tool_calls": [{"id": "2", "function": {"name": "b"}}]}}]}
)


def chat(*pieces):
    return replay("openai", *pieces)


@pytest.mark.parametrize(
    "pieces",
    [
        [DONE],
        [delta(role="assistant"), DONE],
        [STOP, delta(content="more")],
        [STOP, piece("a", "{}")],
        [delta(content="a"), delta(content="lost")[:-2]],
        [delta("stop", content="a"), b'event: error\ndata: {"error": {"mess'],
        [sse({"choices": [{"message": {"content": "a"}}]})],
        [b'{"choices": [{"message": {"content": "cut'],
    ],
)
def test_without_a_standing_end_mark_the_turn_is_not_whole(pieces):
    seen = chat(*pieces)
    assert seen.interrupted and "lost" not in seen.text


@pytest.mark.parametrize(
    "vendor, event",
    [
        (
            "anthropic",
            {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "a"}},
        ),
        ("openai-responses", {"type": "response.output_text.delta", "delta": "a"}),
        ("gemini", {"candidates": [{"content": {"parts": [{"text": "a"}]}}]}),
    ],
)
def test_done_is_no_end_mark_on_the_other_wires(vendor, event):
    seen = replay(vendor, sse(event, {"type": "novel"}, "[DONE]"))
    assert seen.interrupted and seen.text == "a"


@pytest.mark.parametrize(
    "pieces, reason",
    [
        ([delta(content="a"), DONE, delta(content="ignored")], "stop"),
        ([delta("stop", content="a")[:-1]], "stop"),
        (
            [sse("ping", "null"), b"event: stats\ndata: 5 ms\n\n", delta("STOP", content="a")],
            "stop",
        ),
        ([delta("length", content="a"), STOP], "length"),
        ([delta("stop", refusal="a")], "content_filter"),
        ([delta("length"), delta(content="a"), DONE], "length"),
        ([delta("stop", content="a"), sse({"code": 0, "message": "Success"})], "stop"),
        ([delta("bored", content="a")], "other"),
        ([delta("tool_calls", content="a")], "stop"),
        ([b'\n\n{"choices": [{"message": {"content": "a"}}]}'], "stop"),
        (
            [
                sse({"choices": [{"index": 1, "delta": {"content": "b"}}]}),
                delta("eos", content="a"),
            ],
            "stop",
        ),
    ],
)
def test_finish_reasons(pieces, reason):
    reply = chat(*pieces).reply
    assert (reply.text, reply.finish_reason, reply.usage) == ("a", reason, None)


@pytest.mark.parametrize(
    "pieces, calls",
    [
        ([piece("a", "null", id="1")], [("a", {})]),
        ([piece("a", "{}", id="1"), piece(None, '{"n": 1}')], [("a", {"n": 1})]),
        ([piece("a", '{"n', id="1"), piece("a", '": 1}', id="2")], [("a", {"n": 1})]),
        ([piece("a", text, id="1") for text in ('{"', '{"n":', '{"n":1}')], [("a", {"n": 1})]),
        ([piece("a", '{"n":', index=0), piece(None, "1}", index=1)], [("a", {"n": 1})]),
        ([piece(None, '{"n": 1}', index=0), piece("a", None, index=0)], [("a", {"n": 1})]),
        ([piece("a", '{"n": "\ud83e', id="1"), piece(None, '\udda6"}')], [("a", {"n": "🦦"})]),
        ([piece("a", "{}", index=0), piece("b", "{}", index=0)], [("a", {}), ("b", {})]),
        ([piece("a", '{"n": 1}'), piece("a", '{"n": 2}')], [("a", {"n": 1}), ("a", {"n": 2})]),
        (
            [piece("a", "", id="x", index=0), piece("b", "", id="x", index=1)],
            [("a", {}), ("b", {})],
        ),
        (
            [piece("a", "{", id="1"), piece("b", "{}", id="2"), piece(None, "}", id="1")],
            [("a", {}), ("b", {})],
        ),
        ([delta(function_call={"name": "a", "arguments": "{}"})], [("a", {})]),
        ([piece("a", "{}", id="x", index=index) for index in (0, 1)], [("a", {})]),
        ([piece("a", t, id=f"id{t}") for t in ("", '{"n":', "1}", None)], [("a", {"n": 1})]),
        ([piece("a", "{}", id="1"), piece("", "", index=5), WHOLE_AGAIN], [("a", {})]),
        ([both_ways(name="a", arguments='{"n":'), both_ways(arguments="12}")], [("a", {"n": 12})]),
    ],
)
def test_calls_are_assembled(pieces, calls):
    seen = chat(*pieces, STOP)
    assert seen.calls == calls and seen.reply.finish_reason == "tool_calls"
    assert len({call.id for call in seen.reply.tool_calls}) == len(calls)


@pytest.mark.parametrize(
    "raw, end",
    [
        ("", delta("length")),
        ("", DONE),
        ("{}", delta("length")),
        ("", delta("length") + delta("tool_calls")),
        ('{"n": 1}', delta("content_filter")),
        ("[1]", STOP),
        ('{"n": NaN}', STOP),
        ('{"n": 1}{"n": 2}', STOP),
        ('{"n":' * 70 + "1" + "}" * 70, STOP),
    ],
)
def test_a_doubtful_call_is_invalid_and_never_a_chunk(raw, end):
    seen = chat(piece("wipe", raw, id="1"), end)
    assert seen.calls == []
    assert seen.reply.invalid_tool_calls == (InvalidToolCall("1", "wipe", raw),)


def test_a_cut_nested_object_is_not_taken_for_a_resend():
    assert chat(piece("a", '{"n":', id="1"), piece(None, '{"n":1}'), STOP).calls == []


def test_a_call_with_no_arguments_yet_is_announced_before_the_cut():
    assert chat(piece("wipe", "", id="1")).chunks == [reasonix.ToolCallStart("1", "wipe")]


def test_made_up_ids_differ_from_turn_to_turn():
    assert len({chat(piece("a", "{}"), STOP).reply.tool_calls[0].id for _ in range(3)}) == 3


@pytest.mark.parametrize(
    "pieces, reasoning, text",
    [
        (["\n <think>a < b</think>", "\n\n", "yes"], "a < b", "yes"),
        (["Use <think>x</think>"], "", "Use <think>x</think>"),
        (["<thi"], "", "<thi"),
        (["<think>never closed </th"], "never closed </th", ""),
        ([" ", "<", "b>"], "", " <b>"),
        (["lone \ud83e", "!"], "", "lone \ufffd!"),
    ],
)
def test_only_a_leading_think_block_is_reasoning(pieces, reasoning, text):
    seen = chat(*(delta(content=each) for each in pieces), STOP)
    assert (seen.reply.reasoning, seen.reply.text, seen.text) == (reasoning, text, text)


def test_usage_survives_a_later_empty_report_and_a_cut():
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_cache_hit_tokens": 4}
    reports = sse({"usage": usage, "model": "m-1"}, {"usage": {"total_tokens": 11}})
    assert chat(STOP, reports).reply.usage == Usage(9, 2, 4)
    error = chat(delta(content="a"), reports).error
    assert (error.usage, error.partial.usage, error.partial.model) == (*[Usage(9, 2, 4)] * 2, "m-1")


@pytest.mark.parametrize(
    "vendor, event",
    [
        ("openai", {"error": {"message": "Overloaded"}}),
        ("openai", {"object": "error", "message": "worker died", "code": 500}),
        ("openai", {"choices": [{"delta": {}, "error": {"code": 502, "message": "gone"}}]}),
        ("openai", {"choices": [{"delta": {}, "finish_reason": "insufficient_system_resource"}]}),
        ("openai", {"x_groq": {"error": "over capacity"}}),
        (
            "anthropic",
            {"type": "message_delta", "delta": {"stop_reason": "schema_enforcement_failed"}},
        ),
        ("anthropic", {"type": "error", "message": "Internal error"}),
        ("openai-responses", {"type": "error", "code": "rate_limit_exceeded", "message": "slow"}),
        ("openai-responses", {"type": "response.failed", "response": {}}),
        ("gemini", {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}),
    ],
)
def test_a_passing_error_in_the_stream_interrupts(vendor, event):
    error = replay(vendor, sse(event)).error
    assert isinstance(error, reasonix.StreamInterruptedError) and error.reason == "upstream"
    assert isinstance(error.__cause__, reasonix.APIError) and error.__context__ is None


def test_an_error_overrules_the_end_mark_and_earlier_chunks_come_first():
    seen = chat(delta("stop", content="a") + piece("b", "{}") + STOP + sse({"error": "bad"}))
    assert (seen.text, seen.calls, type(seen.error)) == ("a", [], reasonix.APIError)


@pytest.mark.parametrize("data", ['{"choices": [', "[" * 100_000, '{"choices": 5}', "{} {}"])
def test_a_whole_event_that_is_broken_is_a_protocol_error(data):
    error = chat(sse(data), STOP).error
    assert isinstance(error, reasonix.ProtocolError) and error.__context__ is None


@pytest.mark.parametrize(
    "flood",
    [delta(content="x" * 99), piece("a", "x" * 99, id="1"), piece("a", "{}")],
    ids=["text", "arguments", "calls"],
)
def test_a_reply_has_a_size_limit(monkeypatch, flood):
    monkeypatch.setattr(turn, "MAX_REPLY", 5000)
    pieces = [flood.replace(b'"a"', b'"a%d"' % (i * (b"{}" in flood))) for i in range(99)]
    assert "over the limit" in str(chat(*pieces, STOP).error)


def test_state_that_could_not_be_stored_is_refused():
    deep = json.loads("[" * 99 + "]" * 99)
    assert "nested" in str(chat(delta("stop", reasoning_details=[{"data": deep}])).error)


@pytest.mark.parametrize(
    "vendor, whole",
    [
        (
            "anthropic",
            {
                "type": "message",
                "content": [
                    {"type": "thinking", "thinking": "hm", "signature": "s"},
                    {"type": "text", "text": "ok"},
                    {"type": "tool_use", "id": "1", "name": "a", "input": {"n": 1}},
                ],
                "stop_reason": "tool_use",
                "usage": {"input_tokens": 3, "output_tokens": 2},
            },
        ),
        (
            "openai-responses",
            {
                "object": "response",
                "status": "completed",
                "output": [
                    {"type": "reasoning", "summary": [{"text": "hm"}]},
                    {"type": "web_search_call"},
                    {"type": "message", "content": [{"text": "o"}]},
                    {"type": "message", "content": [{"text": "k"}]},
                    {"type": "function_call", "call_id": "1", "name": "a", "arguments": '{"n":1}'},
                ],
                "usage": {"input_tokens": 3, "output_tokens": 2},
            },
        ),
        (
            "gemini",
            [
                {"candidates": [{"content": {"parts": [{"text": "hm", "thought": True}]}}]},
                {"candidates": [{"content": {"parts": [{"text": "ok"}]}}]},
                {
                    "candidates": [
                        {
                            "content": {
                                "parts": [{"functionCall": {"name": "a", "args": {"n": 1}}}]
                            },
                            "finishReason": "STOP",
                        }
                    ],
                    "usageMetadata": {"promptTokenCount": 3, "candidatesTokenCount": 2},
                },
            ],
        ),
    ],
)
def test_an_answer_that_was_not_streamed_is_decoded(vendor, whole):
    seen = replay(vendor, json.dumps(whole, indent=1).encode())
    assert (seen.reply.reasoning, seen.text, seen.calls) == ("hm", "ok", [("a", {"n": 1})])
    assert seen.reply.usage == Usage(3, 2)


def test_responses_calls_are_told_apart_without_an_output_index():
    def item(call_id, **more):
        return {"type": "function_call", "call_id": call_id, "name": call_id, **more}

    def fragment(call_id, text):
        return {"type": "response.function_call_arguments.delta", "item_id": call_id, "delta": text}

    final = [item("a", arguments='{"n":1}'), item("b", arguments='{"n":2}')]
    seen = replay(
        "openai-responses",
        sse(
            *({"type": "response.output_item.added", "item": item(name)} for name in "ab"),
            fragment("a", '{"n":1}'),
            fragment("b", '{"n"'),
            {"type": "response.completed", "response": {"output": final}},
        ),
    )
    assert seen.calls == [("a", {"n": 1}), ("b", {"n": 2})]


def added(arguments="", call_id="1", event="added", **more):
    item = {"type": "function_call", "call_id": call_id, "name": "a", "arguments": arguments}
    return {"type": f"response.output_item.{event}", "item": {**item, **more}}


@pytest.mark.parametrize(
    "events, output, calls",
    [
        ([added('{"n":1}')], [], [{"n": 1}]),
        ([added(), added(), added('{"n":1}', event="done")], [], [{"n": 1}]),
        ([added("{}", event="done")], [added('{"n":1}')], [{"n": 1}]),
        ([added("{}")], [added("{}"), added('{"n":1}', "2")], [{}, {"n": 1}]),
        ([added(event="done", status="incomplete")], [], []),
    ],
)
def test_a_responses_call_has_its_final_arguments(events, output, calls):
    end = {"type": "response.completed", "response": {"output": [e["item"] for e in output]}}
    assert replay("openai-responses", sse(*events, end)).calls == [("a", each) for each in calls]


def test_a_refusal_on_responses_is_text_and_a_content_filter():
    events = {"type": "response.refusal.delta", "delta": "no"}, {"type": "response.completed"}
    reply = replay("openai-responses", sse(*events)).reply
    assert (reply.text, reply.finish_reason) == ("no", "content_filter")


def test_no_fragment_of_a_messages_call_is_lost_and_a_restart_interrupts():
    def run(*events):
        block = {"type": "tool_use", "id": "1", "name": "a"}
        start = {"type": "content_block_start", "index": 0, "content_block": block}
        stop = {"type": "message_delta", "delta": {"stop_reason": "tool_use"}}
        return replay(
            "anthropic", sse(start, {"type": "content_block_stop", "index": 0}, *events, stop)
        )

    late = {"type": "content_block_delta", "index": 0, "delta": {"partial_json": '{"n":1}'}}
    assert run(late).calls == [("a", {"n": 1})]
    assert isinstance(run({**late, "index": 7}).error, reasonix.ProtocolError)
    assert run({"type": "message_start", "message": {}}).interrupted


def test_a_gemini_call_that_will_continue_is_not_whole():
    parts = [{"functionCall": {"name": "a", "willContinue": True}}]
    event = {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]}
    assert replay("gemini", sse(event)).reply.tool_calls == ()


def test_a_fragment_finds_its_call_by_its_id_when_its_index_is_new():
    first, second = piece("a", '{"n"', id="1", index=0), piece("b", "{}", id="2", index=1)
    seen = chat(first, second, piece(None, ": 1}", id="1", index=2), STOP)
    assert seen.calls == [("a", {"n": 1}), ("b", {})]


def test_a_thinking_part_may_be_plain_text():
    seen = chat(delta(content=[{"type": "thinking", "thinking": "hm"}]), delta("stop", content="a"))
    assert (seen.reply.reasoning, seen.text) == ("hm", "a")


def test_log_probabilities_that_came_with_the_text_are_not_counted_again_at_its_end():
    scores = [{"token": "a", "logprob": -0.5}]
    part = {"type": "output_text", "text": "a", "logprobs": scores}
    item = {"type": "message", "content": [part]}
    events = [
        {"type": "response.output_text.delta", "output_index": 0, "delta": "a", "logprobs": scores},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": {"output": [item]}},
    ]
    reply = replay("openai-responses", sse(*events)).reply
    assert reply.logprobs == (reasonix.Logprob("a", -0.5),)


def test_two_whole_objects_for_one_call_are_not_guessed_between():
    first, second = piece("a", '{"n": 1}', id="1", index=0), piece(None, '{"n": 2}', index=0)
    seen = chat(first, second, STOP)
    assert not seen.calls and seen.reply.invalid_tool_calls[0].raw == '{"n": 1}{"n": 2}'


def test_the_word_null_is_no_end_mark():
    assert chat(delta("null", content="a")).interrupted


def test_half_a_character_of_reasoning_waits_for_its_other_half():
    halves = (delta(reasoning_content=half) for half in ("\ud83e", "\udda6"))
    seen = chat(*halves, delta("stop", content="a"))
    assert seen.of(reasonix.Reasoning) == [reasonix.Reasoning("🦦")]


def test_a_call_whose_name_comes_only_at_its_end_is_announced_then():
    item = {"type": "function_call", "call_id": "1"}
    whole = {**item, "name": "a", "arguments": "{}"}
    events = [
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        {"type": "response.output_item.done", "output_index": 0, "item": whole},
        {"type": "response.completed", "response": {"output": [whole]}},
    ]
    seen = replay("openai-responses", sse(*events))
    assert seen.of(reasonix.ToolCallStart) == [reasonix.ToolCallStart("1", "a")]
    assert seen.calls == [("a", {})]


def test_an_image_or_a_text_that_the_final_output_restates_comes_once():
    drawn = {"type": "image_generation_call", "result": base64.b64encode(PNG).decode()}
    said = {"type": "message", "content": [{"type": "output_text", "text": "a"}]}
    events = [
        {"type": "response.output_item.done", "output_index": 0, "item": drawn},
        {"type": "response.output_item.done", "output_index": 1, "item": said},
        {"type": "response.completed", "response": {"output": [drawn, said, said]}},
    ]
    reply = replay("openai-responses", sse(*events)).reply
    assert (reply.text, [image.data for image in reply.images]) == ("a", [PNG])
