"""`tool`, `Context`, a run's own options, and agents as tools."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import pickle
import threading
from decimal import Decimal

import pytest

import reasonix
from reasonix import Agent, ApprovalPending, ConfigError, Context, Image, ToolCall, Usage, tool
from reasonix.testing import ScriptedProvider, call, finish, refuse

from ..observe import PATIENCE, PNG, Seen

NUMBERS = {
    "type": "object",
    "properties": {"from": {"type": "array", "items": {"type": "integer"}}},
}
DOLLAR = finish(usage=Usage(1_000_000, 0))


def told(function, *calls, **options):
    """Return what the model is told of each of `calls`."""
    result = Agent(ScriptedProvider(calls, "done"), tools=[function]).run("hi", **options)
    return [message.text for message in result.messages if message.role == "tool"]


def spec_of(function):
    provider = ScriptedProvider("done")
    Agent(provider, tools=[function]).run("hi")
    return provider.requests[0].tools[0]


def priced(*replies):
    provider = ScriptedProvider(*replies)
    provider.price = reasonix.Price(1, 1)
    return provider


@tool(name="twice", description="Double it.")
def double(n: int) -> int:
    """Not for the model."""
    return 2 * n


class Shop:
    @tool
    def stock(self, item: str, context: Context | None = None) -> str:
        """Count an item."""
        return f"{item} for {context and context.data}"


def test_a_decorated_function_is_still_a_function():
    assert (double(2), double.__name__, Shop().stock("tea")) == (4, "double", "tea for None")
    assert pickle.loads(pickle.dumps(double)) is double
    assert pickle.loads(pickle.dumps(tool(len, name="size", parameters=NUMBERS)))("ab") == 2
    assert pickle.loads(pickle.dumps(tool(functools.partial(max, 1), name="f")))(2) == 2
    assert (spec_of(double).name, spec_of(double).description) == ("twice", "Double it.")
    assert told(functools.partial(double, n=4), call("twice")) == ["8"]
    assert told(tool(double, name="again"), call("again", {"n": 1})) == ["2"]


def test_a_context_is_filled_and_hidden():
    assert list(spec_of(Shop().stock).parameters["properties"]) == ["item"]
    calls = call("stock", {"item": "tea"}), call("stock", {"item": "tea", "context": {}})
    ran, forged = told(Shop().stock, *calls, data="Ann")
    assert ran == "tea for Ann" and "$.context: is not a field" in forged


def test_a_schema_checks_the_keywords_and_cannot_reach_what_is_hidden():
    def total(context: Context, /, user: NotImportedHere, **given):  # noqa: F821
        return [context.call.name, user, sum(given["from"])]

    function = tool(functools.partial(total, user=7), parameters=NUMBERS)
    arguments = [{"from": [1, 2]}, {"from": "[3]"}, {"from": ["1"]}, {"user": 8}, {"context": 1}]
    said = told(function, *(call("total", each) for each in arguments))
    assert said[:2] == ['["total",7,3]', '["total",7,3]']
    assert [text.split("$")[1][:5] for text in said[2:]] == [".from", ".user", ".cont"]


def test_a_keyword_that_the_function_lacks_is_not_run():
    (said,) = told(tool(lambda: 1, name="f", parameters=NUMBERS), call("f", {"from": []}))
    assert said.startswith("Not run") and "'from'" in said


def only_keywords(**kwargs):
    pass


def yields(call):
    yield True


@pytest.mark.parametrize(
    "make, said",
    [
        (lambda: tool("name"), "takes a function"),
        (lambda: tool(len, name="a b"), "cannot name"),
        (lambda: tool(len, description=1), "description"),
        (lambda: tool(len, parameters=[]), "as a dict"),
        (lambda: tool(len, parameters={"type": "text"}), "not valid"),
        (lambda: spec_of(only_keywords), r"only \*\*kwargs"),
        (
            lambda: spec_of(
                tool(functools.partial(only_keywords, **{"from": 1}), parameters=NUMBERS)
            ),
            "offers from",
        ),
        (lambda: Agent(priced(), parallel=0), "parallel"),
        (lambda: Agent(priced(), compact=0.8), "compact"),
        (lambda: Agent(priced(), prefill="text"), "prefill"),
        (lambda: Agent(priced()).stream("hi", approve=yields), "generator"),
        (lambda: told(double, call("twice", {"n": 1}), approve=lambda c: yields(c)), "generator"),
        (lambda: Agent(priced()).stream("hi", partial=True), "needs an output"),
        (lambda: Agent(priced()).stream("hi", max_cost=-1), "max_cost"),
        (lambda: Agent(priced()).as_tool("a b", ""), "cannot name"),
        (lambda: Context(ToolCall("1", "f")).add_usage(3), "Usage"),
    ],
)
def test_a_mistake_is_named(make, said):
    with pytest.raises(ConfigError, match=said):
        make()


@dataclasses.dataclass
class Page:
    rows: object


class Row:
    """As sqlite3's, it has keys but iterates over its values."""

    def keys(self):
        return ["id"]

    def __getitem__(self, key):
        return 7


