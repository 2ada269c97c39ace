import random
import threading

import pytest

import reasonix
from reasonix import Agent, Retry, Usage
from reasonix.testing import (
    ScriptedProvider,
    ScriptedServer,
    call,
    cut,
    fail,
    finish,
    hang,
    raw,
    refuse,
    reset,
    say,
    think,
)

from ..observe import VENDORS, Seen
from ..sockets import free_port
from ..wires.replay import sse
from ..wires.test_bodies import SPEAKER_OF

QUICK = Retry(attempts=3, delay=0)


def test_a_cut_turn_goes_out_again_byte_for_byte(server):
    server.play(["hel", cut()], ["he", fail(503)], "hello")
    seen = Seen(Agent(server.connect(), system="Be brief.", replay=QUICK).stream("hi"))
    assert seen.kinds == ["Text", "Restart", "Text", "Restart", "Text", "Done", "Finished"]
    restarts = [
        (r.attempt, r.cause.reason, r.cause.partial.text) for r in seen.of(reasonix.Restart)
    ]
    assert restarts == [(2, "eof", "hel"), (3, "upstream", "he")]
    assert [(m.role, m.text) for m in seen.chunks[-1].result.messages] == [
        ("user", "hi"),
        ("assistant", "hello"),
    ]
    assert len({request.body for request in server.requests}) == 1


@pytest.mark.parametrize(
    "reply, kind, requests",
    [
        (cut(), reasonix.StreamInterruptedError, 3),
        (refuse(503), reasonix.APIError, 4),
        (reset(), reasonix.ConnectError, 4),
        (fail(400), reasonix.APIError, 1),
    ],
)
def test_each_failure_is_retried_by_one_layer(server, reply, kind, requests):
    server.play(reply)
    with pytest.raises(kind) as caught:
        Agent(server.connect(), replay=QUICK).run("hi")
    assert len(server.requests) == requests
    assert caught.value.messages == (reasonix.Message("user", "hi"),)


def test_the_wait_before_a_replay_can_be_cancelled():
    cancel, provider = threading.Event(), ScriptedProvider(cut())
    slow = Retry(delay=999, max_delay=999, notify=lambda *wait: cancel.set())
    seen = Seen(Agent(provider, replay=slow).stream("hi", cancel=cancel))
    assert seen.kinds == ["Restart"] and isinstance(seen.error, reasonix.CancelledError)
    assert seen.error.partial.text == "" and len(provider.requests) == 1


def test_usage_sums_every_attempt_and_splits_by_model(server):
    reported = raw(sse({"usage": {"prompt_tokens": 7, "completion_tokens": 1}}))
    server.play([reported, cut()])
    spare = ScriptedProvider(["hello", finish(usage=Usage(100, 10))])
    result = Agent(server.connect(), fallback=[spare], replay=QUICK).run("hi")
    assert result.usage_by_model == {"openai/scripted": Usage(21, 3), "scripted": Usage(100, 10)}
    assert result.usage == Usage(121, 13)


def test_a_cancelled_turn_counts_what_it_reported(server):
    server.play([raw(sse({"usage": {"prompt_tokens": 7}})), "a", "b", finish()])
    cancel = threading.Event()
    stream = Agent(server.connect()).stream("hi", cancel=cancel)
    next(stream)
    cancel.set()
    assert Seen(stream).error.usage.input_tokens >= 7


@pytest.mark.parametrize(
    "reply, falls_back",
    [
        (cut(), True),
        (refuse(529), True),
        (refuse(429), True),
        (refuse(402), True),
        (refuse(400), False),
        (refuse(401), False),
        (refuse(500, "prompt is too long"), False),
    ],
)
def test_a_fallback_takes_over_unless_the_request_is_wrong(server, reply, falls_back):
    server.play("from the spare")
    spare = server.connect("anthropic")
    seen = Seen(Agent(ScriptedProvider(reply), fallback=[spare], replay=QUICK).stream("hi"))
    assert (seen.text == "from the spare") == falls_back == (seen.error is None)
    assert seen.kinds.count("Restart") == (3 if reply == cut() else 0)


