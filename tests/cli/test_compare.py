"""The batch command with several prompts and models, and a column of right answers."""

import contextlib
import csv
import json
import math
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonix import ConfigError, Usage
from reasonix.cli.compare.expected import Expected, matches
from reasonix.cli.compare.stats import mcnemar_p, wilson_interval
from reasonix.cli.tables.cells import Cell
from reasonix.testing import ScriptedBatchService, finish, refuse

A, B = ["--prompt", "A {text}"], ["--prompt", "B {text}"]
SMALL, LARGE = ["-m", "openai/small"], ["-m", "openai/large"]
PRICES = """
[models."openai/small"]
price = {input = 1, output = 1}
[models."openai/large"]
price = {input = 10, output = 10}
"""


def model(request):
    """Prompt A always says yes, and prompt B repeats the text. A row takes 1,000 tokens."""
    prompt, _, text = request.json["messages"][-1]["content"].partition(" ")
    if text == "refused":
        return refuse(400)
    return ["yes" if prompt == "A" else text, finish(usage=Usage(1000, 0))]


@pytest.fixture
def batch(cli, server, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    server.play(model)
    config(PRICES)
    write("yes,Yes", "no,no", "maybe,")
    return lambda *args, out="out.csv": cli("batch", "in.csv", "-o", out, *args)


def write(*rows):
    Path("in.csv").write_text("\n".join(["text,gold", *rows]) + "\n")


def output():
    return list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))


def report(*keys):
    variants = json.loads(Path("r.json").read_text())["variants"]
    return [tuple(variant[key] for key in keys) for variant in variants]


def test_the_statistics_agree_with_a_textbook():
    # Fagerland, Lydersen and Laake, Statistical Analysis of Contingency Tables, chapters 2 and 8,
    # with the results that the book's R package, contingencytables, gives for these examples.
    assert wilson_interval(13, 16) == pytest.approx((0.5699, 0.9341), abs=5e-5)
    assert mcnemar_p(13, 3) == pytest.approx(0.02127, abs=5e-6)
    assert mcnemar_p(6, 16) == pytest.approx(0.052479, abs=5e-7)


def test_the_statistics_hold_at_the_edges():
    assert wilson_interval(0, 20) == (0, pytest.approx(0.1611, abs=5e-5))
    assert wilson_interval(29, 29) == (pytest.approx(0.8830, abs=5e-5), 1)
    assert mcnemar_p(0, 0) == mcnemar_p(25_000, 25_000) == 1 and mcnemar_p(50_000, 0) == 0
    for losses in random.Random(1).sample(range(400, 600), 5):
        exact = 2 * sum(math.comb(1200, n) for n in range(losses + 1)) / 2**1200
        assert mcnemar_p(1200 - losses, losses) == pytest.approx(exact, rel=1e-9)


@pytest.mark.parametrize(
    "answer, expected, same",
    [
        (" Straße\n", "STRASSE", True),
        ("cafe\u0301", "café", True),
        ("happy.", "happy", False),
        ("3.0", "3", True),
        (5, "\uff15", True),
        ("22", "2²", False),
        (1000, "1e3", True),
        ("12345678901234567890", "12345678901234567891", False),
        ("NaN", "nan", True),
        (0.3, Cell(0.1 + 0.2, "General"), True),
        (2 / 3, "0.6666666666666666", True),
        (True, ["yes"], False),
        ([{"n": 1.0}, {"n": 1, "m": 0}, [-0.0]], '[[0], {"m": 0, "n": 1.0}, {"n": 1}]', True),
        (3.14, Cell(3.14159, "0.00"), False),
        ("25%", Cell(0.25, "0%"), True),
        (True, "YES", True),
        (False, Cell(False, "General"), True),
        (False, "maybe", False),
        (None, "0", False),
        (["b", "A"], "a, b", True),
        ([2, 1.0], "[1, 2]", True),
        (["a"], "a; b", False),
        ({"n": 1}, {"n": "1.0"}, True),
    ],
)
def test_what_counts_as_the_right_answer(answer, expected, same):
    assert matches(answer, expected) is same


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('01.eE-+,;[]{}" yY\uff15\ud800', max_size=6),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from("ab"), values),
    max_leaves=5,
)


