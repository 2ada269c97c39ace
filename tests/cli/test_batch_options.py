"""The batch command's cost, workbooks, attachments, early stop and vendor jobs."""

import csv
import datetime
import json
from pathlib import Path

import pytest

from reasonix import (
    APIError,
    ConfigError,
    ConnectError,
    ContextOverflowError,
    DeadlineError,
    Outcome,
)
from reasonix.cli import options, progress
from reasonix.testing import ScriptedBatchService, hang, refuse
from reasonix.transport import client

from ..batch.conftest import prompt_of, shout
from ..observe import PDF, PNG

#: A scripted reply costs $2.
PRICED = '[models."openai/m"]\nprice = {input = 100000, output = 200000}\n'


@pytest.fixture
def service():
    with ScriptedBatchService(shout) as running:
        yield running


@pytest.fixture
def batch(cli, service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", service.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    monkeypatch.setattr(client, "back_off", lambda *args: None)
    Path("in.csv").write_text("text\na\nb\nc\n")

    def run(*args, source="in.csv", out="out.csv", prompt=("--prompt", "{text}"), **more):
        return cli("batch", source, *prompt, "-o", out, "-m", "openai/m", *args, **more)

    return run


def column(name):
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def many(count):
    Path("in.csv").write_text("text\n" + "".join(f"r{n}\n" for n in range(count)))


def test_a_dry_run_sends_and_writes_nothing(batch, service, config, tmp_path):
    Path("in.csv").write_text("id,text\n1,a\x1b\n2,\n")
    ran = batch("--dry-run", "--system", "Rules")
    assert ran.status == 0 and "2 rows: 1 to do, 0 already in the journal, 1 that" in ran.out
    assert "[system] Rules\na\\x1b\n" in ran.out and "no price is known" in ran.out
    config(PRICED)
    ran = batch("--dry-run", "--max-tokens", "10", "--vendor-batch")
    assert "5 input tokens, 10 output tokens; ~$1.25 at the batch discount" in ran.out
    assert service.connections == 0 and not list(tmp_path.glob("out*"))


@pytest.mark.parametrize("flags", [[], ["--vendor-batch"], ["--key-env", "OPENAI_API_KEY"]])
def test_a_dry_run_needs_no_key_and_says_that_a_real_one_does(batch, config, monkeypatch, flags):
    config(PRICED)
    batch("--limit", "1")
    monkeypatch.delenv("OPENAI_API_KEY")
    ran = batch("--dry-run", *flags)
    assert ran.status == 0 and "2 to do, 1 already" in ran.out and "~$" in ran.out
    assert ran.err == "reasonix: a real run would stop here: no key: set OPENAI_API_KEY\n"
    assert batch(*flags).status == batch("--dry-run", "--region", "eu", *flags).status == 2


def test_a_limit_does_the_first_rows_and_the_full_run_resumes_them(batch, service, config):
    config(PRICED)
    ran = batch("--limit", "1")
    assert column("answer") == ["A"] and "this run cost $2.00" in ran.err
    assert ran.err.endswith("1 rows: 1 ok, 0 failed; 0 resumed; 15 tokens; wrote out.csv\n")
    dry = batch("--dry-run").out
    assert "2 to do, 1 already" in dry and "\nb\n" in dry and "10 output tokens; ~$3.00" in dry
    ran = batch(terminal=True)
    assert "cost=$4.00" in ran.err and "1 resumed" in ran.err and len(service.requests) == 3
    assert batch("--dry-run").out == "3 rows: 0 to do, 3 already in the journal\n"


def test_max_cost_stops_and_the_same_command_goes_on(batch, service, config):
    assert "needs a price" in batch("--max-cost", "3").err
    config(PRICED)
    ran = batch("--max-cost", "3", "--workers", "1")
    assert (ran.status, len(service.requests)) == (1, 2) and "goes on from here" in ran.err
    assert batch("--max-cost", "3").status == 0 and column("answer") == ["A", "B", "C"]


def test_an_input_that_changes_during_the_run_is_no_success(batch, service):
    def reply(request):
        Path("in.csv").write_text("text\na\nb\nd\n")
        return shout(request)

    service.play(reply)
    ran = batch()
    assert ran.status == 2 and "changed during the run" in ran.err and not Path("out.csv").exists()
    assert "2 resumed" in batch().err and column("answer") == ["A", "B", "D"]


def test_an_empty_answer_is_a_failed_row(batch, service):
    service.play("")
    assert batch().status == 1 and column("status") == ["failed"] * 3


def test_a_prompt_file_a_short_schema_and_an_encoding(batch, service):
    Path("in.csv").write_bytes("text\nОтлично\n".encode("cp1251"))
    Path("prompt.txt").write_bytes("\ufeffRate\r\n{text}\r\n".encode())
    service.play('{"mood": "happy", "stars": 5}')
    args = "--encoding", "cp1251", "--schema", "mood: happy|unhappy, stars: int"
    assert batch(*args, prompt=("--prompt-file", "prompt.txt")).status == 0
    assert prompt_of(service.requests[0]) == "Rate\nОтлично" and column("stars") == ["5"]
    Path("prompt.txt").write_bytes("Оцени {text}".encode("cp1251"))
    assert "Save it as UTF-8" in batch(*args, prompt=("--prompt-file", "prompt.txt")).err


def test_a_prompt_file_keeps_the_fence_that_it_starts_with(batch, service):
    Path("prompt.md").write_text("```\n{text}\n```\nRate it.\n")
    batch("--limit", "1", prompt=("--prompt-file", "prompt.md"))
    assert prompt_of(service.requests[0]) == "```\na\n```\nRate it."


def test_a_workbook_keeps_its_types_and_a_models_text_is_no_formula(batch, service):
    openpyxl = pytest.importorskip("openpyxl")
    book, day = openpyxl.Workbook(), datetime.datetime(2026, 3, 1)
    for row in ["May"], [], ["n", "day", "share", 2026], [3.0, day, 0.5, True], [4, None, 1, False]:
        book.active.append(row)
    book.active["C4"].number_format = "0%"
    book.create_sheet("Notes")
    book.save("in.xlsx")
    answers = {"say": "=1+1\x07", "stars": 5, "tags": ["a"]}, {"say": "x" * 40_000, "stars": 10**16}
    service.play(*(json.dumps({"tags": [], **answer}) for answer in answers))
    args = "--schema", "say, stars: int, tags: list", "--workers", "1"
    given = {"source": "in.xlsx", "prompt": ("--prompt", "{n} {day} {share} {2026}")}
    ran = batch(*args, out="out.xlsx", **given)
    assert "reading the sheet Sheet" in ran.err and "1 ok, 1 truncated" in ran.err
    assert prompt_of(service.requests[0]) == "3 2026-03-01 50% TRUE"
    header, first, second = openpyxl.load_workbook("out.xlsx").active
    assert [c.value for c in header[2:5]] == ["share", 2026, "say"]
    assert [c.value for c in first] == [3, day, 0.5, True, "=1+1", 5, '["a"]', "ok", None]
    assert (first[2].number_format, first[4].data_type) == ("0%", "s")
    assert second[5].value == str(10**16) and "32,767" in second[8].value
    batch(*args, out="out.jsonl", **given)
    record = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    assert list(record.values())[:4] == [3, "2026-03-01", 0.5, True]


def test_each_row_has_its_own_attachment_or_its_own_error(batch, service, monkeypatch):
    files = {"data/a.png": PNG, "b.pdf": PDF, "key.png": b"sk-secret", "c.bin": b"\0\1"}
    files |= {"two.png": PNG, "data/two.png": PNG, "big.png": PNG * 99}
    Path("data").mkdir()
    for name, data in files.items():
        Path(name).write_bytes(data)
    monkeypatch.setattr("reasonix.cli.batch.MAX_ATTACHMENT", len(PNG) * 50)
    cells = ["a.png", "b.pdf", "data\\a.png", "https://shop.test/d.png", ""]
    cells += ["gone.png", "key.png", "c.bin", "two.png", "big.png", "data"]
    Path("data/in.csv").write_text("id,file\n" + "".join(f"1,{cell}\n" for cell in cells))
    given = {"source": "data/in.csv", "prompt": ("--prompt", "Describe")}
    assert "Describe\n[image/png]" in batch("--attach", "{file}", "--dry-run", **given).out
    assert batch("--attach", "{file}", "--workers", "1", **given).status == 1
    assert column("status") == ["ok"] * 4 + ["empty"] + ["failed"] * 6
    said = ["no such file", "not an image", "cannot attach", "both here", "limit", "no such file"]
    assert all(words in error for words, error in zip(said, column("error")[5:]))
    kinds = [request.json["messages"][0]["content"][1]["type"] for request in service.requests]
    assert kinds == ["image_url", "file", "image_url", "image_url"]
    assert '"{column}"' in batch("--attach", "file", **given).err
    assert "needs a placeholder" in batch("--attach", "b.pdf", **given).err


@pytest.mark.parametrize("status", [400, 404])
def test_it_stops_when_every_row_fails_unless_told_to_keep_going(batch, service, status):
    many(50)
    service.play(refuse(status, "no such model"))
    ran = batch("--workers", "1")
    assert ran.status == 1 and "rows in a row failed" in ran.err and "no such model" in ran.err
    assert len(service.requests) < 40 and not Path("out.csv").exists()
    assert batch("--keep-going").status == 1 and column("status") == ["failed"] * 50


def test_a_rerun_of_rows_that_are_bad_in_themselves_writes_its_output(batch, service):
    many(60)
    bad = refuse(500, "this row", {"x-should-retry": "false"})
    service.play(lambda request: bad if int(prompt_of(request)[1:]) % 2 else "ok")
    for _ in range(2):
        ran = batch("--workers", "1")
        assert "30 ok, 30 failed" in ran.err and "wrote out.csv" in ran.err


@pytest.mark.parametrize(
    "error, failed_before, has_worked, stops_at",
    [
        (ConnectError(), True, True, 10),
        (APIError(status=429), True, True, 10),
        (APIError("Request too large for m on tokens per min", status=429), True, True, None),
        (APIError(status=500), False, True, 10),
        (DeadlineError(), False, True, 10),
        (DeadlineError(), True, False, None),
        (APIError(status=400), False, False, 30),
        (APIError(status=400), False, True, None),
        (ContextOverflowError(status=400), False, False, None),
        (ConfigError("no such file"), False, False, None),
    ],
)
def test_which_failures_are_not_a_rows_own(error, failed_before, has_worked, stops_at):
    streak = progress.FailureStreak(workers=2, rows=1000)
    if has_worked:
        streak.add(Outcome(0, resumed=True), False)
    stops = (n for n in range(1, 99) if streak.add(Outcome(n, error=error), failed_before))
    assert next(stops, None) == stops_at


@pytest.mark.parametrize("terminal", [False, True])
def test_retries_are_shown(batch, service, monkeypatch, terminal):
    monkeypatch.setattr(progress, "LINE_EVERY", 3600)
    service.play(refuse(503, "busy"), refuse(503, "busy"), shout)
    ran = batch("--workers", "1", terminal=terminal)
    assert ran.err.count("retries. The last: ") == 1 and "busy" in ran.err
    assert ("retries=2" in ran.err) == terminal


def test_a_row_has_a_timeout_and_by_default_a_stall(batch, service, monkeypatch):
    stalls, connect = [], options.connect
    spy = lambda *args, **given: stalls.append(given["timeouts"].stall) or connect(*args, **given)  # noqa: E731
    monkeypatch.setattr(options, "connect", spy)
    service.play(hang())
    assert batch("--timeout", "0.01").status == 1 and "took over" in column("error")[0]
    batch("--dry-run", "--stall", "5")
    assert stalls == [900, 5]


def test_no_wait_submits_then_collects(batch, service, config):
    config(PRICED)
    service.hold = True
    for _ in range(2):
        ran = batch("--vendor-batch", "--no-wait")
        assert ran.status == 75 and "in_progress; 0 of 3 done" in ran.err
    assert "3 in the vendor's jobs" in batch("--dry-run").out and not Path("out.csv").exists()
    service.end_jobs()
    ran = batch("--vendor-batch", "--no-wait", terminal=True)
    assert ran.status == 0 and "this run cost $3.00" in ran.err and "3/3" in ran.err
    assert column("answer") == ["A", "B", "C"] and (len(service.jobs), service.files) == (1, [])


def test_under_cron_a_failed_row_is_reported_before_it_is_sent_again(batch, service):
    service.hold = True
    service.play(refuse(400))
    batch("--vendor-batch", "--no-wait", "--limit", "1")
    service.end_jobs()
    assert [batch("--vendor-batch", "--no-wait").status for _ in range(2)] == [75, 75]
    service.end_jobs()
    assert batch("--vendor-batch", "--no-wait").status == 1 and len(service.requests) == 3


@pytest.mark.parametrize(
    "args",
    [
        ["--no-wait"],
        ["--limit", "0"],
        ["--stall", "0"],
        ["--max-cost", "lots"],
        ["--vendor-batch", "--timeout", "5"],
        ["--prompt-file", "in.csv"],
    ],
)
def test_a_wrong_flag_costs_nothing(batch, service, args):
    assert batch(*args).status == 2 and service.connections == 0
