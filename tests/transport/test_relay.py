"""A consumer that reads the socket itself."""

import threading

import reasonix
from reasonix.testing import cut, hang, raw, refuse
from reasonix.transport.terms import with_terms

from ..observe import PATIENCE, Seen, eventually, our_threads, set_after
from ..sockets import delta


class Relay(list):
    def hold(self):
        self.append("hold")

    def flush(self):
        self.append("flush")


def relayed(cancel=None):
    relay = Relay()
    return relay, with_terms(cancel or threading.Event(), relay=relay)


def test_a_burst_is_announced_and_no_thread_reads(server):
    server.play(refuse(503), [raw(delta(content="a") + delta(content="b")), hang()])
    eventually(lambda: "reasonix-reader" not in our_threads())
    relay, cancel = relayed()
    stream = server.connect().stream("hi", cancel=cancel)
    relay += [next(stream).text, next(stream).text]
    assert "reasonix-reader" not in our_threads()
    cancel.set()
    assert isinstance(Seen(stream).error, reasonix.CancelledError)
    assert relay == ["hold", "a", "b", "flush"] and server.disconnected.wait(PATIENCE)


def test_a_cancel_frees_it_before_the_head(server):
    server.play(hang())
    cancel = relayed(set_after(server.asked))[1]
    error = Seen(lambda: server.connect().stream("hi", cancel=cancel)).error
    assert isinstance(error, reasonix.CancelledError) and server.disconnected.wait(PATIENCE)


def test_closing_it_closes_the_socket(server):
    server.play(["half", hang()])
    server.connect().stream("hi", cancel=relayed()[1]).close()
    assert server.disconnected.wait(PATIENCE)


def test_a_cut_is_a_cut_and_a_whole_answer_keeps_its_connection(server):
    server.play(["half", cut()], "whole")
    model = server.connect()
    assert Seen(model.stream("hi", cancel=relayed()[1])).interrupted
    assert [model.complete("hi", cancel=relayed()[1]).text for _ in range(2)] == ["whole"] * 2
    assert server.connections == 1