@given(JSON, JSON, st.sampled_from(["string", "number", "boolean", "array", "object"]))
def test_an_answer_equals_itself_as_a_cell_and_any_cell_is_scored_or_refused(answer, cell, kind):
    assert matches(answer, answer)
    assert matches(answer, answer if isinstance(answer, str) else json.dumps(answer))
    schema = {"properties": {"a": {"type": kind, "enum": [answer]}}}
    with contextlib.suppress(ConfigError):
        Expected(["gold"], schema, {}).check([{"gold": cell}])
    assert matches(answer, cell) in (True, False)


def test_cells_that_would_all_count_as_wrong_are_told_of(batch, server):
    write("a,\"['red', 'green']\"")
    ran = batch(*A, *SMALL, "--schema", "a: list[str]", "--expect", "gold")
    assert (ran.status, server.requests) == (2, []) and "Write it as JSON" in ran.err
    write("a,WAHR")
    ran = batch(*A, *SMALL, "--schema", "a: bool", "--expect", "gold", "--dry-run")
    assert "'WAHR' in gold, which a cannot be" in ran.err


def test_each_variant_has_its_columns_and_its_score(batch):
    write("yes,Yes", "no,no", "maybe,", "refused,yes")
    ran = batch(*A, *B, *SMALL, *LARGE, "--expect", "GOLD", "--report", "r.json")
    assert ran.status == 1 and "4 rows x 4 variants: 12 ok, 4 failed" in ran.err
    assert list(output()[0])[2:7] == ["answer_1", "status_1", "error_1", "cost_1", "correct_1"]
    assert [row["correct_1"] for row in output()] == ["true", "false", "", "false"]
    assert [row["cost_4"] for row in output()] == ["0.01", "0.01", "0.01", ""]
    assert report("scored", "correct", "failed", "cost", "cost_per_1000") == [
        (3, 1, 1, 0.003, 0.75), (3, 1, 1, 0.03, 7.5), (3, 2, 1, 0.003, 0.75), (3, 2, 1, 0.03, 7.5),
    ]  # fmt: skip
    assert report("mistakes")[0] == (
        [{"field": "answer", "expected": "no", "answer": "yes", "rows": 1}],
    )
    assert "Variants 3 and 4 tie" in ran.out and "variant 3 better than 1, 2 or 4.\n" in ran.out
    assert "Of those, 2 costs least" in batch(*B, *LARGE, *SMALL, "--expect", "gold").out


def test_a_plain_run_and_a_comparison_share_their_rows(batch, server):
    write("yes,yes", "yes,yes", "no,no")
    Path("b.txt").write_text("B {text}\n")
    assert batch(*B, *LARGE).out == "" and len(server.requests) == 3
    batch("--prompt-file", "b.txt", *A, *SMALL, *LARGE, "--report", "r.json")
    assert len(server.requests) == 12
    assert report("prompt", "cost")[1:3] == [("B {text}", 0.03), ("A {text}", 0.003)]
    assert "cost_1" in output()[0] and "correct_1" not in output()[0]
    assert "3 resumed" in batch(*A, *SMALL).err and len(server.requests) == 12


def test_the_verdict_allows_for_picking_the_best_of_several(batch):
    write(*["no,no"] * 6)
    assert "Variant 2 is really the best" in batch(*A, *B, *SMALL, "--expect", "gold").out
    said = " ".join(batch(*A, *B, "--prompt", "A {text}!", *SMALL, "--expect", "gold").out.split())
    assert "its lead may be chance" in said and "best of 3: p = 0.094" in said


