"""Windows' way to notice a stop, in short waits, works on any system."""

import pytest

import reasonix
from reasonix.testing import hang

from ..observe import PATIENCE, Seen, set_after


@pytest.fixture(autouse=True)
def polling(monkeypatch):
    monkeypatch.setattr("reasonix.transport.connection.MUST_POLL", True)
    monkeypatch.setattr("reasonix.transport.attempt.SHORT_SLEEP", 0.005)


def test_a_large_request_arrives_whole_and_its_connection_is_used_again(server):
    server.play("hello")
    with server.connect() as model:
        assert [model.complete("x" * 10**6).text for _ in range(2)] == ["hello"] * 2
    assert server.requests[1].json["messages"][0]["content"] == "x" * 10**6
    assert server.connections == 1


def test_a_cancel_ends_the_wait_for_the_head(server):
    server.play(hang())
    with pytest.raises(reasonix.CancelledError):
        server.connect().stream("hi", cancel=set_after(server.asked))
    assert server.disconnected.wait(PATIENCE)


def test_the_short_waits_add_up_to_the_idle_timeout(server):
    server.play(hang())
    model = server.connect(timeouts=reasonix.Timeouts(idle=0.05), retry=reasonix.Retry(1))
    error = Seen(lambda: model.stream("hi")).error
    assert isinstance(error, reasonix.ConnectError) and "timed out" in str(error)
