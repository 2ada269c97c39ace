import json
import subprocess
import sys

import pytest

import reasonix
import reasonix.mcp
from reasonix.mcp import rpc, stdio

from ..observe import PATIENCE, collect_garbage, eventually, is_alive
from .conftest import Stdio, use
from .fake import QUESTION


def test_a_child_gets_none_of_our_keys(start, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "ours")
    seen = json.loads(use(start("stdio", "new").connect(env={"TOKEN": "its"}), "env").text)
    assert seen["TOKEN"] == "its" and "PATH" in seen and "OPENAI_API_KEY" not in seen


def test_a_server_that_will_not_start_says_why():
    with pytest.raises(reasonix.ConnectError, match=r"(?s)status 1.*no module named git"):
        reasonix.mcp.connect([sys.executable, "-c", "raise SystemExit('no module named git')"])


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", "very-secret"],
        ["-e", "TOKEN=very-secret"],
        ["--header", "Authorization: Bearer very-secret"],
        ["postgresql://ann:very-secret@db/shop"],
    ],
)
def test_an_error_does_not_show_a_secret_in_the_command(words):
    program = "import sys; sys.exit(f'cannot use {sys.argv[1:]}')"
    with pytest.raises(reasonix.ConnectError, match=r"cannot use .*\[redacted\]") as caught:
        reasonix.mcp.connect([sys.executable, "-S", "-c", program, *words])
    assert "very-secret" not in str(caught.value)


def test_a_server_that_reads_nothing_blocks_nobody(monkeypatch):
    monkeypatch.setattr(stdio, "EXIT_TIMEOUT", 0.01)
    with pytest.raises(reasonix.DeadlineError, match="within"):
        reasonix.mcp.connect([sys.executable, "-c", "import time; time.sleep(99)"], timeout=0.2)


@pytest.mark.parametrize(
    "tool, said",
    [
        ("die", "fatal: bad token [redacted]"),
        ("rubbish", "'not json'"),
        ("flood", "over 500 messages"),
        ("huge", "over the limit"),
    ],
)
def test_a_failed_server_is_ended_and_the_next_call_starts_another(start, monkeypatch, tool, said):
    monkeypatch.setattr(rpc, "MAX_UNASKED", 500)
    monkeypatch.setattr(rpc, "MAX_MESSAGE", 100_000)
    far = start("stdio", "new")
    server = far.connect(env={"TOKEN": "very-secret"}, timeout=999)
    first, told = use(server, "pid").text, use(server, tool)
    assert told.is_error and said in told.text and len(told.text) < 2 * stdio.MAX_TAIL
    assert use(server, "pid").text != first and len(far.sent("tools/call")) == 3
    eventually(lambda: not is_alive(first))


def test_a_death_is_seen_though_a_grandchild_holds_the_pipes(start, monkeypatch):
    monkeypatch.setattr(stdio, "LAST_OUTPUT_TIMEOUT", 0.05)
    server = start("stdio", "new").connect(timeout=999)
    grandchild = use(server, "spawn").text
    assert "status 3" in use(server, "die").text
    eventually(lambda: not is_alive(grandchild))


def test_no_child_outlives_close(start, monkeypatch):
    monkeypatch.setattr(stdio, "EXIT_TIMEOUT", 0.1)
    server = start("stdio", "stubborn").connect()
    child, grandchild = use(server, "pid").text, use(server, "spawn").text
    server.close()
    eventually(lambda: not is_alive(child) and not is_alive(grandchild))


def test_a_dropped_server_ends(start):
    child = use(reasonix.mcp.connect(start("stdio", "new").where), "pid").text
    collect_garbage()
    eventually(lambda: not is_alive(child))


