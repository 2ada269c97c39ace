"""The agent on a real server. The model is weak, so these assert on protocol, not on wisdom."""

import dataclasses
from typing import Literal

import pytest

import reasonix
from reasonix import Agent, Message

from ..observe import Seen
from .conftest import connect, llamacpp

FRUITS = ("apples", "pears", "plums", "figs", "limes", "melons", "grapes", "peaches")


@llamacpp
@pytest.mark.timeout(900)
def test_a_chat_of_40_turns_goes_on_past_the_context_limit():
    model, said, history, compactions = connect(), [], (), 0
    # The server's own refusal must start it, not a limit of ours.
    agent = Agent(model, system="Be brief.", compact=10**6, max_tokens=8, extra={"seed": 1})
    for day in range(1, 41):
        sales = ", ".join(f"{day + n} {fruit}" for n, fruit in enumerate(FRUITS))
        said.append(Message("user", f"On day {day} the shop sold {sales}. Was that a good day?"))
        seen = Seen(agent.stream([*history, said[-1]], timeout=600))
        assert seen.error is None
        history = seen.chunks[-1].result.messages
        compactions += len(seen.of(reasonix.Compacted))
        assert history[-2] == said[-1] and history[-1].text
    assert compactions and "summary" in history[0].text
    with pytest.raises(reasonix.ContextOverflowError):
        model.complete(said, max_tokens=1)


@dataclasses.dataclass
class Capital:
    city: Literal["Paris", "Oslo"]
    certain: bool


def test_partial_output_grows_to_the_whole():
    agent = Agent(connect(), temperature=0, max_tokens=60)
    seen = Seen(agent.stream("The capital of France?", output=Capital, partial=True))
    values = [chunk.value for chunk in seen.of(reasonix.PartialOutput)]
    assert len(values) > 1 and Capital(**values[-1]) == seen.chunks[-1].result.output
