"""Ctrl-C and cancel. On Windows, neither wakes a thread that waits for a lock or a socket."""

import socket
import threading

import pytest

import reasonix

from ..observe import Seen, eventually, interrupt, our_threads, set_after
from ..sdk.conftest import SDK_ERRORS, chat, code_of
from ..sockets import CHUNKED, chunk, delta, read_request

PIECE = delta(content="a")
STARTS = {
    "no head": b"",
    "chunked": CHUNKED + chunk(PIECE),
    "until closed": b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + PIECE,
}


@pytest.fixture(params=["http", "https"])
def silent(request, raw_server, tls, monkeypatch, tmp_path):
    """Makes a server that falls silent, and then takes no notice of its client."""
    over = threading.Event()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    def make(start):
        def handler(sock):
            with tls.wrap_socket(sock, server_side=True) if is_tls else sock as sock:
                read_request(sock)
                sock.sendall(STARTS[start])
                threading.Timer(0.3, waiting.set).start()
                over.wait()

        waiting, is_tls = threading.Event(), request.param == "https"
        return raw_server(handler).url.replace("http", request.param), waiting

    # Under Wine, which has Linux's sockets, a shutdown for reading would wake the reader.
    shutdown = socket.socket.shutdown
    monkeypatch.setattr(socket.socket, "shutdown", lambda sock, _: shutdown(sock, socket.SHUT_WR))
    yield make
    over.set()


@pytest.mark.parametrize("start", STARTS)
def test_a_cancel_ends_the_reader(silent, start):
    url, waiting = silent(start)
    model = reasonix.connect("openai/m", base_url=url)
    seen = Seen(lambda: model.stream("hi", cancel=set_after(waiting)))
    assert isinstance(seen.error, reasonix.CancelledError)
    eventually(lambda: not our_threads())


def test_a_cancel_ends_an_upload_that_nobody_reads(raw_server):
    uploading, over = threading.Event(), threading.Event()
    server = raw_server(lambda sock: (sock.recv(1), uploading.set(), over.wait()))
    model = server.connect(timeouts=reasonix.Timeouts(connect=None))
    seen = Seen(lambda: model.stream("x" * 30_000_000, cancel=set_after(uploading)))
    assert isinstance(seen.error, reasonix.CancelledError)
    eventually(lambda: not our_threads())
    over.set()


@pytest.mark.parametrize("limit", ["idle", "stall"])
def test_a_limit_on_silence_ends_the_stream(silent, limit):
    url, _ = silent("chunked")
    model = reasonix.connect("openai/m", base_url=url, timeouts=reasonix.Timeouts(**{limit: 3}))
    seen = Seen(model.stream("hi"))
    assert (seen.text, seen.error.reason) == ("a", "idle")


@pytest.mark.parametrize("start", ["no head", "chunked"])
def test_a_cancel_ends_the_call_of_an_sdk(silent, start):
    url, waiting = silent(start)
    with reasonix.scope(cancel=set_after(waiting)), pytest.raises(SDK_ERRORS) as raised:
        list(chat(url, reasonix.http_client()))
    assert code_of(raised.value) == "cancelled"
    eventually(lambda: not our_threads())


@pytest.mark.parametrize("start", ["no head", "chunked"])
@pytest.mark.parametrize(
    "ask",
    [
        lambda url: reasonix.connect("openai/m", base_url=url).complete("hi"),
        lambda url: list(chat(url, reasonix.http_client())),
    ],
    ids=["ours", "an SDK's"],
)
def test_ctrl_c_ends_a_call(silent, start, ask):
    url, waiting = silent(start)
    interrupt(lambda: ask(url), waiting.is_set)
