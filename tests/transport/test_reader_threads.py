"""A reader stays for its caller's next request, and for nobody else's."""

import concurrent.futures
import contextvars
import os
import queue
import threading
import weakref

import pytest

from reasonix.transport import exchange
from reasonix.transport.exchange import start_reader

from ..observe import PATIENCE, collect_garbage, eventually
from .test_process import run

variable = contextvars.ContextVar("variable", default=None)


@pytest.fixture
def offers(monkeypatch):
    """This thread's offers, from readers that stay until the test is over."""
    made = []
    monkeypatch.setattr(exchange._caller, "offers", made, raising=False)
    monkeypatch.setattr(exchange, "READER_IDLE_SECONDS", PATIENCE)
    yield made
    for offer in made:
        offer._taken.put(None)


def on_a_reader(look=threading.current_thread):
    seen = queue.SimpleQueue()
    start_reader(lambda: seen.put(look()), "look")
    return seen.get(timeout=PATIENCE)


def test_the_next_request_gets_the_same_thread(offers):
    first = on_a_reader()
    eventually(lambda: offers)
    assert on_a_reader() is first and eventually(lambda: offers)


def test_a_reader_that_is_busy_holds_up_nobody(offers):
    release = threading.Event()
    start_reader(release.wait, "wait")
    assert on_a_reader(release.is_set) is False
    release.set()
    eventually(lambda: len(offers) == 2)


def test_another_caller_gets_another_thread(offers):
    def other_caller():
        return on_a_reader(), exchange._caller.offers

    first = on_a_reader()
    eventually(lambda: offers)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        second, theirs = pool.submit(other_caller).result()
    assert second is not first
    offers += eventually(lambda: theirs)


def test_each_request_has_its_own_context_and_is_then_let_go(offers):
    def first_request():
        variable.set(threading.Event())
        assert on_a_reader(variable.get) is variable.get()
        return weakref.ref(variable.get())

    held = contextvars.copy_context().run(first_request)
    eventually(lambda: offers)
    collect_garbage()
    assert held() is None
    assert on_a_reader(variable.get) is None and eventually(lambda: offers)


def test_no_work_is_lost_to_a_reader_that_is_just_leaving(monkeypatch):
    monkeypatch.setattr(exchange, "READER_IDLE_SECONDS", 0)
    threads = {on_a_reader() for _ in range(300)}
    eventually(lambda: not any(thread.is_alive() for thread in threads))


FORK = """
import time, warnings
from reasonix.transport import exchange
warnings.simplefilter("ignore", DeprecationWarning)
exchange.READER_IDLE_SECONDS = 999
model.complete("hi")
while not exchange._caller.offers:
    time.sleep(0.005)
if child := os.fork():
    os.waitpid(child, 0)
ask()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_its_parents_reader(server):
    server.play("hi")
    assert run(FORK, server) == ["hi", "hi"]
