import base64
import json
import random
import re

import attrs
import pytest
import responses
from hypothesis import given
from hypothesis import strategies as st

import reasonix
from reasonix import Usage
from reasonix.testing import call, cite, fail, finish, hang, say, think
from reasonix.testing.bedrock import Converse, event_frame, frame
from reasonix.wires.body import encode, prepare
from reasonix.wires.wire import Target, wire_named

from ..observe import PATIENCE, PNG, Seen, set_after
from .replay import cuts, decode, places, replay

STEPS = [
    think("Zwei Städte 🦦"),
    say("Checking "),
    say("全部"),
    call("weather", {"city": "Ålesund"}, id="a"),
    call("clock", "", id="b"),
    finish(usage=Usage(100, 50, 20, 10)),
]
BODY = b"".join(map(Converse().speak, STEPS))
STOP = ("messageStop", {"stopReason": "end_turn"})


def delta(index, **fields):
    return "contentBlockDelta", {"contentBlockIndex": index, "delta": fields}


def start(index, **fields):
    return "contentBlockStart", {"contentBlockIndex": index, "start": fields}


def body_of(events):
    return b"".join(event_frame(*event) for event in events)


def seen_of(*events):
    return replay("bedrock", body_of(events))


def sent_back(server, reply, **settings):
    server.play("ok")
    history = [reasonix.Message("user", "Hi"), reply.message, reasonix.Message("user", "More")]
    server.connect("bedrock").complete(reasonix.loads(reasonix.dumps(history)), **settings)
    return server.requests[0].json["messages"][1]["content"]


def test_any_split_of_the_bytes_gives_the_same_chunks():
    whole, dice = replay("bedrock", BODY), random.Random(1)
    assert whole.calls == [("weather", {"city": "Ålesund"}), ("clock", {})]
    assert (whole.text, whole.reply.reasoning) == ("Checking 全部", "Zwei Städte 🦦")
    assert (whole.reply.usage, whole.reply.finish_reason) == (Usage(100, 50, 20, 10), "tool_calls")
    for _ in range(50):
        edges = [0, *sorted(dice.sample(range(len(BODY)), dice.randrange(1, 99))), len(BODY)]
        pieces = [BODY[begin:end] for begin, end in zip(edges, edges[1:])]
        assert replay("bedrock", *pieces).chunks == whole.chunks


def test_a_cut_at_any_byte_is_an_interruption_until_the_stop_is_whole():
    whole = replay("bedrock", BODY).reply
    stop = event_frame("messageStop", {"stopReason": "tool_use"})
    after_stop = BODY.index(stop) + len(stop)
    for ends, seen in cuts("bedrock", BODY):
        if ends[0] < after_stop:
            assert ends[-1] < after_stop
            assert seen.interrupted and whole.text.startswith(seen.text), ends
        else:
            assert attrs.evolve(seen.reply, usage=whole.usage) == whole, ends


def test_a_damaged_frame_runs_no_call():
    at = BODY.index(b"lesund")
    seen = replay("bedrock", BODY[:at] + b"L" + BODY[at + 1 :])
    assert isinstance(seen.error, reasonix.ProtocolError) and "checksum" in str(seen.error)
    assert (seen.text, seen.calls) == ("Checking 全部", [])


@pytest.mark.parametrize(
    "kind, payload, error, status",
    [
        ("throttlingException", {"message": "Too many tokens, wait"}, "RateLimitError", 429),
        ("serviceUnavailableException", {}, "APIError", 503),
        ("internalServerException", {"Message": "Oops"}, "APIError", 500),
        ("modelStreamErrorException", {"originalStatusCode": 424}, "APIError", 500),
        ("modelStreamErrorException", {"originalStatusCode": 429}, "RateLimitError", 429),
        ("messageStop", {"stopReason": "malformed_tool_use"}, "APIError", 500),
        ("messageStart", {}, "APIError", 500),
    ],
)
def test_a_failure_that_may_pass_is_an_interruption(kind, payload, error, status):
    seen = seen_of(delta(0, text="Hel"), (kind, payload), STOP)
    assert seen.interrupted and seen.error.partial.text == "Hel"
    assert (type(seen.error.__cause__).__name__, seen.error.__cause__.status) == (error, status)


