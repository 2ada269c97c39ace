"""Whether a stream that passes through is whole, and what it has cost."""

import gzip
import json
import threading
import tracemalloc
from decimal import Decimal

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reasonix
from reasonix.sdk.call import SDKCall
from reasonix.sdk.reading import READINGS, Blocks
from reasonix.testing import call, cut, fail, hang, refuse, reset

from ..observe import PATIENCE, collect_garbage, eventually
from ..sockets import DONE, answers, chunk, delta
from .conftest import (
    HELLO,
    PAID,
    PRICE,
    SDK_ERRORS,
    SSE,
    chat,
    claude,
    code_of,
    document,
    each_api,
    gpt,
    messages,
    responses,
    text_in,
    text_of,
)  # fmt: skip

TOKENS = {"input_tokens": 1000, "output_tokens": 100}
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}


def data(**event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def choice(index, finish=None, **fields):
    return data(choices=[{"index": index, "delta": fields, "finish_reason": finish}])


def until_error(events):
    seen = []
    with pytest.raises(SDK_ERRORS) as raised:
        seen.extend(events)
    return seen, raised.value


@each_api
def test_a_whole_stream_is_counted_once_at_its_price(server, http, ask):
    server.play(["All ", "of it.", PAID])
    paid = []
    with reasonix.scope(on_usage=lambda *charge: paid.append(charge)) as scope:
        assert text_of(ask(server.url, http)) == "All of it."
    assert paid == [("anthropic/m" if ask is messages else "openai/m", reasonix.Usage(1000, 100))]
    assert (scope.usage.cost, scope.usage.estimated) == (Decimal("0.02"), False)


@each_api
@pytest.mark.parametrize("last", ["Half", call("rm", '{"path": "/tm')])
def test_a_cut_raises_and_is_charged_by_estimate(server, http, ask, last):
    server.play(["x" * 400, last, cut()])
    with reasonix.scope() as scope:
        seen, error = until_error(ask(server.url, http))
    assert text_of(seen).startswith("x" * 400) and code_of(error) == "stream_interrupted"
    assert scope.usage.estimated and scope.usage.output_tokens > 100 and scope.usage.cost > 0


@each_api
def test_an_error_in_the_stream_raises(server, http, ask):
    server.play(["Half", fail(500, "it broke")])
    assert "it broke" in str(until_error(ask(server.url, http))[1])


@each_api
def test_a_reset_raises_what_it_does_without_us(server, http, ask):
    server.play(["Half", reset()])
    kinds = []
    for each in http, None:
        with pytest.raises(Exception) as raised:
            list(ask(server.url, each))
        kinds.append(raised.type)
    assert kinds[0] is kinds[1]


@each_api
def test_a_refusal_is_the_vendors_and_costs_nothing(server, http, ask):
    server.play(refuse(403, "not you"))
    with reasonix.scope() as scope, pytest.raises(SDK_ERRORS, match="not you") as raised:
        ask(server.url, http)
    assert raised.value.status_code == 403 and not scope.usage_by_model


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_a_cut_at_any_byte_before_the_end_mark_raises(raw_server, http, newline):
    first, mark = (each.replace(b"\n", newline) for each in (delta(content="é"), delta("stop")))
    body = first + mark
    ends = [*range(0, len(body) - 2, 7), len(body) - len(newline)]
    server = raw_server(*(answers(SSE + body[:end]) for end in [*ends, len(body)]))
    for end in ends:
        seen, error = until_error(chat(server.url, http))
        assert code_of(error) == "stream_interrupted"
        assert text_of(seen) == ("é" if end >= len(first) - len(newline) + 1 else "")
    assert text_of(chat(server.url, http)) == "é"


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_bytes_that_arrive_one_by_one_are_unchanged(raw_server, http, newline):
    body = (b": hi\n\n" + delta(content="é") + delta("stop") + DONE).replace(b"\n", newline)
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    server = raw_server(answers(head, *(chunk(bytes([byte])) for byte in body), chunk(b"")))
    assert http.post(f"{server.url}/chat/completions", json={"stream": True}).content == body


@pytest.mark.parametrize(
    ("body", "whole"),
    [
        (delta(content="a") + DONE, True),
        (delta(content="a") + b"data: [DONE]", True),
        (delta("stop", content="a"), True),
        (delta("stop") + delta(content=""), True),
        (delta("stop") + delta(content="more"), False),
        (delta("", content="a"), False),
        (delta("error", content="a") + DONE, False),
        (delta("insufficient_system_resource") + DONE, False),
        (delta(content="a") + b'error: {"message": "full"}\n\n' + DONE, False),
        (delta(content="a") + data(object="error", message="full") + DONE, False),
        (choice(0, content="a") + choice(1, content="b") + choice(0, "stop"), False),
        (choice(1, content="b") + choice(0, "stop") + choice(1, "length"), True),
        (choice(0, "stop") + choice(1, "error") + DONE, False),
        (b"<html>Sign in</html>\n\n", False),
        (b"", False),
    ],
)
def test_what_makes_a_chat_stream_whole(raw_server, http, body, whole):
    server = raw_server(answers(SSE + body))
    if whole:
        assert list(chat(server.url, http)) == list(chat(server.url, None))
    else:
        assert code_of(until_error(chat(server.url, http))[1]) == "stream_interrupted"


def test_a_long_stream_that_is_cut_is_estimated_in_full(raw_server, http):
    url = raw_server(answers(SSE + delta(content="x" * 4000) * 700)).url
    with reasonix.scope() as scope:
        assert len(until_error(chat(url, http))[0]) == 700
    assert scope.usage.output_tokens == 700_000


def test_a_choice_that_never_began_is_a_cut(raw_server, http):
    create = gpt(raw_server(answers(SSE + delta("stop"))).url, http).chat.completions.create
    until_error(create(model="m", messages=HELLO, n=2, stream=True))


@pytest.mark.parametrize(
    "odd",
    [
        data(choices="none"),
        data(choices=[{"delta": ["a"]}]),
        data(choices=[{"index": [], "delta": {"content": {"a": 1}, "tool_calls": 5}}]),
        data(choices=[], usage="lots", model={}),
        data(detail="searching"),
        b"data: [1, 2]\n\n",
        b"data: " + b"\ndata: " * 3000 + b"{}\n\n",
        data(choices=[], padding="x" * 17 * 2**20),
    ],
    ids=range(8),
)
def test_an_event_that_we_cannot_read_is_passed_on(raw_server, http, odd):
    body = delta(content="a") + odd + delta("stop") + data(choices=[], usage=USAGE)
    url = raw_server(answers(SSE + body)).url
    with reasonix.scope() as scope:
        assert http.post(f"{url}/chat/completions", json={"stream": True}).content == body
    assert scope.usage == reasonix.Usage(1000, 100)


def test_a_failed_response_is_shown_and_then_raises(raw_server, http):
    failed = {"status": "failed", "error": {"code": "server_error", "message": "it broke"}}
    url = raw_server(answers(SSE + data(type="response.failed", response=failed))).url
    seen, error = until_error(responses(url, http))
    assert [event.type for event in seen] == ["response.failed"] and "it broke" in str(error)


def test_a_rejoined_response_is_checked_but_not_charged_again(raw_server, http):
    url = raw_server(answers(SSE + data(type="response.output_text.delta", delta="a"))).url
    with reasonix.scope() as scope:
        until_error(gpt(url, http).responses.retrieve("r1", stream=True))
    assert not scope.usage_by_model


def test_the_sdks_stream_helpers_raise_too(server, http):
    server.play(["Half", cut()])
    asked = claude(server.url, http).messages.stream(model="m", max_tokens=9, messages=HELLO)
    with pytest.raises(SDK_ERRORS), asked as stream:
        stream.get_final_message()
    asked = gpt(server.url, http).chat.completions.stream(model="m", messages=HELLO)
    with pytest.raises(SDK_ERRORS), asked as stream:
        stream.get_final_completion()


def test_a_stream_with_no_usage_is_estimated(raw_server, http):
    url = raw_server(answers(SSE + delta(content="x" * 400) + DONE)).url
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10**6}}
    asked = [{"role": "user", "content": [{"type": "text", "text": "y " * 2000}, picture]}]
    with reasonix.scope() as scope:
        list(gpt(url, http).chat.completions.create(model="m", messages=asked, stream=True))
    assert scope.usage.estimated and scope.usage.output_tokens == 100
    assert 2500 < scope.usage.input_tokens < 2520