def test_a_cap_is_for_all_and_leaves_them_the_same_rows(batch):
    write(*(f"{n},{n}" for n in range(20)))
    flags = "--expect", "gold", "--report", "r.json", "--workers", "1", "--max-cost", "0.0065"
    ran = batch(*A, *B, *SMALL, *flags)
    assert ran.status == 1 and "The first 3 of 20 rows" in ran.out
    assert report("scored", "correct") == [(3, 0), (3, 3)]


def test_one_model_that_is_down_stops_the_run(batch, server):
    write(*(f"{n},{n}" for n in range(60)))
    server.play(lambda request: refuse(404) if request.json["model"] == "large" else "yes")
    assert "rows in a row failed" in batch(*A, *SMALL, *LARGE, "--workers", "1").err


def test_a_dry_run_prices_each_variant(batch, server):
    batch(*A, *LARGE, "--limit", "1")
    ran = batch(*A, *SMALL, *LARGE, "--max-tokens", "1000", "--dry-run")
    assert ran.out.count("3 to do") == 2 and "All 2 variants: ~$0.033" in ran.out
    assert "2 to do, 1 already" in batch(*A, *SMALL, *LARGE, "--dry-run").out.split("Variant 2")[1]
    assert len(server.requests) == 1


def test_a_row_is_correct_if_all_its_expected_fields_are(batch, server):
    server.play(lambda request: '{"mood": "sad", "stars": 2}')
    Path("in.csv").write_text("text,Mood,n\na,SAD,2.0\nb,sad,3\nc,sad,\nd,,\ne,glad,2\n")
    flags = "--schema", "mood: happy|sad, stars: int", "--expect", "mood", "--expect", "stars=n"
    ran = batch(*A, *SMALL, *flags, out="out.jsonl")
    rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [row["correct"] for row in rows] == [True, False, True, None, False]
    assert "row 5 has 'glad' in mood, which mood cannot be" in ran.err


def test_a_row_that_no_variant_sent_is_not_scored(batch):
    write("yes,yes", ",total")
    batch(*A, *B, *SMALL, "--expect", "gold", "--report", "r.json")
    assert report("scored", "correct") == [(1, 1), (1, 1)]


def test_a_workbook_has_costs_as_numbers(batch):
    openpyxl = pytest.importorskip("openpyxl")
    batch(*A, *SMALL, "--expect", "gold", out="out.xlsx")
    assert list(openpyxl.load_workbook("out.xlsx").active.values)[1][-2:] == (0.001, True)


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--expect", "truth"], "{truth}"),
        (["--expect", "mood="], "names no column"),
        (["--report", "folder.html"], "not a regular file"),
        (["--expect", "Text"], "only have to copy"),
        (["--expect", "mood=gold"], "no --schema has fields"),
        (["--schema", "a, b", "--expect", "c=gold"], "has no field c"),
        (["--schema", "a, b", "--expect", "gold"], "which field"),
        (["--schema", "a: float?", "--expect", "gold"], "row 1 has '3,5'"),
        (["--expect", "gold", "--expect", "gold"], "two columns"),
        (["-m", "anthropic/m", "--base-url", "http://127.0.0.1:1"], "--base-url is for one vendor"),
        (SMALL, "twice"),
        (A, "the same"),
        (["stray"], "unrecognized"),
        (["--report", "r.pdf"], ".html or .json"),
        (["--report", "missing/r.html"], "folder"),
        (["--prompt-file", "p.json", "--report", "p.json"], "another name"),
    ],
)
def test_a_mistake_is_refused_before_any_request(batch, server, flags, words):
    write('a,"3,5"')
    Path("p.json").write_text("{text}")
    Path("folder.html").mkdir()
    ran = batch(*A, *SMALL, *flags)
    assert (ran.status, server.requests) == (2, []) and words in ran.err


