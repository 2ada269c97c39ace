"""Whole bodies: quirks/ has one for each fault that users of other clients reported.

They were written for this project, and their expectations are model-labelled.
"""

import functools
import json
import random
from pathlib import Path

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reasonix
from reasonix.testing import call, cite, finish, image, say, think, token
from reasonix.testing.speakers import SPEAKERS

from ..observe import PNG
from .replay import cuts, places, replay, sse

CASES = {
    path.stem: json.loads(path.read_text("utf-8"))
    for path in sorted(Path(__file__).with_name("quirks").glob("*.json"))
}
SPEAKER_OF = dict(zip(["openai", "anthropic", "openai-responses", "gemini"], SPEAKERS.values()))
STEPS = [
    think("Zwei Städte 🦦"),
    say("Checking 全部"),
    call("weather", {"city": "Ålesund"}, id="a"),
    call("clock", id="b"),
    finish(usage=reasonix.Usage(100, 50, 20, 0, 30)),
]


def vendor_of(case):
    return case["wire"].replace("responses", "openai-responses")


def body_of(vendor, steps=STEPS):
    return b"".join(map(SPEAKER_OF[vendor]().speak, steps))


def rich_body_of(vendor):
    drawn = [] if vendor == "anthropic" else [image(PNG)]
    steps = [cite("Größe", "https://a.test", "A", "b"), token("!", -1.0, {"?": -2.0}), *drawn]
    return body_of(vendor, [*steps, finish(usage=reasonix.Usage(1, 1, cost=1))])


@pytest.mark.parametrize("step", [10**6, 1], ids=["whole", "byte by byte"])
@pytest.mark.parametrize("name", CASES)
def test_quirk(name, step):
    case = CASES[name]
    body, expect = case["body"].encode(), case["expect"]
    pieces = [body[i : i + step] for i in range(0, len(body), step)]
    seen = replay(vendor_of(case), *pieces, status=case["status"])
    assert seen.calls == [(call["name"], call["arguments"]) for call in expect["tool_calls"]]
    assert seen.text == expect.get("text", seen.text)
    if expect.get("outcome") == "done":
        assert seen.reply.finish_reason == expect["finish_reason"]
        assert (seen.reply.text, seen.reply.reasoning) == (seen.text, expect.get("reasoning", ""))
        for field, count in expect.get("usage", {}).items():
            assert getattr(seen.reply.usage, field) == count
        started = [(start.id, start.name) for start in seen.of(reasonix.ToolCallStart)]
        assert all((call.id, call.name) in started for call in seen.reply.tool_calls)
    elif expect.get("outcome") == "interrupted":
        assert seen.interrupted
    elif expect.get("outcome") == "error":
        assert seen.error and expect.get("error_contains", "") in str(seen.error)
        assert type(seen.error).__name__ == expect.get("error_class", type(seen.error).__name__)
        assert getattr(seen.error, "reason", "upstream") == "upstream"


@pytest.mark.parametrize("vendor", SPEAKER_OF)
def test_any_split_of_the_bytes_gives_the_same_chunks(vendor):
    body, dice = body_of(vendor), random.Random(vendor)
    whole = replay(vendor, body)
    assert whole.calls == [("weather", {"city": "Ålesund"}), ("clock", {})]
    assert whole.reply.usage == reasonix.Usage(100, 50, 20, 0, 30)
    for _ in range(50):
        edges = [0, *sorted(dice.sample(range(len(body)), dice.randrange(1, 99))), len(body)]
        pieces = [body[start:end] for start, end in zip(edges, edges[1:])]
        assert replay(vendor, *pieces).chunks == whole.chunks


@pytest.mark.parametrize("vendor", SPEAKER_OF)
def test_a_cut_at_any_byte_is_the_whole_answer_or_an_interruption(vendor):
    body = body_of(vendor)
    whole, interrupted = replay(vendor, body).reply, set()
    for ends, seen in cuts(vendor, body):
        if seen.error:
            assert seen.interrupted and seen.error.partial.text == seen.text, ends
            assert whole.text.startswith(seen.text), ends
            interrupted.update(ends)
        else:
            assert attrs.evolve(seen.reply, usage=whole.usage) == whole, ends
    assert len(interrupted) > len(body) / 2


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
anything = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def events_of(body):
    texts = [line[5:] for line in body.splitlines() if line.startswith("data:")]
    return [json.loads(text) for text in texts if text.endswith("}")]


@functools.cache
def some_body(vendor):
    bodies = [c["body"] for c in CASES.values() if vendor_of(c) == vendor and events_of(c["body"])]
    ours = st.sampled_from([body_of(vendor).decode(), rich_body_of(vendor).decode()])
    return ours | st.sampled_from(bodies)


@pytest.mark.parametrize("vendor", SPEAKER_OF)
@given(data=st.data())
def test_json_of_the_wrong_shape_gives_a_sound_reply_or_our_error(vendor, data):
    events = events_of(data.draw(some_body(vendor)))
    for _ in range(data.draw(st.integers(1, 3))):
        spots = list(places(events))
        container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        container[key] = data.draw(anything)
    seen = replay(vendor, sse(*map(json.dumps, events), "[DONE]"))
    assert "cannot read the answer" not in str(seen.error)  # That is the net for our own faults.
    assert reasonix.loads(reasonix.dumps(seen.chunks)) == seen.chunks
    if seen.error is None:
        assert seen.reply.text == seen.text
    else:
        assert not seen.calls and type(reasonix.loads(reasonix.dumps(seen.error))) is type(
            seen.error
        )
