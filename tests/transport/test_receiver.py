"""A body is read from a socket with no timeout, and the watcher keeps ``idle``."""

import math
import socket
import threading

import pytest

import reasonix
from reasonix.testing import hang, pause, raw
from reasonix.threads import SHORT_SLEEP
from reasonix.transport import reader
from reasonix.transport.attempt import MUST_POLL

from ..observe import PATIENCE, Seen, eventually
from ..sockets import CHUNKED, answers, chunk, delta

TIMEOUTS = reasonix.Timeouts(idle=999, total=None)


@pytest.fixture
def start(exchanges):
    """Starts a stream, takes its first chunk, and waits until its reader waits for more."""

    def start(provider):
        stream = provider.stream("hi")
        next(stream)
        if reader._CUT_ENDS_A_READ:
            eventually(lambda: exchanges[-1]._attempt.idle_at < math.inf)
        return stream, exchanges[-1]

    return start


def look_late(watched):
    """Have the watcher's check find that the read in progress is overdue."""
    watched._check(watched._attempt.idle_at + 1)


def sends_once(wrap=lambda sock: sock):
    """All in one piece, so that the reader's next read is its last."""
    return lambda sock: answers(CHUNKED + chunk(delta(content="a")), hang=True)(wrap(sock))


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_silence_ends_a_read_that_blocks(raw_server, tls, start, scheme):
    secure = sends_once(lambda sock: tls.wrap_socket(sock, server_side=True))
    server = raw_server(secure if scheme == "https" else sends_once())
    url = server.url.replace("http", scheme)
    stream, watched = start(server.connect(base_url=url, timeouts=TIMEOUTS))
    watched._attempt.idle_at = 0
    seen = Seen(stream)
    assert seen.interrupted and (seen.error.reason, seen.error.partial.text) == ("idle", "a")
    assert "Timeouts(idle=" in str(seen.error) and server.ended.wait(PATIENCE)


def test_a_body_goes_on_after_its_head_has_said_close(raw_server, start):
    def serve(sock):
        head = CHUNKED.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n")
        answers(head + chunk(delta(content="a")))(sock)
        go_on.wait(PATIENCE)
        sock.sendall(chunk(delta("stop", content="b")) + chunk(b""))

    go_on = threading.Event()
    stream, _ = start(raw_server(serve).connect(timeouts=TIMEOUTS))
    go_on.set()
    assert Seen(stream).reply.text == "ab"


def test_a_process_that_was_paused_gets_to_read_what_has_come(server, start):
    go_on = threading.Event()
    server.play(["a", pause(go_on), "b"])
    stream, watched = start(server.connect(timeouts=TIMEOUTS))
    look_late(watched)
    go_on.set()
    assert Seen(stream).reply.text == "ab"


def test_a_keep_alive_starts_the_wait_anew(server, start):
    go_on = threading.Event()
    server.play(["a", pause(go_on), raw(b": ping\n\n"), hang()])
    stream, watched = start(server.connect(timeouts=TIMEOUTS))
    attempt = watched._attempt
    first = eventually(lambda: (at := attempt.idle_at) < math.inf and at)
    watched._check(first + 1)
    go_on.set()
    eventually(lambda: first < attempt.idle_at < math.inf)
    look_late(watched)
    assert not attempt.handle.is_cut
    look_late(watched)
    assert Seen(stream).error.reason == "idle"


@pytest.mark.parametrize("blocks", [True, False], ids=["linux", "elsewhere"])
def test_a_connection_goes_back_to_its_pool_with_a_timeout(server, start, monkeypatch, blocks):
    def spy_on(name):
        def receive(sock, room, receive=getattr(socket.socket, name)):  # noqa: B008
            if threading.current_thread().name == "reasonix-reader":
                timeouts[sock] = sock.gettimeout()
            return receive(sock, room)

        monkeypatch.setattr(socket.socket, name, receive, raising=False)

    timeouts, go_on = {}, threading.Event()
    monkeypatch.setattr(reader, "_CUT_ENDS_A_READ", blocks)
    spy_on("recv" if blocks else "recv_into")  # Elsewhere, the body is read as the head is.
    server.play(["a", pause(go_on), "b"])
    provider = server.connect(timeouts=TIMEOUTS)
    stream = start(provider)[0] if blocks else provider.stream("hi")
    go_on.set()
    assert Seen(stream).reply.text == "ab"
    ((sock, while_reading),) = timeouts.items()
    elsewhere = SHORT_SLEEP if MUST_POLL else 999
    assert (while_reading, sock.gettimeout()) == (None if blocks else elsewhere, 999)
    assert provider.complete("hi").text == "ab" and server.connections == 1
