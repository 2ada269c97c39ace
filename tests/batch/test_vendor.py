"""What a vendor batch gives, costs and refuses."""

import errno
import threading
from decimal import Decimal

import attrs
import pytest

import reasonix
from reasonix import Agent, Price, Request, Usage, run_many
from reasonix.batch.vendors import gemini
from reasonix.batch.vendors.anthropic import AnthropicBatchAPI
from reasonix.testing import ScriptedProvider, cut, finish, refuse, think

from ..observe import Seen
from .conftest import prompt_of, shout

VENDORS = ["openai", "openai-responses", "anthropic", "gemini"]
every_vendor = pytest.mark.parametrize("vendor", VENDORS)
PRICE = Price(100_000, 200_000)  # A scripted reply costs $2, and $1 at the discount.


@attrs.define
class Count:
    n: int


@pytest.fixture
def batch(service, tmp_path):
    def run(items, vendor="openai", agent=None, **options):
        made = Agent(service.connect(vendor, price=PRICE), **agent or {})
        options = {"journal": tmp_path / "journal", "vendor_batch": True, **options}
        return list(run_many(made, items, **options))

    return run


def texts(outcomes):
    return [outcome.result and outcome.result.text for outcome in outcomes]


def paid(service):
    return sorted(map(prompt_of, service.requests))


@pytest.mark.parametrize("vendor", [*VENDORS, "azure", "groq", "together"])
def test_rows_come_back_in_order_at_half_price_and_once(batch, service, vendor):
    service.play(lambda request: [think("hm"), shout(request)])
    first = batch(["a", "b", "a"], vendor, {"system": "Be loud."})
    assert texts(first) == ["A", "B", "A"] and not any(o.resumed for o in first)
    result = first[1].result
    assert (result.usage, result.usage.cost, result.finish_reason) == (Usage(10, 5), 1, "stop")
    assert [(m.text, m.reasoning) for m in result.messages] == [("b", ""), ("B", "hm")]
    assert list(result.usage_by_model) == [f"{vendor}/scripted"]
    assert all(b"Be loud." in request.body for request in service.requests)
    again = batch(["a", "b", "a"], vendor, {"system": "Be loud."})
    assert [o.result for o in again] == [o.result for o in first] and all(o.resumed for o in again)
    assert (len(service.jobs), service.files) == (1, [])


def test_a_large_job_at_gemini_is_a_file(batch, service):
    rows = [f"r{n}" for n in range(gemini.INLINE_ROWS + 1)]
    assert texts(batch(rows, "gemini")) == [row.upper() for row in rows]
    assert service.jobs[0].fields["file"] and service.files == []


def test_a_row_finished_either_way_is_not_paid_for_the_other_way(batch, service):
    batch(["a"], vendor_batch=False)
    assert [o.resumed for o in batch(["a", "b"])] == [True, False]
    assert [o.resumed for o in batch(["a", "b", "c"], vendor_batch=False)] == [True, True, False]
    assert paid(service) == ["a", "b", "c"]


def test_jobs_are_split_by_rows_and_by_bytes(batch, service, monkeypatch):
    monkeypatch.setattr(AnthropicBatchAPI, "max_rows", 3)
    monkeypatch.setattr(AnthropicBatchAPI, "max_bytes", 3000)
    rows = ["a", "b", "c", "d", "e" * 1500, "f" * 1500, "g" * 3000]
    outcomes = batch(rows, "anthropic")
    assert [len(job.rows) for job in service.jobs] == [3, 2, 1]
    assert texts(outcomes)[:-1] == [row.upper() for row in rows[:-1]]
    assert "over a job's limit" in str(outcomes[-1].error)


def test_rows_for_another_endpoint_get_a_job_of_their_own(batch, service, monkeypatch):
    provider, other = service.connect(), service.connect("openai-responses")
    own = provider.prepare
    monkeypatch.setattr(provider, "prepare", lambda r: other.prepare(r) if r.search else own(r))
    monkeypatch.setattr(service, "connect", lambda *_, **__: provider)
    assert texts(batch(["a", Request("b", search=True), "c"])) == ["A", "B", "C"]
    assert [job.fields["endpoint"] for job in service.jobs] == [
        "/v1/chat/completions",
        "/v1/responses",
    ]


