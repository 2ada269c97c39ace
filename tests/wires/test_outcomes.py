"""What counts as an answer, what a turn costs, and what an error's words mean."""

import json
from decimal import Decimal

import pytest

import reasonix
from reasonix import Price, Usage
from reasonix.prices import Billed, scheduled
from reasonix.testing import ScriptedProvider, call, cut, finish, raw, refuse

from .replay import replay, sse


def gemini_end(reason, text=""):
    candidate = {"content": {"parts": [{"text": text}]}, "finishReason": reason}
    return replay("gemini", sse({"candidates": [candidate]}))


@pytest.mark.parametrize("reason", ["TOO_MANY_TOOL_CALLS", "NO_IMAGE", "OTHER", "SOMETHING_NEW"])
def test_geminis_failures_are_interruptions(reason):
    seen = gemini_end(reason)
    assert seen.interrupted and reason in str(seen.error)


def test_geminis_other_endings():
    assert type(gemini_end("MISSING_THOUGHT_SIGNATURE").error) is reasonix.APIError
    assert gemini_end("LANGUAGE").reply.finish_reason == "content_filter"
    assert gemini_end("OTHER", "Some").reply.finish_reason == "other"


def test_claudes_server_timeout_is_no_answer():
    end = {"type": "message_delta", "delta": {"stop_reason": "server_timeout"}}
    assert replay("anthropic", sse(end)).interrupted


STOCK = {"id": "c", "function": {"name": "stock", "arguments": "{}"}}
WHOLE = {"message": {"content": "42", "tool_calls": [STOCK]}}
END = {"finish_reason": "stop"}
PIECES = [{"delta": {"content": "4"}}, {"delta": {"content": "2"}}]
CALLING = {"delta": {"tool_calls": [{"index": 0, **STOCK}]}}


@pytest.mark.parametrize(
    "choices",
    [
        [WHOLE | END | {"delta": {"content": ""}}],
        [WHOLE | {"delta": {}}],
        [WHOLE | {"delta": {}}, *PIECES, CALLING, END],
        [*PIECES, CALLING, WHOLE | END | {"delta": {}}],
        [*PIECES, WHOLE | END],
        [WHOLE, END | {"message": {"role": "assistant", "content": ""}}],
        [{"delta": {"reasoning_content": "hm"}}, END, WHOLE],
        [{"message": {"content": "4"}, "delta": {}}, WHOLE | END | {"delta": {}}],
    ],
)
def test_a_whole_message_beside_deltas_is_read_once(choices):
    seen = replay("openai", sse(*({"choices": [choice]} for choice in choices), "[DONE]"))
    assert (seen.text, seen.reply.text, seen.calls) == ("42", "42", [("stock", {})])


@pytest.mark.parametrize("text", ['{"a": "x\ny"}', json.dumps('{"a": "x\\ny"}')])
def test_arguments_with_one_reading_are_repaired_unless_the_turn_was_cut(text):
    [whole] = ScriptedProvider(call("save", text)).complete("hi").tool_calls
    assert whole.arguments == {"a": "x\ny"}
    assert not ScriptedProvider([call("save", text), finish("length")]).complete("hi").tool_calls


@pytest.mark.parametrize("text", ['{"a": "x\ny', '"{\\"a\\": 1"', '"[1]"', '{"a": NaN}', '"word"'])
def test_other_broken_arguments_stay_invalid(text):
    reply = ScriptedProvider(call("save", text)).complete("hi")
    assert not reply.tool_calls and reply.invalid_tool_calls[0].raw == text


def chat_usage(**fields):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, **fields}
    return {"choices": [{"delta": {"content": "a"}, **END}], "usage": usage}


