"""Requests arrive as they would without us, and can be stopped in any phase."""

import contextvars
import io
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

import reasonix
from reasonix.sdk.connections import proxy_for
from reasonix.testing import ScriptedServer, cut, hang, pause, refuse

from ..observe import PATIENCE, eventually, set_after
from ..sockets import answers, port_of, proxy_to, read_request, until_closed
from .conftest import (
    HELLO,
    KEY,
    PAID,
    SDK_ERRORS,
    chat,
    code_of,
    document,
    each_api,
    gpt,
    messages,
    text_in,
    text_of,
)  # fmt: skip

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def recording(seen, response):
    def handler(sock):
        seen.append(read_request(sock))
        sock.sendall(response)

    return handler


def cancelled_by(event, ask):
    with reasonix.scope(cancel=set_after(event)) as scope, pytest.raises(SDK_ERRORS) as raised:
        list(ask())
    assert code_of(raised.value) == "cancelled"
    return scope, raised.value


def test_a_request_has_the_same_bytes_and_the_sdks_timeout(raw_server, http):
    seen = []
    url = raw_server(recording(seen, document({"id": "x"}))).url
    for each in http, None:
        azure = openai.AzureOpenAI(
            azure_endpoint=url, api_key=KEY, api_version="2024-10-21", http_client=each
        )
        azure.chat.completions.create(model="d", messages=HELLO, extra_body={"novel": [1.50]})
        assert azure.timeout == openai.DEFAULT_TIMEOUT
    assert seen[0] == seen[1] and b"/deployments/d/chat/completions?api-version" in seen[0][0]


@pytest.mark.parametrize("routes", [False, True])
def test_an_upload_arrives_whole_and_a_download_too(raw_server, server, client, routes):
    sound, seen = os.urandom(300_000), []
    url = raw_server(recording(seen, document({"text": "Hi"})), answers(document(sound))).url
    sdk = gpt(url, client({"m": server.connect()} if routes else None))
    assert sdk.audio.transcriptions.create(model="w", file=io.BytesIO(sound)).text == "Hi"
    assert sound in seen[0][1] and b'name="model"\r\n\r\nw\r\n' in seen[0][1]
    assert sdk.audio.speech.create(model="t", voice="alloy", input="Hi").content == sound


def test_a_redirect_is_followed_and_counted_once(raw_server, server, http):
    server.play(["ok", PAID])
    moved = f"HTTP/1.1 307 X\r\nLocation: {server.url}/chat/completions\r\n\r\n"
    with reasonix.scope(cancel=threading.Event()) as scope:
        assert text_of(chat(raw_server(answers(moved.encode())).url, http)) == "ok"
    assert scope.usage == reasonix.Usage(1000, 100)
    assert "authorization" not in server.requests[0].headers


@pytest.mark.parametrize("secure", [False, True])
def test_the_environments_proxy_and_certificates(raw_server, client, tls, monkeypatch, secure):
    heads = []
    monkeypatch.setenv("SSL_CERT_FILE", os.environ["REQUESTS_CA_BUNDLE"])
    with ScriptedServer("ok", hang(), tls=tls if secure else None) as server:
        proxy = raw_server(proxy_to(port_of(server.url), heads))
        monkeypatch.setenv("ALL_PROXY", f"127.0.0.1:{proxy.port}")
        url, http = server.url.replace("127.0.0.1", "model.test"), client()
        assert text_of(messages(url, http)) == "ok"
        server.play(hang())
        cancelled_by(server.asked, lambda: messages(url, http))
        assert server.disconnected.wait(PATIENCE)
    assert heads[0].startswith(b"CONNECT model.test" if secure else b"POST http://model.test")


def test_an_unknown_authority_is_refused(http, tls):
    with ScriptedServer("ok", tls=tls) as server, pytest.raises(openai.APIConnectionError):
        chat(server.url, http, max_retries=0)
    assert not server.requests