PROGRAM = """
{}
import os, sys, threading, reasonix, reasonix.mcp
from reasonix.testing import ScriptedProvider, call
reasonix.mcp.stdio.EXIT_TIMEOUT = 0.1
tools = reasonix.mcp.connect(sys.argv[1:]).tools()
def pid():
    provider = ScriptedProvider([call("pid"), call("pid")], ".")
    agent = reasonix.Agent(provider, tools=tools, parallel=2)
    print(agent.run("Go.").messages[2].text, flush=True)
pid()
if os.fork() == 0:
    pid()
    sys.exit()
os.wait()
pid()
stop = threading.Event()
def stop_once_heard():
    while '"hang"' not in open(sys.argv[-1]).read():
        stop.wait(0.01)
    stop.set()
threading.Thread(target=stop_once_heard, daemon=True).start()
try:
    reasonix.Agent(ScriptedProvider(call("hang")), tools=tools).run("Go.", cancel=stop)
except reasonix.CancelledError:
    pid()
"""


@pytest.mark.parametrize("patch", ["", "import gevent.monkey; gevent.monkey.patch_all()"])
def test_a_fork_gets_its_own_server_and_none_outlives_its_exit(start, patch):
    if patch:
        pytest.importorskip("gevent")
    command = [sys.executable, "-c", PROGRAM.format(patch), *start("stdio", "stubborn").where]
    pids = subprocess.check_output(command, text=True, timeout=3 * PATIENCE).split()
    assert pids[0] == pids[2] == pids[3] != pids[1]
    eventually(lambda: not any(map(is_alive, pids)))


def test_it_is_started_again_where_it_was_first_started(tmp_path, monkeypatch):
    for name in "first", "later":
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "first")
    with reasonix.mcp.connect(Stdio("new", "log").where) as server:
        monkeypatch.chdir(tmp_path / "later")
        for child in list(stdio._running):
            child.end()
        assert use(server, "add", {"a": 1, "b": 1}).text == "2"
    assert not list((tmp_path / "later").iterdir())


@pytest.mark.parametrize(
    "line, told",
    [
        ('{"id": ID, "result": {"structuredContent": {"a": NaN}}}', '{"a":null}'),
        ('{"id": ID, "result": {"a": ' + "[" * 99 + "]" * 99 + "}}", "may have run"),
        ('{"id": ID, "result": {"structuredContent": [1e999]}}', "[null]"),
        ('{"id": ID, "result": {"structuredContent": ' + "7" * 5000 + "}}", "7" * 5000),
        ('{"id": null, "error": {"code": -32601}}\n{"id": ID, "result": {"content": [42]}}', "42"),
        ('{"id": null, "error": {"code": -32700, "message": "unreadable"}}', "unreadable"),
    ],
    ids=["NaN", "deep", "infinite", "long", "after one to a notification", "no id"],
)
def test_an_odd_answer_is_not_waited_out(start, line, told):
    assert told in use(start("stdio", "new").connect(timeout=999), "echo", {"line": line}).text


@pytest.mark.skipif(sys.platform == "win32", reason="there, a folder in use cannot be deleted")
def test_it_starts_though_the_current_folder_was_deleted(start, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert use(start("stdio", "new").connect(), "add", {"a": 1, "b": 1}).text == "2"


def test_a_server_that_gets_no_thread_is_not_left_running(start, monkeypatch):
    def start_daemon(work, *args, real=stdio.start_daemon, **options):
        if started:
            raise reasonix.ConnectError("no thread")
        started.extend(stdio._running - before)
        return real(work, *args, **options)

    started, before = [], set(stdio._running)
    monkeypatch.setattr(stdio, "start_daemon", start_daemon)
    with pytest.raises(reasonix.ConnectError, match="no thread"):
        start("stdio", "new").connect()
    (child,) = started
    assert child.ended_within(PATIENCE)


def test_a_question_that_gets_no_thread_is_refused_and_the_next_is_asked(start, monkeypatch):
    def no_thread(*args, **options):
        raise reasonix.ConnectError("no thread")

    far = start("stdio", "old")
    server = far.connect(elicit=lambda *asked: {"sure": True})
    line = json.dumps({"id": "q", **QUESTION}) + '\n{"id": ID, "result": {"content": []}}'
    with monkeypatch.context() as patch:
        patch.setattr(rpc, "start_daemon", no_thread)
        use(server, "echo", {"line": line})
    (answer,) = eventually(lambda: [each for each in far.messages if each.get("id") == "q"])
    assert "Too many questions" in answer["error"]["message"]
    assert json.loads(use(server, "ask").text)["action"] == "accept"