@pytest.mark.parametrize(
    "fields, cost",
    [
        ({"cost": 0.0145476}, "0.0145476"),
        ({"cost": 0}, "0"),
        ({"cost": {"total_cost": 0}}, "0.00002"),
        ({"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}, "0.3"),
        ({"cost_in_usd_ticks": 6543501}, "0.0006543501"),
        ({"cost": {"total_cost": 0.00501}}, "0.00501"),
        *[({"cost": junk}, "0.00002") for junk in (-1, "free", float("nan"), True, 1e300)],
    ],
)
def test_a_reported_cost_is_exact_and_wins(server, fields, cost):
    server.play([raw(sse(chat_usage(**fields))), cut()])
    assert server.connect(price=Price(1, 2)).complete("hi").usage.cost == Decimal(cost)


@pytest.mark.parametrize("vendor", ["openrouter", "anthropic", "openai-responses"])
def test_a_cost_can_be_scripted(server, vendor):
    server.play(finish(usage=Usage(1, 1, cost=Decimal("0.25"))))
    assert server.connect(vendor).complete("hi").usage.cost == Decimal("0.25")


def claude_usage(**usage):
    return {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}


def test_claudes_iterations_are_counted():
    passes = [
        {
            "type": "compaction",
            "input_tokens": 7,
            "output_tokens": 80,
            "cache_read_input_tokens": 500,
        },
        {"type": "message", "input_tokens": 100, "output_tokens": 8},
    ]
    event = claude_usage(input_tokens=100, output_tokens=8, iterations=passes)
    assert replay("anthropic", sse(event)).reply.usage == Usage(607, 88, 500)


def modality(name, count):
    return [{"modality": "TEXT", "tokenCount": 1}, {"modality": name, "tokenCount": count}]


def search(kind):
    return {"type": "web_search_call", "action": {"type": kind}}


GEMINI = {
    "candidates": [
        {
            "content": {
                "parts": [
                    {"toolCall": {"toolType": "GOOGLE_SEARCH_WEB", "args": {"queries": ["c"]}}}
                ]
            },
            "finishReason": "STOP",
            "groundingMetadata": {"webSearchQueries": ["a", "b", "a", ""]},
        }
    ],
    "usageMetadata": {
        "promptTokenCount": 9,
        "promptTokensDetails": modality("AUDIO", 8),
        "candidatesTokensDetails": modality("IMAGE", 1290),
        "trafficType": "ON_DEMAND_FLEX",
    },
}
HEARD_AND_DRAWN = {"tier": "flex", "input_audio_tokens": 8, "output_image_tokens": 1290}


@pytest.mark.parametrize(
    "vendor, event, billed",
    [
        (
            "openai",
            chat_usage(prompt_tokens_details={"audio_tokens": 4}) | {"service_tier": "priority"},
            Billed(tier="priority", input_audio_tokens=4),
        ),
        (
            "anthropic",
            claude_usage(
                cache_creation={"ephemeral_1h_input_tokens": 6},
                server_tool_use={"web_search_requests": 2},
                speed="fast",
            ),
            Billed(tier="fast", searches=2, long_cache_write_tokens=6),
        ),
        (
            "openai-responses",
            {
                "type": "response.completed",
                "response": {
                    "output": [search("search"), search("open_page"), search("search")],
                    "usage": {"input_tokens": 1},
                    "service_tier": "flex",
                },
            },
            Billed(tier="flex", searches=2),
        ),
        ("gemini", GEMINI, Billed(searches=3, **HEARD_AND_DRAWN)),
        (
            "gemini",
            GEMINI | {"modelVersion": "gemini-2.5-pro"},
            Billed(searches=1, **HEARD_AND_DRAWN),
        ),
    ],
)
def test_a_turn_is_priced_by_all_that_is_billed(server, vendor, event, billed):
    class Recording:
        def cost(self, usage, billed):
            asked.append(billed)
            return Decimal(1), None

    asked, price = [], scheduled(Price(0, 0), Recording())
    server.play([raw(sse(event)), cut()])
    assert server.connect(vendor, price=price).complete("hi").usage.cost == 1
    assert asked == [billed]


def error_of(status, said, **fields):
    body = json.dumps({"error": {"message": said, **fields}}).encode()
    return replay("openai", body, status=status).error


@pytest.mark.parametrize(
    "said, seconds",
    [
        ("Please retry in 27.5s.", 27.5),
        ("Please try again in 250ms. Visit our site", 0.25),
        ("Try again in 1m30.5s", 90.5),
        ("Please retry after 20 seconds.", 20),
        ("Please wait 1 minute and 5 seconds before retrying", 65),
        ("Your limit resets in 2 hours", 7200),
        ("x" * 600 + ". Retry in 3s", 3),
        ("Try again in 5 more languages", None),
        ("Limit 30 requests in 60 seconds", None),
    ],
)
def test_a_wait_in_prose(said, seconds):
    assert error_of(429, said).retry_after == seconds


def test_a_header_beats_prose_and_prose_a_rounded_field(server):
    assert error_of(429, "Retry in 400ms", details=[{"retryDelay": "0s"}]).retry_after == 0.4
    server.play(refuse(429, "Retry in 9s", {"Retry-After": "2"}))
    with pytest.raises(reasonix.RateLimitError) as caught:
        server.connect(retry=reasonix.Retry(1)).complete("hi")
    assert caught.value.retry_after == 2


@pytest.mark.parametrize(
    "status, said",
    [
        (429, "Your project has exceeded its monthly spending cap."),
        (429, "Your prepayment credits are depleted."),
        (403, "Key limit exceeded (daily limit)"),
    ],
)
def test_a_spending_cap_is_spent_quota(status, said):
    error = error_of(status, said)
    assert (type(error), error.code) == (reasonix.RateLimitError, "insufficient_quota")


@pytest.mark.parametrize(
    "said, code",
    [
        ("prompt token count of 70412 exceeds the limit of 64000", None),
        ("Input tokens exceed the configured limit of 272000 tokens", None),
        ("input (902 tokens) is too large to process", None),
        ("Input 0 has 10003 tokens, exceeding max 8192", None),
        ("input instance is longer than 2048 tokens", None),
        ("It exceeds the maximum allowed token size", None),
        ("expected maxLength: 2048, actual: 9000", None),
        ("Bad request", "model_max_prompt_tokens_exceeded"),
        ("Bad request", "prompt_too_long"),
        ("Bad request", "tokens_limit_reached"),
    ],
)
def test_overflow_in_words_or_as_a_code(said, code):
    assert type(error_of(400, said, code=code)) is reasonix.ContextOverflowError


def test_other_limits_on_tokens_are_no_overflow():
    assert type(error_of(400, "max_tokens exceeds the output token limit")) is reasonix.APIError
    assert type(error_of(400, "Daily token limit exceeded")) is reasonix.APIError
    said = "Input tokens per minute exceed the limit"
    assert type(error_of(429, said)) is reasonix.RateLimitError


def test_input_that_turns_out_to_be_cached_is_not_counted_twice():
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 500}}}
    end = claude_usage(input_tokens=0, cache_read_input_tokens=500, output_tokens=8)
    assert replay("anthropic", sse(start, end)).reply.usage == Usage(500, 8, 500)
