import csv
import json

import pytest

from reasonix.cli.batch.report import Report
from reasonix.testing import finish, refuse


def reply(request):
    prompt = request.json["messages"][0]["content"]
    return {"bad": refuse(400), "long": ["lo", finish("length")]}.get(prompt, prompt.upper())


@pytest.fixture
def batch(cli, server, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.play(reply)

    def run(saved, *args, source="in.csv", out="out.csv", prompt="{text}", **options):
        (tmp_path / source).write_bytes(saved.encode())
        return cli("batch", source, "--prompt", prompt, "-o", out, *model, *args, **options)

    return run


def rows(path="out.csv", **dialect):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, **dialect))


def test_columns_and_order_are_kept_and_each_row_has_a_status(batch, server):
    saved = "Export\nid,text,Status,\n1,a,new,\n2,bad,new,\n3,long,old,\n"
    ran = batch(saved)
    header, ok, failed, truncated = rows()
    assert header == ["id", "text", "Status", "answer", "result_status", "error"]
    assert (ok, truncated) == (
        ["1", "a", "new", "A", "ok", ""],
        ["3", "long", "old", "lo", "truncated", ""],
    )
    assert failed[3:5] == ["", "failed"] and "HTTP 400" in failed[5]
    assert (
        ran.status == 1 and "3 rows: 1 ok, 1 truncated, 1 failed; 0 resumed; 30 tokens" in ran.err
    )
    assert "header is row 2" in ran.err
    server.play("now fine")
    ran = batch(saved, terminal=True)
    assert (ran.status, len(server.requests), rows()[2][3]) == (0, 1, "now fine")
    assert "3/3" in ran.err and "failed=0, tokens=15" in ran.err and "2 resumed" in ran.err


def test_a_row_with_nothing_to_ask_is_kept_but_not_paid_for(batch, server):
    ran = batch("id,text\n1,a\nTotal,\n")
    assert (ran.status, len(server.requests), rows()[2][:4]) == (0, 1, ["Total", "", "", "empty"])
    assert "1 ok, 1 empty, 0 failed" in ran.err


def test_a_schemas_fields_become_columns(batch, server):
    server.play('{"mood": "good", "tags": ["a"], "score": -1}')
    schema = json.dumps(
        {"type": "object", "properties": {name: {} for name in ("score", "tags", "x")}}
    )
    batch("\ufeffid;text\n1;a\n", "--schema", schema)
    assert rows(delimiter=";")[1] == ["1", "a", "-1", '["a"]', "", "ok", ""]
    with open("out.csv", "rb") as file:
        assert file.read().startswith(b"\xef\xbb\xbfid;text;score;tags;x;")


def test_no_cell_can_run_as_a_formula(batch):
    cells = ["=1+1", "+cmd", "-2+3", "@sum", " =a", "\tb"]
    batch("text,=head\n" + "".join(f"{cell},-1.5\n" for cell in cells), out="out.tsv")
    header, *body = rows("out.tsv", delimiter="\t")
    assert header[1] == "'=head"
    assert [row[:3] for row in body] == [[f"'{c}", "-1.5", f"'{c.upper()}"] for c in cells]


def test_json_lines_keep_their_values(batch, tmp_path):
    batch('{"text": "=a", "n": [1]}\n{"text": "b"}\n', source="in.jsonl", out="out")
    assert list(map(json.loads, (tmp_path / "out").read_text().splitlines())) == [
        {"text": "=a", "n": [1], "answer": "=A", "status": "ok", "error": None},
        {"text": "b", "answer": "B", "status": "ok", "error": None},
    ]


@pytest.mark.parametrize(
    "options, said",
    [
        ({"prompt": "{txet}"}, "txet"),
        ({"out": "./in.csv"}, "is the input"),
        ({"out": "."}, "regular file"),
        ({"out": "out.xls"}, ".csv"),
        ({"out": "no/folder.csv"}, "cannot open"),
    ],
)
def test_a_mistake_costs_no_request(batch, server, tmp_path, options, said):
    ran = batch("text\na\n", **options)
    assert ran.status == 2 and said in ran.err and server.requests == []
    assert (tmp_path / "in.csv").read_text() == "text\na\n"


def test_ctrl_c_leaves_the_earlier_output_and_the_rows(batch, monkeypatch, tmp_path):
    def interrupt(*args):
        raise KeyboardInterrupt

    (tmp_path / "out.csv").write_text("yesterday's")
    with monkeypatch.context() as patch:
        patch.setattr(Report, "write", interrupt)
        assert batch("text\na\n").status == 130
    assert (tmp_path / "out.csv").read_text() == "yesterday's"
    assert "1 resumed" in batch("text\na\n").err
