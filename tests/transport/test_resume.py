import threading

import pytest

import reasonix
from reasonix.transport import resume as resuming
from reasonix.transport.resume import StopRequest, doubling_pause, resume

from ..observe import PATIENCE, eventually, our_threads

CUT = reasonix.StreamInterruptedError("cut", reason="eof", usage=reasonix.Usage(3))


def connection(*steps):
    for step in steps:
        if isinstance(step, Exception):
            raise step
        yield step


def read(*connections, pause=lambda error, fruitless: 0, cancel=None):
    items, later = [], (connection(*steps) for steps in connections[1:])
    items += resume(
        "server",
        connection(*connections[0]),
        reconnect=lambda: next(later),
        position=lambda: len(items),
        pause=pause,
        cancel=cancel or threading.Event(),
    )
    return items


def test_only_reconnections_that_bring_nothing_count_as_fruitless():
    counts = []
    connections = [CUT], [reasonix.ConnectError()], [CUT], ["a", CUT], [CUT], ["b"]
    assert read(*connections, pause=lambda error, n: counts.append(n) or 0) == ["a", "b"]
    assert counts == [0, 1, 2, 0, 1]


def test_giving_up_raises_the_drop_and_another_error_is_no_drop():
    with pytest.raises(reasonix.StreamInterruptedError):
        read([CUT], ["never"], pause=lambda error, fruitless: None)
    with pytest.raises(reasonix.ProtocolError):
        read([reasonix.ProtocolError()], ["never"])


def test_a_cancel_ends_the_pause_and_keeps_the_usage():
    cancel = threading.Event()
    with pytest.raises(reasonix.CancelledError) as caught:
        read([CUT], ["never"], pause=lambda *drop: cancel.set() or 999, cancel=cancel)
    assert caught.value.usage == CUT.usage


def test_pauses_double_up_to_a_second():
    assert [doubling_pause(n) for n in (0, 1, 2, 3, 7, 10**6)] == [0, 0.02, 0.04, 0.08, 1, 1]


def stop_that_meets(*outcomes):
    tries = []

    def send(cancel):
        tries.append(threading.current_thread().name)
        if error := outcomes[min(len(tries), len(outcomes)) - 1]:
            raise error

    return StopRequest("server", send, PATIENCE), tries


@pytest.mark.parametrize(
    "outcomes",
    [
        [reasonix.ConnectError(), reasonix.APIError(status=503), None],
        [reasonix.APIError(status=404)],
    ],
)
def test_a_stop_is_repeated_only_after_a_failure_that_may_pass(outcomes):
    stop, tries = stop_that_meets(*outcomes)
    stop.send_soon()
    stop.send_soon()
    eventually(lambda: "reasonix-stop" not in our_threads())
    assert tries == ["reasonix-stop"] * len(outcomes)


def test_a_condition_that_raises_sends_the_stop_and_a_dismissed_one_is_never_sent():
    (stop, tries), (dismissed, never) = stop_that_meets(None), stop_that_meets(None)
    dismissed.dismiss()
    for each in stop, dismissed:
        each.send_when(lambda: 1 / 0)
    eventually(lambda: tries and not {"reasonix-stop", "reasonix-watcher"} & set(our_threads()))
    assert (len(tries), never) == (1, [])


def test_a_stop_for_which_no_thread_starts_is_sent_at_exit(monkeypatch):
    def start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", start)
    stop, tries = stop_that_meets(None)
    stop.send_soon()
    assert tries == []
    resuming._send_pending()
    assert tries == [threading.current_thread().name]


def test_an_exit_sends_a_stop_whose_thread_is_still_starting(monkeypatch):
    stop, tries = stop_that_meets(None)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: resuming._send_pending())
    stop.send_soon()
    assert tries == [threading.current_thread().name]


def test_an_exit_waits_for_a_stop_that_is_on_its_way_and_does_not_repeat_it():
    sending, exiting, sent = threading.Event(), threading.Event(), []

    def send(cancel):
        sending.set()
        exiting.wait(PATIENCE)
        sent.append(threading.current_thread().name)

    StopRequest("server", send, PATIENCE).send_soon()
    assert sending.wait(PATIENCE)
    exiting.set()
    resuming._send_pending()
    assert sent == ["reasonix-stop"]
