"""A dropped link costs nothing, and stop still means now."""

import contextlib
import pickle
import random
import subprocess
import sys
import threading
import time

import pytest
import requests

import reasonix
from reasonix.broker import connection
from reasonix.broker.gate import Gate
from reasonix.broker.limits import Limits
from reasonix.testing import ScriptedProvider, call, cut, hang, pause, refuse, think
from reasonix.transport import resume

from ..observe import PATIENCE, Seen, collect_garbage, eventually, our_threads
from ..sockets import CHUNKED, answers, chunk, free_port, pipe, port_of
from .conftest import TOKEN, add_token, remote
from .links import link
from .test_metrics import metric
from .test_native import DONE, FACTS, OPEN, frame

ANSWER = [think("hm"), "é🦦", " two", call("save", {"n": 1}, id="1")]
HI = reasonix.dumps({"model": "m", "request": reasonix.Request("hi")})
ID = "0123456789abcdef"


@pytest.fixture
def over(raw_server):
    """Makes a provider whose connections fail as `faults` say, in turn. The last repeats."""

    def make(broker, *faults, token=TOKEN, **options):
        proxy = raw_server(*(link(port_of(broker.url), *fault) for fault in faults))
        options = {"reconnect": PATIENCE, "retry": reasonix.Retry(attempts=1), **options}
        return proxy.connect("broker/m", api_key=token, **options)

    return make


def ask(broker, path="/stream", token=TOKEN, **more):
    headers = {
        "Authorization": f"Bearer {token}",
        "Reasonix-Stream": ID,
        "Reasonix-Reconnect": "30",
    }
    headers |= {f"Reasonix-{name}": str(value) for name, value in more.items()}
    method, body = ("GET", None) if "rejoin" in path else ("POST", HI if path == "/stream" else "")
    return requests.request(method, broker.url + path, data=body, headers=headers, stream=True)


@pytest.mark.parametrize("seed", range(4))
def test_a_drop_at_any_byte_loses_and_doubles_nothing(start, over, seed):
    provider, chance = ScriptedProvider(ANSWER), random.Random(seed)
    expected, broker = Seen(provider.stream("hi")).chunks, start(provider)
    for turn in range(2, 17):
        faults = [
            (chance.randrange(size), chance.choice(["reset", "close"]), way)
            for way, size in chance.choices([("down", 1500), ("down", 260), ("up", 600)], k=3)
        ]
        with over(broker, *faults, ()) as flaky:
            seen = Seen(lambda flaky=flaky: flaky.stream("hi"))
        assert (seen.error, seen.chunks, len(provider.requests)) == (None, expected, turn), faults


@pytest.mark.parametrize("after", [0, 2, 10, 12, 17, 60, 150, 190])
def test_a_drop_before_or_inside_the_head_is_rejoined(server, broker, over, after):
    server.play("hello")
    assert over(broker, (after, "close"), ()).complete("hi").text == "hello"
    assert len(server.requests) == 1


def test_a_frame_gets_through_in_pieces_smaller_than_itself(server, broker, over):
    server.play("x" * 3000)
    assert over(broker, (400, "close")).complete("hi").text == "x" * 3000
    assert len(server.requests) == 1


@pytest.mark.parametrize("after", [0, 400], ids=["before the head", "in the answer"])
def test_a_link_that_falls_silent_is_rejoined(server, broker, over, after):
    server.play(ANSWER)
    flaky = over(broker, (after, "silent"), (), timeouts=reasonix.Timeouts(idle=0.3))
    assert Seen(flaky.stream("hi")).calls == [("save", {"n": 1})] and len(server.requests) == 1


@pytest.mark.parametrize("reply", [["half", call("f"), cut()], refuse(400)], ids=["cut", "refused"])
def test_the_vendors_failure_arrives_as_it_is(server, broker, over, reply):
    server.play(reply)
    direct = Seen(lambda: server.connect().stream("hi")).error
    seen = Seen(lambda: over(broker, (350, "close")).stream("hi"))
    assert (type(seen.error), str(seen.error), seen.calls) == (type(direct), str(direct), [])


def test_an_answer_larger_than_the_backlog_arrives_whole(start):
    words = [f"{n} " for n in range(300)]
    broker = start(ScriptedProvider(words), Limits(backlog=2000))
    assert Seen(remote(broker, reconnect=PATIENCE).stream("hi")).text == "".join(words)


