"""A vendor batch that is killed, or whose vendor fails, at each step."""

import contextlib
import os
import re
import sqlite3
import subprocess
import sys
import threading
import time

import pytest

import reasonix
from reasonix import Agent, run_many
from reasonix.batch.plan import BatchPlan
from reasonix.batch.vendors import api, gemini, jobs
from reasonix.testing import hang, refuse, reset

from ..observe import PATIENCE
from .conftest import prompt_of

VENDORS = ["openai", "anthropic", "gemini"]
every_vendor = pytest.mark.parametrize("vendor", VENDORS)
ROWS = [f"row {n}" for n in range(6)]
ANSWERS = [row.upper() for row in ROWS]


@pytest.fixture
def batch(service, tmp_path, monkeypatch):
    monkeypatch.setattr(gemini, "INLINE_ROWS", 0)

    def run(vendor="openai", journal="journal", **options):
        agent = Agent(service.connect(vendor))
        outcomes = run_many(agent, ROWS, journal=tmp_path / journal, vendor_batch=True, **options)
        return [outcome.error or outcome.result.text for outcome in outcomes]

    return run


def fail(service, step, fault, times=1):
    faults = [fault] * times
    service.on_step = lambda now: faults.pop() if now == step and faults else None


def assert_each_row_was_paid_once(service):
    service.end_jobs()
    assert sorted(map(prompt_of, service.requests)) == ROWS and service.files == []


# One interpreter forks a victim for each line that it reads. It first loads all that they need.
VICTIMS = """
import os, sys, reasonix, reasonix.batch.vendors.run, reasonix.transport.reader
from reasonix.batch.vendors import jobs
from reasonix.batch.vendors import gemini
gemini.INLINE_ROWS, jobs.COMMIT_ROWS = 0, 1
reasonix.dumps([reasonix.Request("row"), reasonix.Reply(reasonix.Message("assistant", "ROW"))])
for line in sys.stdin:
    vendor, url, journal = line.rstrip().split(" ", 2)
    if not os.fork():
        print(os.getpid(), flush=True)
        agent = reasonix.Agent(reasonix.connect(f"{vendor}/scripted", base_url=url, api_key="k"))
        list(reasonix.run_many(agent, %r, journal=journal, vendor_batch=True))
        os._exit(0)
    print(os.wait()[1], flush=True)
"""


@pytest.fixture(scope="module")
def victims():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", VICTIMS % ROWS], **pipes) as process:
        yield process


STEPS = [
    *(f"{when} {step}" for step in ("upload", "create") for when in ("before", "during", "after")),
    *("before poll", "after poll", "before results", "during results"),
    *("before delete", "after delete"),
]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and kill -9")
@pytest.mark.parametrize(
    "vendor, step",
    [
        (vendor, step)
        for vendor in VENDORS
        for step in STEPS
        if vendor != "anthropic" or not step.endswith(("upload", "delete"))
    ],
)
def test_killed_at_any_step_a_rerun_gives_each_row_once(
    batch, service, victims, tmp_path, vendor, step
):
    def kill(now):
        if now == step:
            service.on_step = lambda _: None
            os.kill(int(victims.stdout.readline()), 9)
            killed.set()
        return reset() if now == step else None

    killed, service.on_step = threading.Event(), kill
    print(vendor, service.url, tmp_path / "journal", file=victims.stdin, flush=True)
    assert killed.wait(6 * PATIENCE) and victims.stdout.readline() == "9\n"
    assert batch(vendor) == ANSWERS
    assert_each_row_was_paid_once(service)


@every_vendor
@pytest.mark.parametrize("fault", [reset(), refuse(500)], ids=["reset", "500"])
def test_a_creation_whose_answer_is_lost_is_found_and_never_repeated(batch, service, vendor, fault):
    fail(service, "after create", fault)
    assert batch(vendor) == ANSWERS and len(service.jobs) == 1


@every_vendor
def test_a_creation_in_doubt_raises_and_the_next_call_settles_it(batch, service, vendor):
    fail(service, "before create", refuse(503))
    with pytest.raises(reasonix.ReasonixError, match=r"cannot tell yet.*list of batches"):
        batch(vendor)
    assert service.jobs == [] and batch(vendor) == ANSWERS
    assert_each_row_was_paid_once(service)


