"""A Ctrl-C that wakes nobody still ends a call, wherever the main thread waits for another."""

import threading

import pytest

import reasonix
import reasonix.mcp
from reasonix.testing import ScriptedProvider, call, hang, refuse

from .mcp.conftest import Stdio, use
from .observe import PATIENCE, interrupt
from .sdk.conftest import chat
from .sockets import read_request


@pytest.mark.parametrize("script", [hang(), ["a", hang()]], ids=["no head", "some text"])
def test_ctrl_c_ends_a_call(server, script):
    server.play(script)
    interrupt(lambda: server.connect().complete("hi"), server.asked.is_set)
    assert server.disconnected.wait(PATIENCE)


def test_ctrl_c_ends_the_pause_before_a_retry(server):
    server.play(refuse(429, headers={"Retry-After": "59"}))
    model = reasonix.connect("openai/m", base_url=server.url)
    interrupt(lambda: model.complete("hi"), server.asked.is_set)
    assert len(server.requests) == 1


def test_ctrl_c_ends_an_sdks_wait_for_the_head_in_a_scope(server):
    server.play(hang())
    with reasonix.scope(cancel=threading.Event()):
        interrupt(lambda: list(chat(server.url, reasonix.http_client())), server.asked.is_set)
    assert server.disconnected.wait(PATIENCE)


def test_ctrl_c_ends_the_wait_for_other_threads_embeddings(raw_server):
    over = threading.Event()

    def handler(sock):
        read_request(sock)
        asked.append(sock)
        over.wait()

    asked = []
    model = raw_server(handler).connect()
    interrupt(lambda: model.embed([f"t{n}" for n in range(3000)]), lambda: len(asked) > 1)
    over.set()


def test_ctrl_c_ends_the_wait_for_tools_on_other_threads():
    began = threading.Event()

    def work(context: reasonix.Context) -> bool:
        """Work until told to stop."""
        began.set()
        return context.cancel.wait()

    agent = reasonix.Agent(ScriptedProvider([call("work"), call("work")]), tools=[work], parallel=2)
    interrupt(lambda: agent.run("Go."), began.is_set)


def test_ctrl_c_ends_the_wait_for_an_mcp_server(tmp_path):
    far = Stdio("new", tmp_path / "log")
    with reasonix.mcp.connect(far.where, timeout=999) as server:
        interrupt(lambda: use(server, "hang"), lambda: '"hang"' in far.log.read_text())


def test_ctrl_c_ends_a_batch(server):
    server.play(hang())
    model = reasonix.connect("openai/m", base_url=server.url)
    interrupt(
        lambda: list(reasonix.run_many(reasonix.Agent(model), ["a", "b"])), server.asked.is_set
    )
    assert server.disconnected.wait(PATIENCE)
