import contextlib
import os
import pickle
import shutil
import sqlite3
import threading
from pathlib import Path

import pytest

import reasonix
from reasonix import Cached
from reasonix.formats import database
from reasonix.testing import ScriptedProvider, call, cut, hang, think

from ..observe import PATIENCE, VENDORS, Seen

pytest_plugins = ["pytester"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.sqlite"


def test_a_whole_turn_comes_back_free_and_a_cut_one_is_not_kept(server, path):
    server.play(["hal", cut()], [think("Hm."), "whole", call("f", {"a": 1})], "never")
    model = Cached(server.connect("anthropic", price=reasonix.Price(1, 1)), path)
    assert Seen(model.stream("hi")).interrupted
    first, again = Seen(model.stream("hi")), Seen(model.stream("hi"))
    assert again.reply == first.reply and again.kinds == first.kinds and len(server.requests) == 2
    assert first.reply.usage.cost > 0 and again.reply.usage.cost == 0
    assert path.stat().st_mode & 0o077 == 0 and list(path.parent.glob("cache*")) == [path]


def test_the_name_and_every_setting_are_part_of_the_key(server, path):
    server.play("one", "two", "three")
    asked = [("openai", {}), ("openai", {"temperature": 0}), ("anthropic", {})] * 2
    texts = [Cached(server.connect(v), path).complete("hi", **s).text for v, s in asked]
    assert texts == ["one", "two", "three"] * 2


def test_a_run_with_tools_replays_offline_and_runs_its_tools(path):
    looked = []

    def look(city: str) -> int:
        looked.append(city)
        return 4

    live = ScriptedProvider(call("look", {"city": "Oslo"}), "Four.")
    first = reasonix.Agent(Cached(live, path), tools=[look]).run("?")
    offline = Cached(ScriptedProvider(), path, offline=True)
    again = reasonix.Agent(offline, tools=[look]).run("?", max_cost=1)
    assert (again, again.usage.cost, looked) == (first, 0, ["Oslo", "Oslo"])


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_run_that_is_stored_at_a_pause_finds_the_turns_of_one_that_never_paused(
    server, path, vendor
):
    def look(city: str, days: float) -> str:
        return f"{city}: {days}"

    def pause(asked):
        raise reasonix.ApprovalPending

    calls = call("look", {"days": 1.0, "city": "Tromsø"}), call("look", '{"city": ')
    server.play([think("Hm."), "Let me look.", *calls], "Cold.")
    first = reasonix.Agent(Cached(server.connect(vendor), path), tools=[look]).run("?")
    offline = reasonix.Agent(Cached(server.connect(vendor), path, offline=True), tools=[look])
    stored = reasonix.dumps(Seen(offline.stream("?", approve=pause)).error.messages)
    assert offline.run(reasonix.loads(stored)).messages == first.messages
    assert len(server.requests) == 2


def test_offline_a_miss_is_an_error_and_no_file_is_made(path):
    model = Cached(ScriptedProvider("never"), path, offline=True)
    for ask in (lambda: model.complete("hi"), lambda: model.embed("hi"), model.models):
        with pytest.raises(reasonix.ConfigError, match="offline"):
            ask()
    assert not path.exists()


def test_embeddings_and_counts_are_kept(path):
    class Embedder(ScriptedProvider):
        def _embed(self, texts, dimensions, purpose, cancel):
            return reasonix.Embeddings([[0.1, 2.0]], reasonix.Usage(3))

    made, count = Cached(Embedder(), path).embed("hi"), Cached(Embedder(), path).count_tokens("hi")
    offline = Cached(ScriptedProvider(), path, offline=True)
    assert (offline.embed("hi"), offline.count_tokens("hi")) == (made, count)
    assert offline.embed("hi").usage.cost == 0


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_stopping_closes_the_socket_and_keeps_nothing(server, path, how):
    server.play(["half", hang()], "whole")
    model, stop = Cached(server.connect(), path), threading.Event()
    stream = model.stream("hi", cancel=stop)
    if how == "cancel":
        next(stream)
        stop.set()
        assert Seen(stream).error.usage.estimated
    stream.close()
    assert server.disconnected.wait(PATIENCE) and model.complete("hi").text == "whole"


def test_a_file_that_cannot_be_used_is_refused_at_once(path):
    path.write_text("my notes, and no database at all" * 9)
    wrong = [path, path.parent / "no" / "c", 3, "", ":memory:", "a\0b"]
    for where, offline in [(path, True), *((where, False) for where in wrong)]:
        with pytest.raises(reasonix.ConfigError, match="cache"):
            Cached(ScriptedProvider(), where, offline=offline)
    with pytest.raises(reasonix.ConfigError, match="takes a provider"):
        Cached("openai/m", path)


def test_a_damaged_answer_is_asked_for_again(path):
    model = Cached(ScriptedProvider("one", "two"), path)
    model.complete("hi")
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE answers SET answer = '{'")
    with pytest.raises(reasonix.ConfigError, match="damaged"):
        Cached(ScriptedProvider(), path, offline=True).complete("hi")
    assert [model.complete("hi").text for _ in range(2)] == ["two", "two"]


def test_an_answer_that_cannot_be_kept_still_arrives(path, caplog):
    def reply(request):
        path.write_text("damaged meanwhile" * 99)
        return "paid for"

    assert Cached(ScriptedProvider(reply), path).complete("hi").text == "paid for"
    assert "cannot write to the cache" in caplog.text


def test_it_pickles_and_stands_for_its_provider(server, path):
    server.play("hi")
    inner = server.connect(price=reasonix.Price(1, 2), context_window=9)
    with pickle.loads(pickle.dumps(Cached(inner, path))) as model:
        assert (model.name, model.price, model.context_window) == (inner.name, inner.price, 9)
        assert (model.complete("hi").text, model.models()) == ("hi", ["scripted"])


def test_deleting_the_file_starts_over(path):
    model = Cached(ScriptedProvider("one", "two"), path)
    model.complete("hi")
    path.unlink()
    assert [model.complete("hi").text for _ in range(2)] == ["two", "two"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_while_a_thread_has_the_file_locked_can_use_it(path, monkeypatch):
    model = Cached(ScriptedProvider("one", "two"), path)
    model.complete("hi")
    locked, forking, check = threading.Event(), threading.Event(), database._check_or_create

    def check_until_the_fork(*args):
        if not locked.is_set():
            locked.set()
            forking.wait(PATIENCE)
        check(*args)

    monkeypatch.setattr(database, "_check_or_create", check_until_the_fork)
    thread = threading.Thread(target=model.complete, args=["hi"])
    thread.start()
    assert locked.wait(PATIENCE)
    forking.set()
    if (pid := os.fork()) == 0:
        try:
            os._exit(model.complete("hi").text != "one")
        finally:
            os._exit(2)
    thread.join()
    assert os.waitpid(pid, 0)[1] == 0


def test_a_cache_of_version_1_opens(path):
    shutil.copy(Path(__file__).parent.parent / "formats" / "cache-1.sqlite", path)
    assert Cached(ScriptedProvider(), path, offline=True).complete("hi").text == "Hello."


def test_the_fixture_records_once_and_replays_with_no_key(pytester, server, monkeypatch):
    server.play("Oslo")
    pytester.makepyfile(
        test_app="""
        def test_capital(recorded_model):
            assert recorded_model("openai/m").complete("Capital?").text == "Oslo"
        """
    )
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    pytester.runpytest_inprocess().stdout.fnmatch_lines(["*--reasonix-record*"])
    with monkeypatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", "a-real-key")
        pytester.runpytest_inprocess("--reasonix-record").assert_outcomes(passed=1)
    pytester.runpytest_inprocess().assert_outcomes(passed=1)
    assert len(server.requests) == 1
    assert b"a-real-key" not in (pytester.path / "recordings" / "test_app.sqlite").read_bytes()