@pytest.mark.parametrize(
    "kind, said, error",
    [
        ("validationException", "Input is too long for requested model.", "ContextOverflowError"),
        ("validationException", "The value is wrong.", "APIError"),
        ("accessDeniedException", "Not for you.", "AuthError"),
    ],
)
def test_a_lasting_failure_has_its_usual_class(kind, said, error):
    seen = seen_of((kind, {"message": said}))
    assert type(seen.error).__name__ == error and said[:-1] in str(seen.error)


def test_an_error_frame_and_an_error_document_are_errors():
    headers = {":message-type": "error", ":error-code": "InternalError", ":error-message": "Oops"}
    for body in (frame(headers, b""), b'{"message": "Oops"}'):
        assert "Oops" in str(replay("bedrock", body).error)


@pytest.mark.parametrize(
    "reason, ours",
    [("max_tokens", "length"), ("guardrail_intervened", "content_filter"), ("new", "other")],
)
def test_a_turn_that_stops_inside_a_call_runs_none(reason, ours):
    seen = seen_of(
        start(0, toolUse={"toolUseId": "a", "name": "f"}),
        delta(0, toolUse={"input": '{"x": 1'}),
        ("messageStop", {"stopReason": reason}),
    )
    assert (seen.reply.finish_reason, seen.calls) == (ours, [])


def test_usage_before_the_stop_does_not_end_the_turn():
    trace = {"promptRouter": {"invokedModelId": "routed"}}
    seen = seen_of(("metadata", {"trace": trace}), ("new", {}), delta(0, text="Hi", new=1), STOP)
    assert (seen.reply.text, seen.reply.model) == ("Hi", "routed")


SERVER_TOOL = {"toolUseId": "s", "name": "code", "type": "server_tool_use"}
BLOCKS = [
    delta(0, reasoningContent={"text": "Hm"}),
    delta(0, reasoningContent={"text": "m."}),
    delta(0, reasoningContent={"signature": "sig"}),
    delta(1, reasoningContent={"redactedContent": base64.b64encode(b"a").decode()}),
    delta(1, reasoningContent={"redactedContent": base64.b64encode(b"b").decode()}),
    delta(2, reasoningContent={"text": " Unsigned."}),
    start(3, toolUse=SERVER_TOOL),
    delta(3, toolUse={"input": '{"n": 2}'}),
    start(4, toolResult={"toolUseId": "s", "status": "success"}),
    delta(4, toolResult=[{"json": {"out": 4}}]),
    delta(5, text="Four."),
    STOP,
]
CONTENT = [
    {"reasoningContent": {"reasoningText": {"text": "Hmm.", "signature": "sig"}}},
    {"reasoningContent": {"redactedContent": base64.b64encode(b"ab").decode()}},
    {"toolUse": {**SERVER_TOOL, "input": {"n": 2}}},
    {"toolResult": {"toolUseId": "s", "status": "success", "content": [{"json": {"out": 4}}]}},
    {"text": "Four."},
]
SYSTEM_TOOL = {"toolConfig": {"tools": [{"systemTool": {"name": "code"}}]}}


def test_signed_reasoning_and_bedrocks_own_tools_go_back_in_order(server):
    seen = seen_of(*BLOCKS)
    assert (seen.reply.reasoning, seen.calls) == ("Hmm. Unsigned.", [])
    assert sent_back(server, seen.reply, extra=SYSTEM_TOOL) == CONTENT
    assert sent_back(server, seen.reply) == [*CONTENT[:2], CONTENT[-1]]


def test_a_result_that_could_never_go_back_is_refused_when_it_comes():
    seen = seen_of(start(0, toolResult={"toolUseId": "s"}), delta(0, toolResult=["4"]), STOP)
    assert isinstance(seen.error, reasonix.ProtocolError)


