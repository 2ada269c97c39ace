import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import reasonix

from ..observe import PATIENCE, eventually
from ..sockets import until_closed
from . import fake
from .conftest import use

ADD = ("add", {"a": 1, "b": 2})


def on(method, act):
    return lambda handler, message: message.get("method") == method and act(handler, message)


def test_a_call_carries_its_headers_and_the_models_text_stays_text(start):
    far = start("http", "new")
    use(far.connect(headers={"Authorization": "Bearer abc"}), "where_am_i", {"city": "Å\r\nX: y"})
    handler = far.seen[-1][0]
    sent, city = handler.headers, base64.b64encode("Å\r\nX: y".encode()).decode()
    assert (handler.path, sent["Authorization"]) == ("/mcp/", "Bearer abc")
    assert (sent["Mcp-Method"], sent["Mcp-Name"]) == ("tools/call", "where.am.i")
    assert (sent["Mcp-Param-City"], sent["X"]) == (f"=?base64?{city}?=", None)


def test_a_forgotten_session_begins_again_and_close_ends_it(start):
    far = start("http", "old")
    server = far.connect()
    far.session = "session-2"
    assert use(server, *ADD).text == "3" and len(far.sent("initialize")) == 2
    server.close()
    last = far.seen[-1][0]
    assert (last.command, last.headers["Mcp-Session-Id"]) == ("DELETE", "session-2")


def refuse_calls(far, status, said, code=-32000, with_id=False, times=1):
    def refuse(handler, message):
        if len(far.sent("tools/call")) > times:
            return False
        number = message["id"] if with_id else None
        return handler.document(status, {"id": number, **fake.error(code, said)})

    far.override = on("tools/call", refuse)


@pytest.mark.parametrize("with_id", [False, True])
@pytest.mark.parametrize(
    "status, said",
    [
        (400, "Bad Request: No valid session ID provided"),
        (400, "Unknown Mcp-Session-Id"),
        (400, "Bad Request: Server not initialized"),
        (400, "Session 'abc' has expired"),
        (401, "Unauthorized: Session not found"),
    ],
)
def test_a_call_is_sent_again_if_the_session_is_said_to_be_unknown(start, status, said, with_id):
    far = start("http", "old")
    refuse_calls(far, status, said, with_id=with_id)
    assert use(far.connect(), *ADD).text == "3" and len(far.sent("initialize")) == 2


def test_a_session_is_renewed_only_once_for_a_call(start):
    far = start("http", "old")
    refuse_calls(far, 400, "Invalid session", times=99)
    assert use(far.connect(), *ADD).is_error
    assert len(far.sent("initialize")) == len(far.sent("tools/call")) == 2


@pytest.mark.parametrize(
    "refusal, sessions",
    [
        ((400, "Bad Request"), 2),
        ((401, "Unauthorized"), 2),
        ((400, "session_name is invalid", -32000, True), 1),
        ((400, "Browser session not found", -32603, True), 1),
    ],
)
def test_after_another_refusal_the_call_is_not_sent_again_but_the_next_works(
    start, refusal, sessions
):
    far = start("http", "old")
    server = far.connect()
    refuse_calls(far, *refusal)
    assert use(server, *ADD).is_error and len(far.sent("tools/call")) == 1
    assert use(server, *ADD).text == "3" and len(far.sent("initialize")) == sessions


def test_a_server_with_no_route_for_get_keeps_its_session(start):
    far = start("http", "old")
    far.override = lambda handler, message: handler.command == "GET" and handler.head(404)
    assert use(far.connect(elicit=lambda *asked: None), *ADD).text == "3"
    assert len(far.sent("initialize")) == 1


def polled(far, polls):
    """Have the server end each body at once, and answer a call only at the last of `polls`."""
    gets = []

    def override(handler, message):
        if message.get("method") != "tools/call" and handler.command != "GET":
            return False
        handler.head(200, "text/event-stream")
        gets.append(handler.command == "GET")
        if sum(gets) == polls:
            return handler.event({"id": far.sent("tools/call")[0]["id"], "result": fake.text("3")})
        return handler.wfile.write(b"id: 1\nretry: 0\ndata: \n\n")

    far.override = override
    return gets


