import sys

import celery
import pytest

import reasonix
from reasonix.testing import cut, hang, refuse
from reasonix.web import Runs

from ..observe import PATIENCE, Seen
from ..sockets import running


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_results_and_errors_reach_the_caller(server, redis_url, tmp_path, monkeypatch, serializer):
    settings = {"result_serializer": serializer, "accept_content": ["json", "pickle"]}
    (tmp_path / "worker.py").write_text(f"from celery_task import app\napp.conf.update({settings})")
    monkeypatch.setenv("REDIS_URL", redis_url)
    monkeypatch.setenv("C_FORCE_ROOT", "1")
    caller = celery.Celery(broker=redis_url, backend=redis_url, set_as_current=False)
    caller.conf.update(settings)

    def classify():
        task = caller.send_task("celery_task.classify", ["Great!"])
        try:
            return task.get(timeout=PATIENCE * 3)
        finally:
            task.backend = None  # Else its finalizer talks to Redis, which will be gone.

    worker = ["-A", "worker", "worker", "--pool", "prefork", "-c", 2, "--without-mingle"]
    with running(sys.executable, "-m", "celery", *worker):
        server.play(
            cut(), *[refuse(429, headers={"Retry-After": "0.01"})] * 4, '{"value": "happy"}'
        )
        assert classify() == "happy"
        server.play(refuse(400, "prompt is too long", {"x-request-id": "req_1"}))
        with pytest.raises(
            reasonix.ContextOverflowError, match=r"^openai/gpt-6-luna found the"
        ) as caught:
            classify()
    if serializer == "pickle":
        error = caught.value
        assert (error.status, error.request_id, error.messages[0].text) == (400, "req_1", "Great!")


def test_a_task_delivered_twice_is_one_run_that_the_web_follows_and_stops(
    server, redis_url, monkeypatch
):
    monkeypatch.setenv("REDIS_URL", redis_url)
    monkeypatch.setenv("C_FORCE_ROOT", "1")
    caller = celery.Celery(broker=redis_url, set_as_current=False)
    server.play(["So far", hang()], "The next.")
    worker = ["-A", "celery_task", "worker", "--pool", "prefork", "-c", 2, "--without-mingle"]
    with Runs(redis_url, linger=None) as runs, running(sys.executable, "-m", "celery", *worker):
        twice, later = runs.new_id(owner=7), runs.new_id()
        chunks = runs.follow(twice, owner=7)
        for _ in range(2):
            caller.send_task("celery_task.answer", [twice, "hi"])
        assert next(chunks) == reasonix.Text("So far")
        runs.stop(twice, owner=7)
        assert server.disconnected.wait(PATIENCE)
        assert isinstance(Seen(chunks).error, reasonix.CancelledError)
        caller.send_task("celery_task.answer", [later, "hi"])
        assert Seen(runs.follow(later)).text == "The next."
    assert len(server.requests) == 2
