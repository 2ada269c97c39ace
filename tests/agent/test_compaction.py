import json
import threading

import attrs
import pytest

import reasonix
from reasonix import Agent, Compacted, ContextOverflowError, Message, ToolCall, Usage
from reasonix.testing import ScriptedProvider, call, cut, fail, finish, hang, raw, refuse, think

from ..observe import PNG, VENDORS, Seen
from ..sockets import free_port

TOO_LONG = "This model's maximum context length is 5000 tokens."
OVERFLOW = refuse(400, TOO_LONG)
CHAT = (
    Message("system", "Mine."),
    Message("user", "I am Ann. " + "a" * 2000),
    Message("assistant", "b" * 2000),
    Message("user", "Who am I?"),
)


def page() -> str:
    return "text " * 600


def size(request):
    return sum(len(message.text) for message in request.messages)


def tool_turn(id, **fields):
    asked = ToolCall(id, "page")
    return Message("assistant", tool_calls=[asked], **fields), Message.tool_result(asked, page())


@pytest.mark.parametrize("vendor", VENDORS)
def test_one_question_with_many_tool_turns_outgrows_the_window(server, vendor):
    pages = []

    def reply(request):
        if len(request.body) > 12_000:
            return OVERFLOW
        if b"Write a brief summary" in request.body:
            return "The gist."
        pages.append(1)
        return [think("Hm."), call("page")] if len(pages) < 8 else "done"

    server.play(reply)
    agent = Agent(server.connect(vendor), tools=[page], system="Be brief.", compact=True)
    seen = Seen(agent.stream("Read it all."))
    assert seen.text == "done" and len(seen.of(reasonix.ToolResult)) == 7
    summary, question, asked, answered = new = seen.of(Compacted)[-1].messages
    assert summary.text.endswith("so far:\n\nThe gist.") and question.text == "Read it all."
    assert asked.tool_calls[0].id == answered.tool_call_id and asked.reasoning == "Hm."
    result = seen.chunks[-1].result
    assert result.messages[:4] == new and b"Be brief." in server.requests[-1].body
    assert result.usage.input_tokens == 10 * (8 + len(seen.of(Compacted)))


def test_the_request_for_a_summary_only_adds_to_the_cached_prompt():
    provider = ScriptedProvider("The gist.", "[1]")
    settings = {"effort": "low", "max_tokens": 9, "stop": "\n", "tool_choice": "required"}
    settings["temperature"] = 0.1
    agent = Agent(provider, tools=[page], system="Be brief.", compact=500, **settings)
    result = agent.run(CHAT, output=list[int])
    asked, turn = provider.requests
    assert asked.messages[1:-1] == CHAT[:-1] and asked.messages[-1].role == "user"
    assert (asked.tools, asked.effort, asked.messages[0]) == (turn.tools, "low", turn.messages[0])
    assert not any(
        (asked.schema, asked.stop, asked.max_tokens, asked.tool_choice, asked.temperature)
    )
    assert [m.text[-9:] for m in result.messages] == ["Mine.", "The gist.", "Who am I?", "[1]"]


@pytest.mark.parametrize(
    "compact, window, max_tokens, compacts",
    [
        (False, 1000, None, False),
        (True, None, None, False),
        (True, 1200, None, True),
        (True, 1800, None, False),
        (True, 1800, 850, True),
        (2000, 1200, None, False),
    ],
)
def test_when_it_compacts_before_any_overflow(compact, window, max_tokens, compacts):
    provider = ScriptedProvider("text")
    provider.context_window = window
    seen = Seen(Agent(provider, compact=compact, max_tokens=max_tokens).stream(CHAT))
    assert bool(seen.of(Compacted)) == compacts


@pytest.mark.parametrize("tokens, compacts", [(9000, True), (5000, False)])
def test_the_servers_count_of_the_last_turn_alone_is_believed(tokens, compacts):
    turn = [call("page"), finish(usage=Usage(tokens, 5))]
    provider = ScriptedProvider(turn, ["x" * 40_000, cut()], turn, "text")
    agent = Agent(provider, tools=[page], compact=8000, replay=reasonix.Retry(delay=0))
    assert bool(Seen(agent.stream("hi")).of(Compacted)) == compacts