def test_the_fallback_keeps_the_run_and_the_last_error_is_raised():
    def noop():
        pass

    dead = reasonix.connect("openai/m", base_url=f"127.0.0.1:{free_port()}")
    first, second = ScriptedProvider(refuse(503)), ScriptedProvider(call("noop"), "done")
    assert Agent(dead, fallback=[first, second], tools=[noop]).run("hi").text == "done"
    assert (len(first.requests), len(second.requests)) == (1, 2)
    with pytest.raises(reasonix.ConnectError):
        Agent(first, fallback=[dead]).run("hi")


def test_the_timeout_covers_the_whole_run(server, skip_an_hour):
    server.play(cut(), ["so far", hang()])
    with pytest.raises(reasonix.DeadlineError) as caught:
        for chunk in Agent(server.connect(), replay=QUICK).stream("hi", timeout=999):
            if isinstance(chunk, reasonix.Text):
                skip_an_hour()
    assert caught.value.partial.text == "so far" and len(caught.value.messages) == 1


def conversation(dice):
    turns = [
        [think(f"step {n}"), say("Paying.")]
        + [call("pay", {"cents": 100 * n + i}, id=f"c{n}-{i}") for i in range(dice.randint(1, 3))]
        for n in range(1, dice.randint(2, 5))
    ]
    return [*turns, [say("All paid.")]]


def spoiled(turn, vendor, dice):
    """Return a reply that breaks somewhere before the turn's end mark."""
    body = b"".join(map(SPEAKER_OF[vendor]().speak, turn))
    some_bytes = raw(body[: dice.randrange(len(body) + 1)])
    some_steps = turn[: dice.randint(0, len(turn))]
    return dice.choice(
        [[some_bytes, cut()], [some_bytes, reset()], [*some_steps, fail()], reset(), refuse(502)]
    )


def run(vendor, replies):
    paid = []

    def pay(cents: int) -> str:
        paid.append(cents)
        return f"paid {cents}"

    with ScriptedServer(*replies) as server:
        agent = Agent(server.connect(vendor), tools=[pay], replay=Retry(4, 0))
        return agent.run("Pay them.").messages, paid, len(server.requests)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("vendor", VENDORS)
def test_faults_change_neither_the_history_nor_what_ran(vendor, seed):
    dice = random.Random(f"{vendor} {seed}")
    turns = conversation(dice)
    faulty = []
    for turn in turns:
        faulty += [*(spoiled(turn, vendor, dice) for _ in range(dice.randint(1, 3))), turn]
    history, paid, _ = run(vendor, turns)
    assert len(paid) == len(set(paid)) == sum(len(turn) - 2 for turn in turns[:-1])
    assert run(vendor, faulty) == (history, paid, len(faulty))


@pytest.mark.parametrize("shown", ["half", think("hm"), call("pay", '{"a')])
def test_whatever_was_shown_is_restarted_before_a_fallback(shown):
    spare = ScriptedProvider("whole")
    seen = Seen(Agent(ScriptedProvider([shown, fail(402)]), fallback=[spare]).stream("hi"))
    assert seen.kinds[-4:] == ["Restart", "Text", "Done", "Finished"]
    assert isinstance(seen.of(reasonix.Restart)[0].cause, reasonix.RateLimitError)


BAD_CALL = raw(
    sse({"error": {"message": "Failed to call", "code": "tool_use_failed", "status_code": 400}})
)


@pytest.mark.parametrize("shown, restarts", [([], 0), (["Let me"], 1)])
def test_a_call_that_groq_rejects_is_asked_for_again(server, shown, restarts):
    server.play([*shown, BAD_CALL, cut()], "whole")
    seen = Seen(Agent(server.connect("groq"), replay=QUICK, prefill=True).stream("hi"))
    assert seen.chunks[-1].result.text == "whole" and seen.kinds.count("Restart") == restarts
    assert server.requests[0].body == server.requests[1].body


def test_calls_that_are_rejected_every_time_end_in_the_api_error(server):
    server.play([BAD_CALL, cut()])
    with pytest.raises(reasonix.APIError) as caught:
        Agent(server.connect("groq"), replay=QUICK).run("hi")
    assert (caught.value.code, len(server.requests)) == ("tool_use_failed", 3)


def test_restarts_and_fallbacks_are_events(monkeypatch):
    events = []
    monkeypatch.setattr("reasonix.observe.event", lambda name, **facts: events.append(name))
    spare = ScriptedProvider("whole")
    Agent(ScriptedProvider(cut()), fallback=[spare], replay=Retry(attempts=1)).run("hi")
    assert events == ["restart", "fallback"]