def test_an_older_server_is_polled_for_as_long_as_its_tool_runs(start):
    far = start("http", "old")
    polled(far, 8)
    assert use(far.connect(), *ADD).text == "3" and len(far.sent("tools/call")) == 1


def test_polling_ends_at_the_timeout(start, skip_an_hour):
    far = start("http", "old")
    gets = polled(far, -1)
    with ThreadPoolExecutor() as threads:
        told = threads.submit(use, far.connect(timeout=999), *ADD)
        eventually(lambda: sum(gets) > 4)
        skip_an_hour()
        assert "within 999 s" in told.result().text


def test_a_stateless_server_is_polled_for_as_long_as_its_tool_runs(start, monkeypatch):
    monkeypatch.setattr("reasonix.mcp.session.FIRST_POLL", 0)
    far, running = start("http", "new"), {"resultType": "input_required", "requestState": "s"}

    def not_yet(handler, message):
        early = len(far.sent("tools/call")) < 15
        return early and handler.document(200, {"id": message["id"], "result": running})

    far.override = on("tools/call", not_yet)
    assert use(far.connect(), *ADD).text == "3"
    assert far.sent("tools/call")[-1]["params"]["requestState"] == "s"


@pytest.mark.parametrize("cursors", [{None: "", "": ""}, {None: "a", "a": "", "": "a"}])
def test_a_cursor_that_repeats_ends_the_list(start, cursors):
    far = start("http", "new")

    def page(handler, message):
        result = {"tools": fake.TOOLS[:1], "nextCursor": cursors[message["params"].get("cursor")]}
        return handler.document(200, {"id": message["id"], "result": result})

    far.override = on("tools/list", page)
    assert len(far.connect().tools()) == 1 and len(far.sent("tools/list")) == len(cursors)


@pytest.mark.parametrize("era", ["new", "old"])
@pytest.mark.parametrize(
    "fault",
    [
        lambda handler, message: True,
        lambda handler, message: handler.head(503),
        lambda handler, message: handler.head(200, "text/event-stream"),
        lambda handler, message: handler.document(200, "<html>"),
        lambda h, m: (
            h.head(200, "text/event-stream")
            and h.wfile.write(b'data: {"id": %d, "result": {}}' % m["id"])
        ),
    ],
)
def test_a_call_whose_answer_was_lost_is_an_error_and_is_not_sent_again(start, era, fault):
    far = start("http", era)
    far.override = on("tools/call", fault)
    assert use(far.connect(), *ADD).is_error and len(far.sent("tools/call")) == 1


@pytest.mark.parametrize(
    "resumed, told", [(200, "late"), *((status, "may have run") for status in (204, 404, 405))]
)
def test_an_older_servers_broken_stream_is_resumed(start, resumed, told):
    far = start("http", "old")

    def override(handler, message):
        if message.get("method") == "tools/call":
            handler.head(200, "text/event-stream")
            return handler.wfile.write(b"id: 7\nretry: 1\ndata: \n\nid: 8\ndata: {")
        if handler.command == "GET":
            handler.head(resumed, "text/event-stream")
            if resumed == 200 and handler.headers["Last-Event-ID"] == "7":
                handler.event({"id": far.sent("tools/call")[0]["id"], "result": fake.text("late")})
        return handler.command == "GET"

    far.override = override
    assert told in use(far.connect(), *ADD).text and len(far.sent("tools/call")) == 1


def test_a_session_that_is_forgotten_in_mid_call_does_not_have_the_call_sent_again(start):
    far = start("http", "old")

    def forget_and_ping(handler, message):
        handler.head(200, "text/event-stream")
        far.session += "+"
        return handler.event({"id": "q", "method": "ping"})

    far.override = on("tools/call", forget_and_ping)
    assert "may have run" in use(far.connect(), *ADD).text and len(far.sent("tools/call")) == 1