@pytest.mark.parametrize("limit, max_tokens, compacts", [(1200, None, True), (1800, 900, False)])
def test_an_input_limit_under_the_window_is_what_counts(limit, max_tokens, compacts):
    provider = ScriptedProvider("text")
    provider.context_window, provider.input_limit = 3000, limit
    seen = Seen(Agent(provider, compact=True, max_tokens=max_tokens).stream(CHAT))
    assert bool(seen.of(Compacted)) == compacts


@pytest.mark.parametrize("context, compacts", [(9000, True), (3000, False)])
def test_the_size_is_that_of_the_context_and_not_the_sum_of_a_turns_iterations(context, compacts):
    class Iterating(reasonix.Wrapper):
        def open(self, request, cancel):
            *chunks, done = super().open(request, cancel)
            yield from (*chunks, reasonix.Done(attrs.evolve(done.reply, context_tokens=context)))

    provider = Iterating(ScriptedProvider([call("page"), finish(usage=Usage(18_000, 5))], "text"))
    seen = Seen(Agent(provider, tools=[page], compact=8000).stream(CHAT))
    assert seen.error is None and bool(seen.of(Compacted)) == compacts


def pictures_in(messages):
    parts = [part for m in messages if not isinstance(m.content, str) for part in m.content]
    return [part for part in parts if isinstance(part, reasonix.Image)]


@pytest.mark.parametrize("refusal", [refuse(413, "Too large"), refuse(400, "Too many images")])
def test_a_summary_of_too_many_pictures_sees_all_the_text_and_the_newest_that_fit(refusal):
    provider = ScriptedProvider(lambda r: refusal if len(pictures_in(r.messages)) > 2 else "ok")
    pictures = [reasonix.Image(PNG + bytes([n])) for n in range(9)]
    old = [Message("user", [f"<{n}>", picture]) for n, picture in enumerate(pictures)]
    assert Agent(provider, compact=True).run([*old, CHAT[-1]]).text == "ok"
    shown = provider.requests[-2].messages
    assert pictures_in(shown) == pictures[-2:] and all(m.text in shown[0].text for m in old)


def test_pictures_of_the_newest_turn_that_cannot_fit_become_notes():
    def shots():
        return [reasonix.Image(PNG + bytes([n])) for n in range(9)]

    def reply(request):
        if len(pictures_in(request.messages)) > 2:
            return refuse(413, "Too large")
        return call("shots") if len(request.messages) == 1 else "ok"

    seen = Seen(Agent(ScriptedProvider(reply), tools=[shots], compact=True).stream("Look."))
    (compacted,) = seen.of(Compacted)
    assert seen.text == "ok" and pictures_in(compacted.messages) == shots()[-2:]
    assert compacted.messages[-1].text.count("image/png is left out") == 7
    assert seen.chunks[-1].result.messages[:-1] == compacted.messages


def test_a_newest_result_that_cannot_fit_loses_its_middle():
    provider = ScriptedProvider(lambda request: OVERFLOW if size(request) > 1000 else "ok")
    result = Agent(provider, compact=True).run([CHAT[-1], *tool_turn("1")])
    told = result.messages[2].text
    assert result.text == "ok" and told.startswith("text") and told.count("is left out") == 1


def test_results_stay_whole_if_cutting_them_does_not_help():
    history = (CHAT[-1], *tool_turn("1"))
    seen = Seen(Agent(ScriptedProvider(OVERFLOW), compact=True).stream(history))
    assert isinstance(seen.error, ContextOverflowError)
    assert (seen.error.messages, seen.chunks) == (history, [])


def test_an_overflow_tries_a_summary_though_an_early_one_has_failed():
    provider = ScriptedProvider(refuse(500), OVERFLOW, "The gist.", "Ann.")
    assert Agent(provider, compact=500).run(CHAT).text == "Ann."


def test_it_happens_once_between_two_whole_turns():
    provider = ScriptedProvider(OVERFLOW, "The gist.", OVERFLOW)
    seen = Seen(Agent(provider, compact=True).stream(CHAT))
    assert isinstance(seen.error, ContextOverflowError) and len(provider.requests) == 3
    assert seen.error.messages == seen.of(Compacted)[0].messages
    provider.play(OVERFLOW)  # Nor is a summary alone summed up again.
    assert Seen(Agent(provider, compact=True).stream(seen.error.messages)).error
    assert len(provider.requests) == 1


def test_an_overflow_after_text_announces_a_restart():
    provider = ScriptedProvider(["Half", fail(400, TOO_LONG)], "The gist.", "Ann.")
    kinds = Seen(Agent(provider, compact=True).stream(CHAT)).kinds
    assert kinds == ["Text", "Restart", "Compacted", "Text", "Done", "Finished"]


