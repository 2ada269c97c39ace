import email.utils
import errno
import logging
import socket
import sys
import threading
import time

import pytest
import requests
import responses
import urllib3

import reasonix
from reasonix import Retry
from reasonix.testing import ScriptedServer, call, hang, refuse, reset

from ..sockets import DONE, answers, delta, free_port

URL = "https://model.test/v1/chat/completions"
HELLO = delta("stop", content="hello") + DONE


def connect(**options):
    options.setdefault("retry", Retry(delay=0))
    return reasonix.connect("openai/m", base_url=URL, api_key="secret-key-123", **options)


@responses.activate
@pytest.mark.parametrize("session", [None, requests.Session()], ids=["ours", "theirs"])
@pytest.mark.parametrize(
    "failure",
    [{"status": status} for status in (408, 429, 500, 503, 529)]
    + [{"body": error} for error in (requests.ConnectionError("reset"), requests.ReadTimeout())],
)
def test_a_retryable_failure_is_retried_with_the_same_bytes(failure, session):
    responses.post(URL, **failure)
    responses.post(URL, body=HELLO)
    assert connect(session=session).complete("hi").text == "hello"
    first, second = responses.calls
    assert first.request.body == second.request.body


@responses.activate
@pytest.mark.parametrize(
    "status, error",
    [(status, "no") for status in (400, 401, 403, 404, 409, 422)]
    + [(429, {"code": "insufficient_quota"}), (500, "the context size is exceeded")],
)
def test_a_lasting_refusal_is_sent_once(status, error):
    responses.post(URL, status=status, json={"error": error})
    with pytest.raises(reasonix.APIError) as caught:
        connect().stream("hi")
    assert (caught.value.status, len(responses.calls)) == (status, 1)


@responses.activate
def test_waits_double_up_to_the_cap_with_jitter():
    responses.post(URL, status=503)
    waits = []
    retry = Retry(6, 0.001, 0.005, notify=lambda n, error, seconds: waits.append(seconds * 1000))
    with pytest.raises(reasonix.APIError):
        connect(retry=retry).stream("hi")
    assert len(waits) == 5 and len(responses.calls) == 6
    assert all(top / 2 <= wait <= top for wait, top in zip(waits, [1, 2, 4, 5, 5]))
    assert waits[3] != waits[4]


@responses.activate
@pytest.mark.parametrize(
    "headers, low, high",
    [
        ({"Retry-After": "7"}, 7, 7),
        ({"Retry-After": "-3"}, 0.25, 0.5),
        ({"retry-after-ms": "1500", "Retry-After": "2"}, 1.5, 1.5),
        ({"Retry-After": 50}, 20, 50),
        ({"Retry-After": "soon"}, 0.25, 0.5),
        ({"Retry-After": "nan"}, 0.25, 0.5),
    ],
)
def test_the_server_sets_the_wait(headers, low, high):
    if headers["Retry-After"] == 50:
        headers = {"Retry-After": email.utils.formatdate(time.time() + 50, usegmt=True)}
    responses.post(URL, status=429, headers=headers)
    waits, cancel = [], threading.Event()
    retry = Retry(notify=lambda n, error, seconds: (waits.append(seconds), cancel.set()))
    with pytest.raises(reasonix.CancelledError):
        connect(retry=retry).stream("hi", cancel=cancel)
    (wait,) = waits
    assert low <= wait <= high


@responses.activate
def test_a_wait_over_a_minute_raises_at_once():
    responses.post(URL, status=429, headers={"Retry-After": "61"})
    with pytest.raises(reasonix.RateLimitError) as caught:
        connect().stream("hi")
    assert (caught.value.retry_after, len(responses.calls)) == (61, 1)


def test_the_deadline_covers_the_waits(server):
    server.play(refuse(429, headers={"Retry-After": "59"}))
    with pytest.raises(reasonix.DeadlineError):
        server.connect(timeouts=reasonix.Timeouts(total=0.2)).stream("hi")


def test_a_reset_before_the_head_is_retried_until_the_budget_is_spent(server):
    server.play(reset(), "hello")
    assert server.connect().complete("hi").text == "hello"
    server.play(reset())
    with pytest.raises(reasonix.ConnectError) as caught:
        server.connect().stream("hi")
    assert len(server.requests) == 4
    assert caught.value.__cause__ is None and caught.value.__context__ is None


def test_silence_before_the_head_is_a_connect_error(server):
    server.play(hang())
    provider = server.connect(timeouts=reasonix.Timeouts(idle=0.05), retry=Retry(2, 0))
    with pytest.raises(reasonix.ConnectError, match="timed out"):
        provider.stream("hi")


def fails_at_once(url, advice):
    retry = Retry(notify=lambda *wait: pytest.fail("it was retried"))
    with pytest.raises(reasonix.ConnectError, match=advice) as caught:
        reasonix.connect("openai/m", base_url=url, retry=retry).stream("hi")
    return caught.value


