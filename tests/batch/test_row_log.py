"""A row that calls tools goes on after its last finished tool."""

import shutil
from pathlib import Path

import pytest

import reasonix
from reasonix.testing import ScriptedProvider, call, refuse


class Killed(BaseException):
    pass


@pytest.fixture
def row(tmp_path):
    def run(agent, **options):
        rows = reasonix.run_many(agent, ["Top secret."], journal=tmp_path / "j", key="", **options)
        (outcome,) = rows
        return outcome

    return run


def charging(ran, failure=None):
    def charge(context: reasonix.Context) -> str:
        ran.append(context.key)
        if failure and len(ran) == 1:
            raise failure
        return "charged"

    return charge


def test_a_failed_row_keeps_its_tools_and_not_its_prompt(row, server, tmp_path):
    ran = []
    server.play(call("charge"), refuse(400), "Done.")
    agent = reasonix.Agent(server.connect(), tools=[charging(ran)])
    assert row(agent).error and b"Top secret" not in (tmp_path / "j").read_bytes()
    result = row(agent).result
    assert [m.text for m in result.messages] == ["Top secret.", "", "charged", "Done."]
    assert len(ran) == 1 and len(server.requests) == 3 and row(agent).resumed
    assert list(reasonix.Journal(tmp_path / "j").unfinished()) == []


def test_a_row_killed_inside_a_tool_goes_on_as_its_message_says(row):
    ran = []
    agent = reasonix.Agent(ScriptedProvider(call("charge"), "Done."), tools=[charging(ran, Killed)])
    with pytest.raises(Killed):
        row(agent)
    pause = row(agent).error
    assert pause.interrupted and row(agent).error.calls == pause.calls and len(ran) == 1
    assert eval(str(pause).partition("ended: ")[2].partition(". With")[0]) is True
    assert row(agent).result.text == "Done." and ran == [ran[0]] * 2


def test_making_a_tool_repeatable_moves_no_key(row):
    ran = []
    model, charge = ScriptedProvider(call("charge"), "Done."), charging(ran, Killed)
    with pytest.raises(Killed):
        row(reasonix.Agent(model, tools=[charge]))
    assert row(reasonix.Agent(model, tools=[reasonix.tool(charge, repeatable=True)])).result
    assert len(model.requests) == 2 and row(reasonix.Agent(model, tools=[charge])).resumed


def test_a_tools_exception_is_an_error_result(row):
    model = ScriptedProvider(call("charge"), "Sorry.")
    result = row(reasonix.Agent(model, tools=[charging([], KeyError)])).result
    assert result.messages[2].text == "The tool raised KeyError."


def test_each_call_of_the_batch_has_new_tries_at_the_output(row):
    ran = []
    model = ScriptedProvider(call("charge"), "many", "7")
    agent = reasonix.Agent(model, tools=[charging(ran)], repairs=0)
    assert isinstance(row(agent, output=int).error, reasonix.OutputError)
    assert row(agent, output=int).result.output == 7 and len(ran) == 1


def test_an_empty_answer_is_asked_for_again_and_no_tool_runs_again(row):
    ran = []

    def reply(request):
        if request.messages[-1].role == "user":
            return call("charge")
        return "Done." if len(model.requests) > 2 else ""

    model = ScriptedProvider(reply)
    agent = reasonix.Agent(model, tools=[charging(ran, TimeoutError)])
    assert isinstance(row(agent).error, reasonix.OutputError)
    assert row(agent).result.text == "Done." and len(ran) == 1


def test_a_row_that_version_3_left_inside_a_tool_goes_on(row, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "formats" / "journal-3-steps.sqlite", tmp_path / "j")
    ran, model = [], ScriptedProvider("Done.")
    agent = reasonix.Agent(model, tools=[charging(ran)])
    pause = row(agent).error
    with reasonix.Journal(tmp_path / "j") as journal:
        (record,) = journal.unfinished()
        assert pause.interrupted and journal.decide(record.id, pause.call.id, True)
    assert [m.text for m in row(agent).result.messages] == ["Top secret.", "", "charged", "Done."]
    assert ran == ["19970383de7d68d5f8f22dea92bc1600"] and len(model.requests) == 1


def test_approve_is_asked_again_by_the_next_call(row):
    def ask(call):
        raise reasonix.ApprovalPending

    model, tools = ScriptedProvider(call("charge"), "Done."), [charging([])]
    assert not row(reasonix.Agent(model, tools=tools, approve=ask)).error.interrupted
    assert row(reasonix.Agent(model, tools=tools, approve=lambda call: True)).result
    assert len(model.requests) == 2


def unfinished(tmp_path):
    with reasonix.Journal(tmp_path / "j") as journal:
        return list(journal.unfinished())


@pytest.mark.parametrize("failure", [refuse(400), "", "no number"], ids=["400", "empty", "wrong"])
def test_a_row_that_failed_before_any_tool_ran_starts_over(row, tmp_path, failure):
    model = ScriptedProvider(failure, "7")
    agent = reasonix.Agent(model, tools=[charging([])], repairs=0)
    options = {"output": int} if failure else {}
    assert row(agent, **options).error and unfinished(tmp_path) == []
    assert row(agent, **options).result.text == "7"
    assert [message.text for message in model.requests[1].messages] == ["Top secret."]
