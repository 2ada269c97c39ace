import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from reasonix.testing import ScriptedProvider, ScriptedServer, raw, refuse

FORMATS = Path(__file__).parent.parent / "formats"


@pytest.fixture
def embed(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(data, *flags, name="in.txt", **how):
        Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
        usual = {"-o": "out.jsonl", "--dimensions": 8, **dict(zip(model[::2], model[1::2]))}
        words = [word for pair in usual.items() if pair[0] not in flags for word in pair]
        return cli("embed", name, *words, *flags, **how)

    return run


def written():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def asked(server):
    return [text for request in server.requests for text in request.json["input"]]


def vector(text, dimensions):
    return ScriptedProvider().embed(text, dimensions=dimensions).vectors[0]


def ok(text):
    return {"embedding": vector(text, 8), "status": "ok", "error": None}


@pytest.mark.parametrize(
    "name, data",
    [
        ("in.txt", "café\n\nb c\n"),
        ("in.csv", "Text\r\ncafé\r\n\r\nb c".encode("utf-8-sig")),
        ("in.tsv", "text\ncafé\nb c".encode("utf-16")),
        ("in.jsonl", '{"text": "café"}\n"b c"'),
    ],
)
def test_each_row_gets_a_line_with_its_vector(embed, name, data):
    ran = embed(data, name=name)
    assert (ran.status, ran.out) == (0, "")
    assert "2 rows: 2 ok; 0 resumed; 3 tokens; wrote out.jsonl" in ran.err
    lines = [{key.lower(): value for key, value in line.items()} for line in written()]
    assert lines == [{"text": text, **ok(text)} for text in ("café", "b c")]


def test_columns_are_kept_and_a_row_without_text_is_not_sent(embed, server):
    data = "Report\n\nid;status;title;body\n1;new;A;x\n2;old;;\n3;new;A;x\n"
    ran = embed(data, "--text", "{title}: {body}", name="in.csv")
    assert ran.status == 0 and "header is row 3" in ran.err and "2 ok, 1 empty" in ran.err
    first, empty, third = written()
    assert first == {"id": "1", "_status": "new", "title": "A", "body": "x", **ok("A: x")}
    assert (empty["embedding"], empty["status"], third["id"]) == (None, "empty", "3")
    assert asked(server) == ["A: x"]
    assert embed(data, "--text", "body", name="in.csv").status == 0
    assert written()[0]["embedding"] == vector("x", 8)


def test_a_stopped_run_goes_on_and_pays_for_no_row_twice(embed, server):
    rows = [f"row {n}" for n in range(100)]
    server.play("", refuse(401))
    ran = embed("\n".join(rows))
    assert ran.status == 1 and "goes on from here" in ran.err and not Path("out.jsonl").exists()
    paid = server.requests[0].json["input"]
    server.play()
    ran = embed("\n".join(["new", *rows]), terminal=True)
    assert f"{len(paid)} resumed" in ran.err and "101/101" in ran.err
    assert asked(server) == ["new", *rows[len(paid) :]]
    assert written() == [{"text": text, **ok(text)} for text in ["new", *rows]]


@pytest.mark.parametrize("flags", [("--purpose", "query"), ("--dimensions", 4), ("-m", "openai/b")])
def test_vectors_that_were_asked_for_otherwise_are_not_reused(embed, server, flags):
    assert embed("a").status == embed("a", *flags).status == embed("a").status == 0
    assert asked(server) == ["a", "a"]


def test_a_text_that_is_too_long_fails_alone(embed, server):
    too_long = refuse(400, "maximum input length is 8192 tokens")
    server.play(lambda request: too_long if "a long one" in request.json["input"] else "")
    ran = embed("a\na long one\nb\nc\nd")
    assert ran.status == 1 and "4 ok, 1 failed" in ran.err and "too long" in ran.err
    assert [line["status"] for line in written()] == ["ok", "failed", "ok", "ok", "ok"]
    assert "8192" in written()[1]["error"] and written()[4] == {"text": "d", **ok("d")}


def test_vectors_of_two_sizes_never_share_a_file(cli, model, server, embed):
    assert embed("a").status == 0
    command = ("embed", "in.txt", "-o", "out.jsonl", *model)
    assert cli(*command).status == 0
    Path("in.txt").write_text("a\nb")
    server.play(raw(b'{"data": [{"embedding": [1]}]}'))
    ran = cli(*command)
    assert ran.status == 1 and "another size" in ran.err and len(written()) == 1


def test_an_input_that_changes_during_the_run_is_no_success(embed, server):
    server.play(lambda request: Path("in.txt").write_text("other") and "")
    ran = embed("a")
    assert ran.status == 2 and "changed" in ran.err and not Path("out.jsonl").exists()


@pytest.mark.parametrize(
    "flags, said",
    [
        (("-o", "in.txt"), "is the input"),
        (("-o", "out.csv"), "JSON Lines"),
        (("-o", "."), "not a regular file"),
        (("-o", "no/such/out.jsonl"), "cannot open"),
        (("--dimensions", 0), "--dimensions"),
        (("--text", "{body}"), "{body}"),
        (("-m", "anthropic/m"), "no embeddings"),
    ],
)
def test_a_mistake_is_named_before_any_request(embed, server, flags, said):
    ran = embed("a", *flags)
    assert (ran.status, server.requests) == (2, []) and said in ran.err


def test_two_runs_do_not_share_a_journal(embed):
    embed("a")
    with contextlib.closing(sqlite3.connect("out.jsonl.journal")) as other:
        other.execute("BEGIN EXCLUSIVE")
        ran = embed("a")
    assert ran.status == 2 and "another run" in ran.err


def test_a_journal_of_version_1_resumes(embed, server):
    shutil.copy(FORMATS / "embed-journal-1.sqlite", "out.jsonl.journal")
    assert "2 resumed" in embed("café\nb c").err and not server.requests
    assert written() == [{"text": text, **ok(text)} for text in ("café", "b c")]


def test_a_journal_of_version_2_resumes_and_knows_its_address_and_its_output(embed, server):
    shutil.copy(FORMATS / "embed-journal-2.sqlite", "out.jsonl.journal")
    lines = [{"text": text, **ok(text)} for text in ("café", "b c")]
    Path("out.jsonl").write_bytes("".join(json.dumps(line) + "\n" for line in lines).encode())
    assert "another address" in embed("b c\ncafé").err
    ran = embed("b c\ncafé", "--server-moved")
    assert "2 resumed" in ran.err and "kept" not in ran.err and not server.requests
    assert written() == lines[::-1]


def test_another_servers_vectors_are_not_resumed_unless_it_has_only_moved(embed, server):
    with ScriptedServer(refuse(401)) as mistyped, ScriptedServer() as other:
        assert embed("a", "--base-url", mistyped.url).status == 1
        assert embed("a").status == 0
        ran = embed("a", "--base-url", other.url)
        assert ran.status == 2 and "delete the journal" in ran.err and "--server-moved" in ran.err
        assert "1 resumed" in embed("a", "--base-url", other.url, "--server-moved").err
        assert embed("a", "--base-url", other.url).status == 0 and not other.requests
    assert embed("a").status == 2 and asked(server) == ["a"]
    assert other.url.encode() not in Path("out.jsonl.journal").read_bytes()


def test_an_output_that_was_edited_or_has_more_rows_is_kept(embed):
    embed("a")
    assert "kept" not in embed("b\na").err
    both = Path("out.jsonl").read_text()
    assert "kept as out.kept-1.jsonl" in embed("a").err
    Path("out.jsonl").write_text("mine")
    assert "kept as out.kept-2.jsonl" in embed("a").err
    assert [Path(f"out.kept-{n}.jsonl").read_text() for n in (1, 2)] == [both, "mine"]
    assert written() == [{"text": "a", **ok("a")}]


def test_a_workbook_and_another_encoding_read_as_in_a_batch(embed):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["id", "text"])
    book.active.append([7, "привет"])
    book.create_sheet("Notes")
    book.save("book.xlsx")
    ran = embed(Path("book.xlsx").read_bytes(), name="in.xlsx")
    assert ran.status == 0 and "reading the sheet Sheet" in ran.err
    assert written() == [{"id": 7, "text": "привет", **ok("привет")}]
    assert "1 resumed" in embed("привет".encode("cp1251"), "--encoding", "cp1251").err


