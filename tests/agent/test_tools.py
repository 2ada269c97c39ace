"""What may be given as a tool, an approver or an output, and what is refused."""

import functools
import pickle
from typing import TypeVar

import pydantic
import pytest
from typing_extensions import TypeAliasType

import reasonix
from reasonix import Agent, ConfigError, Context
from reasonix.testing import ScriptedProvider, call

T = TypeVar("T")


def add(a: int, b: int) -> int:
    return a + b


def offered(function):
    model = ScriptedProvider("ok")
    Agent(model, tools=[function]).run("hi")
    return model.requests[0].tools[0]


def result_of(function, arguments, **options):
    model = ScriptedProvider(call(offered(function).name, arguments), "done")
    return Agent(model, tools=[function], **options).run("hi", data="ann").messages[2]


class Shop:
    @reasonix.tool(name="in_stock")
    def stock(self, item: str) -> str:
        return f"4 {item}"


def test_a_method_that_is_a_tool_can_still_be_called_through_its_class():
    assert Shop.stock(Shop(), "nails") == Shop().stock("nails") == "4 nails"


def test_a_partial_that_is_a_tool_survives_pickling():
    declared = reasonix.tool(functools.partial(add, b=2), name="add_two", repeatable=True)
    copy = pickle.loads(pickle.dumps(declared))
    assert offered(copy) == offered(declared) and copy.repeatable
    assert result_of(copy, {"a": 1}).text == "3"


def test_the_outer_of_two_declarations_wins():
    inner = reasonix.tool(add, name="plus", description="Inner.")
    spec = offered(reasonix.tool(inner, description="Outer."))
    assert (spec.name, spec.description) == ("plus", "Outer.")


def test_repeatable_is_no_text_which_would_always_be_true():
    with pytest.raises(ConfigError, match="repeatable is true or false, not 'no'"):
        reasonix.tool(add, repeatable="no")


def test_a_pydantic_field_as_a_default_is_refused():
    def search(limit: int = pydantic.Field(5)):
        pass

    with pytest.raises(ConfigError, match="Use Annotated"):
        offered(search)


def test_an_alias_stands_for_its_type_and_a_type_variable_for_anything():
    ids = TypeAliasType("ids", list[int])

    def pick(among: ids, default: T):
        return among[0] if among else default

    properties = offered(pick).parameters["properties"]
    assert properties == {"among": {"type": "array", "items": {"type": "integer"}}, "default": {}}
    assert result_of(pick, {"among": [], "default": "none"}).text == "none"
    assert result_of(pick, {"among": ["x"], "default": 1}).is_error


def test_a_model_that_pydantic_has_no_schema_for_is_refused():
    class Opaque:
        pass

    class Holder(pydantic.BaseModel, arbitrary_types_allowed=True):
        value: Opaque

    with pytest.raises(ConfigError, match="Holder"):
        Agent(ScriptedProvider()).run("hi", output=Holder)


def test_an_approver_may_take_its_context_by_position():
    def approve(call, context: Context, /):
        return context.data == "ann"

    assert result_of(add, {"a": 1, "b": 2}, approve=approve).text == "3"


@pytest.mark.parametrize("option", [{"output": int}, {"partial": True}])
def test_a_stream_of_text_has_no_typed_output(option):
    with pytest.raises(ConfigError, match=f"stream_text takes no {next(iter(option))}"):
        Agent(ScriptedProvider()).stream_text("hi", **option)


@pytest.mark.parametrize(("numbers", "fits"), [([1], False), ([1, 7], True), ([7, 8, 9], False)])
def test_a_tools_own_schema_may_count_the_items_that_fit(numbers, fits):
    rule = {"type": "array", "contains": {"minimum": 5}, "maxContains": 2}
    schema = {"type": "object", "properties": {"numbers": rule}}
    told = result_of(
        reasonix.tool(lambda numbers: "ran", name="f", parameters=schema), {"numbers": numbers}
    )
    assert told.text == "ran" if fits else "items that fit" in told.text


def test_a_reference_that_is_no_address_is_refused():
    schema = {"$id": "https://a.test/", "type": "object", "properties": {"a": {"$ref": "//["}}}
    with pytest.raises(ConfigError, match=r"//\["):
        offered(reasonix.tool(lambda a: a, name="f", parameters=schema))


class Adder:
    def __call__(self, a: int, b: int) -> int:
        return a + b


def test_a_tool_whose_name_leads_nowhere_survives_pickling():
    adder = Adder()
    adder.__qualname__ = "made.<locals>.add"
    copy = pickle.loads(pickle.dumps(reasonix.tool(adder, name="add")))
    assert result_of(copy, {"a": 1, "b": 2}).text == "3"


def test_an_approver_may_be_a_built_in_without_a_signature():
    assert result_of(add, {"a": 1, "b": 2}, approve=bool).text == "3"


def test_a_model_whose_own_reference_pydantic_cannot_follow_is_refused():
    class Order(pydantic.BaseModel, json_schema_extra={"allOf": [{"$ref": "#/$defs/lost"}]}):
        number: int

    with pytest.raises(ConfigError, match="Order"):
        Agent(ScriptedProvider()).run("hi", output=Order)
