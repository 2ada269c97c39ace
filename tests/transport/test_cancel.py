import contextlib
import http.client
import socket
import subprocess
import sys
import threading

import pytest
import requests

import reasonix
from reasonix.testing import ScriptedServer, hang, pause, raw, refuse
from reasonix.transport.attempt import SocketHandle

from ..observe import PATIENCE, Seen, collect_garbage, eventually, our_threads, set_after
from ..sockets import delta, port_of, proxy_to, read_request, until_closed


@pytest.fixture(params=["http", "tls", "http by proxy", "tls by proxy"])
def route(request, tls, raw_server, monkeypatch):
    """A scripted server and a provider that reaches it."""
    with ScriptedServer(tls=tls if "tls" in request.param else None) as server:
        url = server.url
        if "proxy" in request.param:
            proxy = raw_server(proxy_to(port_of(url), []))
            monkeypatch.setenv("ALL_PROXY", f"http://127.0.0.1:{proxy.port}")
            url = url.replace("127.0.0.1", "model.test")
        with reasonix.connect("openai/m", base_url=url) as provider:
            yield server, provider


def flood(request):
    while True:
        yield raw(delta(content="x" * 10_000))


def assert_cancelled(start):
    error = Seen(start).error
    assert isinstance(error, reasonix.CancelledError), repr(error)
    assert isinstance(error.partial, reasonix.Reply)
    eventually(lambda: not our_threads())


@pytest.mark.parametrize("pooled", [False, True])
def test_cancel_while_awaiting_the_head(route, pooled):
    server, provider = route
    if pooled:
        server.play("warm")
        provider.complete("hi")
    server.play(hang())
    assert_cancelled(lambda: provider.stream("hi", cancel=set_after(server.asked)))
    assert server.disconnected.wait(PATIENCE)
    assert (len(server.requests), server.connections) == (1, 0 if pooled else 1)


@pytest.mark.parametrize("how", ["cancel", "close", "drop"])
@pytest.mark.parametrize("script", [["a", hang()], flood], ids=["silent", "queue full"])
def test_a_stream_that_nobody_reads_lets_go(route, how, script):
    server, provider = route
    server.play(script)
    cancel = threading.Event()
    stream = provider.stream("hi", cancel=cancel)
    if how == "cancel":
        cancel.set()
    elif how == "close":
        stream.close()
    else:
        cycle = [stream]
        cycle.append(cycle)
        del stream, cycle
        collect_garbage()
    assert server.disconnected.wait(PATIENCE)
    eventually(lambda: not our_threads())
    assert cancel.is_set() == (how == "cancel")


