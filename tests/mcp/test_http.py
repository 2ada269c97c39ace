import base64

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


@pytest.mark.parametrize("result", [{}, {"tools": [], "nextCursor": "more"}, None])
def test_a_list_that_is_none_or_endless_is_an_error(start, monkeypatch, result):
    monkeypatch.setattr("reasonix.mcp.server.MAX_PAGES", 3)
    far = start("http", "new")
    far.override = on("tools/list", lambda h, m: h.document(200, {"id": m["id"], "result": result}))
    with pytest.raises(reasonix.ProtocolError):
        far.connect().tools()
