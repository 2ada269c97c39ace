import threading

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reasonix
from reasonix import Agent, Citation, Done, Message, Pool, Reply, Restart, Retry, Text
from reasonix.messages import is_prefill
from reasonix.testing import call, cut, fail, hang, refuse, reset, think

from ..observe import Seen
from .models import DOLLAR, asked, model

QUICK = Retry(attempts=4, delay=0)
HALF, WHOLE = ["The sky", cut()], "The sky is blue."


def run(provider, question="Colour?", cancel=None, replay=QUICK, **options):
    agent = Agent(provider, prefill=True, replay=replay, **options)
    return Seen(agent.stream(question, cancel=cancel))


def starts(provider):
    lasts = [request.messages[-1] for request in provider.requests]
    return [last.text if is_prefill(last) else None for last in lasts]


def answer(seen):
    """Return the text, having checked that the caller, the reply and the history agree on it."""
    assert seen.error is None, repr(seen.error)
    result, screen = seen.chunks[-1].result, ""
    for chunk in seen.chunks:
        screen = "" if isinstance(chunk, Restart) else screen
        screen += chunk.text if isinstance(chunk, Text) else ""
    assert screen == result.text == result.messages[-1].text == seen.of(Done)[-1].reply.text
    assert not any(map(is_prefill, result.messages))
    return screen


@pytest.mark.parametrize(
    "shown, rest, whole",
    [
        ("The sky", [" is"], "The sky is"),
        ("The sky ", [" ", "is"], "The sky is"),
        ("The sky ", ["is"], "The sky is"),
        ("The sk", ["y"], "The sky"),
        ("a:\n\n  ", ["\n", "\n ", "   b"], "a:\n\n    b"),
        ("a\n\n", ["\nb", "\nc"], "a\n\nb\nc"),
        ("a ", ["\n", " b"], "a \n b"),
        ("The end.\n", [], "The end.\n"),
    ],
)
def test_white_space_is_neither_lost_nor_doubled(shown, rest, whole):
    provider = model("a", [shown, cut()], rest)
    seen = run(provider)
    assert (answer(seen), seen.of(Restart)) == (whole, [])
    assert starts(provider) == [None, shown.rstrip()] and all(c.text for c in seen.of(Text))


@given(st.text("ab \n\t\u00a0é", max_size=20), st.lists(st.integers(0, 6), max_size=3))
def test_any_cuts_of_a_steady_model_give_its_whole_text(text, cuts):
    def continues(request):
        last = request.messages[-1]
        rest = list(text[len(last.text) :] if is_prefill(last) else text)
        return [*rest[: cuts.pop()], cut()] if cuts else rest

    assert answer(run(model("a", continues))) == text


@pytest.mark.parametrize("vendor", ["llamacpp", "mistral", "anthropic/claude-haiku-4-5"])
@pytest.mark.parametrize("ending", [cut(), fail(503)])
def test_it_goes_on_over_a_real_wire(server, vendor, ending):
    server.play(["The sky ", ending], list(WHOLE if vendor == "mistral" else " is blue."))
    seen = run(server.connect(vendor))
    assert (answer(seen), seen.of(Restart)) == (WHOLE, [])


def test_several_cuts_add_up_and_every_attempt_is_charged():
    provider = model("a", ["The ", cut()], cut(), [" sky", reset()], " is blue.")
    seen = run(provider)
    assert (answer(seen), seen.of(Restart)) == (WHOLE, [])
    assert starts(provider) == [None, "The", "The", "The sky"]
    assert seen.chunks[-1].result.usage.input_tokens > 10 + 3 * 5


def test_when_the_attempts_are_spent_the_partial_is_all_that_was_shown():
    seen = run(model("a", [think("hm"), "a ", cut()], [" b", cut()]))
    assert seen.interrupted and seen.text == seen.error.partial.text == "a b b b"
    assert seen.error.partial.reasoning == "hm" and len(seen.error.messages) == 1


@pytest.mark.parametrize("in_the_wait", [True, False])
def test_a_cancel_keeps_all_that_was_shown(in_the_wait):
    cancel = threading.Event()
    replay = Retry(delay=0, notify=lambda *wait: in_the_wait and cancel.set())
    seen = run(model("a", HALF, lambda r: cancel.set() or hang()), cancel=cancel, replay=replay)
    assert isinstance(seen.error, reasonix.CancelledError) and seen.error.partial.text == "The sky"


def test_max_tokens_is_lowered_by_what_was_written():
    provider = model("a", HALF, " is blue.")
    run(provider, max_tokens=50)
    assert [request.max_tokens for request in provider.requests] == [50, 48]


def look():
    """Look."""


@pytest.mark.parametrize(
    "first, options",
    [
        (["The sky", call("look", '{"a'), cut()], {"tools": [look]}),
        ([" \n", cut()], {}),
        ([think("hm"), cut()], {}),
        (cut(), {}),
        (HALF, {"schema": {"type": "string"}}),
        (HALF, {"extra": {"grammar": "root ::= .*"}}),
        (HALF, {"tools": [look], "tool_choice": "required"}),
        (HALF, {"logprobs": 0}),
        (HALF, {"search": True}),
        (HALF, {"max_tokens": 2}),
        (HALF, {"question": [Message("user", "Colour?"), Message("assistant", "Well,")]}),
    ],
)
def test_what_is_not_plain_text_is_replayed(first, options):
    provider = model("a", first, WHOLE)
    seen = run(provider, **options)
    assert answer(seen) == WHOLE and [restart.attempt for restart in seen.of(Restart)] == [2]
    assert provider.requests[0] == provider.requests[1]