def test_a_full_backlog_stalls_the_vendor_until_its_hold_is_over(start):
    made, closed = [], threading.Event()

    class Endless(reasonix.Provider):
        def open(self, request, cancel):
            try:
                while True:
                    made.append(None)
                    yield reasonix.Text("x" * 100)
            finally:
                closed.set()

    broker = start(Endless(), Limits(backlog=2000, write_timeout=0.1), max_reconnect=0.1)
    with ask(broker):
        assert closed.wait(PATIENCE) and len(made) <= 2000 // 100 + 1
    assert ask(broker, "/stream/rejoin", Position=0).status_code == 404


@pytest.mark.parametrize("how", ["cancel", "close", "drop"])
def test_a_stop_reaches_the_vendor_though_nobody_iterates(server, broker, how):
    server.play(["a", hang()])
    cancel = threading.Event()
    stream = remote(broker, reconnect=60).stream("hi", cancel=cancel)
    next(stream)
    if how == "cancel":
        cancel.set()
    elif how == "close":
        stream.close()
    else:
        del stream
        collect_garbage()
    assert server.disconnected.wait(PATIENCE)


@pytest.mark.parametrize("last", ["stream.close()", "pass"])
def test_a_program_that_exits_stops_its_stream(server, broker, last):
    server.play(["a", hang()])
    options = f"base_url={broker.url!r}, api_key={TOKEN!r}, reconnect=60"
    code = (
        f"import reasonix, reasonix.providers.remote.reconnect as r; r.STOP_TIMEOUT = {PATIENCE}\n"
    )
    code += f"stream = reasonix.connect('broker/m', {options}).stream('hi'); {last}"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (ran.returncode, ran.stderr) == (0, b"") and server.disconnected.wait(PATIENCE)


def test_a_cancel_frees_a_caller_that_is_rejoining_and_the_hold_ends_the_rest(
    server, start, raw_server
):
    server.play(["a", hang()])
    port, cancel = port_of(start(max_reconnect=0.05).url), threading.Event()

    def dropping(sock):
        pipe(sock, port, cut=lambda data: server.asked.wait(PATIENCE))

    def unanswered(sock):
        cancel.set()
        answers(hang=True)(sock)

    flaky = raw_server(dropping, unanswered, answers(status(400))).connect(
        "broker/m", api_key=TOKEN, reconnect=60
    )
    seen = Seen(lambda: flaky.stream("hi", cancel=cancel))
    assert isinstance(seen.error, reasonix.CancelledError) and server.disconnected.wait(PATIENCE)


def test_the_wait_for_the_store_is_no_part_of_the_hold(server, broker, monkeypatch):
    def an_hour_late(*args, admit=Gate.admit):
        broker._parts.held._next_sweep = 0
        broker._parts.held._sweep(time.monotonic() + 3600)
        return admit(*args)

    monkeypatch.setattr(Gate, "admit", an_hour_late)
    server.play("hello")
    assert remote(broker, reconnect=60).complete("hi").text == "hello"


def test_a_stop_that_overtakes_its_request_keeps_it_from_starting(server, broker):
    assert ask(broker, "/stream/stop").ok
    assert ask(broker).status_code == 404 and server.requests == []


def test_a_link_that_stays_down_is_an_interruption(server, start, over):
    server.play(["a" * 10, "b" * 900, hang()])
    flaky = over(start(max_reconnect=0.1), (700, "close"), (0, "reset", "up"), reconnect=60)
    seen = Seen(flaky.stream("hi"))
    assert seen.interrupted and seen.error.partial.text == "a" * 10
    assert server.disconnected.wait(PATIENCE)


def test_so_is_one_that_carries_heads_and_nothing_more(raw_server, monkeypatch):
    monkeypatch.setattr(resume, "LONGEST_PAUSE", 0.01)  # As usual, shorter than the hold.
    head = CHUNKED.replace(b"OK\r\n", b"OK\r\nReasonix-Held: 0.1 9999\r\n")
    proxy = raw_server(answers(head, frame("open", FACTS)), answers(head))
    timeouts = reasonix.Timeouts(total=PATIENCE)
    assert Seen(proxy.connect("broker/m", reconnect=60, timeouts=timeouts).stream("hi")).interrupted