@pytest.mark.parametrize(
    ("ask", "body"),
    [
        (
            chat,
            {"choices": [{"message": {"content": "a"}}], "usage": USAGE},
        ),
        (responses, {"object": "response", "usage": TOKENS}),
        (
            messages,
            {
                "type": "message",
                "content": [7],
                "usage": TOKENS,
            },
        ),
    ],
)
@pytest.mark.parametrize("padding", [0, 3 * 2**20])
def test_an_answer_that_is_not_streamed_is_counted(raw_server, http, ask, body, padding):
    packed = gzip.compress(json.dumps({"id": "x" * padding, **body}).encode())
    url = raw_server(answers(document(packed, b"Content-Encoding: gzip"))).url
    with reasonix.scope(cancel=threading.Event()) as scope:
        assert len(ask(url, http, stream=False).id) == padding
    assert (scope.usage.cost, scope.usage.estimated) == (Decimal("0.02"), False)


def test_a_compressed_stream_is_read(raw_server, http):
    head = SSE.replace(b"\r\n\r\n", b"\r\nContent-Encoding: gzip\r\n\r\n")
    bodies = [delta(content="a") + DONE, delta(content="a")]
    url = raw_server(*(answers(head + gzip.compress(body)) for body in bodies)).url
    assert text_of(chat(url, http)) == "a"
    assert text_of(until_error(chat(url, http))[0]) == "a"