@pytest.mark.parametrize(
    ("entry", "direct", "proxied"),
    [
        ("*", "https://a.test", None),
        ("a.test", "https://b.a.test", "https://ba.test"),
        (" x, A.test", "https://a.test", "https://a.test.org"),
        (".a.test", "https://b.a.test", "https://a.test"),
        ("*.a.test", "https://b.a.test", "https://a.test"),
        ("a.test:8443", "https://a.test:8443", "https://a.test"),
        ("http://a.test", "http://a.test", "https://a.test"),
        ("10.0.0.0/8", "http://10.1.2.3", "http://11.1.2.3"),
        ("::1", "http://[::1]:80", "http://[::2]"),
        ("localhost", "http://localhost:1", "http://a.localhost"),
    ],
)
def test_no_proxy(http, entry, direct, proxied):
    def proxy(url):
        return proxy_for(http.build_request("GET", url).url, {"all": "p:1", "no": entry})

    assert proxy(direct) is None
    assert proxied is None or proxy(proxied) == "http://p:1"


def test_connections_are_used_again_and_a_late_cancel_harms_none(server, http):
    server.play("ok")
    for _ in range(3):
        with reasonix.scope(cancel=(stop := threading.Event())):
            assert text_of(messages(server.url, http)) == "ok"
        stop.set()
    assert server.connections == 1


@each_api
@pytest.mark.parametrize("reused", [False, True])
def test_a_cancel_before_the_head_closes_the_socket(server, http, ask, reused):
    server.play("ok")
    if reused:
        list(messages(server.url, http))
    server.play(hang())
    scope, error = cancelled_by(server.asked, lambda: ask(server.url, http))
    assert server.disconnected.wait(PATIENCE) and server.connections == (0 if reused else 1)
    assert error.status_code == 400 and len(server.requests) == 1 and scope.usage.estimated


@pytest.mark.parametrize("size", [10, 200_000])
def test_a_request_that_the_server_has_is_charged_though_its_sender_lags(server, http, size):
    over = threading.Event()

    def lag(event, facts):
        if event.endswith("send_request_body.complete"):
            over.wait(PATIENCE)

    http.event_hooks["request"].append(lambda request: request.extensions.update(trace=lag))
    server.play(hang())
    create = gpt(server.url, http).chat.completions.create
    asked = [{"role": "user", "content": "a" * size}]
    scope, _ = cancelled_by(server.asked, lambda: create(model="m", messages=asked, stream=True))
    over.set()
    assert scope.usage.estimated and json.loads(server.requests[0].body)["messages"] == asked


def test_a_cancel_in_a_handshake_or_an_upload(raw_server, http):
    silent = raw_server(until_closed)
    scope, _ = cancelled_by(silent.accepted, lambda: chat(silent.url.replace("p:", "ps:"), http))
    assert silent.ended.wait(PATIENCE) and not scope.usage_by_model
    stopped = threading.Event()
    deaf = raw_server(lambda sock: (stopped.wait(PATIENCE), until_closed(sock)))
    upload = gpt(deaf.url, http).files.create
    cancelled_by(deaf.accepted, lambda: upload(file=bytes(64 * 2**20), purpose="batch"))
    stopped.set()
    assert deaf.ended.wait(PATIENCE)