@every_vendor
def test_failed_rows_are_errors_and_go_into_the_next_job(batch, service, vendor):
    replies = {"bad": refuse(400, "no good"), "busy": refuse(429), "cut": ["h", cut()], "mute": ""}
    service.play(lambda request: replies.get(prompt_of(request), "ok"))
    good, bad, busy, broken, mute = batch(["good", *replies], vendor)
    assert good.result.text == "ok" and "no good" in str(bad.error) and bad.error.status == 400
    assert isinstance(busy.error, reasonix.RateLimitError) and broken.error.status == 500
    assert isinstance(mute.error, reasonix.OutputError) and bad.error.messages[0].text == "bad"
    service.play(shout)
    assert texts(batch(["good", *replies], vendor)) == ["ok", "BAD", "BUSY", "CUT", "MUTE"]
    assert len(service.requests) == 4


@every_vendor
@pytest.mark.parametrize("end", ["expired", "failed", "cancelled"])
def test_a_job_that_does_not_complete_loses_no_finished_row(batch, service, vendor, end):
    service.hold = True
    service.on_step = lambda step: service.end_jobs(end, answered=1) if "poll" in step else None
    first, second = batch(["a", "b"], vendor)
    assert isinstance(second.error, reasonix.APIError) and service.files == []
    assert (first.result is None) == (vendor == "gemini")
    service.hold, service.on_step = False, lambda step: None
    assert texts(batch(["a", "b"], vendor)) == ["A", "B"]
    assert len(service.jobs[1].rows) == (2 if vendor == "gemini" else 1)


def test_a_repair_goes_into_the_next_job_until_the_repairs_are_spent(batch, service):
    service.play('{"n": "x"}', '{"n": "y"}', "not JSON", '{"n": 3}')
    outcomes = [batch(["a"], output=Count, agent={"repairs": 1})[0] for _ in range(5)]
    assert [type(o.error) for o in outcomes[:3]] == [reasonix.OutputError] * 3
    assert [len(request.json["messages"]) for request in service.requests] == [1, 3, 1, 3]
    assert "not valid" in prompt_of(service.requests[1])
    done, resumed = outcomes[3:]
    assert (done.result.output, done.result.usage.cost, done.resumed) == (Count(3), 2, False)
    assert resumed.resumed and resumed.result == done.result


def test_a_cut_off_answer_is_asked_anew_and_a_paused_one_goes_on(batch, service):
    service.play(['{"n"', finish("length")], '{"n": 1}')
    assert "cut off" in str(batch(["a"], output=Count)[0].error)
    assert batch(["a"], output=Count)[0].result.output == Count(1)
    assert len(service.requests[1].json["messages"]) == 1
    service.play(["Let me search. ", finish("paused")], "Found.")
    assert batch(["a"], "anthropic")[0].error is not None
    assert texts(batch(["a"], "anthropic")) == ["Let me search. Found."]


def test_a_stop_sequence_holds_where_the_vendor_has_none_whichever_call_collects(batch, service):
    cancel, rows = threading.Event(), [Request("one; two", stop=[";"]), "three; four"]
    service.on_step = lambda step: cancel.set() if step == "after create" else None
    with pytest.raises(reasonix.CancelledError):
        batch(rows, "openai-responses", cancel=cancel)
    service.on_step = lambda step: None
    assert batch([], "openai-responses") == [] and len(service.requests) == 2
    assert texts(batch(rows, "openai-responses")) == ["ONE", "THREE; FOUR"]


def test_a_filtered_row_says_so_and_is_not_kept(batch, service):
    service.play(finish("content_filter"), "fine")
    assert batch(["a"])[0].result.finish_reason == "content_filter"
    assert texts(batch(["a"])) == ["fine"]


def test_an_error_in_prepare_or_in_the_input_stops_no_other_row(service, tmp_path):
    class Local(Exception):
        pass

    def items():
        yield from "abc"
        raise reasonix.ToolError("the cursor died")

    def prepare(item):
        if item == "a":
            raise Local
        return 5 if item == "b" else item

    agent, options = Agent(service.connect()), {"journal": tmp_path / "j", "vendor_batch": True}
    seen = Seen(run_many(agent, items(), prepare=prepare, **options))
    assert [type(o.error) for o in seen.chunks] == [Local, reasonix.ConfigError, type(None)]
    assert "cursor" in str(seen.error) and paid(service) == ["c"]


