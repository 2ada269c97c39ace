import contextlib
import functools
import sqlite3
import subprocess
import sys

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reasonix
from reasonix import Agent, Image, Message, run_many
from reasonix.testing import ScriptedProvider, call, finish, image, refuse

from ..observe import PNG, is_private


@attrs.define
class Count:
    n: int


def echo(request):
    return request.messages[-1].text


def asked(provider):
    return sorted(request.messages[-1].text for request in provider.requests)


def counted(path, items, provider=None, output=Count, **options):
    provider = provider or ScriptedProvider(lambda request: f'{{"n": {len(echo(request))}}}')
    return list(run_many(Agent(provider, **options), items, output=output, journal=path)), provider


def test_a_journal_gives_rows_back_by_content_typed(tmp_path):
    path = tmp_path / "journal"
    first, _ = counted(path, ["a", "bb", "a"])
    again, provider = counted(path, ["new", "a", "bb", "a", "a"])
    assert [o.resumed for o in first] == [False] * 3 and asked(provider) == ["a", "new"]
    assert [o.result.output for o in again] == [Count(n) for n in (3, 1, 2, 1, 1)]
    assert again[2].resumed and again[2].result == first[1].result
    assert is_private(path)


@pytest.mark.parametrize(
    "change", [{"system": "New."}, {"temperature": 0}, {"output": dict[str, int]}]
)
def test_other_settings_are_other_rows(tmp_path, change):
    counted(tmp_path / "journal", ["a"])
    assert not counted(tmp_path / "journal", ["a"], **change)[0][0].resumed


def test_failed_rows_are_tried_again(tmp_path):
    counted(tmp_path / "journal", ["a"], ScriptedProvider(refuse(400)))
    assert counted(tmp_path / "journal", ["a"])[0][0].result.output == Count(1)


def test_the_journal_holds_no_prompt_and_no_attachment(tmp_path):
    def photo():
        return Image(PNG)

    items = [[Message("user", ["my prompt", Image(PNG)])]]
    for provider in ScriptedProvider(call("photo"), "done"), ScriptedProvider():
        (outcome,), _ = counted(tmp_path / "journal", items, provider, None, tools=[photo])
    assert outcome.resumed and outcome.result.messages[0] == items[0][0]
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("journal*"))
    assert b"done" in stored and b"my prompt" not in stored and b"iVBOR" not in stored


def test_two_runs_cannot_share_a_journal(tmp_path):
    path = tmp_path / "journal"
    running = run_many(Agent(ScriptedProvider("a")), ["x", "y"], journal=path)
    next(running)
    with pytest.raises(reasonix.ConfigError, match="another run"):
        counted(path, ["a"])
    code = (
        f"import sqlite3; sqlite3.connect({str(path)!r}, timeout=0).execute('SELECT * FROM rows')"
    )
    assert b"locked" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
    running.close()
    assert counted(path, ["a"])[0][0].result


