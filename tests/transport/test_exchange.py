import contextvars
import gzip
import inspect
import io
import math
import socket
import threading
import time
import zlib

import pytest
import requests

import reasonix
from reasonix.testing import ScriptedServer, cut, hang, pause, raw
from reasonix.transport import exchange, reader
from reasonix.transport.exchange import CAPACITY, BoundedQueue

from ..observe import PATIENCE, Seen, eventually, our_threads
from ..sockets import CHUNKED, DONE, answers, chunk, delta, port_of, proxy_to, read_request

NOW = delta(content="now")
HELLO = delta("stop", content="hello")
#: On a slow machine a short idle time may also pass before the head.
PATIENT = reasonix.Retry(attempts=999, delay=0)
OK = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture(params=["our session", "the caller's"])
def options(request):
    """Our own connections have a de-chunker of their own; both paths pass the same tests."""
    return {} if request.param == "our session" else {"session": requests.Session()}


def flushed(data):
    packer = zlib.compressobj(wbits=31)
    return packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH)


def test_stream_sends_at_once_and_returns_a_plain_generator(server):
    server.play("hello")
    stream = server.connect().stream("hi")
    assert inspect.isgenerator(stream) and len(server.requests) == 1


@pytest.mark.parametrize(
    "response",
    [
        CHUNKED + chunk(NOW),
        CHUNKED + chunk(NOW + b"x" * 99)[:-50],
        OK + b"\r\n" + NOW,
        OK + b"Content-Length: 9999\r\n\r\n" + NOW,
        OK + b"Content-Encoding: gzip\r\n\r\n" + flushed(NOW),
    ],
    ids=["chunked", "inside a chunk", "close-delimited", "sized", "gzip"],
)
def test_a_chunk_is_delivered_before_the_body_ends(raw_server, options, response):
    stream = raw_server(answers(response, hang=True)).connect(**options).stream("hi")
    assert next(stream) == reasonix.Text("now")


@pytest.mark.parametrize(
    "response",
    [
        CHUNKED + chunk(NOW),
        CHUNKED + chunk(NOW) + b"zz\r\nnonsense\r\n",
        OK + b"\r\n" + NOW,
        OK + b"Content-Length: 9999\r\n\r\n" + NOW + HELLO[:-2],
        OK + b"Content-Encoding: gzip\r\n\r\n" + flushed(NOW),
    ],
    ids=["chunked", "bad framing", "close-delimited", "sized", "gzip"],
)
def test_a_body_that_stops_short_interrupts(raw_server, options, response):
    seen = Seen(raw_server(answers(response)).connect(**options).stream("hi"))
    assert seen.interrupted and (seen.text, seen.error.reason) == ("now", "eof")


@pytest.mark.parametrize(
    "response, said",
    [
        (OK + b"\r\n\n <html>Sign in</html>", "web page"),
        (OK + b"\r\nIt works!\n", "neither"),
        (OK + b"Content-Encoding: br\r\n\r\n..", "encoding"),
        (OK + b"Content-Encoding: gzip\r\n\r\nnot gzip", "compression"),
        (
            OK + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(b"data: " + b"x" * 2**25),
            "16 MiB",
        ),
    ],
    ids=["html", "prose", "brotli", "bad gzip", "bomb"],
)
def test_what_is_no_answer_is_a_protocol_error(raw_server, response, said):
    with pytest.raises(reasonix.ProtocolError, match=f"openai/m .*{said}"):
        raw_server(answers(response)).connect().complete("hi")


def test_gzip_may_come_in_several_members(raw_server):
    body = gzip.compress(NOW) + gzip.compress(HELLO)
    server = raw_server(answers(OK + b"Content-Encoding: gzip\r\n\r\n" + body))
    assert server.connect().complete("hi").text == "nowhello"


@pytest.mark.parametrize(
    "response",
    [
        CHUNKED + b"%x;name=value\r\n%b\r\n0\r\nTrailer: 1\r\n\r\n" % (len(HELLO), HELLO),
        OK + b"Content-Length: %d\r\n\r\n%b" % (len(HELLO + DONE), HELLO + DONE),
    ],
    ids=["trailers", "sized"],
)
def test_the_connection_is_pooled_before_done(raw_server, options, response):
    def serve(sock):
        while read_request(sock):
            sock.sendall(response)

    server = raw_server(serve)
    provider = server.connect(**options)
    assert [provider.complete("hi").text for _ in range(5)] == ["hello"] * 5
    assert len(server.connections) == 1