def test_a_refused_connection_is_not_retried():
    error = fails_at_once(f"http://127.0.0.1:{free_port()}?key=hidden-in-query", "running")
    assert "hidden" not in str(error)


def test_an_unknown_host_is_not_retried(monkeypatch):
    def unknown(*args):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    fails_at_once("https://model.test", "host's name")


def test_a_bad_certificate_is_not_retried(tls, monkeypatch):
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    with ScriptedServer("hello", tls=tls) as server:
        fails_at_once(server.url, "REQUESTS_CA_BUNDLE")
        assert server.requests == []


def test_what_is_not_http_is_not_retried(raw_server):
    fails_at_once(raw_server(answers(b"SSH-2.0-OpenSSH\r\n", hang=True)).url, "and the port")


def test_a_proxy_that_says_no_is_not_retried_and_keeps_its_password(raw_server, monkeypatch):
    proxy = raw_server(answers(b"HTTP/1.1 407 Who are you\r\n\r\n"))
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter2@127.0.0.1:{proxy.port}")
    assert "hunter2" not in str(fails_at_once("https://model.test", "407"))


@pytest.mark.parametrize("session", [None, requests.Session()], ids=["ours", "theirs"])
def test_a_redirect_is_reported_not_followed(server, session):
    server.play(refuse(307, headers={"Location": f"{server.url}/chat/completions?x=1"}), "hello")
    with pytest.raises(reasonix.APIError, match=r"redirects to http.*/completions;"):
        server.connect(session=session).stream("hi")
    assert len(server.requests) == 1


def test_refusals_leave_the_connection_in_the_pool(server):
    server.play(refuse(429), refuse(429), refuse(503), "hello")
    server.connect().complete("hi")
    assert server.connections == 1


@responses.activate
def test_the_log_has_retries_and_request_ids_but_no_prompt_or_key(caplog):
    said = {"error": "secret-key-123 asked about my prompt"}
    responses.post(URL, status=503, json=said, headers={"x-request-id": "req_1"})
    responses.post(URL, body=HELLO, headers={"x-request-id": "req_2"})
    with caplog.at_level(logging.DEBUG, "reasonix"):
        assert connect().complete("my prompt").request_id == "req_2"
    assert "try 1 failed (APIError 503 'req_1')" in caplog.text and "req_2" in caplog.text
    assert "secret" not in caplog.text and "prompt" not in caplog.text


@pytest.mark.parametrize(
    "make",
    [
        lambda: Retry(attempts=0),
        lambda: Retry(delay=-1),
        lambda: Retry(notify="log"),
        lambda: reasonix.Timeouts(idle=0),
        lambda: reasonix.Timeouts(total=float("nan")),
        lambda: connect(retry=3),
        lambda: connect(session="mine"),
    ],
)
def test_a_wrong_policy_is_refused(make):
    with pytest.raises(reasonix.ConfigError):
        make()


def test_a_mistyped_proxy_keeps_its_password(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://me:hunter2@127.0.0.1:99999")
    with pytest.raises(reasonix.ConfigError, match="proxy") as caught:
        connect().stream("hi")
    assert "hunter2" not in str(caught.value)


@responses.activate
def test_a_lack_of_descriptors_is_named_and_not_retried():
    responses.post(URL, body=requests.ConnectionError(OSError(errno.EMFILE, "Too many")))
    with pytest.raises(reasonix.ConnectError, match="limit on open files") as caught:
        connect().stream("hi")
    assert (caught.value.__cause__.errno, len(responses.calls)) == (errno.EMFILE, 1)


def test_a_module_that_cannot_be_loaded_fails_the_call_with_our_error(server, monkeypatch):
    """As when no descriptor is left to read it with, or the interpreter is shutting down."""
    monkeypatch.setitem(sys.modules, "reasonix.codec.validation", None)
    server.play(call("f", {}))
    with pytest.raises(reasonix.ConnectError, match="cannot call a strict tool"):
        server.connect().complete("hi", tools=[reasonix.Tool("f", strict=True)])


def test_a_recorder_that_swaps_urllib3s_connections_sees_ours(server, monkeypatch):
    class Recorded(urllib3.connection.HTTPConnection):
        def putrequest(self, method, url, *args, **options):
            seen.append((method, url))
            super().putrequest(method, url, *args, **options)

    seen = []
    monkeypatch.setattr(urllib3.HTTPConnectionPool, "ConnectionCls", Recorded)
    server.play("hello")
    assert server.connect().complete("hi").text == "hello"
    assert seen == [("POST", "/v1/chat/completions")]


def test_what_urllib3_logs_for_others_is_left_as_it_is(server, caplog):
    server.play("hello")
    server.connect(api_key="secret-key-123").complete("hi")
    logging.getLogger("urllib3.connectionpool").warning("theirs: %s", "secret-key-123")
    assert caplog.records[-1].args == ("secret-key-123",)
