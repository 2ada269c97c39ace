"""What vendors' batch APIs may send that the scripted service does not."""

import contextlib
import json
import threading

import pytest
import responses
from hypothesis import given
from hypothesis import strategies as st

import reasonix
from reasonix import Agent, run_many
from reasonix.batch.vendors import anthropic, gemini, openai
from reasonix.batch.vendors.run import api_of
from reasonix.wires.decoder import WRONG_SHAPE

URL = "https://vendor.test/v1"
ANSWER = {"choices": [{"message": {"content": "four words of text"}, "finish_reason": "stop"}]}


def connect(vendor):
    retry, price = reasonix.Retry(attempts=1), reasonix.Price(10**6, 10**6)
    return reasonix.connect(
        f"{vendor}/m", base_url=URL, api_key="sk-secret-key", retry=retry, price=price
    )


@pytest.fixture
def web():
    with responses.RequestsMock(assert_all_requests_are_fired=False) as mock:
        yield mock


@pytest.fixture
def job(web, tmp_path, monkeypatch):
    """Runs two rows at a copy of OpenAI, whose results a function makes from the rows' ids."""
    monkeypatch.setattr("reasonix.batch.vendors.jobs.FIRST_POLL", 0)
    monkeypatch.setattr(openai, "FILE_POLL", 0)

    def run(results, vendor="openai"):
        def upload(request):
            run.form = b"".join(request.body)
            lines = [line for line in run.form.splitlines() if line.startswith(b"{")]
            ids.extend(json.loads(line)["custom_id"] for line in lines)
            return 200, {}, '{"id": "f", "status": "pending"}'

        ids = []
        for path in "files", "files/upload":
            web.add_callback("POST", f"{URL}/{path}", upload)
        web.get(f"{URL}/files/f", json={"id": "f", "status": "processed"})
        web.post(f"{URL}/batches", json={"job": {"id": "b/1"}})
        web.get(f"{URL}/batches/b%2F1", json={"status": "COMPLETED", "output_file_id": "o"})
        web.add_callback("GET", f"{URL}/files/o/content", lambda _: (200, {}, results(*ids)))
        web.delete(f"{URL}/files/f", status=404)
        agent = Agent(connect(vendor))
        return list(run_many(agent, ["a", "b"], journal=tmp_path / "j", vendor_batch=True))

    return run


def line(id, body=ANSWER):
    return json.dumps({"custom_id": id, "response": {"status_code": 200, "body": body}}) + "\n"


def test_togethers_dialect_and_a_file_that_is_checked_first(job, web):
    outcomes = job(lambda a, b: line(b) + line(a), "together")
    assert b"batch-api" in job.form and b'name="file_name"' in job.form and b'"url"' not in job.form
    assert [call.request.url for call in web.calls[:2]] == [f"{URL}/files/upload", f"{URL}/files/f"]
    usage = outcomes[0].result.usage
    assert (usage, usage.estimated, usage.cost) == (reasonix.Usage(5, 5), True, 5)


def test_strange_doubled_and_missing_results_never_pass_for_a_rows_answer(job):
    other = {"choices": [{"message": {"content": "other"}, "finish_reason": "stop"}]}
    strays = "rubbish\n[]\n" + line("theirs-1", other)
    first, second = job(lambda a, b: strays + line(a) + line(a, other) + line(b + "7"))
    assert first.result.text == "four words of text" and "without an answer" in str(second.error)


def test_a_body_that_is_no_answer_is_an_error_without_the_key(job):
    bodies = {"object": "odd"}, {"error": {"message": "sk-secret-key is out"}}
    first, second = job(lambda *ids: "".join(map(line, ids, bodies)))
    assert isinstance(first.error, reasonix.ReasonixError) and first.result is None
    assert "is out" in str(second.error) and "sk-secret-key" not in str(second.error)


def test_results_that_end_in_half_a_line_are_fetched_again(job):
    ends = [None, -9]
    assert all(o.result for o in job(lambda a, b: (line(a) + line(b))[: ends.pop()]))


def test_the_key_follows_no_address_that_the_vendor_names(web):
    ended = {"processing_status": "ended", "results_url": "https://vendor.test.evil/results"}
    web.get(f"{URL}/messages/batches/b", json=ended)
    web.get(f"{URL}/messages/batches/b/results", body='{"custom_id":"a","result":{"type":"x"}}')
    service = api_of(connect("anthropic"), threading.Event())
    assert [answer.id for answer in service.answers("b", service.status("b"))] == ["a"]