def test_a_question_outside_any_call_is_heard(start):
    far = start("http", "old")

    def override(handler, message):
        if handler.command == "GET":
            handler.head(200, "text/event-stream")
            handler.event({"id": "q", **fake.QUESTION})
            until_closed(handler.connection)
            far.left.set()
        return handler.command == "GET"

    far.override = override
    server = far.connect(elicit=lambda question, form: {})
    assert far.replies.get(timeout=PATIENCE)["result"] == {"action": "accept", "content": {"n": 3}}
    server.close()
    eventually(far.left.is_set)


def test_a_question_outside_any_call_does_not_hold_up_the_next(start):
    far, both_asked = start("http", "old"), threading.Barrier(2, timeout=PATIENCE)

    def override(handler, message):
        if handler.command == "GET":
            handler.head(200, "text/event-stream")
            for number in 1, 2:
                handler.event({"id": number, **fake.QUESTION})
            until_closed(handler.connection)
        return handler.command == "GET"

    far.override = override
    far.connect(elicit=lambda question, form: {"n": both_asked.wait()})
    assert {far.replies.get(timeout=PATIENCE)["result"]["content"]["n"] for _ in "12"} == {0, 1}


def test_a_new_server_that_was_only_slow_is_asked_again(start):
    far, refusal = start("http", "new"), fake.error(-32022, data={"supported": [fake.STATELESS]})
    answers = [fake.error(-32601), refusal, refusal]
    far.override = lambda h, message: answers and h.document(400, {"id": None, **answers.pop(0)})
    assert use(far.connect(), *ADD).text == "3"
    assert [m["method"] for m in far.messages[1:4]] == ["initialize", *["server/discover"] * 2]


@pytest.mark.parametrize(
    "status, more, kind, said",
    [
        (401, {}, reasonix.AuthError, r"\[redacted\].*Bearer"),
        (429, {"Retry-After": "999"}, reasonix.RateLimitError, "429"),
        (307, {"Location": "/other?key=1"}, reasonix.APIError, "redirects to /other;"),
    ],
)
def test_a_refusal_says_what_to_do(start, status, more, kind, said):
    far = start("http", "new")
    far.override = lambda handler, message: handler.document(status, "not very-secret", **more)
    with pytest.raises(kind, match=said):
        far.connect(headers={"Authorization": "Bearer very-secret"})


@pytest.mark.parametrize(
    "result", [lambda n: {}, lambda n: {"tools": [], "nextCursor": n}, lambda n: None]
)
def test_a_list_that_is_none_or_endless_is_an_error(start, monkeypatch, result):
    monkeypatch.setattr("reasonix.mcp.server.MAX_PAGES", 3)
    far = start("http", "new")
    far.override = on(
        "tools/list", lambda h, m: h.document(200, {"id": m["id"], "result": result(m["id"])})
    )
    with pytest.raises(reasonix.ProtocolError):
        far.connect().tools()


def test_a_server_that_talks_for_ever_and_never_answers_is_left(start, monkeypatch):
    def chatter(handler, message):
        handler.head(200, "text/event-stream")
        while True:
            handler.event({"method": "notifications/progress"})

    monkeypatch.setattr("reasonix.mcp.rpc.MAX_UNASKED", 50)
    far = start("http", "new")
    far.override = on("tools/call", chatter)
    told = use(far.connect(), *ADD)
    assert told.is_error and "over 50 messages" in told.text and len(far.sent("tools/call")) == 1


def test_a_cancel_reaches_the_wait_between_two_polls_of_a_running_tool(start):
    def still_running(handler, message):
        if len(far.sent("tools/call")) == 1:
            threading.Timer(0.02, cancel.set).start()
        result = {"resultType": "input_required", "requestState": "running"}
        return handler.document(200, {"id": message["id"], "result": result})

    far, cancel = start("http", "new"), threading.Event()
    far.override = on("tools/call", still_running)
    with pytest.raises(reasonix.CancelledError):
        use(far.connect(), *ADD, cancel=cancel)
