"""What holds on both transports, in both eras."""

import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import reasonix
import reasonix.mcp
from reasonix.mcp import session
from reasonix.testing import ScriptedProvider, call

from ..observe import PATIENCE, eventually
from . import fake
from .conftest import use


def test_every_page_of_tools_is_offered_and_threads_share_the_server(far):
    server = far.connect()
    assert [tool.spec.name for tool in server.tools()] == [*fake.NAMES, "where_am_i"]
    with ThreadPoolExecutor(4) as threads:
        sums = threads.map(lambda n: use(server, "add", {"a": n, "b": 1}).text, range(8))
        assert list(sums) == [str(n + 1) for n in range(8)]
    assert use(server, "where_am_i", {"city": "Oslo"}).text == "Oslo"
    assert len(far.sent("server/discover")) == 1


def test_errors_are_results_that_the_model_reads(far):
    server = far.connect()
    broke, told = use(server, "broken"), use(server, "echo", {**fake.text("No."), "isError": True})
    assert broke.is_error and "it broke" in broke.text
    assert (told.is_error, told.text) == (True, "No.")


def test_a_cancel_reaches_the_server_and_the_call_is_never_sent_again(far):
    stop, provider = threading.Event(), ScriptedProvider(call("hang"), "done")
    agent = reasonix.Agent(provider, tools=far.connect(timeout=999).tools())
    threading.Thread(
        target=lambda: (eventually(lambda: far.sent("tools/call")), stop.set())
    ).start()
    with pytest.raises(reasonix.CancelledError) as caught:
        agent.run("Go.", cancel=stop)
    (sent,) = far.sent("tools/call")
    if hasattr(far, "left") and far.era == "new":
        assert far.left.wait(PATIENCE) and not far.sent("notifications/cancelled")
    else:
        (notice,) = eventually(lambda: far.sent("notifications/cancelled"))
        assert notice["params"]["requestId"] == sent["id"]
    result = agent.run(caught.value.messages)
    assert result.messages[2].is_error and len(far.sent("tools/call")) == 1


def test_a_server_that_hangs_is_an_error_and_is_started_again(far, skip_an_hour):
    server = far.connect(timeout=999)
    with ThreadPoolExecutor() as threads:
        hanging = threads.submit(use, server, "hang")
        eventually(lambda: far.sent("tools/call"))
        skip_an_hour()
        told = hanging.result()
    assert told.is_error and "within 999 s" in told.text and "may have run" in told.text
    assert use(server, "add", {"a": 1, "b": 1}).text == "2"
    assert len(far.sent("server/discover")) == 2


def test_closing_ends_the_calls_in_progress(far):
    server = far.connect(timeout=999)
    with ThreadPoolExecutor() as threads:
        told = threads.submit(use, server, "hang")
        eventually(lambda: far.sent("tools/call"))
        server.close()
        assert told.result().is_error
    with pytest.raises(reasonix.ConfigError, match="is closed"):
        server.tools()


@pytest.mark.parametrize(
    "elicit, answer",
    [
        (None, {"action": "decline"}),
        (lambda *asked: None, {"action": "decline"}),
        (lambda *asked: False, {"action": "decline"}),
        (lambda *asked: "no", {"action": "cancel"}),
        (lambda *asked: True, {"action": "cancel"}),
        (lambda *asked: {"sure": object()}, {"action": "cancel"}),
        (
            lambda q, form: {"sure": q == "Sure?"},
            {"action": "accept", "content": {"sure": True, "n": 3}},
        ),
    ],
)
def test_a_question_for_the_user_is_declined_unless_somebody_answers(far, elicit, answer):
    assert json.loads(use(far.connect(elicit=elicit), "ask").text) == answer


def test_a_question_holds_up_no_other_call_and_no_other_question(far):
    both_asked, replied = threading.Barrier(3, timeout=PATIENCE), threading.Event()

    def elicit(question, form):
        both_asked.wait()
        return {} if replied.wait(PATIENCE) else None

    server = far.connect(elicit=elicit)
    with ThreadPoolExecutor() as threads:
        asking = [threads.submit(use, server, "ask") for _ in range(2)]
        both_asked.wait()
        assert use(server, "add", {"a": 1, "b": 2}).text == "3"
        replied.set()
        assert [json.loads(each.result().text)["action"] for each in asking] == ["accept"] * 2


def test_a_question_beyond_the_limit_is_refused_at_once(start, monkeypatch):
    monkeypatch.setattr("reasonix.mcp.rpc.MAX_QUESTIONS", 1)
    far, replied = start("stdio", "old"), threading.Event()
    server = far.connect(elicit=lambda *asked: replied.wait(PATIENCE) and {})
    question = json.dumps({"id": "q", **fake.QUESTION})
    lines = f'{question}\n{question}\n{{"id": ID, "result": {{}}}}'
    assert not use(server, "echo", {"line": lines}).is_error
    (refusal,) = eventually(lambda: [m for m in far.messages if m.get("id") == "q"])
    replied.set()
    assert "Too many questions" in refusal["error"]["message"]


@pytest.mark.parametrize(
    "result, said",
    [
        ({"resultType": "task", "taskId": "1"}, "unknown type 'task'"),
        ({"resultType": "input_required"}, "did not say which"),
    ],
)
def test_a_result_that_we_do_not_understand_is_no_success(far, result, said):
    told = use(far.connect(), "echo", result)
    assert told.is_error and said in told.text and "may have run" in told.text
    assert len(far.sent("tools/call")) == 1


@pytest.mark.parametrize("kind", ["stdio", "http"])
def test_a_ping_is_answered_and_other_requests_are_refused(start, kind):
    told = use(start(kind, "old").connect(), "ping").text
    assert "'result': {}" in told and "-32601" in told


