"""Compaction with a fallback, and parallel calls with a pause: after a fork, and under gevent."""

import os
import subprocess
import sys

import pytest

from ..observe import PATIENCE

STORIES = """
import threading, reasonix as rx
from reasonix.testing import ScriptedServer, call, hang, refuse

CHAT = [rx.Message("user", "a" * 4000), rx.Message("assistant", "b"), rx.Message("user", "Who?")]

def ending(run):
    try:
        run()
    except rx.ReasonixError as error:
        return error

def compaction_with_a_fallback():
    cancel = threading.Event()
    with ScriptedServer(refuse(402, "insufficient credits")) as down, ScriptedServer() as spare:
        agent = rx.Agent(down.connect(), fallback=[spare.connect()], compact=500)
        spare.play(lambda request: cancel.set() or hang(), "The gist.", "Ann.")
        error = ending(lambda: agent.run(CHAT, cancel=cancel))
        assert isinstance(error, rx.CancelledError) and list(error.messages) == CHAT
        assert [m.text[-4:] for m in agent.run(CHAT).messages] == ["ist.", "Who?", "Ann."]

def parallel_with_a_pause():
    cancel, pairs, paid = threading.Event(), threading.Barrier(2), []
    def pay(n: int, context: rx.Context):
        pairs.wait(20)
        if n in (2, 3):
            cancel.set()
            assert context.cancel.wait(20)
        paid.append(n)
    def approve(asked):
        if asked.arguments["n"] == 2:
            raise rx.ApprovalPending
        return True
    with ScriptedServer([call("pay", {"n": n}) for n in range(6)], "done") as server:
        agent = rx.Agent(server.connect(), tools=[pay], parallel=2)
        pause = ending(lambda: agent.run("hi", approve=approve))
        assert isinstance(pause, rx.ApprovalPending) and sorted(paid) == [0, 1]
        stop = ending(lambda: agent.run(pause.messages, cancel=cancel))
        assert isinstance(stop, rx.CancelledError) and sorted(paid) == [0, 1, 2, 3]
        assert agent.run(stop.messages).text == "done" and sorted(paid) == list(range(6))

def both():
    compaction_with_a_fallback()
    parallel_with_a_pause()
    print("ok", flush=True)
"""

FORK = """
import os
release = threading.Event()
def slow(n: int):
    return n and release.wait(20)
both()
provider = rx.testing.ScriptedProvider([call("slow", {"n": n}) for n in range(2)], "done")
chunks = rx.Agent(provider, tools=[slow], parallel=2).stream("hi")
next(chunk for chunk in chunks if isinstance(chunk, rx.ToolResult))
if os.fork() == 0:
    assert "parent process" in str(ending(lambda: list(chunks)))
    both()
    os._exit(0)
os.wait()
release.set()
print(list(chunks)[-1].result.text)
"""


def printed(script):
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, text=True, timeout=3 * PATIENCE).split()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_in_a_child_that_was_forked_while_tools_ran():
    assert printed(STORIES + FORK) == ["ok", "ok", "done"]


def test_under_gevent():
    pytest.importorskip("gevent")
    assert printed(f"from gevent import monkey; monkey.patch_all(){STORIES}both()") == ["ok"]