def test_cancel_while_uploading_reaches_a_server_that_reads_nothing(raw_server):
    uploading = threading.Event()

    def stall(sock):
        sock.recv(1)
        uploading.set()
        eventually(lambda: sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    server = raw_server(stall)
    provider = server.connect(timeouts=reasonix.Timeouts(connect=None))
    assert_cancelled(lambda: provider.stream("x" * 30_000_000, cancel=set_after(uploading)))
    assert server.ended.wait(PATIENCE)


@pytest.mark.parametrize("phase", ["handshake", "tunnel"])
def test_cancel_while_setting_up_tls(raw_server, monkeypatch, phase):
    greeted = threading.Event()
    server = raw_server(lambda sock: (sock.recv(1), greeted.set(), until_closed(sock)))
    url = f"https://127.0.0.1:{server.port}"
    if phase == "tunnel":
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{server.port}")
        url = "https://model.test"
    provider = server.connect(base_url=url, timeouts=reasonix.Timeouts(connect=None))
    assert_cancelled(lambda: provider.stream("hi", cancel=set_after(greeted)))
    assert server.ended.wait(PATIENCE)


@pytest.fixture
def deaf_url():
    """A port whose backlog is full, so that connecting neither succeeds nor fails."""
    if sys.platform != "linux":
        pytest.skip("only Linux drops connections to a full backlog")
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        for _ in range(3):
            filler = stack.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(listener.getsockname())
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def test_cancel_while_connecting(deaf_url):
    provider = reasonix.connect("openai/m", base_url=deaf_url, timeouts=reasonix.Timeouts(None))
    cancel = threading.Event()
    threading.Timer(0.3, cancel.set).start()  # A connection that hangs gives no sign to wait for.
    assert_cancelled(lambda: provider.stream("hi", cancel=cancel))


def test_connecting_times_out_and_is_retried(deaf_url):
    waits = []
    provider = reasonix.connect(
        "openai/m",
        base_url=deaf_url,
        timeouts=reasonix.Timeouts(connect=0.05),
        retry=reasonix.Retry(2, delay=0, notify=lambda *wait: waits.append(wait)),
    )
    with pytest.raises(reasonix.ConnectError, match="timed out"):
        provider.stream("hi")
    assert len(waits) == 1


@pytest.mark.parametrize("lag", [0, 0.3], ids=["prompt watcher", "slow watcher"])
def test_a_dns_lookup_is_abandoned_and_nothing_connects_after_it(server, monkeypatch, lag):
    looking, release, lookup = threading.Event(), threading.Event(), socket.getaddrinfo

    def slow(*args):
        looking.set()
        release.wait(PATIENCE)
        return lookup(*args)

    def late(handle, cut=SocketHandle.cut):
        server.asked.wait(lag)
        cut(handle)

    monkeypatch.setattr(socket, "getaddrinfo", slow)
    monkeypatch.setattr(SocketHandle, "cut", late)
    with pytest.raises(reasonix.CancelledError):
        server.connect().stream("hi", cancel=set_after(looking))
    assert "reasonix-reader" in our_threads()
    release.set()
    eventually(lambda: not our_threads())
    assert server.connections == 0


def test_cancel_while_backing_off(server):
    server.play(refuse(429, headers={"Retry-After": "59"}))
    cancel = threading.Event()
    provider = server.connect(retry=reasonix.Retry(notify=lambda *wait: cancel.set()))
    assert_cancelled(lambda: provider.stream("hi", cancel=cancel))
    assert len(server.requests) == 1


def test_cancel_while_reading_an_error_body(raw_server):
    sent = threading.Event()

    def half_an_error(sock):
        read_request(sock)
        sock.sendall(b"HTTP/1.1 500 Oops\r\nContent-Length: 99\r\n\r\n")
        sent.set()
        until_closed(sock)

    server = raw_server(half_an_error)
    assert_cancelled(lambda: server.connect().stream("hi", cancel=set_after(sent)))
    assert server.ended.wait(PATIENCE) and len(server.connections) == 1


def test_an_event_that_is_already_set_sends_nothing(server):
    cancel = threading.Event()
    cancel.set()
    assert_cancelled(lambda: server.connect().stream("hi", cancel=cancel))
    assert server.connections == 0


def test_queued_chunks_are_dropped_and_partial_is_what_was_delivered(server):
    server.play([raw(delta(content="one") + delta(content="two")), hang()])
    cancel = threading.Event()
    stream = server.connect().stream("hi", cancel=cancel)
    assert next(stream) == reasonix.Text("one")
    cancel.set()
    seen = Seen(stream)
    assert seen.chunks == [] and seen.error.partial.text == "one"


def test_one_event_stops_many_streams(server):
    server.play(["a", hang()])
    provider, cancel = server.connect(), threading.Event()
    streams = [provider.stream("hi", cancel=cancel) for _ in range(20)]
    assert our_threads().count("reasonix-watcher") == 1
    cancel.set()
    eventually(lambda: not our_threads())
    assert {type(Seen(stream).error) for stream in streams} == {reasonix.CancelledError}


def test_a_late_cancel_leaves_the_pooled_connection_alone(route):
    server, provider = route
    go, early = threading.Event(), threading.Event()
    server.play("first", ["a", pause(go), "b"])
    unread = provider.stream("hi", cancel=early)
    eventually(lambda: not our_threads())
    stream = provider.stream("hi")
    early.set()
    assert isinstance(Seen(unread).error, reasonix.CancelledError)
    go.set()
    assert Seen(stream).reply.text == "ab" and server.connections == 1


def test_a_callers_session_is_freed_at_once_and_its_socket_at_the_head(server):
    head = threading.Event()
    server.play([pause(head), "a", hang()])
    with pytest.raises(reasonix.CancelledError):
        server.connect(session=requests.Session()).stream("hi", cancel=set_after(server.asked))
    head.set()
    assert server.disconnected.wait(PATIENCE)


def test_a_callers_session_is_cut_while_reading(server):
    server.play(["a", hang()])
    server.connect(session=requests.Session()).stream("hi").close()
    assert server.disconnected.wait(PATIENCE)


def test_a_broken_event_stops_its_own_stream_only(server):
    class Broken(threading.Event):
        def is_set(self):
            if threading.current_thread().name == "reasonix-watcher":
                raise BrokenPipeError
            return False

    server.play(hang(), "fine")
    provider = server.connect()
    assert_cancelled(lambda: provider.stream("hi", cancel=Broken()))


def test_cancel_must_be_an_event(server):
    with pytest.raises(reasonix.ConfigError, match="Event"):
        server.connect().stream("hi", cancel=True)


def test_a_live_stream_lets_the_interpreter_exit(server):
    server.play(["a", hang()])
    code = (
        f"import reasonix; s = reasonix.connect('openai/m', base_url={server.url!r}).stream('hi')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("session", [None, requests.Session()], ids=["ours", "the caller's"])
@pytest.mark.parametrize("call", ["complete", "embed"])
def test_a_request_that_was_sent_whole_counts_by_estimate(server, exchanges, session, call):
    release, cancel = threading.Event(), threading.Event()

    def stop_once_sent(request):
        eventually(lambda: exchanges[0]._attempt.sent)
        cancel.set()
        return pause(release)

    server.play(stop_once_sent)
    model = server.connect(price=reasonix.Price(1_000_000, 0), session=session)
    with pytest.raises(reasonix.CancelledError) as caught:
        getattr(model, call)("word " * 400, cancel=cancel)
    release.set()
    usage = caught.value.usage
    assert usage.estimated and usage.cost == usage.input_tokens >= 500 and not usage.output_tokens


def test_a_request_counts_although_its_sender_has_not_run_since(server, monkeypatch):
    cancelled = threading.Event()

    def send(self, data, send=http.client.HTTPConnection.send):
        send(self, data)
        if b"messages" in bytes(data):
            cancelled.wait(PATIENCE)

    monkeypatch.setattr(http.client.HTTPConnection, "send", send)
    server.play(hang())
    error = Seen(lambda: server.connect().stream("hi", cancel=set_after(server.asked))).error
    cancelled.set()
    assert isinstance(error, reasonix.CancelledError) and error.usage.estimated


def test_a_request_that_was_half_sent_or_refused_is_free(server, raw_server):
    uploading, cancel = threading.Event(), threading.Event()
    stalls = raw_server(lambda sock: (sock.recv(1), uploading.set(), cancel.wait(PATIENCE)))
    half = Seen(lambda: stalls.connect().stream("x" * 30_000_000, cancel=set_after(uploading)))
    server.play(refuse(503))
    model = server.connect(retry=reasonix.Retry(notify=lambda *wait: cancel.set()))
    for error in half.error, Seen(lambda: model.stream("hi", cancel=cancel)).error:
        assert isinstance(error, reasonix.CancelledError) and error.usage is None