def test_a_call_cannot_come_back_for_ever(start):
    far = start("http", "new")
    assert "after 10 rounds" in use(far.connect(), "loop").text
    assert len({message["id"] for message in far.sent("tools/call")}) == 10


def test_silence_means_an_older_server(start, monkeypatch):
    monkeypatch.setattr(session, "PROBE_TIMEOUT", 0.05)
    assert use(start("stdio", "silent").connect(), "add", {"a": 1, "b": 2}).text == "3"


def test_a_server_that_exits_at_the_probe_is_started_again_with_the_handshake(start):
    far = start("stdio", "brittle")
    assert use(far.connect(), "add", {"a": 1, "b": 2}).text == "3"
    assert [message["method"] for message in far.messages[:2]] == ["server/discover", "initialize"]


def test_an_unknown_revision_is_named(start):
    with pytest.raises(reasonix.ProtocolError, match="'1999'"):
        start("http", "alien").connect()


def test_a_journal_tells_servers_and_their_users_apart(start, tmp_path):
    far, resumed = start("http", "new"), []
    for user in "ann", "bob", "ann":
        tools = far.connect(headers={"Authorization": f"Bearer {user}"}).tools()
        agent = reasonix.Agent(ScriptedProvider("done"), tools=tools)
        resumed += [o.resumed for o in reasonix.run_many(agent, ["?"], journal=tmp_path / "j")]
    assert resumed == [False, False, True]


@pytest.fixture
def stopped(start):
    """A server that must be started again, and whose start then hangs until `far.go` is set."""
    far = start("http", "old")
    far.server, far.go = far.connect(timeout=999), threading.Event()
    far.agent = reasonix.Agent(ScriptedProvider("done"), tools=far.server.tools())
    far.override = lambda handler, message: handler.head(404)
    with pytest.raises(reasonix.APIError):
        far.server.tools()
    far.override = lambda handler, message: not far.go.wait(PATIENCE)
    far.seen.clear()
    yield far
    far.go.set()


ADD = [reasonix.Message("assistant", tool_calls=[reasonix.ToolCall("1", "add", {"a": 1, "b": 2})])]


def test_a_call_that_is_cancelled_before_it_is_sent_is_made_when_the_run_goes_on(stopped):
    cancel = threading.Event()
    with ThreadPoolExecutor() as threads:
        run = threads.submit(stopped.agent.run, ADD, cancel=cancel)
        eventually(lambda: stopped.sent("server/discover"))
        cancel.set()
        messages = run.exception().messages
    stopped.go.set()
    assert stopped.agent.run(messages).messages[1].text == "3"


def test_calls_that_wait_for_a_start_are_not_sent_after_close(stopped):
    with ThreadPoolExecutor() as threads:
        runs = [threads.submit(stopped.agent.run, ADD) for _ in range(3)]
        eventually(lambda: stopped.sent("server/discover"))
        stopped.override = lambda handler, message: False
        stopped.server.close()
        assert all(run.result().messages[1].text.startswith("Not run") for run in runs)
    assert not stopped.sent("tools/call")


def test_calls_do_not_wait_for_a_start_one_after_another(stopped):
    with ThreadPoolExecutor() as threads:
        first = threads.submit(stopped.agent.run, ADD)
        eventually(lambda: stopped.sent("server/discover"))
        (supervisor,) = stopped.server._client._supervisors.values()
        supervisor._timeout = 0.01  # The first has its own already.
        assert "did not start within" in stopped.agent.run(ADD).messages[1].text
        supervisor._timeout = 999
        stopped.go.set()
        assert first.result().messages[1].text == "3"


def test_a_tools_error_does_not_tell_the_model_our_secret(start):
    server = start("http", "new").connect(headers={"Authorization": "Bearer very-secret"})
    told = use(server, "echo", {**fake.text("Bad token very-secret."), "isError": True})
    assert told.text == "Bad token [redacted]."


@pytest.mark.parametrize("options", [{"only": 3}, {"prefix": None}])
def test_wrong_arguments_of_tools_are_named(start, options):
    with pytest.raises(reasonix.ConfigError, match=next(iter(options))):
        start("http", "new").connect().tools(**options)


async def later(question, form):
    pass


@pytest.mark.parametrize(
    "where, options, said",
    [
        (["x"], {"elicit": later}, "async"),
        ("uvx server", {}, "list of words"),
        ([], {}, "list of words"),
        (["no-such-program-here"], {}, "cannot start"),
        (["x"], {"headers": {"a": "b"}}, "for a URL"),
        (["x"], {"env": {"a": 1}}, "dict of strings"),
        (["x"], {"timeout": 0}, "timeout"),
        (["x"], {"elicit": 3}, "elicit"),
        ("http://127.0.0.1:9/", {"env": {"a": "b"}}, "for a command"),
        ("http://127.0.0.1:9/", {"headers": {"a": "b\nc"}}, "one line"),
    ],
)
def test_wrong_arguments_are_named(where, options, said):
    with pytest.raises(reasonix.ConfigError, match=said):
        reasonix.mcp.connect(where, **options)


def test_a_server_does_not_pickle_or_show_its_secrets(start):
    server = start("http", "new").connect(headers={"Authorization": "Bearer very-secret"})
    assert "secret" not in repr([server, server.tools()])
    with pytest.raises(reasonix.ConfigError, match="each process"):
        pickle.dumps(server)


def test_with_a_cancel_that_is_set_nothing_is_asked(start):
    far, cancel = start("http", "new"), threading.Event()
    server = far.connect()
    cancel.set()
    with pytest.raises(reasonix.CancelledError):
        server.tools(cancel=cancel)
    assert not far.sent("tools/list")