def test_a_job_that_is_slow_to_be_listed_is_waited_for(batch, service, monkeypatch):
    def on_step(step):
        if step == "after create":
            hidden.append(service.jobs.pop())
            return reset()
        looks.append(step)
        if hidden and looks.count("before list") == 3:
            service.jobs.append(hidden.pop())
        return None

    hidden, looks, service.on_step = [], [], on_step
    monkeypatch.setattr(jobs, "LISTED_WITHIN", 3600)
    monkeypatch.setattr(jobs, "SEARCH_EVERY", 0)
    with pytest.raises(reasonix.ReasonixError, match="cannot tell yet"):
        batch()
    assert batch() == ANSWERS and len(service.jobs) == 1


@every_vendor
@pytest.mark.parametrize("status", [400, 401])
def test_a_refused_creation_is_raised_and_leaves_nothing_behind(batch, service, vendor, status):
    fail(service, "before create", refuse(status, "not today"))
    with pytest.raises(reasonix.APIError, match="not today"):
        batch(vendor)
    assert service.files == []
    fail(service, "before list", refuse(500), times=99)
    assert batch(vendor) == ANSWERS


def test_a_creation_is_repeated_after_a_429(batch, service):
    fail(service, "before create", refuse(429))
    assert batch("anthropic") == ANSWERS and len(service.jobs) == 1


@pytest.mark.parametrize("vendor", ["openai", "gemini"])
def test_an_upload_whose_answer_is_lost_is_deleted(batch, service, vendor):
    fail(service, "after upload", reset())
    with pytest.raises(reasonix.ConnectError):
        batch(vendor)
    assert (service.files, service.jobs) == ([], [])


@every_vendor
def test_without_the_list_it_stops_and_says_what_to_check(batch, service, tmp_path, vendor):
    service.on_step = {"before create": refuse(502), "before list": refuse(404)}.get
    for _ in range(2):
        with pytest.raises(reasonix.ReasonixError, match=r"Check its list.*6 rows") as raised:
            batch(vendor)
    with contextlib.closing(sqlite3.connect(tmp_path / "journal")) as db, db:
        db.execute(re.search('"(UPDATE.*)"', str(raised.value))[1])
    service.on_step = lambda step: None
    assert batch(vendor) == ANSWERS
    assert_each_row_was_paid_once(service)


def test_a_strangers_job_of_the_same_size_is_not_taken_for_ours(batch, service):
    cancel, service.hold = threading.Event(), True
    service.on_step = lambda step: cancel.set() if step == "after poll" else None
    with pytest.raises(reasonix.CancelledError):
        batch("anthropic", "theirs", cancel=cancel)

    def on_step(step):
        if step == "after poll":
            service.end_jobs()
        return refuse(500) if step == "before create" else None

    service.on_step = on_step
    assert all("never made" in str(error) for error in batch("anthropic"))
    service.hold, service.on_step = False, lambda step: None
    assert batch("anthropic") == ANSWERS and len(service.jobs) == 2


@every_vendor
def test_the_list_is_read_page_by_page_back_to_the_intent(batch, service, vendor, monkeypatch):
    service.on_step = {"after create": reset(), "before list": refuse(404)}.get
    with pytest.raises(reasonix.ReasonixError, match="cannot tell"):
        batch(vendor)
    service.end_jobs()
    (ours,) = service.jobs
    others = [type(ours)(f"x{n}", vendor, ours.rows[:1], {**ours.fields}, {}) for n in range(150)]
    for job in others:
        job.fields.update(metadata=None, input_file_id="theirs", displayName="theirs")
    service.jobs.extend(others)
    service.hold, service.on_step = True, lambda step: None
    with monkeypatch.context() as patch:
        patch.setattr(api, "MAX_PAGES", 1)
        with pytest.raises(reasonix.ReasonixError, match=r"cannot tell.*over 1 pages"):
            batch(vendor)
    assert batch(vendor) == ANSWERS and len(service.jobs) == 151