@pytest.mark.parametrize("turns, length", [(2, 50_000), (300, 300)])
@pytest.mark.parametrize("window", [None, 1000])
def test_a_request_for_a_summary_that_is_too_long_is_shrunk(turns, length, window):
    provider = ScriptedProvider(lambda request: OVERFLOW if size(request) > 4000 else "text")
    provider.context_window = window
    old = [Message(("user", "assistant")[n % 2], f"<{n}>".ljust(length, ".")) for n in range(turns)]
    Agent(provider, compact=True).run([*old, *tool_turn("1"), CHAT[-1]])
    excerpts = provider.requests[-2].messages[0].text
    assert "<0>" in excerpts and f"<{turns - 1}>" in excerpts and "calls page" in excerpts
    assert window is None or len(provider.requests) == 2


@pytest.mark.parametrize(
    "summary, error",
    [
        (refuse(500), reasonix.APIError),
        (OVERFLOW, ContextOverflowError),
        (" ", reasonix.ProtocolError),
        (["The gi", finish("length")], reasonix.ProtocolError),
        (call("page"), reasonix.ProtocolError),
    ],
)
def test_a_failed_summary_loses_nothing(summary, error):
    seen = Seen(Agent(ScriptedProvider(OVERFLOW, summary), tools=[page], compact=True).stream(CHAT))
    assert (type(seen.error), seen.error.messages, seen.chunks) == (error, CHAT, [])


def test_of_a_summary_without_end_twice_the_words_asked_for_are_kept():
    provider = ScriptedProvider(["gist " * 900, finish("length")], "Ann.")
    summary = Agent(provider, compact=500).run(CHAT).messages[1].text
    assert "at most 101 words" in provider.requests[0].messages[-1].text
    assert summary.count("gist") == 202 and summary.endswith("left out.]")


def test_after_an_early_summary_has_failed_the_run_goes_on_and_pays_for_no_other(caplog):
    provider = ScriptedProvider(refuse(500), call("page"), "Ann.")
    result = Agent(provider, tools=[page], compact=500).run(CHAT)
    assert (result.messages[:4], result.text) == (CHAT, "Ann.") and "summary failed" in caplog.text


def test_a_call_in_place_of_a_summary_is_not_run():
    provider = ScriptedProvider(call("page"), "The gist.", "Ann.")
    seen = Seen(Agent(provider, tools=[page], compact=500).stream(CHAT))
    assert seen.kinds == ["Compacted", "Text", "Done", "Finished"]
    assert [request.tool_choice for request in provider.requests] == [None, "none", None]


def test_the_callers_message_stays_though_a_correction_came_after_it():
    provider = ScriptedProvider("Ann", OVERFLOW, "The gist.", "[1]")
    result = Agent(provider, compact=True).run(CHAT, output=list[int])
    assert [m.text[:9] for m in result.messages[2:]] == ["Who am I?", "Ann", "That answ", "[1]"]


def test_a_summary_counts_for_the_cap():
    provider = ScriptedProvider(["The gist.", finish(usage=Usage(1_000_000, 0))])
    provider.price = reasonix.Price(1, 1)
    seen = Seen(Agent(provider, compact=500).stream(CHAT, max_cost=1))
    assert isinstance(seen.error, reasonix.CostLimitError) and seen.error.usage.cost == 1
    assert seen.error.messages == seen.of(Compacted)[0].messages


def test_a_cancel_closes_the_summarys_socket_and_loses_nothing(server):
    cancel = threading.Event()
    server.play(lambda request: cancel.set() or ["The gi", hang()])
    error = Seen(Agent(server.connect(), compact=500).stream(CHAT, cancel=cancel)).error
    assert isinstance(error, reasonix.CancelledError) and error.messages == CHAT
    assert error.partial.text == ""


def test_half_a_summary_is_not_the_errors_partial_answer():
    provider = ScriptedProvider(OVERFLOW, ["The gi", cut()])
    error = Seen(
        Agent(provider, compact=True, replay=reasonix.Retry(attempts=1)).stream(CHAT)
    ).error
    assert isinstance(error, reasonix.StreamInterruptedError) and error.partial.text == ""