def test_large_embeddings_are_counted_and_not_held(raw_server, http):
    body = document({"data": [{"embedding": [0.5] * 4_000_000}], "usage": {"total_tokens": 7}})
    url = raw_server(answers(body)).url
    tracemalloc.start()
    try:
        with reasonix.scope() as scope:
            asked = gpt(url, http).embeddings.with_streaming_response.create(model="m", input="a")
            with asked as response:
                assert sum(map(len, response.iter_bytes())) > 2 * 10**7
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert scope.usage == reasonix.Usage(7) and not scope.usage.estimated and peak < 10**7


@each_api
@pytest.mark.parametrize("begun", [False, True])
def test_a_dropped_stream_is_closed_and_charged(server, http, ask, begun):
    server.play(["So far", hang()])
    with reasonix.scope() as scope:
        stream = ask(server.url, http)
    while begun and not text_in(next(stream)):
        pass
    del stream
    collect_garbage()
    assert server.disconnected.wait(PATIENCE)
    assert eventually(lambda: scope.usage_by_model) and scope.usage.estimated


@pytest.mark.parametrize(
    ("url", "name", "listed"),
    [
        ("https://api.openai.com/v1/chat/completions", "openai/gpt-4o", True),
        ("https://a.openai.azure.com/openai/deployments/d/chat/completions", "azure/gpt-4o", True),
        ("https://api.groq.com/openai/v1/chat/completions", "groq/gpt-4o", False),
        ("https://api.openai.com.example.test/v1/chat/completions", "openai/gpt-4o", False),
        ("http://127.0.0.1:8080/v1/messages", "anthropic/gpt-4o", False),
    ],
)
def test_the_catalogs_price_holds_only_at_the_vendors_host(http, url, name, listed):
    request = http.build_request("POST", url, json={"model": "gpt-4o"})  # It is never sent.
    asked = SDKCall(None, request, {})
    assert (asked.name, asked.price is not None) == (name, listed)
    assert SDKCall(None, request, {"gpt-4o": PRICE}).price == PRICE


