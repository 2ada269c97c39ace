import json
import os
import pickle

import pytest

import reasonix
from reasonix.testing import cut, refuse
from reasonix.transport import trace

from ..observe import Seen, is_private

KEY = "sk-very-secret-0123"


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_attempt_is_traced_from_its_request_to_its_end(server, tmp_path):
    path = tmp_path / "trace"
    server.play(refuse(503, f"bad {KEY}"), ["hal", cut()])
    model = reasonix.connect(
        "openai/m",
        base_url=f"{server.url}?sig=query-secret",
        api_key=KEY,
        trace=path,
        retry=reasonix.Retry(delay=0),
    )
    assert Seen(pickle.loads(pickle.dumps(model)).stream(f"My key is {KEY}.\n")).interrupted
    lines = records(path)
    assert [line["type"] for line in lines] == ["request", "head", "event", "end"] * 2
    assert len({line["attempt"] for line in lines}) == 2
    assert lines[0]["version"] == 1  # Users' scripts read these names.
    assert [list(line)[3:] for line in lines[:4]] == [
        ["version", "time", "provider", "method", "url", "body"],
        ["status", "request_id"],
        ["name", "data"],
        ["outcome", "message"],
    ]
    assert lines[0]["body"]["messages"][0]["content"] == "My key is [redacted].\n"
    assert (lines[0]["url"], lines[1]["status"]) == (f"{server.url}/chat/completions", 503)
    assert lines[6]["data"]["choices"][0]["delta"]["content"] == "hal"
    assert [line["outcome"] for line in lines[3::4]] == ["APIError", "StreamInterruptedError"]
    assert "secret" not in path.read_text()


def test_only_the_owner_can_read_it_and_nothing_is_overwritten(server, tmp_path, monkeypatch):
    path = tmp_path / "trace"
    path.write_text("{}\n")
    path.chmod(0o644)
    monkeypatch.setenv("REASONIX_TRACE", str(path))
    server.play("hi")
    reasonix.connect("openai/m", base_url=server.url).complete("hi")
    assert is_private(path)
    assert (records(path)[0], records(path)[-1]["outcome"]) == ({}, "whole")


@pytest.mark.parametrize("where", ["no/such/folder", ".", 3, "/dev/full"])
def test_a_trace_that_cannot_be_written_stops_the_call_before_it_is_sent(server, where):
    if where == "/dev/full" and not os.path.exists(where):
        pytest.skip("this system has no full device")
    with pytest.raises(reasonix.ConfigError, match="trace"):
        server.connect(trace=where).complete("hi")
    assert not server.requests


def test_a_trace_that_fails_later_costs_no_answer(server, tmp_path, monkeypatch, caplog):
    class FullDisk:
        def __getattr__(self, name):
            return getattr(os, name)

        def write(self, descriptor, data):
            raise OSError(28, "No space left on device")

    def reply(request):
        monkeypatch.setattr(trace, "os", FullDisk())
        return "paid for"

    server.play(reply)
    assert server.connect(trace=tmp_path / "t").complete("hi").text == "paid for"
    assert "No space left" in caplog.text


def test_a_trace_is_a_path_and_no_switch(server):
    with pytest.raises(reasonix.ConfigError, match="a path, not bool"):
        server.connect(trace=True)