def test_a_broker_that_cannot_be_asked_for_its_window_is_left_for_the_fallback():
    where = {"base_url": f"127.0.0.1:{free_port()}", "api_key": "k"}
    down = reasonix.connect("broker/m", retry=reasonix.Retry(attempts=1), **where)
    assert Agent(down, fallback=[ScriptedProvider("Ann.")], compact=True).run(CHAT).text == "Ann."


def test_a_fallback_with_a_smaller_window_writes_the_summary_and_keeps_the_run():
    first = ScriptedProvider(refuse(503))
    spare = ScriptedProvider(OVERFLOW, "The gist.", "Ann.")
    assert Agent(first, fallback=[spare], compact=True).run(CHAT).text == "Ann."
    assert len(first.requests) == 1


def claudes_summary():
    block = {"type": "compaction", "content": "The gist.", "signature": "signed"}
    events = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 9, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "compaction"}, "usage": {}},
        {"type": "message_stop"},
    ]
    return [raw("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()), cut()]


def claude(server):
    return reasonix.connect("anthropic/claude-sonnet-5-5", base_url=server.url, api_key="k")


def blocks(request):
    return [block["type"] for turn in request.json["messages"] for block in turn["content"]]


@pytest.mark.parametrize("shrunk", [False, True])
def test_kept_thinking_directly_follows_the_vendors_own_summary_of_all_before_it(server, shrunk):
    turn = [think("Hm."), call("page")]
    server.play(turn, turn, *[OVERFLOW] * (1 + shrunk), claudes_summary(), "done")
    Agent(claude(server), tools=[page], compact=True).run("Read it all.")
    asked, after = server.requests[-2:]
    assert asked.json["compaction"]["type"] == "summarize" and b"Read it all." in after.body
    if shrunk:
        assert blocks(after) == ["compaction", "text", "tool_use", "tool_result"]
    else:
        assert blocks(after) == ["compaction", "thinking", "tool_use", "tool_result", "text"]


def test_a_fallback_reads_another_vendors_signed_summary(server):
    server.play(claudes_summary(), refuse(402, "insufficient credits"), "Ann.")
    assert Agent(claude(server), fallback=[server.connect()], compact=500).run(CHAT).text == "Ann."
    assert b"The gist." in server.requests[-1].body and b"signed" not in server.requests[-1].body


def test_bound_thinking_does_not_follow_a_summary_that_the_fallback_wrote(server):
    turn = [think("Hm."), call("page")]
    server.play(turn, turn, refuse(402, "insufficient credits"), "Back.")
    spare = ScriptedProvider(OVERFLOW, "The gist.", "done")
    agent = Agent(claude(server), fallback=[spare], tools=[page], compact=True)
    history = agent.run("Read it all.").messages
    assert agent.run([*history, Message("user", "More.")]).text == "Back."
    assert "tool_use" in blocks(server.requests[-1]) and b"Hm." not in server.requests[-1].body


def test_a_long_question_is_not_paid_for_twice_in_every_turn():
    turns = []

    def look() -> str:
        return "nothing"

    def reply(request):
        if "brief summary" in request.messages[-1].text:
            return "The gist."
        turns.append(1)
        return call("look") if len(turns) < 10 else "done"

    provider = ScriptedProvider(reply)
    assert Agent(provider, tools=[look], compact=1000).run("text " * 3000).text == "done"
    assert len(provider.requests) == 11


def test_only_long_results_are_halved_and_they_stay_so_though_the_answer_is_empty():
    calls = ToolCall("1", "page"), ToolCall("2", "page")
    results = map(Message.tool_result, calls, ["short", page()])
    history = [Message("user", "Read."), Message("assistant", tool_calls=calls), *results]

    def reply(request):
        if request.messages[-1].role != "tool":
            return "A summary."
        return OVERFLOW if request.messages[-1].text == page() else []

    result = Agent(ScriptedProvider(reply), tools=[page], compact=True).run(history)
    short, long = (message.text for message in result.messages if message.role == "tool")
    assert short == "short" and len(long) < 0.6 * len(page())


def test_a_server_that_reports_no_usage_is_still_compacted_by_estimate():
    class Silent(reasonix.Provider):
        def open(self, request, cancel):
            reply = attrs.evolve(inner.complete(request), usage=None, context_tokens=None)
            return [reasonix.Done(reply)]

    inner = ScriptedProvider(call("page"), call("page"), "A summary.", "Done.")
    seen = Seen(Agent(Silent(), tools=[page], compact=1200).stream("Read."))
    assert len(seen.of(Compacted)) == 1 and seen.chunks[-1].result.text == "Done."