def test_max_cost_is_held_against_the_estimate_before_anything_is_sent(batch, service):
    # Each row is 5 tokens in and at most 10 out: $1.25 at the discount.
    with pytest.raises(reasonix.CostLimitError, match=r"estimated at \$2.5\."):
        batch(["a", "b"], agent={"max_tokens": 10}, max_cost="2.49")
    assert (service.jobs, service.files) == ([], [])
    assert texts(batch(["a", "b"], agent={"max_tokens": 10}, max_cost=2.5)) == ["A", "B"]
    # Finished rows are free, and show that an answer has 5 tokens.
    outcomes = batch(["a", "b", "c"], agent={"max_tokens": 10}, max_cost=Decimal("0.75"))
    assert texts(outcomes) == ["A", "B", "C"]


@every_vendor
def test_a_cancel_leaves_the_job_for_the_next_call(batch, service, vendor):
    cancel, service.hold = threading.Event(), True
    service.on_step = lambda step: cancel.set() if step == "after poll" else None
    with pytest.raises(reasonix.CancelledError):
        batch(["a", "b"], vendor, cancel=cancel)
    with pytest.raises(reasonix.ConfigError, match="collect it first"):
        batch(["a", "b"], vendor, vendor_batch=False)
    service.hold = False
    outcomes = batch(["b", "new", "a"], vendor)
    assert texts(outcomes) == ["B", "NEW", "A"] and paid(service) == ["a", "b", "new"]


def test_a_job_of_another_prompt_is_not_awaited_but_is_collected(batch, service):
    cancel, service.hold = threading.Event(), True
    batch(["done"], vendor_batch=False)
    service.on_step = lambda step: cancel.set() if step == "after poll" else None
    with pytest.raises(reasonix.CancelledError):
        batch(["a"], cancel=cancel)
    assert texts(batch(["done"])) == ["DONE"] and service.files
    service.end_jobs()
    assert texts(batch(["done"])) == ["DONE"] and not service.files
    assert texts(batch(["a"], vendor_batch=False)) == ["A"] and paid(service) == ["a", "done"]


def test_the_journal_holds_no_prompt_and_no_key(batch, service, tmp_path):
    service.play("an answer")
    batch(["my prompt"])
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("journal*"))
    assert b"an answer" in stored and b"my prompt" not in stored and b"scripted-key" not in stored


def test_what_no_batch_api_can_do_is_refused_by_the_call(service, tmp_path):
    def look():
        pass

    provider = service.connect()
    cases = {
        "needs a journal": (Agent(provider), {"journal": None}),
        "cannot run tools": (Agent(provider, tools=[look]), {}),
        "no timeout": (Agent(provider), {"timeout": 5}),
        "no fallback": (Agent(provider, fallback=[provider]), {}),
        "a pool": (Agent(reasonix.Pool([provider])), {}),
        "a broker": (Agent(reasonix.connect("broker/m", base_url=service.url, api_key="t")), {}),
        "wrapper": (Agent(ScriptedProvider()), {}),
        "no batch API of mistral": (Agent(service.connect("mistral")), {}),
        "needs a price": (Agent(provider), {"max_cost": 1}),
    }
    for said, (agent, options) in cases.items():
        with pytest.raises(reasonix.ConfigError, match=said):
            run_many(agent, ["a"], **{"journal": tmp_path / "j", "vendor_batch": True, **options})


def test_a_cap_counts_a_search_and_refuses_one_whose_fee_is_unknown(batch, service, tmp_path):
    rows = ["a", Request("b", search=True)]
    with pytest.raises(reasonix.ConfigError, match="web searches"):
        batch(rows, "anthropic", max_cost=1000)
    agent = Agent(service.connect("anthropic", price=Price(0, 0, search=3000)))
    with pytest.raises(reasonix.CostLimitError, match=r"estimated at \$3\."):
        list(run_many(agent, rows, journal=tmp_path / "j", vendor_batch=True, max_cost=2))
    assert service.jobs == []


def test_cached_tokens_are_at_half_price_too(service, tmp_path):
    service.play(["ok", finish(usage=Usage(1000, 100, cached_tokens=400, cache_write_tokens=100))])
    agent = Agent(service.connect("anthropic", price=Price(1, 10)))
    (outcome,) = run_many(agent, ["a"], journal=tmp_path / "journal", vendor_batch=True)
    assert outcome.result.usage.cost == Decimal("0.001")


def test_a_full_disk_ends_the_batch_and_is_no_rows_fault(batch, service, monkeypatch):
    def append(self, item):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("reasonix.batch.spool.Spool.append", append)
    with pytest.raises(OSError, match="No space left"):
        batch(["a", "b"])
    assert not service.jobs