@pytest.mark.parametrize(
    "value, text",
    [
        (iter([1, "a"]), '[1,"a"]'),
        (Page({"a": 1}.values()), '{"rows":[1]}'),
        (map(Page, [range(2)]), '[{"rows":[0,1]}]'),
        ([Row()], '[{"id":7}]'),
        (collections.UserString("lazy"), "lazy"),
        (iter(["Here:", Image(PNG)]), "Here:"),
        (b"bytes", "The tool ran, but its result cannot be written as JSON."),
        (map(int, "x"), "The tool raised ValueError."),
    ],
    ids=range(8),
)
def test_any_iterable_is_a_result(value, text):
    assert told(tool(lambda: value, name="f"), call("f")) == [text]


def test_djangos_lazy_strings_do_as_text():
    lazy = pytest.importorskip("django.utils.functional").lazy(lambda: "Hei", str)
    function = tool(lambda: {lazy(): [lazy()]}, name="f", description=lazy())
    assert (
        told(function, call("f")) == ['{"Hei":["Hei"]}'] and spec_of(function).description == "Hei"
    )


def test_a_result_without_end_is_read_only_as_far_as_it_is_sent():
    def lines():
        yield from itertools.repeat("a line of text")

    circle = []
    circle.append(circle)
    assert "[Truncated: over " in told(lines, call("lines"))[0]
    assert "cannot be written" in told(tool(lambda: circle, name="f"), call("f"))[0]


def test_a_runs_approve_replaces_the_agents():
    provider = ScriptedProvider(call("twice", {"n": 1}), "done")
    agent = Agent(provider, tools=[double], approve=pytest.fail)
    assert agent.run("hi", approve=lambda call: True).messages[2].text == "2"


@pytest.mark.parametrize("timeout", [None, 999])
def test_a_running_tool_sees_the_cancel_or_timeout_and_its_result_is_kept(timeout, skip_an_hour):
    cancel = threading.Event()

    def wait(context: Context):
        if timeout is None:
            cancel.set()
        else:
            skip_an_hour()
        assert context.cancel.wait(PATIENCE)
        raise reasonix.ToolError("stopped halfway")

    history = [reasonix.Message("assistant", tool_calls=[ToolCall("1", "wait")])]
    error = Seen(
        Agent(priced(), tools=[wait]).stream(history, cancel=cancel, timeout=timeout)
    ).error
    assert type(error) is (reasonix.DeadlineError if timeout else reasonix.CancelledError)
    assert error.messages[-1].text == "stopped halfway"


def test_a_tool_that_sets_its_cancel_ends_the_run_but_sets_no_event_of_the_callers():
    def stop(context: Context):
        context.cancel.set()

    cancel = threading.Event()
    with pytest.raises(reasonix.CancelledError):
        told(stop, call("stop"), cancel=cancel, timeout=PATIENCE)
    assert not cancel.is_set()


def test_a_tools_own_model_call_counts_once_and_only_if_it_is_added():
    def ask(context: Context):
        reply = priced(["found", DOLLAR]).complete("hi", cancel=context.cancel)
        context.add_usage(reply.usage)
        context.add_usage(None)

    error = Seen(Agent(priced(call("ask")), tools=[ask]).stream("hi", max_cost=1)).error
    assert isinstance(error, reasonix.CostLimitError) and error.usage.cost == Decimal("1.000015")
    assert [message.role for message in error.messages] == ["user", "assistant", "tool"]


def test_a_context_can_be_made_for_a_tools_own_tests():
    context = Context(ToolCall("1", "stock"), data="secret")
    assert Shop().stock("tea", context) == "tea for secret" and "secret" not in repr(context)