FULL_DISK = """
import resource, signal, sys, reasonix, reasonix.testing
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
agent = reasonix.Agent(reasonix.testing.ScriptedProvider("x" * 2000))
for outcome in reasonix.run_many(agent, map(str, range(40)), journal=sys.argv[1]):
    print(outcome.index)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_full_disk_stops_the_run_and_loses_no_yielded_row(tmp_path):
    command = [sys.executable, "-c", FULL_DISK, tmp_path / "journal"]
    stopped = subprocess.run(command, capture_output=True, text=True)
    yielded = list(map(int, stopped.stdout.split()))
    assert "cannot use the journal" in stopped.stderr and len(yielded) < 40
    again, _ = counted(tmp_path / "journal", map(str, range(40)), output=None)
    assert all(again[index].resumed for index in yielded) and any(o.resumed for o in again)


def test_another_file_is_never_taken_for_a_journal(tmp_path):
    text, other, newer = (tmp_path / name for name in ("text", "other", "newer"))
    text.write_text("my only copy " * 99)
    counted(newer, [])
    for path, statement in (other, "CREATE TABLE mine (x)"), (newer, "PRAGMA user_version = 99"):
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.execute(statement)
    cases = {text: "not a database", other: "not a reasonix", newer: "Upgrade", text / "x": "open"}
    for path, said in cases.items():
        with pytest.raises(reasonix.ConfigError, match=said):
            counted(path, ["a"])
    assert text.read_text() == "my only copy " * 99


@pytest.fixture(scope="module")
def sound_journal(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "journal"
    counted(path, ["a", "bb"])
    path.with_name("sound").write_bytes(path.read_bytes())
    return path


@given(st.data())
def test_a_damaged_journal_gives_outcomes_or_our_error(sound_journal, data):
    path, sound = sound_journal, sound_journal.with_name("sound").read_bytes()
    damaged, used = bytearray(sound), [i for i, byte in enumerate(sound) if byte]
    for place in data.draw(st.lists(st.sampled_from(used), min_size=1, max_size=3)):
        damaged[place] = data.draw(st.integers(0, 255))
    path.write_bytes(damaged)
    with contextlib.suppress(reasonix.ReasonixError):
        assert [type(o.result.output) for o in counted(path, ["a", "bb"])[0]] == [Count] * 2


def whose(tenant, context: reasonix.Context):
    return f"{tenant} {context.data}"


def test_bound_values_and_data_tell_rows_apart(tmp_path):
    def run(tenant, data):
        provider = ScriptedProvider(lambda r: echo(r) if len(r.messages) > 1 else call("whose"))
        agent = Agent(provider, tools=[functools.partial(whose, tenant)])
        (outcome,) = run_many(agent, ["?"], journal=tmp_path / "journal", data=data)
        assert outcome.result.text == f"{tenant} {data}"
        return outcome.resumed

    runs = [("north", [1]), ("south", [1]), ("north", [2]), ("north", [1])]
    assert [run(*each) for each in runs] == [False, False, False, True]


@pytest.mark.parametrize("reply", ["", " \n", finish("length"), finish("content_filter")])
def test_an_empty_answer_is_never_kept_and_is_an_error_unless_its_reason_says_why(tmp_path, reply):
    (empty,), _ = counted(tmp_path / "journal", ["a"], ScriptedProvider(reply), None)
    if isinstance(reply, str):
        assert isinstance(empty.error, reasonix.OutputError) and empty.error.usage.input_tokens
    else:
        assert empty.result.finish_reason == reply.args[0]
    assert counted(tmp_path / "journal", ["a"], output=None)[0][0].result.text == '{"n": 1}'


@pytest.mark.parametrize("replies", [(call("save"), ""), (image(PNG),)])
def test_a_tool_that_ran_or_an_image_is_an_answer(tmp_path, replies):
    def save():
        pass

    for resumed in False, True:
        provider = ScriptedProvider(*replies)
        (outcome,), _ = counted(tmp_path / "journal", ["a"], provider, None, tools=[save])
        assert (outcome.error, outcome.resumed) == (None, resumed)


def rewrite_row(path, change):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        ((text,),) = db.execute("SELECT result FROM rows")
        db.execute("UPDATE rows SET result = ?", [reasonix.dumps(change(reasonix.loads(text)))])


def test_a_typed_answer_resumes_with_its_image_or_with_the_note_that_was_stored_for_it(tmp_path):
    path, provider = tmp_path / "journal", ScriptedProvider(['{"n": 3}', image(PNG)])
    noted = Message("assistant", ['{"n": 3}', "[image/png left out]"])
    counted(path, ["a"], provider)
    for change in lambda result: result, lambda result: attrs.evolve(result, messages=[noted]):
        rewrite_row(path, change)
        (again,), _ = counted(path, ["a"], provider)
        assert again.resumed and again.result.output == Count(3)


def test_a_row_that_holds_another_kind_of_value_is_asked_again(tmp_path):
    counted(tmp_path / "journal", ["a"])
    rewrite_row(tmp_path / "journal", lambda result: result.messages[-1])
    (again,), _ = counted(tmp_path / "journal", ["a"])
    assert not again.resumed and again.result.output == Count(1)