def test_an_answer_that_was_not_streamed_reads_the_same(server):
    cited = {"citationsContent": {"content": [{"text": "Sure."}], "citations": [{"title": "T"}]}}
    own = {"toolUse": {"toolUseId": "a", "name": "f", "input": {"x": 1}}}
    answer = {"output": {"message": {"content": [*CONTENT, cited, own]}}, "stopReason": "tool_use"}
    seen = replay("bedrock", json.dumps(answer).encode())
    assert (seen.reply.text, seen.calls) == ("Four.Sure.", [("f", {"x": 1})])
    assert seen.reply.citations == (reasonix.Citation(title="T", start=5, end=10),)
    assert sent_back(server, seen.reply, extra=SYSTEM_TOOL)[:5] == CONTENT


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
anything = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.text(max_size=2), scalars)


def check_sound(seen):
    """A failed turn has no call. A whole one can be stored, and sent back."""
    assert reasonix.loads(reasonix.dumps(seen.chunks)) == seen.chunks
    if seen.error:
        assert not seen.calls and not seen.of(reasonix.Done)
        return
    assert seen.reply.text == seen.text
    history = [reasonix.Message("user", "Hi"), seen.reply.message]
    request = reasonix.Request(history, extra=SYSTEM_TOOL)
    encode(prepare(wire_named("bedrock"), request, Target("bedrock", "m")).body)


USAGE = {"inputTokens": 1, "cacheDetails": [{"ttl": "1h", "inputTokens": 1}]}
METADATA = ("metadata", {"usage": USAGE, "trace": {"promptRouter": {}}, "serviceTier": {}})
EVERY_KIND = [
    start(6, toolUse={"toolUseId": "a", "name": "f"}),
    delta(6, toolUse={"input": "{}"}),
    delta(7, citation={"location": {"web": {}}, "sourceContent": [{"text": "q"}]}),
    *BLOCKS,
    METADATA,
]
GONE = object()


@given(st.lists(st.tuples(st.integers(0, 999), anything | st.just(GONE)), min_size=1, max_size=3))
def test_json_of_the_wrong_shape_gives_a_sound_reply_or_our_error(changes):
    payloads = json.loads(json.dumps([payload for _, payload in EVERY_KIND]))
    for spot, value in changes:
        spots = list(places(payloads))
        container, key = spots[spot % len(spots)]
        if value is GONE:
            del container[key]
        else:
            container[key] = json.loads(json.dumps(value))
    check_sound(decode("bedrock", body_of(zip((kind for kind, _ in EVERY_KIND), payloads))))


OPENS = start(0, toolUse={"toolUseId": "a", "name": "f"})
HALVES = [delta(0, toolUse={"input": '{"x": 1'}), delta(0, toolUse={"input": ', "y": 2}'})]
OUTPUT = [OPENS, *HALVES, delta(0, text="a"), delta(1, reasoningContent={"text": "b"})]
STOPS = [STOP, ("messageStop", {"stopReason": "max_tokens"}), ("messageStop", {})]
OTHERS = [
    start(0, toolUse=SERVER_TOOL),
    start(1, toolResult={"toolUseId": "s"}),
    delta(1, toolResult=[{"text": "c"}]),
    delta(0, citation={"title": "T"}),
    ("messageStart", {}),
    METADATA,
]


@given(st.lists(st.sampled_from([*OUTPUT, *STOPS, *OTHERS]), max_size=6), st.integers(0, 4))
def test_events_in_any_order_give_no_half_call_and_no_answer_without_a_stop(more, at):
    usual = [OPENS, *HALVES, STOP]
    events = [*usual[:at], *more, *usual[at:]]
    seen = decode("bedrock", body_of(events))
    check_sound(seen)
    for running in seen.of(reasonix.ToolCall):
        pieces = [
            each.fragment for each in seen.of(reasonix.ToolCallDelta) if each.id == running.id
        ]
        assert running.arguments == json.loads("".join(pieces) or "{}")
    if seen.error is None:  # All that was shown had come by the last stop.
        last = max(index for index, event in enumerate(events) if event in STOPS)
        assert decode("bedrock", body_of(events[: last + 1])).kinds == seen.kinds


