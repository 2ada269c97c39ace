import threading
import types

import pytest

import reasonix
from reasonix import context as module
from reasonix.context import NO_RETRIES, CallContext
from reasonix.ledger import Ledger
from reasonix.testing import refuse

from .observe import PATIENCE, eventually, our_threads


class Counted(threading.Event):
    looks = 0

    def is_set(self):
        self.looks += threading.current_thread().name == "sleeper"
        return super().is_set()


def sleeping_on(event):
    thread = threading.Thread(target=event.wait, name="sleeper", daemon=True)
    thread.start()
    eventually(lambda: event._sleepers)
    return thread


@pytest.mark.parametrize("level", range(3))
def test_any_link_wakes_a_sleeper_who_has_not_polled_meanwhile(level):
    top = Counted()
    middle = CallContext(top)
    chain = top, middle, middle.child().child()
    thread = sleeping_on(chain[-1])
    assert not chain[-1].wait(0.05)
    chain[level].set()
    thread.join(PATIENCE)
    assert not thread.is_alive() and top.looks <= 3
    assert [event.is_set() for event in chain] == [index >= level for index in range(3)]
    chain[level].clear()
    assert not chain[-1].is_set()
    eventually(lambda: "reasonix-watcher" not in our_threads())


def test_a_parents_deadline_ends_the_wait():
    assert CallContext(CallContext(threading.Event(), 0.01)).wait()


def test_a_stopped_clock_neither_runs_out_nor_revives(monkeypatch):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(module, "time", clock)
    timed, over = CallContext(threading.Event(), 5), CallContext(threading.Event(), 0)
    with timed.child().clock_stopped(), over.clock_stopped():
        clock.now += 100
        assert not timed.is_set() and over.is_set()
    clock.now += 4.9
    assert not timed.is_set()
    clock.now += 0.2
    assert timed.is_set()


def test_without_a_watcher_the_sleeper_looks_for_itself(monkeypatch):
    def no_thread():
        raise RuntimeError("can't start new thread")

    eventually(lambda: "reasonix-watcher" not in our_threads())  # It would meet the patch too.
    monkeypatch.setattr(module, "watcher", no_thread)
    top = threading.Event()
    thread = sleeping_on(CallContext(top))
    top.set()
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_a_parent_that_breaks_raises_in_the_sleeper_and_spares_the_watcher():
    class Breaks(threading.Event):
        broken = False

        def is_set(self):
            if self.broken:
                raise EOFError
            self.broken = True
            return False

    with pytest.raises(EOFError):
        CallContext(Breaks()).wait(PATIENCE)
    eventually(lambda: "reasonix-watcher" not in our_threads())


def test_a_deadline_that_is_moved_reaches_a_sleeper():
    context = CallContext()
    thread = sleeping_on(context.child())
    context.move_deadline(0)
    thread.join(PATIENCE)
    assert not thread.is_alive() and context.is_set()


def test_a_child_has_its_parents_ledger_and_policy_unless_it_is_given_others():
    ledger = Ledger()
    context = CallContext.of(threading.Event()).child(ledger=ledger, retry_policy=NO_RETRIES)
    inherits, bare = context.child(timeout=9), context.child(ledger=None, retry_policy=None)
    assert (inherits.ledger, inherits.retry_policy) == (ledger, NO_RETRIES)
    assert (bare.ledger, bare.retry_policy) == (None, None)
    assert CallContext.of(context) is context and isinstance(context, threading.Event)
    assert repr(context) == "<cancel event: unset>"


def test_a_policy_can_forbid_retries(server):
    server.play(refuse(503), "too late")
    with pytest.raises(reasonix.APIError):
        server.connect().complete("hi", cancel=CallContext().child(retry_policy=NO_RETRIES))
    assert len(server.requests) == 1