@pytest.mark.parametrize("fault", ["Too many input tokens", "Something else is wrong"])
def test_what_was_paid_for_beside_a_failure_is_not_asked_for_again(
    cli, server, tmp_path, monkeypatch, fault
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_KEY", "made-up-key")
    monkeypatch.setattr("reasonix.providers.embedding.AT_ONCE", 4 if "many" in fault else 1)
    paid, refused = [], {"a long one"}

    def reply(request):
        text = request.json["inputText"]
        return refuse(400, fault) if text in refused else paid.append(text) or ""

    server.play(reply)
    Path("in.txt").write_text("\n".join([*"abcdefghijk", "a long one", "l", "m"]))
    command = ["embed", "in.txt", "-o", "out.jsonl", "-m", "bedrock/amazon.titan-embed-text-v2:0"]
    command += ["--base-url", server.url, "--key-env", "MY_KEY"]
    assert cli(*command).status == 1
    refused.clear()
    assert cli(*command).status == 0
    assert sorted(paid) == sorted(line["text"] for line in written())


def test_a_damaged_vector_is_named_and_never_written(embed):
    embed("a")
    before = written()
    with contextlib.closing(sqlite3.connect("out.jsonl.journal")) as journal, journal:
        journal.execute("UPDATE vectors SET vector = substr(vector, 2)")
    ran = embed("a")
    assert ran.status == 2 and "out.jsonl.journal is damaged" in ran.err and written() == before


def test_a_field_that_a_row_lacks_is_not_made_up(embed):
    assert embed('{"text": "a", "id": 1}\n{"text": "b"}', name="in.jsonl").status == 0
    assert written() == [{"text": "a", "id": 1, **ok("a")}, {"text": "b", **ok("b")}]