def test_an_agent_replays_a_scripted_failure_and_runs_its_tool(server):
    def clock() -> str:
        return "noon"

    server.play(["Le", fail(503)], ["Le", fail(529)], [think("Ask."), call("clock")], "Noon.")
    replay = reasonix.Retry(delay=0)
    agent = reasonix.Agent(server.connect("bedrock"), tools=[clock], replay=replay)
    assert agent.run("Time?").text == "Noon."
    asked, answered = server.requests[3].json["messages"][1:]
    assert asked["content"][0]["reasoningContent"]["reasoningText"]["signature"] == "signed Ask."
    assert answered["content"][0]["toolResult"]["content"] == [{"text": "noon"}]


def test_cancel_closes_the_socket(server):
    server.play(["Hel", hang()])
    seen = Seen(lambda: server.connect("bedrock").stream("hi", cancel=set_after(server.asked)))
    assert isinstance(seen.error, reasonix.CancelledError) and server.disconnected.wait(PATIENCE)


def test_a_citation_spans_its_block_of_text(server):
    server.play(["Så: ", cite("it floats", "https://a.test", "Ice", "Ice floats."), "."])
    reply = server.connect("bedrock").complete("Ice?")
    assert reply.text == "Så: it floats."
    assert reply.citations == (reasonix.Citation("https://a.test", "Ice", "Ice floats.", 4, 13),)


def test_a_paused_turn_is_continued(server):
    server.play(["Let me search. ", finish("paused")], "Found.")
    assert reasonix.Agent(server.connect("bedrock")).run("Go").text.endswith("Found.")


@responses.activate
def test_a_cache_write_for_an_hour_costs_more():
    def cost(ttl):
        usage = {"cacheWriteInputTokens": 1000, "cacheDetails": [{"ttl": ttl, "inputTokens": 1000}]}
        body = event_frame(*STOP) + event_frame("metadata", {"usage": usage})
        responses.upsert("POST", re.compile(".*"), body=body)
        ref = "bedrock/global.anthropic.claude-sonnet-4-5-20250929-v1:0"
        return reasonix.connect(ref, region="us-east-1", api_key="k").complete("hi").usage.cost

    assert cost("1h") > cost("5m") > 0


def image_piece(data):
    return delta(1, image={"source": {"bytes": base64.b64encode(data).decode()}})


def test_an_image_is_joined_from_its_pieces_and_keeps_its_place():
    pieces = [start(1, image={"format": "png"}), image_piece(PNG[:5]), image_piece(PNG[5:])]
    stop = ("contentBlockStop", {"contentBlockIndex": 1})
    reply = seen_of(delta(0, text="a"), *pieces, stop, delta(2, text="b"), STOP).reply
    assert reply.message.content == ("a", reasonix.Image(PNG), "b")
    assert seen_of(*pieces, STOP).reply.images == (reasonix.Image(PNG),)
    assert seen_of(*pieces).interrupted


def test_an_image_that_failed_is_no_answer():
    seen = seen_of(image_piece(PNG), delta(1, image={"error": {"message": "No ink"}}), STOP)
    assert seen.interrupted and "No ink" in str(seen.error)


def test_the_reply_names_the_stop_sequence_that_ended_it():
    own = {"additionalModelResponseFields": {"stop_sequence": "END"}}
    counts = "metadata", {"usage": {"inputTokens": 1, "outputTokens": 1}}
    stop = "messageStop", {"stopReason": "stop_sequence", **own}
    reply = seen_of(delta(0, text="a"), stop, counts).reply
    assert (reply.finish_reason, reply.stop_sequence) == ("stop", "END")