def test_a_dead_pooled_connection_costs_no_error(raw_server):
    server = raw_server(answers(CHUNKED + chunk(HELLO) + chunk(b"")))
    provider = server.connect(retry=reasonix.Retry(attempts=1))
    provider.complete("hi")
    assert server.ended.wait(PATIENCE)
    assert provider.complete("hi").text == "hello"


def test_close_drops_idle_connections_and_the_provider_lives_on(raw_server):
    server = raw_server(answers(CHUNKED + chunk(HELLO) + chunk(b""), hang=True))
    with server.connect() as provider:
        provider.complete("hi")
    assert server.ended.wait(PATIENCE)
    assert provider.complete("hi").text == "hello"


@pytest.mark.parametrize("last", [HELLO, HELLO + DONE], ids=["usage", "the body's end"])
def test_keep_alives_do_not_prolong_the_wait_for(server, monkeypatch, last):
    def script(request):
        yield raw(last)
        while True:
            yield from (raw(b": keep-alive\n\n"), pause(0.01))

    monkeypatch.setattr(reader, "USAGE_GRACE", 0.05)
    server.play(script)
    assert server.connect().complete("hi").text == "hello"
    assert server.disconnected.wait(PATIENCE)


def test_a_deadline_after_the_end_mark_is_no_error(server, monkeypatch, exchanges):
    monkeypatch.setattr(reader, "USAGE_GRACE", 9999)
    server.play([raw(HELLO), hang()])
    stream = server.connect().stream("hi")
    eventually(lambda: exchanges[0]._attempt.grace_until < math.inf)
    exchanges[0]._deadline = 0
    assert Seen(stream).reply.text == "hello"


@pytest.mark.parametrize("size", range(1, 12))
def test_a_link_that_drops_inside_the_status_line_is_tried_again(raw_server, size):
    server = raw_server(answers(CHUNKED[:size]), answers(CHUNKED + chunk(HELLO) + chunk(b"")))
    assert server.connect().complete("hi").text == "hello"


def test_an_error_body_is_bounded_in_size_and_time(raw_server, monkeypatch):
    monkeypatch.setattr(reader, "ERROR_BODY_GRACE", 0.05)
    for text in (b"short", b"long" * 50_000):
        server = raw_server(answers(b"HTTP/1.1 400 No\r\n\r\n" + text, hang=True))
        with pytest.raises(reasonix.APIError) as caught:
            server.connect().stream("hi")
        assert caught.value.status == 400 and len(caught.value.body) <= 65536


def test_silence_interrupts(raw_server, options):
    server = raw_server(answers(CHUNKED + chunk(NOW), hang=True))
    seen = Seen(
        server.connect(timeouts=reasonix.Timeouts(idle=0.3), retry=PATIENT, **options).stream("hi")
    )
    assert seen.interrupted and (seen.error.reason, seen.error.partial.text) == ("idle", "now")
    assert server.ended.wait(PATIENCE)


def test_the_deadline_ends_a_stream_that_stays_alive(server, exchanges):
    server.play(["so far", hang()])
    stream = server.connect(timeouts=reasonix.Timeouts(total=999)).stream("hi")
    next(stream)
    assert exchanges[0]._deadline <= time.monotonic() + 999
    exchanges[0]._deadline = 0
    seen = Seen(stream)
    assert isinstance(seen.error, reasonix.DeadlineError) and seen.error.partial.text == "so far"
    assert server.disconnected.wait(PATIENCE)


def test_a_slow_consumer_stalls_the_reader_and_is_not_idle(raw_server, monkeypatch, exchanges):
    # The whole answer leaves in one packet, so the socket is never silent.
    monkeypatch.setattr(exchange, "CAPACITY", 1000)
    monkeypatch.setattr(reader, "PIECE", 500)
    answer = CHUNKED + chunk(delta(content="x" * 100) * 100 + delta("stop") + DONE) + chunk(b"")
    how = {"timeouts": reasonix.Timeouts(idle=0.2, stall=999), "retry": PATIENT}
    slow = raw_server(answers(answer, hang=True)).connect(**how).stream("hi")
    waiting = exchanges[-1]
    eventually(lambda: waiting._queue._held > 1000)
    silent = raw_server(answers(CHUNKED, hang=True))  # Once this has timed out, so would the first.
    assert Seen(silent.connect(**how).stream("hi")).interrupted
    assert waiting._queue._held < 2000 and waiting._attempt.stall_at == math.inf
    assert len(Seen(slow).reply.text) == 10_000