@pytest.mark.parametrize("ending", ["html", "json"])
def test_a_report_replaces_only_one_that_is_as_we_wrote_it(batch, ending):
    path = Path(f"r.{ending}")
    path.write_text("mine")
    batch(*A, *SMALL, "--report", path)
    batch(*A, *B, *SMALL, "--report", path)
    edited = path.read_bytes().replace(b"small", b"tiny")
    path.write_bytes(edited)
    batch(*A, *B, *SMALL, "--report", path)
    assert [kept.read_bytes() for kept in sorted(Path().glob("r.kept-*"))] == [b"mine", edited]


def test_the_page_shows_a_stated_number_of_rows_as_text(batch):
    write(*(f"<i>{n},<u>{n}" for n in range(203)))
    batch(*A, "--prompt", "<s> {text}", *SMALL, "--expect", "gold", "--report", "r.html")
    page = Path("r.html").read_text("utf-8")
    assert "203 of 203. The first 200" in page and "&lt;i&gt;199" in page and "i&gt;200" not in page
    assert not any(tag in page for tag in ("<i>", "<u>", "<s>", "<script", "://"))


def test_vendor_jobs_of_all_models_are_sent_before_any_is_awaited(batch, monkeypatch):
    with ScriptedBatchService(model) as service:
        monkeypatch.setenv("OPENAI_BASE_URL", service.url)
        flags = *A, *B, *SMALL, *LARGE, "--expect", "gold", "--report", "r.json", "--vendor-batch"
        ran = batch(*flags, "--max-tokens", "1000", "--max-cost", "0.032")
        assert "the 12 rows to do" in ran.err and not service.jobs
        service.hold = True
        assert batch(*flags, "--no-wait").status == 75 and len(service.jobs) == 2
        service.end_jobs()
        assert batch(*flags).status == 0 and len(service.jobs) == 2
    assert report("correct", "cost") == [(1, 0.0015), (1, 0.015), (2, 0.0015), (2, 0.015)]


def test_a_price_that_is_given_later_covers_the_saved_rows(batch, config, server):
    flags = *A, *SMALL, *LARGE, "--report", "r.json"
    config(PRICES.partition('[models."openai/large"]')[0])
    assert batch(*flags).status == 0
    (small, unknown), sent = report("cost", "estimated"), len(server.requests)
    assert unknown == (None, False)

    config(PRICES)
    assert "~$0.03" in batch(*flags).out
    same, (cost, estimated) = report("cost", "estimated")
    assert (same, float(cost), estimated) == (small, 0.03, True)
    assert [float(row["cost_2"]) for row in output()] == [0.01] * 3
    assert len(server.requests) == sent


def test_the_chart_names_the_variants_whose_cost_is_unknown(batch):
    flags = *A, *SMALL, *LARGE, "-m", "openai/unpriced", "--expect", "gold", "--report", "r.html"
    for _ in range(2):  # The second run has only saved rows.
        assert batch(*flags).status == 0
        assert "since the cost is unknown: 3." in Path("r.html").read_text("utf-8")


def test_a_variant_whose_rows_were_all_refused_has_cost_nothing(batch):
    write("refused,yes")
    assert batch(*A, *B, *SMALL, "--report", "r.json").status == 1
    assert report("failed", "cost") == [(1, 0), (1, 0)]


def test_a_cell_may_expect_null_or_a_list(batch, server):
    server.play('{"stars": null, "tags": ["a"]}')
    Path("in.csv").write_text('text,stars,tags\nx,null,"[""a""]"\n')
    flags = "--schema", "stars: int?, tags: list", "--expect", "stars", "--expect", "tags"
    ran = batch(*A, *SMALL, *flags)
    assert output()[0]["correct"] == "true" and "cannot be" not in ran.err


def test_a_base_url_may_serve_several_models_of_one_vendor(batch, server, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert batch(*A, *SMALL, *LARGE, "--base-url", server.url).status == 0
    assert {request.json["model"] for request in server.requests} == {"small", "large"}


def test_a_batch_needs_a_prompt(batch):
    ran = batch(*SMALL)
    assert ran.status == 2 and "one of --prompt and --prompt-file is required" in ran.err