def test_the_question_for_the_price_outlasts_drops_as_a_stream_does(server, start, over):
    server.play("hello")
    broker = start(server.connect(price=reasonix.Price(1, 1)))
    drops = [(300, "close"), (0, "close"), (300, "close")]
    assert reasonix.Agent(over(broker, *drops, ())).run("hi", max_cost=1).text == "hello"
    with pytest.raises(reasonix.StreamInterruptedError):
        reasonix.Agent(over(broker, (300, "close"), reconnect=0.05)).run("hi", max_cost=1)
    assert len(server.requests) == 1


def test_a_broker_that_does_not_know_the_stream_starts_nothing(server, start, raw_server):
    server.play(["a" * 10, "b" * 900, hang()])
    one, two = (port_of(start().url) for _ in range(2))
    proxy = raw_server(link(one, 700, "close"), link(two))
    assert Seen(proxy.connect("broker/m", api_key=TOKEN, reconnect=60).stream("hi")).interrupted
    assert len(server.requests) == 1


def test_a_held_stream_keeps_its_slot_and_is_its_tokens_alone(server, start, tmp_path):
    secret = add_token(tmp_path / "db", "ci", "--streams", 1)
    go, broker = threading.Event(), start(store=tmp_path / "db")
    server.play(["a", pause(go), "b"])
    ask(broker, token=secret).close()
    eventually(lambda: metric(broker, "held_streams") == 1)
    assert Seen(lambda: remote(broker, secret).stream("hi")).error.code == "broker_stream_limit"
    assert ask(broker, "/stream/rejoin", Position=0).status_code == 404
    assert ask(broker, "/stream/stop").ok
    assert ask(broker, "/stream/rejoin", secret, Position=10**6).status_code == 404
    go.set()
    assert '"content":"ab"' in ask(broker, "/stream/rejoin", secret, Position=0).text
    assert '"content":"ab"' in ask(broker, token=secret).text and len(server.requests) == 1


def test_a_client_that_leaves_with_the_whole_answer_is_not_waited_for(server, broker, monkeypatch):
    sent = []

    def until_it_is_whole(sock, data, timeout, send=connection.send):
        if any(b'"content":"hello"' in earlier for earlier in sent):
            raise BrokenPipeError
        sent.append(data)
        send(sock, data, timeout)

    monkeypatch.setattr(connection, "send", until_it_is_whole)
    server.play("hello")
    assert remote(broker, reconnect=60).complete("hi").text == "hello"
    eventually(lambda: "reasonix-held" not in our_threads())


@pytest.mark.parametrize("bound", ["backlogs", "token_backlogs"])
def test_finished_streams_give_way_and_running_ones_are_bounded(server, start, bound):
    broker = start(limits=Limits(backlog=4000, **{bound: 4000}))
    provider = remote(broker, reconnect=60)
    server.play("one", ["two", hang()])
    assert provider.complete("hi").text == "one"
    eventually(lambda: "reasonix-held" not in our_threads())
    with contextlib.closing(provider.stream("hi")):
        assert Seen(lambda: provider.stream("hi")).error.status == 503


@pytest.mark.parametrize("headers", [{"Stream": "short"}, {"Reconnect": "nan"}, {"Position": -1}])
def test_a_bad_header_is_a_400(broker, headers):
    path = "/stream/rejoin" if "Position" in headers else "/stream"
    assert ask(broker, path, **headers).status_code == 400


def test_a_refusal_is_retried_and_raised_as_without_reconnect(broker, raw_server):
    with pytest.raises(reasonix.UnknownModelError):
        remote(broker, model="nope", reconnect=60).stream("hi")
    with pytest.raises(reasonix.ConnectError, match="running"):
        reasonix.connect("broker/m", base_url=f"127.0.0.1:{free_port()}", reconnect=60).stream("hi")
    busy = raw_server(answers(status(503)), answers(OPEN, frame("chunk", DONE)))
    assert busy.connect("broker/m", reconnect=60).complete("hi") == DONE.reply


def status(number, code=""):
    body = b'{"error": {"code": "%b"}}' % code.encode()
    head = b"HTTP/1.1 %d X\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    return head % (number, len(body)) + body