def test_the_queue_takes_one_item_larger_than_itself():
    queue = BoundedQueue()
    producer = threading.Thread(target=queue.put, args=("large", 10 * CAPACITY))
    producer.start()
    assert queue.take() == "large"
    producer.join(PATIENCE)
    assert not producer.is_alive()


def test_no_thread_outlives_its_stream(server):
    server.play("whole", ["half", cut()])
    provider = server.connect()
    assert Seen(provider.stream("hi")).reply and Seen(provider.stream("hi")).interrupted
    eventually(lambda: not our_threads())


@pytest.mark.parametrize("refused", ["reasonix-reader", "reasonix-watcher"])
def test_running_out_of_threads_is_a_connect_error(server, monkeypatch, refused):
    def start(thread, start=threading.Thread.start):
        if thread.name == refused:
            raise RuntimeError("can't start new thread")
        start(thread)

    eventually(lambda: not our_threads())
    server.play("hello")
    with monkeypatch.context() as patch, pytest.raises(reasonix.ConnectError, match="new thread"):
        patch.setattr(threading.Thread, "start", start)
        server.connect().stream("hi")
    assert server.connect().complete("hi").text == "hello"


def test_a_callers_session_applies_and_stays_as_it_was(server):
    seen, variable = [], contextvars.ContextVar("trace")
    variable.set("trace-1")
    session = requests.Session()
    session.headers["X-Team"] = "blue"
    session.hooks["response"].append(lambda r, **_: seen.append((variable.get(), len(r.content))))
    adapters = dict(session.adapters)
    server.play("hello")
    with server.connect(session=session) as provider:
        assert provider.complete("hi").text == "hello"
    assert server.requests[0].headers["x-team"] == "blue" and seen[0][0] == "trace-1"
    assert session.adapters == adapters and "Authorization" not in session.headers
    assert len(session.hooks["response"]) == 1
    assert session.get(f"{server.url}/models").ok and server.connections == 1


def test_an_adapter_with_a_body_of_its_own_kind_works():
    class Adapter(requests.adapters.BaseAdapter):
        def send(self, request, **options):
            response = requests.Response()
            response.status_code, response.raw = 200, type("Raw", (), {})()
            response.raw.read = io.BytesIO(HELLO).read
            return response

    session = requests.Session()
    session.mount("https://", Adapter())
    provider = reasonix.connect("openai/m", base_url="https://model.test", session=session)
    assert provider.complete("hi").text == "hello"


def test_netrc_does_not_replace_the_key(server, options, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server.play("hello")
    server.connect(**options).complete("hi")
    server.connect(api_key=None, **options).complete("hi")
    sent = [request.headers.get("authorization") for request in server.requests]
    assert sent == ["Bearer scripted-key", None]


def test_a_sessions_own_auth_signs_requests_that_have_no_key(server):
    session = requests.Session()
    session.auth = ("me", "password")
    server.play("hello")
    server.connect(api_key=None, session=session).complete("hi")
    assert server.requests[0].headers["authorization"].startswith("Basic ")


def test_the_environments_proxy_is_used_but_not_for_loopback(tls, raw_server, options, monkeypatch):
    heads = []
    with ScriptedServer("hello", tls=tls) as server:
        proxy = raw_server(proxy_to(port_of(server.url), heads))
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy.port}")
        assert server.connect(**options).complete("hi").text == "hello" and heads == []
        remote = reasonix.connect("openai/m", base_url="model.test", api_key="k" * 9, **options)
        assert remote.complete("hi").text == "hello"
    assert heads[0].startswith(b"CONNECT model.test:443") and b"kkk" not in heads[0]


def test_no_proxy_is_obeyed(server, raw_server, monkeypatch):
    proxy, lookup = raw_server(answers()), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest: lookup("127.0.0.1", *rest))
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{proxy.port}")
    monkeypatch.setenv("NO_PROXY", ".test")
    server.play("hello")
    url = server.url.replace("127.0.0.1", "model.test")
    assert reasonix.connect("openai/m", base_url=url).complete("hi").text == "hello"
    assert proxy.connections == []


def test_early_hints_are_not_the_answer(raw_server):
    server = raw_server(
        answers(b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + OK + b"\r\n" + HELLO)
    )
    assert server.connect().complete("hi").text == "hello"


def test_a_bug_on_the_reader_thread_reaches_the_caller_without_the_key(server, monkeypatch):
    def batches(self):
        raise LookupError("sk-secret-key-123")

    monkeypatch.setattr(exchange.Exchange, "_batches", batches)
    with pytest.raises(reasonix.ProtocolError, match=r"LookupError: \[redacted\]"):
        server.connect(api_key="sk-secret-key-123").complete("hi")
