"""Features that meet, each under a cancel, a fork and gevent. `combinations` has the scenes."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import reasonix
from reasonix import Agent, Pool, Retry
from reasonix.broker import Broker
from reasonix.testing import cut, hang, pause

from ..observe import PATIENCE, Seen
from ..sockets import free_port, pipe, port_of
from .combinations import SCENES, TOKEN
from .models import DOLLAR, asked, model

each_scene = pytest.mark.parametrize("name", SCENES)


def in_new_process(code):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code]
    root = Path(__file__).parents[2]
    return subprocess.check_output(command, cwd=root, text=True, timeout=6 * PATIENCE)


@each_scene
def test_it_ends_whole_or_at_its_cancel(name):
    with SCENES[name]() as scene:
        scene.ends_whole()
        scene.is_cancelled()
        scene.ends_whole()


@each_scene
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_in_mid_answer_has_its_own_and_spoils_nothing(name):
    code = f"from {__package__}.combinations import forked\nforked({name!r})"
    assert in_new_process(code) == "child\nparent\n"


@each_scene
def test_under_gevent(name):
    pytest.importorskip("gevent")
    code = "from gevent import monkey; monkey.patch_all()\n"
    code += f"from {__package__}.combinations import at_once\nat_once({name!r})"
    assert in_new_process(code) == "done\n"


def rejoining(url):
    return reasonix.connect("broker/fast", base_url=url, api_key=TOKEN, reconnect=PATIENCE * 3)


def test_a_cancel_during_a_brokers_hedge_closes_both_members_sockets(serve):
    first, second = serve(hang()), serve(hang())
    pool = Pool([first.connect(), second.connect()], hedge=0)
    with Broker({"fast": pool}, token=TOKEN) as broker, rejoining(broker.url) as remote:
        cancel = threading.Event()
        first.play(lambda request: (second.asked.wait(PATIENCE) and cancel.set()) or hang())
        with pytest.raises(reasonix.CancelledError):
            remote.stream("hi", cancel=cancel)
        assert first.disconnected.wait(PATIENCE) and second.disconnected.wait(PATIENCE)


def test_a_link_that_drops_before_a_brokers_pool_has_chosen_costs_nothing(serve, raw_server):
    def dropped(sock):
        pipe(sock, port, cut=lambda data: first.asked.wait(PATIENCE))

    def rejoined(sock):
        back.set()
        pipe(sock, port)

    back = threading.Event()
    first, second = serve([pause(back), cut()]), serve("whole")
    with Broker({"fast": Pool([first.connect(), second.connect()])}, token=TOKEN) as broker:
        port = port_of(broker.url)
        with rejoining(raw_server(dropped, rejoined).url) as remote:
            assert remote.complete("hi").text == "whole" and asked(first, second) == [1, 1]


def test_a_prefill_goes_on_through_a_brokers_pool_under_a_cap(serve):
    first, second = serve(["The", cut()], [" sky", cut()]), serve(" is blue.")
    pool = Pool(server.connect("llamacpp", price=DOLLAR) for server in (first, second))
    with Broker({"fast": pool}, token=TOKEN) as broker, rejoining(broker.url) as remote:
        seen = Seen(Agent(remote, prefill=True, replay=Retry(delay=0)).stream("hi", max_cost=99))
    assert (seen.error, seen.text, seen.of(reasonix.Restart)) == (None, "The sky is blue.", [])
    usage = seen.chunks[-1].result.usage
    assert asked(first, second) == [2, 1] and usage.cost == usage.input_tokens + usage.output_tokens


def test_a_pool_moves_on_from_a_broker_that_is_down_though_it_would_rejoin():
    with rejoining(f"http://127.0.0.1:{free_port()}/v1") as down:
        pool = Pool([down, model("b", "b")])
        assert Agent(pool).run("hi", timeout=PATIENCE).text == "b"