def test_a_cap_refuses_what_it_cannot_price_and_then_what_it_cannot_afford(server, http):
    server.play(["ok", PAID])
    sdk = gpt(server.url, http)
    unpriced = [
        lambda: sdk.chat.completions.create(model="other", messages=HELLO),
        lambda: sdk.images.generate(model="m", prompt="A cat"),
        lambda: sdk.audio.speech.create(model="m", voice="alloy", input="Hi"),
        lambda: sdk.responses.create(model="m", input="Hi", background=True),
        lambda: sdk.responses.create(model="m", input="Hi", tools=[{"type": "web_search"}]),
    ]
    with reasonix.scope(max_cost="0.02"):
        for ask in unpriced:
            with pytest.raises(openai.BadRequestError, match="max_cost") as raised:
                ask()
            assert raised.value.response.headers["X-Should-Retry"] == "false"
        assert not server.requests
        list(chat(server.url, http))
        with pytest.raises(openai.BadRequestError) as raised:
            chat(server.url, http)
    assert raised.value.code == "cost_limit" and len(server.requests) == 1


def test_a_spent_cap_lets_through_what_generates_nothing(raw_server, http):
    url = raw_server(answers(document({"id": "x", "data": [], "input_tokens": 3}))).url
    with reasonix.scope(max_cost=0) as scope:
        assert gpt(url, http).files.create(file=b"a", purpose="batch").id == "x"
        assert gpt(url, http).moderations.create(input="a").id == "x"
        assert gpt(url, http).models.list().data == []
        assert claude(url, http).messages.count_tokens(model="m", messages=HELLO).input_tokens == 3
    assert not scope.usage_by_model


def test_a_response_that_goes_on_in_the_background_has_no_known_cost(raw_server, http):
    queued = {"object": "response", "id": "r", "status": "queued", "output": [], "usage": None}
    server = raw_server(answers(document(queued)))
    with reasonix.scope() as scope:
        gpt(server.url, http).responses.create(model="m", input="Hello", background=True)
    assert scope.usage.input_tokens and scope.usage.cost is None


WORDS = [
    "stop", "error", "message_start", "message_delta", "message_stop", "content_block_delta",
    "response.completed", "response.failed", "response.output_text.delta", "Hi", "", "\ud800",
]  # fmt: skip
FIELDS = [
    "type", "choices", "index", "delta", "finish_reason", "stop_reason", "content", "text", "usage",
    "prompt_tokens", "completion_tokens", "input_tokens", "output_tokens", "message", "response",
    "error", "model", "id", "tool_calls", "function", "annotations", "output", "service_tier",
]  # fmt: skip
VALUES = st.recursive(
    st.sampled_from([*WORDS, None, True, 0, 1, -1, 1.5, 10**30]),
    lambda v: st.lists(v, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), v, max_size=3),
    max_leaves=6,
)
OBJECTS = st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=3)
EVENTS = st.one_of(
    st.builds(
        lambda kind, more: data(**{**more, "type": kind}), st.sampled_from(WORDS[:9]), OBJECTS
    ),
    st.builds(lambda one, more: data(**{**more, "choices": [one]}), OBJECTS, OBJECTS),
    st.sampled_from([choice(0, content="Hi"), choice(0, "stop"), b"data: [DONE]\n\n", b"\r\n"]),
    st.binary(max_size=6),
)


@given(st.sampled_from(list(READINGS)), st.lists(EVENTS, max_size=5), st.integers(1, 80))
def test_any_stream_is_read_alike_in_any_pieces_and_loses_no_byte(api, events, size):
    body = b"".join(events)

    def read(pieces):
        blocks, reading, passed = Blocks(), READINGS[api]({}, PRICE), b""
        for block in (block for piece in pieces for block in blocks.feed(piece)):
            passed += block
            for event in () if reading.put_aside(block) else blocks.events_in(block):
                reading.event(*event)
        reading.catch_up()
        assert passed + blocks.rest == body
        return reading.whole, reading.failure, reading.turn.priced_usage(), reading.text.getvalue()

    assert read([body]) == read([body[at : at + size] for at in range(0, len(body), size)])


@given(st.sampled_from(list(READINGS)), OBJECTS, OBJECTS)
def test_any_document_is_passed_on(api, more, usage):
    reading, text = READINGS[api]({}, PRICE), json.dumps({**more, "usage": usage})
    reading.piece(text.encode())
    assert reading.end_document() == text
    used = reading.turn.priced_usage()
    assert used is None or (used.cost or 0) >= 0


