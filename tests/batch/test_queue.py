"""A vendor batch that is over the account's limit of queued tokens."""

import contextlib
import csv
import threading

import pytest

import reasonix
from reasonix import Agent, Price, Retry, cli, run_many
from reasonix.testing import ScriptedBatchService, refuse

from .conftest import prompt_of, shout

every_vendor = pytest.mark.parametrize("vendor", ["openai", "anthropic", "gemini"])
ROWS = [f"{n:02} {'word ' * 80}" for n in range(20)]  # Some 120 tokens each.
AZURE = "The number of enqueued tokens has surpassed the configured limit of 1K for the deployment"


@pytest.fixture
def limited(service):
    with ScriptedBatchService(shout, queue_limit=1000) as running:
        yield running


@pytest.fixture
def batch(tmp_path):
    def run(server, vendor="openai", rows=ROWS, journal="journal", **options):
        price = Price(0, 400_000)  # A scripted reply costs $1 at the discount.
        agent = Agent(server.connect(vendor, retry=Retry(attempts=1), price=price), max_tokens=1)
        outcomes = run_many(agent, rows, journal=tmp_path / journal, vendor_batch=True, **options)
        return [outcome.error or outcome.result.text for outcome in outcomes]

    return run


def assert_each_row_was_paid_once(server):
    assert sorted(map(prompt_of, server.requests)) == ROWS and server.files == []


@every_vendor
def test_it_is_split_and_sent_as_the_queue_drains(batch, limited, vendor):
    assert batch(limited, vendor) == [row.upper() for row in ROWS]
    assert_each_row_was_paid_once(limited)
    assert 3 <= sum(job.state == "completed" for job in limited.jobs) <= 6


@every_vendor
@pytest.mark.parametrize("step", ["after create", "after poll"])
def test_it_goes_on_after_being_stopped_again_and_again(batch, limited, vendor, step):
    for _ in range(30):
        cancel = threading.Event()
        limited.on_step = lambda now, cancel=cancel: cancel.set() if now == step else None
        with contextlib.suppress(reasonix.CancelledError):
            batch(limited, vendor, cancel=cancel)
    limited.on_step = lambda now: None
    assert batch(limited, vendor) == [row.upper() for row in ROWS]
    assert_each_row_was_paid_once(limited)


@every_vendor
def test_cron_gets_through_it_without_waiting(limited, vendor, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KEY", "k")
    monkeypatch.setattr("random.uniform", lambda low, high: 0)  # A full queue's 429 is retried.
    (tmp_path / "in.csv").write_text("\n".join(["text", *ROWS, ""]))
    words = ["batch", str(tmp_path / "in.csv"), "-o", str(tmp_path / "out.csv"), "--key-env", "KEY"]
    words += ["--prompt", "{text}", "-m", f"{vendor}/m", "--base-url", limited.url]
    limited.hold, exits = True, []
    while 0 not in exits and len(exits) < 10:
        exits.append(cli.main([*words, "--vendor-batch", "--no-wait"]))
        limited.end_jobs()
    assert set(exits[:-1]) == {75} and exits[-1] == 0
    assert "more wait for room" in capsys.readouterr().err and len(limited.requests) == len(ROWS)
    with open(tmp_path / "out.csv", encoding="utf-8-sig") as output:
        assert [row["answer"][:2] for row in csv.DictReader(output)] == [row[:2] for row in ROWS]


def test_a_job_that_met_the_limit_halfway_keeps_its_answers(batch, service):
    def fail_halfway(step):
        if step == "before poll":
            service.jobs[0].refusal = "Limit: 1,000 enqueued tokens."
            service.end_jobs("failed", answered=1)

    service.hold, service.on_step = True, fail_halfway
    first, second = batch(service, rows=["a", "b"])
    assert first == "A" and type(second) is reasonix.RateLimitError and "queue" in str(second)


def test_azures_refusal_of_the_creation_is_read_for_its_limit(batch, service):
    faults = [refuse(400, AZURE)]
    service.on_step = lambda step: faults.pop() if step == "before create" and faults else None
    assert batch(service, "azure") == [row.upper() for row in ROWS]
    assert [len(job.rows) for job in service.jobs] == [8, 8, 4]


@pytest.mark.parametrize("vendor", ["openai", "anthropic"])
def test_a_row_that_alone_is_over_it_holds_up_no_other_and_is_not_called_too_long(
    batch, limited, vendor
):
    huge, *others = batch(limited, vendor, ["word " * 1000, *ROWS])
    assert type(huge) is reasonix.RateLimitError and "queue" in str(huge)
    assert "history" not in str(huge) and others == [row.upper() for row in ROWS]


def test_a_queue_that_others_keep_full_fails_the_rows_for_now_and_is_not_remembered(batch, limited):
    cancel, limited.hold = threading.Event(), True
    limited.on_step = lambda step: cancel.set() if step == "after create" else None
    with pytest.raises(reasonix.CancelledError):
        batch(limited, rows=["word " * 750], journal="theirs", cancel=cancel)
    limited.on_step = lambda step: None
    assert all("other jobs have ended" in str(error) for error in batch(limited, rows=ROWS[:6]))
    limited.end_jobs()
    limited.hold = False
    assert batch(limited, rows=ROWS[:6]) == [row.upper() for row in ROWS[:6]]
    assert len(limited.jobs[-1].rows) == 6


def test_jobs_grow_again_once_the_queue_is_free(batch, service):
    faults = [refuse(429)] * 6
    service.on_step = lambda step: faults.pop() if step == "before create" and faults else None
    assert batch(service, "anthropic") == [row.upper() for row in ROWS]
    assert [len(job.rows) for job in service.jobs] == [1, 19]


@pytest.mark.parametrize(
    "vendor, said", [("gemini", "You exceeded your current quota"), ("openai", "out of credit")]
)
def test_a_spent_quota_still_ends_the_batch(batch, service, vendor, said):
    service.on_step = {"before create": refuse(429, said)}.get
    with pytest.raises(reasonix.RateLimitError) as raised:
        batch(service, vendor)
    assert raised.value.code == "insufficient_quota" and raised.value.usage == reasonix.Usage()
    service.on_step = lambda step: None
    assert batch(service, vendor) and len(service.jobs) == 1


def test_no_further_part_is_sent_once_the_cap_is_reached(batch, limited):
    with pytest.raises(reasonix.CostLimitError, match="were not submitted") as raised:
        batch(limited, max_cost=5)  # The estimate is $4, since max_tokens says one token a row.
    assert 5 <= raised.value.usage.cost == len(limited.requests) < len(ROWS)


def test_a_full_queue_that_names_no_limit_is_tried_with_fewer_rows(batch, service):
    faults = [refuse(400, "Too much is enqueued.")]
    service.on_step = lambda step: faults.pop() if step == "before create" and faults else None
    assert batch(service) == [row.upper() for row in ROWS]
    assert len(service.jobs[0].rows) < len(ROWS)
    assert_each_row_was_paid_once(service)
