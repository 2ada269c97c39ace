"""Where files are kept, who can read them, and those that another program has open."""

import json
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

import reasonix
from reasonix import textfile
from reasonix.mcp.oauth.store import LoginFile

from ..cli.conftest import cli, model  # noqa: F401
from .system import is_private, let_everyone_read, open_elsewhere


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, in which everyone can read a new file."""
    let_everyone_read(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("text\na\nb\n")
    assert not is_private("in.csv")
    return tmp_path


@pytest.fixture
def batch(cli, server, model, folder):  # noqa: F811
    server.play(lambda request: request.json["messages"][0]["content"].upper())
    return lambda: cli("batch", "in.csv", "--prompt", "{text}", "-o", "out.csv", *model)


def test_what_we_make_is_private_in_a_folder_that_is_not(batch, server, folder):
    assert batch().status == 0
    traced = reasonix.connect("openai/m", base_url=server.url, trace="trace")
    with reasonix.Journal("runs.db") as journal:
        reasonix.Agent(traced).run("hi", journal=journal, id="1")
        made = set(os.listdir()) - {"in.csv"}
        assert made > {"out.csv", "trace", "runs.db", "runs.db-wal", "runs.db-shm"}
        assert [name for name in made if not is_private(name)] == []


def test_what_a_write_replaces_is_private_while_it_lies_beside_the_file(folder, monkeypatch):
    def connect(*args, real=sqlite3.connect, **options):
        db = real(*args, **options)
        db.create_function("look", 0, lambda: seen.append(is_private("logins-journal")) or "")
        return db

    seen, logins = [], LoginFile(str(folder / "logins"))
    monkeypatch.setattr(sqlite3, "connect", connect)
    for _ in range(2):  # The first row is written by the time that the second looks.
        logins.rows("REPLACE INTO logins (key, login) VALUES ('a', ''), ('b', look())")
    logins.rows("SELECT 1")
    assert seen == [True, True] and sorted(os.listdir()) == ["in.csv", "logins"]


def test_a_store_of_logins_that_a_copy_left_open_becomes_private(folder):
    LoginFile(str(folder / "logins")).rows("SELECT 1")
    let_everyone_read("logins")
    assert LoginFile(str(folder / "logins")).records() == [] and is_private("logins")


def test_an_output_that_was_shared_stays_so(batch):
    batch()
    let_everyone_read("out.csv")
    assert batch().status == 0 and not is_private("out.csv")


@pytest.mark.parametrize("others_may_read", [True, False])
@pytest.mark.parametrize("is_edited", [True, False])
def test_an_output_that_excel_has_open_loses_no_row(
    batch, server, folder, others_may_read, is_edited
):
    batch()
    old = (folder / "out.csv").read_bytes() + b"mine\r\n" * is_edited
    (folder / "out.csv").write_bytes(old)
    (folder / "in.csv").write_text("text\na\nb\nc\n")
    with open_elsewhere("out.csv", others_may_read=others_may_read):
        ran = batch()
    assert ran.status == 1 and "Excel" in ran.err and "out.new-1.csv" in ran.err
    new = (folder / "out.new-1.csv").read_text()
    assert new.split()[1:] == ["a,A,ok,", "b,B,ok,", "c,C,ok,"]
    assert (folder / "out.csv").read_bytes() == old and not list(folder.glob("*.kept-*"))

    assert batch().status == 0 and (folder / "out.csv").read_text() == new
    assert len(server.requests) == 3
    assert [path.read_bytes() for path in folder.glob("*.kept-*")] == [old] * is_edited


def test_an_input_that_excel_has_open_is_read(batch):
    with open_elsewhere("in.csv"):
        assert batch().status == 0


def test_writers_to_one_trace_append_byte_for_byte(folder):
    one, other = (textfile.open_to_append("trace") for _ in range(2))
    for descriptor, line in (one, b"a\n"), (other, b"b\n"), (one, b"c\n"):
        os.lseek(descriptor, 0, os.SEEK_SET)
        os.write(descriptor, line)
    os.close(one), os.close(other)
    assert (folder / "trace").read_bytes() == b"a\nb\nc\n"


def test_writers_to_one_trace_at_the_same_moment_overwrite_nothing(folder):
    def write(number):
        descriptor = textfile.open_to_append("trace")
        for _ in range(300):
            os.write(descriptor, b"%d\n" % number)
        os.close(descriptor)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(4)))
    assert sorted((folder / "trace").read_bytes()) == sorted(b"0\n1\n2\n3\n" * 300)


def test_data_is_local_but_a_store_of_release_0_2_is_still_found(cli, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.delenv("XDG_DATA_HOME")
    for name in "APPDATA", "LOCALAPPDATA":
        monkeypatch.setenv(name, str(tmp_path / name))
    assert cli("broker", "token", "add", "ann").status == 0
    assert is_private(tmp_path / "LOCALAPPDATA/reasonix/broker.db")
    assert not (tmp_path / "APPDATA").exists()

    (tmp_path / "LOCALAPPDATA").rename(tmp_path / "APPDATA")
    assert "ann" in cli("broker", "token", "list").out
    assert not (tmp_path / "LOCALAPPDATA").exists()


def test_the_config_file_roams(cli, server, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setenv("APPDATA", str(tmp_path))
    (tmp_path / "reasonix").mkdir()
    text = f"default = 'lab/m'\nendpoints.lab.base_url = {json.dumps(server.url)}"
    (tmp_path / "reasonix/config.toml").write_text(text)
    server.play("hello")
    assert cli("ask", "hi").out == "hello\n"
