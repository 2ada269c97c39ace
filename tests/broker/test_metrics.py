import contextlib
import shutil
import subprocess

import pytest
import requests

import reasonix
from reasonix.broker import Broker
from reasonix.testing import ScriptedProvider, cut, hang, refuse

from ..observe import Seen, eventually
from .conftest import TOKEN, add_token, remote


def scrape(broker, token=TOKEN):
    return requests.get(f"{broker.url}/metrics", headers={"Authorization": f"Bearer {token}"})


def metric(broker, name):
    lines = [line for line in scrape(broker).text.splitlines() if not line.startswith("#")]
    return float(dict(line.rsplit(" ", 1) for line in lines).get(f"reasonix_{name}", 0))


def test_it_counts_ends_streams_tokens_and_dollars(server, start):
    broker = start(server.connect(price=reasonix.Price(1, 2)))
    server.play("whole", "whole", ["a", cut()], ["a", hang()])
    remote(broker).complete("hi")
    remote(broker, model="other").complete("hi")
    assert metric(broker, 'tokens_total{model="m",kind="input"}') == 10
    assert metric(broker, 'cost_dollars_total{model="m"}') == 0.00002
    assert metric(broker, 'unpriced_requests_total{model="other"}') == 1
    assert metric(broker, 'first_chunk_seconds_bucket{model="m",le="+Inf"}') == 1
    assert Seen(remote(broker).stream("hi")).interrupted
    with contextlib.closing(remote(broker).stream("hi")):
        assert metric(broker, "open_streams") == 1
    for end in ("whole", "StreamInterruptedError", "client-left"):
        name = f'requests_total{{route="stream",model="m",end="{end}",status="200"}}'
        eventually(lambda name=name: metric(broker, name) == 1)
    assert metric(broker, "open_streams") == 0


@pytest.mark.parametrize("wrap", ["bare", "wrapper", "cached"])
def test_it_shows_which_members_rest(start, tmp_path, wrap):
    pool = reasonix.Pool([ScriptedProvider(refuse(503)), ScriptedProvider("well")])
    wrapped = {"wrapper": reasonix.Wrapper(pool), "cached": reasonix.Cached(pool, tmp_path / "c")}
    broker = start(wrapped.get(wrap, pool))
    remote(broker).complete("hi")
    name = 'member_resting{{model="m",member="scripted",index="{}"}}'
    assert [metric(broker, name.format(index)) for index in (0, 1)] == [1, 0]


def test_no_label_is_a_clients_text(broker):
    Seen(lambda: remote(broker, model="mine").stream("hi"))
    for path in ("/mine", "/v1/models/mine"):
        requests.request("MINE", broker.url + path, headers={"X-Api-Key": TOKEN})
    refused = 'requests_total{route="stream",model="",end="refused",status="404"}'
    eventually(lambda: metric(broker, refused) == 1)
    assert "mine" not in scrape(broker).text.lower()


def test_only_the_master_and_tokens_made_for_it_may_read(start, tmp_path):
    plain = add_token(tmp_path / "db", "plain")
    special = add_token(tmp_path / "db", "special", "--metrics")
    broker = start(store=tmp_path / "db")
    statuses = [scrape(broker, token).status_code for token in ("", plain, special, TOKEN)]
    assert statuses == [401, 403, 200, 200]


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_it():
    name, pool = 'a "b"\\\né', reasonix.Pool([ScriptedProvider("a"), ScriptedProvider("b")])
    with Broker({name: pool, "m": pool}, token=TOKEN) as broker:
        remote(broker).complete("hi")
        text = scrape(broker).content
    assert subprocess.run(["promtool", "check", "metrics"], input=text).returncode == 0
