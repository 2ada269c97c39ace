import contextlib
import contextvars
import itertools
import sqlite3
import subprocess
import sys
import threading
import time

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reasonix
from reasonix import Agent, Image, Message, run_many
from reasonix.batch import workers
from reasonix.testing import ScriptedProvider, call, hang, pause, refuse

from ..observe import PATIENCE, PNG, Seen, eventually, our_threads


@attrs.define
class Count:
    n: int


def echo(request):
    return request.messages[-1].text


def asked(provider):
    return sorted(request.messages[-1].text for request in provider.requests)


def test_outcomes_come_in_input_order():
    last_asked = threading.Event()

    def reply(request):
        if echo(request) == "c":
            last_asked.set()
        return [pause(last_asked), echo(request)]

    outcomes = run_many(Agent(ScriptedProvider(reply)), ["a", "b", "c"])
    assert [(o.index, o.result.text) for o in outcomes] == [(0, "a"), (1, "b"), (2, "c")]


def test_an_endless_input_is_read_a_window_at_a_time():
    counter = itertools.count()
    outcomes = run_many(Agent(ScriptedProvider(echo)), counter, prepare=str, workers=2)
    assert [next(outcomes).result.text for _ in range(3)] == ["0", "1", "2"]
    outcomes.close()
    assert next(counter) == 2 + 2 * workers.WINDOW
    eventually(lambda: not our_threads())


def test_a_rows_error_is_its_own_and_prepare_runs_on_a_worker_with_the_context():
    tenant = contextvars.ContextVar("tenant")
    tenant.set("acme")

    def prepare(item):
        assert threading.current_thread() is not threading.main_thread()
        return f"{tenant.get()} {10 // item}"

    provider = ScriptedProvider(lambda r: refuse(400) if "5" in echo(r) else echo(r))
    first, second, third = run_many(Agent(provider), [0, 2, 1], prepare=prepare)
    assert isinstance(first.error, ZeroDivisionError) and first.result is None
    assert isinstance(second.error, reasonix.APIError) and third.result.text == "acme 10"


def test_rows_before_a_failing_input_are_finished():
    def items():
        yield "a"
        raise OSError("the cursor died")

    outcomes = run_many(Agent(ScriptedProvider(echo)), items())
    assert next(outcomes).result.text == "a"
    with pytest.raises(OSError, match="cursor"):
        next(outcomes)


@pytest.mark.parametrize(
    "status, kind", [(401, reasonix.AuthError), (402, reasonix.RateLimitError)]
)
def test_a_bad_key_or_no_credit_stops_the_run_at_once(status, kind):
    provider = ScriptedProvider(hang(), refuse(status))
    seen = Seen(run_many(Agent(provider), ["row"] * 999, workers=2))
    assert (seen.chunks, type(seen.error), len(provider.requests)) == ([], kind, 2)


def test_cancel_raises_and_closes_the_streams(server):
    server.play(hang())
    cancel = threading.Event()
    threading.Thread(target=lambda: server.asked.wait(PATIENCE) and cancel.set()).start()
    with pytest.raises(reasonix.CancelledError):
        list(run_many(Agent(server.connect()), ["row"] * 99, cancel=cancel))
    assert server.disconnected.wait(PATIENCE)


def test_the_timeout_is_each_rows():
    provider = ScriptedProvider(hang(), "fine")
    slow, quick = run_many(Agent(provider), ["a", "b"], workers=1, timeout=0.5)
    assert isinstance(slow.error, reasonix.DeadlineError) and quick.result.text == "fine"


def test_a_403_for_one_row_is_that_rows_but_a_run_of_them_is_a_bad_key():
    provider = ScriptedProvider(*[refuse(403), "fine"] * 6, refuse(403))
    seen = Seen(run_many(Agent(provider), ["row"] * 99, workers=1))
    assert len(seen.chunks) == 12 + 4 and isinstance(seen.error, reasonix.AuthError)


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
    assert path.stat().st_mode & 0o077 == 0 or sys.platform == "win32"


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
for outcome in reasonix.run_many(agent, map(str, range(200)), journal=sys.argv[1]):
    print(outcome.index)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_full_disk_stops_the_run_and_loses_no_yielded_row(tmp_path):
    command = [sys.executable, "-c", FULL_DISK, tmp_path / "journal"]
    stopped = subprocess.run(command, capture_output=True, text=True)
    yielded = list(map(int, stopped.stdout.split()))
    assert "cannot use the journal" in stopped.stderr and len(yielded) < 200
    again, _ = counted(tmp_path / "journal", map(str, range(200)), output=None)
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


@pytest.mark.parametrize(
    "options",
    [{"agent": None}, {"items": "ab"}, {"workers": 0}, {"per_minute": 0}, {"output": time}],
)
def test_a_mistake_is_refused_by_the_call(options):
    with pytest.raises(reasonix.ConfigError):
        run_many(**{"agent": Agent(ScriptedProvider()), "items": [], **options})
