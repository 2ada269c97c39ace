"""What a batch asks of an agent: its identity, its first request, and the reading of a reply."""

import array
import collections
import dataclasses
import datetime
import enum
import functools
import hashlib
import re
import types
from decimal import Decimal
from pathlib import PurePosixPath

import attrs
import pydantic
import pytest

import reasonix
from reasonix import Agent, Message
from reasonix.agent import identity as module
from reasonix.agent.job import Job
from reasonix.testing import ScriptedProvider, finish

from ..codec.test_schema import Add


def orders(tenant=None, db=None):
    """List orders."""


def identity(*tools, output=None, data=None):
    return Job(Agent(ScriptedProvider(), tools=tools), output, data).identity()


@dataclasses.dataclass
class Tenant:
    name: object = dataclasses.field(repr=False)

    def orders(self):
        pass


@attrs.define
class Account:
    name: object


class User(pydantic.BaseModel):
    name: str


Region = enum.Enum("Region", "NORTH SOUTH")


def kinds(n):
    circle = [n]
    circle.append(circle)
    return [
        *(n, n + 0.5, str(n), b"x" * n, [n], {n}, {"a": n}, {n: "a"}, [object(), n], circle),
        *(Tenant(n), Account(n), User(name=str(n)), types.SimpleNamespace(a=n), Region(n)),
        *(datetime.date(2030, 1, n), Decimal(n) / 4, PurePosixPath(str(n)), re.compile(str(n))),
        *(collections.UserString("x" * n), functools.partial(orders, n), [None] * n, [float(n)]),
        *([n == 1], float("nan" if n == 1 else "inf")),
    ]


@pytest.mark.parametrize(
    "of",
    [
        lambda value: identity(functools.partial(orders, tenant=value)),
        lambda value: identity(reasonix.tool(functools.partial(orders, value), name="other")),
        lambda value: identity(Tenant(value).orders),
        lambda value: identity(orders, data=value),
        lambda value: identity(
            Agent(ScriptedProvider(), tools=[functools.partial(orders, value)]).as_tool("a", "")
        ),
    ],
    ids=["keyword", "position", "method", "data", "inner agent"],
)
def test_all_plain_data_counts(of):
    found = [of(value) for value in (*kinds(1), *kinds(2))]
    assert len(set(found)) == len(found) and found[:25] == [of(value) for value in kinds(1)]


class Session(pydantic.BaseModel):
    _tenant: int = 0


def session(n):
    made = Session()
    made._tenant = n
    return made


@pytest.mark.parametrize(
    "make",
    [
        lambda n: pydantic.AnyUrl(f"https://tenant{n}.example"),
        lambda n: pydantic.TypeAdapter(pydantic.PostgresDsn).validate_python(f"postgres://h/{n}"),
        lambda n: pydantic.SecretStr(f"key {n}"),
        session,
        lambda n: {"a": n}.values(),
        lambda n: array.array("i", [n]),
        lambda n: collections.OrderedDict.fromkeys([n, 3 - n]),
        slice,
    ],
)
def test_settings_and_views_count_too(make):
    assert identity(data=make(1)) == identity(data=make(1)) != identity(data=make(2))


def test_the_order_of_a_dict_does_not_count_nor_does_what_is_no_data():
    assert identity(data={"a": 1, "b": 2}) == identity(data={"b": 2, "a": 1})
    assert identity(data=object()) == identity(data=[Tenant]) == identity()


def test_data_that_is_too_deep_is_refused():
    with pytest.raises(reasonix.ConfigError, match="too deeply"):
        identity(data=functools.reduce(lambda inner, _: [inner], range(5000), []))


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def evaluate(tree: Add):
    pass


def test_what_release_0_1_got_right_has_the_text_that_it_gave():
    bound = functools.partial(orders, object(), db="north")
    job = Job(Agent(ScriptedProvider(), tools=[bound], system="Hi.", temperature=0), list[int])
    assert (digest(job.identity()), job.released_identity()) == ("c545f26af031dd3f", None)


def test_a_schema_that_is_now_smaller_still_finds_its_rows(monkeypatch):
    job = Job(Agent(ScriptedProvider(), tools=[evaluate]), Add)
    assert len(job.identity()) < 20_000 and digest(job.released_identity()) == "ec1e1db9114085f6"
    monkeypatch.setattr(module, "MAX_RELEASED_TEXT", 100_000)
    assert job.released_identity() is None


def test_a_job_sends_and_reads_as_a_run_does():
    provider = ScriptedProvider("[1]")
    agent = Agent(provider, system="Hi.", temperature=0)
    job, result = Job(agent, list[int]), agent.run("hi", output=list[int])
    assert job.request("hi") == provider.requests[0]
    assert job.result("hi", provider.complete("hi")) == result
    assert Job(agent).result("hi", provider.complete("hi")).output is None
    noted = attrs.evolve(result, output=None, messages=[Message("assistant", "[1][left out]")])
    assert job.restore(noted).output == [1]


@pytest.mark.parametrize(
    "steps, error, last",
    [
        ("one", reasonix.OutputError, "user"),
        (["[1]", finish("length")], reasonix.OutputError, "assistant"),
        (["[1]", finish("paused")], reasonix.StepLimitError, "assistant"),
    ],
)
def test_a_reply_that_is_no_answer_raises_with_the_history_to_go_on_from(steps, error, last):
    provider = ScriptedProvider(steps)
    with pytest.raises(error) as caught:
        Job(Agent(provider), list[int]).result("hi", provider.complete("hi"))
    assert caught.value.messages[-1].role == last and caught.value.usage == reasonix.Usage(10, 5)