def test_an_old_job_without_results_leaves_no_doubt_but_a_new_one_does(batch, service):
    batch("anthropic", "last month")
    service.on_step = {"before create": refuse(500), "before results": refuse(404)}.get
    with pytest.raises(reasonix.ReasonixError, match="Check its list"):
        batch("anthropic")
    service.jobs[0].created = time.time() - 30 * 86400
    fail(service, "before results", refuse(404))
    assert batch("anthropic") == ANSWERS


@every_vendor
@pytest.mark.parametrize("step", ["before poll", "during results"])
def test_an_outage_while_waiting_or_collecting_passes(batch, service, vendor, step):
    fail(service, step, reset(), times=4)
    assert batch(vendor) == ANSWERS
    assert_each_row_was_paid_once(service)


def test_a_long_outage_raises_and_loses_nothing(batch, service):
    fail(service, "before poll", refuse(503), times=4 * jobs.MAX_FAILED_POLLS)
    with pytest.raises(reasonix.APIError, match="503"):
        batch()
    assert service.files and batch() == ANSWERS
    assert_each_row_was_paid_once(service)


def test_a_job_that_the_vendor_does_not_know_is_never_sent_again_unasked(batch, service):
    fail(service, "before poll", refuse(404))
    with pytest.raises(reasonix.ReasonixError, match=r"does not have the job batch_.*the key"):
        batch()
    assert batch() == ANSWERS and len(service.jobs) == 1


def test_an_upload_that_cannot_be_deleted_costs_no_row_and_is_deleted_later(batch, service, caplog):
    fail(service, "before delete", refuse(400), times=99)
    assert batch() == ANSWERS and service.files and "cannot delete" in caplog.text
    service.on_step = lambda step: None
    assert batch() == ANSWERS
    assert_each_row_was_paid_once(service)


def test_polling_backs_off(batch, service, monkeypatch):
    def sleep(self, seconds):
        waits.append(seconds)
        service.hold = len(waits) < 40

    waits, service.hold = [], True
    monkeypatch.setattr(BatchPlan, "sleep", sleep)
    assert batch() == ANSWERS
    assert waits == sorted(waits) and (waits[1], waits[-1]) == (0.0015, jobs.LONGEST_POLL)


def test_results_that_take_several_commits_are_all_kept(batch, service, monkeypatch):
    monkeypatch.setattr(jobs, "COMMIT_ROWS", 4)
    assert batch() == batch() == ANSWERS
    assert_each_row_was_paid_once(service)


def test_a_stop_while_an_upload_is_deleted_loses_nothing(batch, service):
    cancel = threading.Event()
    service.on_step = lambda step: (cancel.set() or hang()) if step == "before delete" else None
    with pytest.raises(reasonix.CancelledError):
        batch(cancel=cancel)
    service.on_step = lambda step: None
    assert batch() == ANSWERS
    assert_each_row_was_paid_once(service)


def test_a_stop_while_a_lost_job_is_looked_for_is_a_cancel(batch, service):
    def on_step(step):
        if step == "before list":
            cancel.set()
        return {"after create": reset(), "before list": hang()}.get(step)

    cancel, service.on_step = threading.Event(), on_step
    with pytest.raises(reasonix.CancelledError):
        batch(cancel=cancel)
    service.on_step = lambda step: None
    assert batch() == ANSWERS and len(service.jobs) == 1


def test_a_running_job_that_may_be_ours_is_waited_for_and_not_made_again(batch, service):
    """Anthropic's jobs have no label, so only its results tell whose a job is."""

    def on_step(step):
        steps.append(step)
        if steps.count("before list") == 4:
            service.end_jobs()
        return reset() if step == "after create" else None

    steps, service.hold, service.on_step = [], True, on_step
    assert batch("anthropic") == ANSWERS and len(service.jobs) == 1
    assert steps.count("before list") >= 4


def test_the_list_is_not_read_far_into_the_past(batch, service, monkeypatch):
    batch(journal="last month")
    (old,) = service.jobs
    old.created = time.time() - 30 * 86400
    service.jobs.extend([old] * 150)
    monkeypatch.setattr(api, "MIN_PAGES", 1)
    monkeypatch.setattr(api, "MAX_PAGES", 1)
    fail(service, "before create", refuse(503))
    with pytest.raises(reasonix.ReasonixError, match="cannot tell yet"):
        batch()
    assert batch() == ANSWERS