def test_typed_output_is_replayed():
    provider = model("a", ['{"a"', cut()], '{"a": 1}')
    result = Agent(provider, prefill=True, replay=QUICK).run("hi", output=dict[str, int])
    assert result.output == {"a": 1} and starts(provider) == [None, None]


@pytest.mark.parametrize(
    "vendor, first",
    [
        ("openai", HALF),
        ("anthropic/claude-sonnet-5-5", HALF),
        ("anthropic/claude-haiku-4-5", [think("signed"), *HALF]),
    ],
)
def test_a_model_that_takes_no_prefill_is_not_sent_one(server, vendor, first):
    server.play(first, WHOLE)
    seen = run(server.connect(vendor))
    assert answer(seen) == WHOLE and [restart.attempt for restart in seen.of(Restart)] == [2]
    assert [request.body for request in server.requests] == [server.requests[0].body] * 2


def test_a_refused_prefill_is_replayed_uses_no_attempt_and_is_not_sent_again():
    provider = model("a", HALF, refuse(400), HALF, WHOLE)
    seen = run(provider, replay=Retry(attempts=3, delay=0))
    assert answer(seen) == WHOLE and starts(provider) == [None, "The sky", None, None]
    assert [(r.attempt, r.cause.partial.text) for r in seen.of(Restart)] == [
        (2, "The sky"),
        (3, "The sky"),
    ]


def test_an_error_after_the_rest_began_is_no_refusal():
    provider = model("a", HALF, [" is", fail(400)])
    assert run(provider).error.status == 400 and asked(provider) == [2]


def test_a_call_that_is_cut_in_the_rest_restarts_the_whole_turn():
    provider = model("a", HALF, [" is", call("look", "{"), cut()], ["Blue", cut()], ".")
    seen = run(provider, tools=[look])
    assert answer(seen) == "Blue." and starts(provider) == [None, "The sky", None, "Blue"]
    assert [restart.cause.partial.text for restart in seen.of(Restart)] == ["The sky is"]


def test_the_rest_may_call_a_tool_and_its_layout_fits_the_joined_text(server):
    class Continues(reasonix.Provider):
        def open(self, request, cancel):
            if is_prefill(request.messages[-1]):
                request = attrs.evolve(request, messages=request.messages[:-1])
            return inner.stream(request, cancel=cancel)

    inner = server.connect("anthropic")
    for rest in [" me look."], []:
        server.play(["Let", cut()], [think("hm"), *rest, call("look")], "Seen.")
        assert run(Continues(), tools=[look]).chunks[-1].result.text == "Seen."
        blocks = server.requests[2].json["messages"][1]["content"]
        assert [block["type"] for block in blocks] == ["thinking", "text", "tool_use"]
        assert blocks[1]["text"] == "".join(["Let", *rest])


def test_unsigned_reasoning_goes_along_and_stays_in_the_reply():
    provider = model("a", [think("hm"), *HALF], " is blue.")
    seen = run(provider)
    assert answer(seen) == WHOLE and provider.requests[1].messages[-1].reasoning == "hm"
    assert seen.of(Done)[0].reply.reasoning == "hm"


def test_citations_index_the_joined_text():
    class Cites(reasonix.Provider):
        def open(self, request, cancel):
            if not is_prefill(request.messages[-1]):
                return [Text("The sky ")]
            cited = (Citation("u", start=4, end=8), Citation("v"))
            return [
                Text(" is blue."),
                Done(Reply(Message("assistant", " is blue."), citations=cited)),
            ]

    reply = run(Cites()).of(Done)[0].reply
    placed, loose = reply.citations
    assert (reply.text[placed.start : placed.end], loose) == ("blue", Citation("v"))


def test_a_fallback_goes_on_with_the_text():
    first, spare = model("a", HALF, refuse(503)), model("b", " is blue.")
    seen = run(first, fallback=[spare])
    assert (answer(seen), seen.of(Restart), starts(spare)) == (WHOLE, [], ["The sky"])


def test_a_pools_member_that_takes_no_prefill_keeps_the_turn(server):
    server.play(HALF, WHOLE)
    spare = model("b", " is red.")
    seen = run(Pool([server.connect("openai"), spare]))
    assert (answer(seen), len(seen.of(Restart)), spare.requests) == (WHOLE, 1, [])


def test_the_cap_is_held_before_each_continuation():
    provider = model("a", ["word", cut()], price=DOLLAR)
    agent = Agent(provider, prefill=True, replay=Retry(attempts=99, delay=0))
    seen = Seen(agent.stream("hi", max_cost=17))
    assert isinstance(seen.error, reasonix.CostLimitError) and seen.kinds == ["Text"] * len(
        provider.requests
    )
    assert seen.error.usage.cost >= 17 and asked(provider) in ([2], [3])
    assert seen.error.messages == (Message("user", "hi"),)