def test_a_proxys_502_does_not_end_the_rejoining(server, broker, raw_server):
    server.play("x" * 900)
    port = port_of(broker.url)
    proxy = raw_server(link(port, 500, "close"), answers(status(502)), link(port))
    assert proxy.connect("broker/m", api_key=TOKEN, reconnect=60).complete("hi").text == "x" * 900


def test_a_broker_that_holds_nothing_behaves_as_without_reconnect(raw_server):
    plain = raw_server(answers(OPEN, frame("chunk", reasonix.Text("a"))))
    assert Seen(plain.connect("broker/m", reconnect=60).stream("hi")).interrupted
    assert len(plain.connections) == 1
    unknown = answers(status(404, "unknown_stream"))
    plain = raw_server(answers(), unknown, answers(OPEN, frame("chunk", DONE)))
    assert plain.connect("broker/m", reconnect=60).complete("hi") == DONE.reply
    with pytest.raises(reasonix.ProtocolError):
        raw_server(answers(CHUNKED, chunk(b"<p>"))).connect("broker/m", reconnect=9).stream("hi")


@pytest.mark.parametrize(
    "limit, kind", [("total", reasonix.DeadlineError), ("stall", reasonix.StreamInterruptedError)]
)
def test_the_total_and_the_stall_span_connections(server, broker, over, limit, kind):
    server.play(["a", hang()])
    flaky = over(broker, (300, "close"), timeouts=reasonix.Timeouts(**{limit: 0.3}))
    error = Seen(lambda: flaky.stream("hi")).error
    assert type(error) is kind and limit in str(error)


def test_closing_lets_a_held_stream_rejoin_and_leaves_no_thread(server, start):
    go, broker = threading.Event(), start(limits=Limits(backlog=500))
    server.play(["a", pause(go), "b" * 2000])
    stream = pickle.loads(pickle.dumps(remote(broker, reconnect=60))).stream("hi")
    closing = threading.Thread(target=broker.close, args=(PATIENCE,))
    closing.start()
    eventually(lambda: requests.get(f"{broker.url}/healthz").status_code == 503)
    assert Seen(lambda: remote(broker).stream("hi")).error.status == 503
    go.set()
    assert Seen(stream).text == "a" + "b" * 2000
    closing.join()
    eventually(lambda: not our_threads())


def test_a_stop_that_arrives_while_the_broker_closes_leaves_no_thread(start, monkeypatch):
    broker = start()
    listener, statuses = broker._listener, []
    drop_connections = listener.drop_connections
    with requests.Session() as session:
        session.headers.update({"Authorization": f"Bearer {TOKEN}", "Reasonix-Stream": ID})
        assert session.get(f"{broker.url}/models").ok  # The stop will find this connection open.

        def stop_first():
            statuses.append(session.post(f"{broker.url}/stream/stop").status_code)
            drop_connections()

        monkeypatch.setattr(listener, "drop_connections", stop_first)
        broker.close()
    eventually(lambda: not our_threads())
    assert statuses == [503]


def test_closing_interrupts_a_followed_stream_and_ends_a_held_one(server, start):
    server.play(["a", hang()])
    broker = start(limits=Limits(shutdown_timeout=PATIENCE))
    ask(broker).close()
    stream = remote(broker, reconnect=60).stream("hi")
    broker.close()
    assert "shutting down" in str(Seen(stream).error)
    eventually(lambda: not our_threads())


def test_a_held_stream_beats_while_the_model_is_silent(server, broker):
    go, lines = threading.Event(), []
    server.play(["a", pause(go), "b"])
    with ask(broker, Heartbeat=0.01) as response:
        for line in response.iter_lines(None):
            lines.append(line)
            if lines.count(b": heartbeat") == 2:
                go.set()
    assert b'"content":"ab"' in b"".join(lines)
    # Heartbeats count in a client's position, so one that rejoins must get them too.
    assert list(ask(broker, "/stream/rejoin", Position=0).iter_lines(None)) == lines


@pytest.mark.parametrize("header", ["Heartbeat", "Reconnect"])
@pytest.mark.parametrize("seconds", ["soon", "nan"])
def test_a_time_that_is_no_number_is_refused_by_name(server, broker, header, seconds):
    response = ask(broker, **{header: seconds})
    assert (response.status_code, server.requests) == (400, [])
    assert response.json()["error"]["message"] == f"Reasonix-{header} must be a number of seconds"