def test_geminis_results_are_found_behind_its_redirect(web):
    web.get(f"{URL}/batches/b", json={"done": True, "response": {"responsesFile": "files/o"}})
    web.get(f"{URL}/files/o:download", status=302, headers={"Location": "https://other.test/"})
    web.get("https://vendor.test/download/v1/files/o:download", body='{"key":"a","status":{}}')
    service = api_of(connect("gemini"), threading.Event())
    assert [a.id for a in service.answers("batches/b", service.status("batches/b"))] == ["a"]


def test_a_server_that_has_no_batch_api_is_named(web):
    web.get(f"{URL}/batches/b", json={"hello": "sk-secret-key"})
    with pytest.raises(reasonix.ProtocolError, match="no batch API") as raised:
        api_of(connect("openai"), threading.Event()).status("b")
    assert "sk-secret-key" not in str(raised.value)


NAMES = """id name status state done metadata output response result type message custom_id key data
error errors request_counts processing_status created_at createTime inlinedResponses body"""
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "x", "succeeded", "9" * 30]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(NAMES.split()), inner),
    max_leaves=12,
)


@given(JSON)
def test_any_json_is_read_or_has_the_wrong_shape(value):
    for vendor in openai, anthropic, gemini:
        with contextlib.suppress(*WRONG_SHAPE):
            answer = vendor._answer(value)
            assert isinstance(answer.id, str) and (answer.body is None) != (answer.error is None)
        with contextlib.suppress(*WRONG_SHAPE):
            job = vendor._listed(value)
            assert isinstance(job.id, str) and 0 <= job.status.total < 10**13


def test_a_stop_reaches_the_wait_for_a_file_to_be_checked(web, tmp_path):
    cancel = threading.Event()

    def upload(request):
        threading.Timer(0.05, cancel.set).start()
        return 200, {}, '{"id": "f", "status": "pending"}'

    web.add_callback("POST", f"{URL}/files", upload)
    web.get(f"{URL}/files/f", json={"id": "f", "status": "pending"})
    options = {"journal": tmp_path / "j", "vendor_batch": True, "cancel": cancel}
    with pytest.raises(reasonix.CancelledError):
        list(run_many(Agent(connect("openai")), ["a"], **options))
    assert f"{URL}/batches" not in [call.request.url for call in web.calls]


def test_an_upload_that_gemini_gives_no_address_makes_no_job(web, tmp_path, monkeypatch):
    monkeypatch.setattr(gemini, "INLINE_ROWS", 0)
    web.post("https://vendor.test/upload/v1/files", json={})
    with pytest.raises(reasonix.ProtocolError, match="no address for the upload"):
        list(run_many(Agent(connect("gemini")), ["a"], journal=tmp_path / "j", vendor_batch=True))
    assert [call.request.method for call in web.calls].count("POST") == 1


def test_a_refusal_of_geminis_results_is_raised_as_it_is(web, tmp_path):
    web.post(f"{URL}/models/m:batchGenerateContent", json={"name": "batches/b"})
    web.get(f"{URL}/batches/b", json={"done": True, "response": {"responsesFile": "files/o"}})
    web.get(f"{URL}/files/o:download", status=403, json={"error": {"message": "not yours"}})
    with pytest.raises(reasonix.AuthError, match="not yours"):
        list(run_many(Agent(connect("gemini")), ["a"], journal=tmp_path / "j", vendor_batch=True))


def test_a_list_of_jobs_may_be_a_bare_array(web, tmp_path):
    web.post(f"{URL}/files/upload", json={"id": "f"})
    # The body is read, as a server would: only then may the job exist.
    web.add_callback("POST", f"{URL}/batches", lambda request: (500, {}, b"".join(request.body)))
    ours = {"id": "b", "input_file_id": "f", "status": "COMPLETED"}
    web.get(f"{URL}/batches", json=[ours])
    web.get(f"{URL}/batches/b", json=ours)
    web.delete(f"{URL}/files/f", json={})
    agent = Agent(connect("together"))
    (outcome,) = run_many(agent, ["a"], journal=tmp_path / "j", vendor_batch=True)
    assert "the job b ended" in str(outcome.error)