def nested(inner, **options):
    provider = priced(call("helper", {"task": "Count."}), "done")
    return Agent(provider, tools=[inner.as_tool("helper", "Helps.")], **options)


STOCK = call("stock", {"item": "tea"})


def test_an_agent_as_a_tool_shares_the_runs_data_usage_and_approval():
    provider, asked = priced(STOCK, ["41", DOLLAR]), []
    provider.name = "inner"
    outer = nested(Agent(provider, tools=[Shop().stock]))
    result = outer.run("hi", data="Ann", approve=lambda call: not asked.append(call.name))
    assert [m.text for m in provider.requests[1].messages] == ["Count.", "", "tea for Ann"]
    assert result.messages[2].text == "41" and asked == ["helper", "stock"]
    assert result.usage_by_model["inner"] == Usage(1_000_010, 5)
    assert result.usage == Usage(1_000_030, 15)


def test_an_inner_agents_own_approve_wins():
    provider = priced(STOCK, "41")
    nested(Agent(provider, tools=[Shop().stock], approve=lambda call: False), approve=bool).run(
        "hi"
    )
    assert "not approved" in provider.requests[1].messages[-1].text


def test_an_inner_agent_cannot_pause():
    def approve(call):
        if call.name == "stock":
            raise ApprovalPending
        return True

    with pytest.raises(ConfigError, match="cannot pause") as caught:
        nested(Agent(priced(STOCK), tools=[Shop().stock])).run("hi", approve=approve)
    assert caught.value.messages[-1].tool_calls[0].name == "helper"
    assert caught.value.usage == Usage(20, 10)


@pytest.mark.parametrize("end", [reasonix.CancelledError, reasonix.CostLimitError])
def test_an_inner_agents_tools_do_not_run_again_when_a_stopped_run_goes_on(end):
    cancel, paid = threading.Event(), []

    def pay():
        paid.append(1)
        if end is reasonix.CancelledError:
            cancel.set()

    outer = nested(Agent(priced([call("pay"), DOLLAR]), tools=[pay]))
    with pytest.raises(end) as caught:
        outer.run("hi", cancel=cancel, max_cost=1)
    assert "had already called: pay" in caught.value.messages[-1].text
    assert outer.run(caught.value.messages).text == "done" and paid == [1]


def test_a_cap_needs_the_inner_agents_price_before_any_request():
    with pytest.raises(ConfigError, match="needs a price") as caught:
        nested(Agent(ScriptedProvider())).stream("hi", max_cost=1)
    assert caught.value.messages[0].text == "hi"


def test_an_inner_agents_failure_is_an_error_result():
    result = nested(Agent(priced(refuse(400)))).run("hi")
    assert (result.messages[2].text, result.text) == ("The tool raised APIError.", "done")


@pytest.mark.parametrize(
    "replies, said",
    [
        ([["The total is 12", finish("length")]], "cut off (length): The total is 12"),
        ([[finish("content_filter")]], "cut off (content_filter)"),
        ([call("pay"), refuse(400)], "APIError, but had already called: pay"),
        ([call("pay")], "StepLimitError, but had already called: pay"),
    ],
)
def test_the_model_is_told_how_far_an_inner_agent_got(replies, said):
    def pay() -> str:
        return "paid"

    told = nested(Agent(priced(*replies), tools=[pay], max_steps=2)).run("hi").messages[2]
    assert told.is_error and said in told.text


def test_a_paused_turn_is_continued_as_a_step_and_its_pieces_are_joined():
    provider = ScriptedProvider(["Let me ", finish("paused")], ["search. ", finish("paused")], "41")
    with pytest.raises(reasonix.StepLimitError, match="still pauses") as caught:
        Agent(provider, max_steps=2).run("hi")
    assert Agent(provider).run(caught.value.messages).text == "Let me search. 41"
    assert [len(request.messages) for request in provider.requests] == [1, 2, 3]


@pytest.mark.parametrize("first, second", [("Let me search.", "[4, 1]"), ("[4,", " 1]")])
def test_typed_output_may_begin_before_a_pause_or_after(first, second):
    agent = Agent(ScriptedProvider([first, finish("paused")], second), repairs=0)
    assert agent.run("hi", output=list[int]).output == [4, 1]
