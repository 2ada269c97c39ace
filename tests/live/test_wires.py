"""What the wires add to plain text, against a real server."""

import math
from typing import Literal

import attrs
import pytest

import reasonix
from reasonix.messages import prefill

from .conftest import connect, llamacpp

SHORT = {"temperature": 0, "max_tokens": 60}


@attrs.define
class Report:
    sky: Literal["sunny", "rainy"]


@llamacpp
@pytest.mark.parametrize("vendor", ["llamacpp", "openai", "openai-responses"])
def test_tools_and_typed_output_in_one_run(vendor):
    """The model is too small to write JSON by instruction, so a grammar dictates its last turn."""
    cities, real = [], connect(vendor)

    def weather(city: Literal["Paris", "Oslo"]) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return "sunny"

    class Dictated(reasonix.Provider):
        def open(self, request, cancel):
            if request.messages[-1].role == "tool":
                extra = {"grammar": r'root ::= "{\"sky\": \"sunny\"}"', "tools": None}
                request = attrs.evolve(request, extra=extra)
            return real.stream(request, cancel=cancel)

    agent = reasonix.Agent(Dictated(), tools=[weather], **SHORT)
    assert agent.run("What is the weather in Paris?", output=Report).output == Report("sunny")
    assert cities


@pytest.mark.parametrize("alternatives", [0, 3])
def test_log_probabilities(alternatives):
    reply = connect("openai").complete("Name a colour.", logprobs=alternatives, **SHORT)
    assert "".join(each.token for each in reply.logprobs) == reply.text != ""
    for each in reply.logprobs:
        assert 0 < math.exp(each.logprob) <= 1 and len(each.top) <= alternatives
        assert not alternatives or max(each.top.values()) == each.logprob


@llamacpp
def test_a_prefill_is_continued_without_a_second_space():
    asked = [reasonix.Message("user", "Count to ten in words."), prefill("one, two, three, ")]
    assert connect("llamacpp").complete(asked, **SHORT).text.startswith("four")