def test_a_cancel_in_a_name_lookup_sends_nothing(raw_server, http, monkeypatch):
    began, answer, look_up, got = threading.Event(), threading.Event(), socket.getaddrinfo, []
    server = raw_server(lambda sock: got.append(sock.recv(99)))

    def slowly(*args, **options):
        began.set()
        answer.wait(PATIENCE)
        return look_up(*args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", slowly)
    cancelled_by(began, lambda: chat(server.url, http))
    assert not server.accepted.is_set()
    answer.set()
    assert server.ended.wait(PATIENCE) and not any(got)


def test_a_cancel_in_an_answer_that_is_not_streamed_is_a_400(raw_server, http):
    sent = threading.Event()

    def early_head(sock):
        answers(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n  ")(sock)
        sent.set()
        until_closed(sock)

    server = raw_server(early_head)
    _, error = cancelled_by(sent, lambda: chat(server.url, http, stream=False))
    assert error.status_code == 400 and server.ended.wait(PATIENCE) and len(server.connections) == 1


def test_a_cancelled_download_never_passes_for_whole(raw_server, http):
    server = raw_server(answers(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nabc", hang=True))
    download, stop = gpt(server.url, http).files.with_streaming_response.content, threading.Event()
    with reasonix.scope(cancel=stop), download("f") as response:
        stop.set()
        with pytest.raises(reasonix.CancelledError):
            response.read()
    assert server.ended.wait(PATIENCE)


@each_api
@pytest.mark.parametrize("routed", [False, True])
def test_a_cancel_closes_the_socket_while_nobody_reads(server, client, ask, routed):
    server.play(["So far", hang()])
    with reasonix.scope(cancel=(stop := threading.Event())):
        stream = ask(server.url, client({"m": server.connect()} if routed else None))
    stop.set()
    assert server.disconnected.wait(PATIENCE)
    with pytest.raises(SDK_ERRORS) as raised:
        list(stream)
    assert code_of(raised.value) == "cancelled"


@each_api
@pytest.mark.parametrize("routed", [False, True])
def test_closing_from_another_thread_frees_the_reader(server, client, ask, routed):
    server.play(["So far", hang()])
    with reasonix.scope() as scope:
        stream = ask(server.url, client({"m": server.connect()} if routed else None))
    reading = threading.Event()

    def read():
        for event in stream:
            if text_in(event):
                reading.set()

    with ThreadPoolExecutor() as threads:
        reader = threads.submit(read)
        was_reading = reading.wait(3 * PATIENCE)  # An SDK is slow to parse its first event.
        stream.close()
        assert was_reading and isinstance(reader.exception(PATIENCE), SDK_ERRORS)
    assert server.disconnected.wait(PATIENCE) and eventually(lambda: scope.usage.output_tokens)


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_timeout_before_the_head(server, client, routed, stream):
    server.play(hang())
    http = client({"m": server.connect()} if routed else None)
    with pytest.raises(openai.APITimeoutError):
        chat(server.url, http, stream=stream, timeout=0.3, max_retries=0)
    assert not server.requests or server.disconnected.wait(PATIENCE)


def test_one_scopes_cancel_leaves_other_calls_alone(server, http):
    go = threading.Event()
    server.play(["a", pause(go), "b"])
    stops = [threading.Event() for _ in range(8)]

    def start(stop):
        with reasonix.scope(cancel=stop):
            return messages(server.url, http)

    with ThreadPoolExecutor(8) as threads:
        streams = list(threads.map(lambda s: contextvars.copy_context().run(start, s), stops))
    for stop in stops[::2]:
        stop.set()
    go.set()
    assert [text_of(stream) for stream in streams[1::2]] == ["ab"] * 4
    for stream in streams[::2]:
        with pytest.raises(anthropic.APIError, match="cancelled"):
            list(stream)


@forks
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_its_own_connections_and_spares_the_parents(server, http):
    go = threading.Event()
    server.play(["a", pause(go), "b"], "ok")
    live = messages(server.url, http)
    assert text_of(messages(server.url, http)) == "ok"
    if not (pid := os.fork()):
        try:
            live.close()
            with reasonix.scope(cancel=threading.Event()):
                os._exit(text_of(messages(server.url, http)) != "ok")
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    go.set()
    assert (text_of(live), text_of(messages(server.url, http))) == ("ab", "ok")
    assert server.connections == 3


def test_the_trace_has_the_call_and_no_key(server, client, monkeypatch, tmp_path, caplog):
    caplog.set_level("DEBUG", "reasonix")
    monkeypatch.setenv("REASONIX_TRACE", str(tmp_path / "trace"))
    server.play("ok", ["Half", cut()], refuse(401, f"wrong key {KEY}"))
    http = client()
    list(chat(server.url, http, default_query={"key": "a-key-in-the-query"}))
    for _ in range(2):
        with pytest.raises(SDK_ERRORS):
            list(messages(server.url, http))
    written = (tmp_path / "trace").read_text()
    records = [json.loads(line) for line in written.splitlines()]
    assert (records[0]["provider"], records[0]["body"]["messages"]) == ("openai/m", HELLO)
    outcomes = [record["outcome"] for record in records if record["type"] == "end"]
    assert outcomes == ["whole", "StreamInterruptedError", "APIError"]
    assert "wrong key [redacted]" in written and "in-the-query" not in written
    assert KEY not in written + caplog.text


@pytest.mark.parametrize(
    "wrong", [{"models": {"m": "openai/m"}}, {"prices": {"m": (1, 2)}}, {"library": "requests"}]
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(reasonix.ConfigError, match=next(iter(wrong))):
        reasonix.http_client(**wrong)


def test_a_client_may_be_made_before_an_sdk_is_imported():
    code = "import reasonix; http = reasonix.http_client(); import anthropic\n"
    code += "anthropic.Anthropic(api_key='k', http_client=http)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("library", ["httpx", "httpx2"])
@pytest.mark.parametrize("sdk", [anthropic, openai], ids=["anthropic", "openai"])
def test_the_library_is_the_imported_sdks_though_both_are_installed(
    client, monkeypatch, sdk, library
):
    built_on = {name: pytest.importorskip(name) for name in ("httpx", "httpx2")}[library]
    # An SDK exports its library's Timeout, and writes its own name into that class.
    monkeypatch.setattr(sdk, "Timeout", built_on.Timeout)
    monkeypatch.setattr(sdk.Timeout, "__module__", sdk.__name__)
    if sdk is openai:
        monkeypatch.delitem(sys.modules, "anthropic")
    assert isinstance(client(), built_on.Client)


def test_a_library_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "httpx", None)
    with pytest.raises(reasonix.ConfigError, match="needs httpx, which is not installed"):
        reasonix.http_client(library="httpx")


def test_a_call_in_a_cancelled_scope_sends_nothing(server, http):
    with reasonix.scope(cancel=(stop := threading.Event())), pytest.raises(SDK_ERRORS) as raised:
        stop.set()
        chat(server.url, http)
    assert code_of(raised.value) == "cancelled" and server.connections == 0


def test_the_callers_own_trace_hook_still_hears_of_the_connection(server, http):
    heard = []
    hook = {"trace": lambda event, facts: heard.append(event)}
    assert http.get(f"{server.url}/models", extensions=hook).status_code == 200
    assert "connection.connect_tcp.complete" in heard


def test_a_cancel_ends_a_read_that_must_poll_as_on_windows(server, http, monkeypatch):
    monkeypatch.setattr("reasonix.sdk.connections.MUST_POLL", True)
    server.play("ok")
    assert text_of(messages(server.url, http)) == "ok"
    server.play(hang())
    cancelled_by(server.asked, lambda: messages(server.url, http))
    assert server.disconnected.wait(PATIENCE)


def test_a_traced_answer_that_is_not_streamed_is_whole(raw_server, client, monkeypatch, tmp_path):
    monkeypatch.setenv("REASONIX_TRACE", str(tmp_path / "trace"))
    answer = {"choices": [{"message": {"content": "the answer"}, "finish_reason": "stop"}]}
    chat(raw_server(answers(document(answer))).url, client(), stream=False)
    written = (tmp_path / "trace").read_text()
    assert "the answer" in written and json.loads(written.splitlines()[-1])["outcome"] == "whole"