def test_a_stream_with_no_usage_is_priced_at_the_tier_that_it_names(raw_server, client):
    http = client(prices={"m": reasonix.connect("openai/gpt-4o", api_key="k").price})

    def cost_at(tier):
        first = data(model="m", service_tier=tier, choices=[{"delta": {"content": "x" * 400}}])
        with reasonix.scope() as scope:
            list(chat(raw_server(answers(SSE + first + choice(0, "stop"))).url, http))
        return scope.usage.cost

    assert cost_at("priority") > cost_at("default") > 0 and cost_at("unheard-of") is None


def test_claude_on_vertex_is_counted_under_the_model_in_its_path(raw_server, http):
    url = raw_server(answers(document({"type": "message", "content": [], "usage": TOKENS}))).url
    with reasonix.scope() as scope:
        http.post(f"{url}/publishers/anthropic/models/m:rawPredict", json={"messages": HELLO})
    assert scope.usage_by_model == {"anthropic/m": reasonix.Usage(1000, 100)}
    assert scope.usage.cost == Decimal("0.02")


def test_a_message_added_to_an_assistants_thread_is_no_turn(raw_server, http):
    url = raw_server(answers(document({"id": "x"}))).url
    with reasonix.scope(max_cost=0) as scope:
        assert http.post(f"{url}/threads/t/messages", json=HELLO[0]).json() == {"id": "x"}
    assert not scope.usage_by_model


def test_input_that_is_given_as_token_numbers_is_estimated_by_their_count(raw_server, http):
    url = raw_server(answers(document({"data": [{"embedding": [0.5]}]}))).url
    with reasonix.scope() as scope:
        gpt(url, http).embeddings.create(model="m", input=[100_000] * 500)
    assert scope.usage.estimated and 500 <= scope.usage.input_tokens < 510


def test_an_answer_that_begins_again_is_not_whole(raw_server, http):
    begun = (
        data(type="message_start", message={"content": [], "usage": TOKENS})
        + data(type="content_block_start", index=0, content_block={"type": "text", "text": ""})
        + data(type="content_block_delta", index=0, delta={"type": "text_delta", "text": "Hi"})
    )
    end = data(type="message_delta", delta={"stop_reason": "end_turn"}) + data(type="message_stop")
    seen, error = until_error(messages(raw_server(answers(SSE + begun * 2 + end)).url, http))
    assert "began again" in str(error) and "message_stop" not in [event.type for event in seen]


def test_a_cut_response_is_estimated_though_its_events_have_no_names(raw_server, http):
    piece = data(type="response.output_text.delta", delta="x" * 400).partition(b"\n")[2]
    with reasonix.scope() as scope:
        until_error(responses(raw_server(answers(SSE + piece)).url, http))
    assert scope.usage.estimated and scope.usage.output_tokens == 100


def test_a_stream_that_fails_before_any_output_costs_nothing(server, http):
    server.play(fail(500, "it broke"))
    with reasonix.scope() as scope:
        assert "it broke" in str(until_error(chat(server.url, http))[1])
    assert not scope.usage_by_model


def test_a_search_that_the_vendor_does_not_count_leaves_the_cost_unknown(raw_server, http):
    notes = [{"type": "url_citation", "url_citation": {"url": "https://a.test/"}}]
    body = choice(0, "stop", content="a", annotations=notes) + data(choices=[], usage=USAGE)
    with reasonix.scope() as scope:
        list(chat(raw_server(answers(SSE + body)).url, http))
    assert (scope.usage.input_tokens, scope.usage.cost) == (1000, None)


def test_a_cancel_drops_the_events_that_had_already_arrived(raw_server, http):
    url = raw_server(answers(SSE + delta(content="a") * 3 + delta("stop") + DONE)).url
    with reasonix.scope(cancel=(stop := threading.Event())):
        stream = chat(url, http)
    assert text_in(next(stream)) == "a"
    stop.set()
    seen, error = until_error(stream)
    assert (seen, code_of(error)) == ([], "cancelled")
