"""Starting, following and stopping, from two handles on one store."""

import asyncio
import concurrent.futures
import contextvars
import os
import re
import threading
import uuid

import pytest

import reasonix
from reasonix import CancelledError, ConfigError, StreamInterruptedError, Text
from reasonix.testing import ScriptedProvider, call, cut, hang, pause, refuse, think
from reasonix.web import Runs, UnknownRunError, WorkerLostError, limits

from ..observe import PATIENCE, Seen, collect_garbage, eventually, is_private, our_threads
from .conftest import agent, done, on_both_stores


def look(city: str) -> str:
    return f"Sun in {city}"


@on_both_stores
def test_a_follower_gets_the_chunks_that_the_caller_would(runs, other, ends):
    def work():
        replies = ["Le", cut()], [think("Hm"), "ü\u2028\n\0", call("look", {"city": "Oslo"})], "Sun"
        return agent(ScriptedProvider(*replies), tools=[look], replay=reasonix.Retry(delay=0))

    expected = list(work()(threading.Event()))
    run = runs.start(work(), on_end=ends)
    assert list(other.follow(run)) == expected and other.done(run)
    assert ends.all == [expected[-1].result]
    for after in (1, 4, len(expected), len(expected) + 1):
        assert list(other.follow(run, after=after)) == expected[after:]


@on_both_stores
def test_news_wakes_followers_and_stops_runs_without_a_tick(runs, other, server, gate, monkeypatch):
    monkeypatch.setattr(limits, "TIDY_INTERVAL", 3600)
    monkeypatch.setattr(limits, "RENEW_INTERVAL", 3600)
    server.play(["a", pause(gate), "b", hang()])
    run = runs.start(agent(server.connect()))
    chunks = other.follow(run)
    assert next(chunks) == Text("a") and not other.done(run)
    gate.set()
    assert next(chunks) == Text("b")
    other.stop(run)
    assert server.disconnected.wait(PATIENCE)
    error = Seen(chunks).error
    assert type(error) is CancelledError and error.partial.text == "ab"
    assert error.messages[0].text == "hi"


@on_both_stores
def test_a_rejoin_loses_and_doubles_nothing(runs, other, monkeypatch):
    monkeypatch.setattr(limits, "PAGE_BATCHES", 2)
    monkeypatch.setattr(limits, "UNWRITTEN_SIZE", 300)
    words = [f"{n} " for n in range(60)]
    run, seen = runs.start(agent(ScriptedProvider(words))), []
    while len(seen) < len(words):
        chunks = other.follow(run, after=f" {len(seen)}" if seen else "")
        seen += [next(chunks).text for _ in range(6)]
        chunks.close()
    assert seen == words


@on_both_stores
def test_many_runs_and_followers_keep_apart(runs, other, gate):
    ids = [runs.start(agent(ScriptedProvider([pause(gate), f"{n}", "."]))) for n in range(20)]
    followers = [other.follow(run) for run in ids * 2]
    assert our_threads().count("reasonix-runs-poller") == 2
    with concurrent.futures.ThreadPoolExecutor(40) as pool:
        texts = pool.map(lambda chunks: Seen(chunks).text, followers)
        gate.set()
        assert list(texts) == [f"{n}." for n in range(20)] * 2


def test_an_error_is_raised_with_its_fields(runs, other, ends):
    provider = ScriptedProvider(refuse(400, "prompt is too long"))
    error = Seen(other.follow(runs.start(agent(provider), on_end=ends))).error
    assert type(error) is type(ends.wait()) is reasonix.ContextOverflowError
    assert (error.status, str(error)) == (400, str(ends.all[0]))


@pytest.mark.parametrize("reply", ["hello", call("look")])
def test_a_providers_run_ends_with_its_reply(runs, ends, reply):
    provider = ScriptedProvider(reply)
    run = runs.start(lambda cancel: provider.stream("hi", cancel=cancel), on_end=ends)
    assert [Seen(runs.follow(run)).reply] == ends.all


@on_both_stores
@pytest.mark.parametrize("by_agent", [True, False])
def test_followers_see_the_end_only_after_on_end(runs, other, ends, gate, by_agent):
    provider = ScriptedProvider("a")
    work = agent(provider) if by_agent else lambda cancel: provider.stream("hi")
    run = runs.start(work, on_end=lambda ending: (ends(ending), gate.wait(PATIENCE)))
    ends.wait()
    give_up = threading.Event()
    last = other.follow(run, after=2 if by_agent else 1, cancel=give_up)
    threading.Timer(0.05, give_up.set).start()
    assert Seen(last).chunks == [] and not other.done(run)
    gate.set()
    assert Seen(other.follow(run)).kinds[-1] == ("Finished" if by_agent else "Done")


def test_a_turn_with_calls_is_seen_while_its_tool_runs(runs, gate):
    def slow() -> str:
        return str(gate.wait(PATIENCE * 2))

    chunks = runs.follow(runs.start(agent(ScriptedProvider(call("slow"), "ok"), tools=[slow])))
    assert any(isinstance(chunk, reasonix.Done) for chunk in chunks)
    gate.set()
    assert next(chunks).message.text == "True"


def test_a_stopped_run_is_iterated_to_its_own_end(runs, other, ends):
    def work(cancel):
        cancel.wait(PATIENCE)
        yield from [Text("Bye"), done("Bye")]

    run = runs.start(work, on_end=ends)
    other.stop(run)
    assert Seen(other.follow(run)).reply.text == ends.wait().text == "Bye"
    other.stop(run)
    assert Seen(other.follow(run)).text == "Bye"


def test_a_followers_cancel_leaves_the_run_alone(runs, other, gate):
    run, cancel = runs.start(agent(ScriptedProvider(["a", pause(gate), "b"]))), threading.Event()
    chunks = other.follow(run, cancel=cancel)
    assert next(chunks) == Text("a")
    threading.Timer(0.02, cancel.set).start()
    error = Seen(chunks).error
    assert type(error) is CancelledError and error.partial.text == "a"
    gate.set()
    assert Seen(other.follow(run)).text == "ab"


def test_context_variables_reach_the_work_and_on_end(runs, ends):
    user = contextvars.ContextVar("user")
    user.set("ada")
    run = runs.start(lambda cancel: [Text(user.get()), done()], on_end=lambda _: ends(user.get()))
    assert Seen(runs.follow(run)).text == ends.wait() == "ada"


@on_both_stores
def test_a_wrong_owner_looks_like_an_unknown_id(runs, other):
    mine, nobodys = runs.new_id(owner=7), runs.new_id()
    assert re.fullmatch("[0-9a-f]{32}", mine)
    wrong = [(mine, "8"), (mine, None), (mine, ""), (nobodys, "7"), (nobodys, "null")]
    wrong += [(id, "7") for id in ("0" * 32, "", None, 7, f"{mine}\n", "\ud800", mine.encode())]
    messages = set()
    for method in (other.follow, other.sse, other.stop, other.done):
        for id, owner in wrong:
            with pytest.raises(UnknownRunError) as caught:
                method(id, owner=owner)
            messages.add(str(caught.value))
    assert len(messages) == 1 and not other.done(mine, owner="7")
    for owner in (uuid.uuid4(), "é\ud800\0"):
        assert not other.done(runs.new_id(owner=owner), owner=owner)


@on_both_stores
def test_a_pending_run_is_followed_and_claimed_once(runs, make, ends):
    provider, run = ScriptedProvider("once"), runs.new_id(owner="7")
    chunks, workers = runs.follow(run, owner="7"), [make() for _ in range(4)]

    def deliver(worker):
        try:
            return worker.run(agent(provider), id=run, on_end=ends)
        except ConfigError as error:
            return str(error)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        refusals = list(filter(None, pool.map(deliver, workers)))
    assert len(refusals) == 3 and "claimed before" in refusals[0] == deliver(runs)
    assert Seen(chunks).text == "once" and len(provider.requests) == len(ends.all) == 1
    with pytest.raises(UnknownRunError):
        runs.run(agent(provider), id="0" * 32)
    with pytest.raises(ConfigError, match="claimed before"):
        runs.run(agent(provider), id=runs.start(lambda cancel: [done()]))


@on_both_stores
def test_a_run_that_is_stopped_while_pending_sends_nothing(runs, other, ends):
    provider, run = ScriptedProvider("never"), runs.new_id()
    chunks = runs.follow(run)
    other.stop(run)
    assert "stopped before it began" in str(Seen(chunks).error) and runs.done(run)
    other.run(agent(provider), id=run, on_end=ends)
    error = ends.wait()
    assert type(error) is type(Seen(runs.follow(run)).error) is CancelledError
    assert error.messages[0].text == "hi" and provider.requests == []


@on_both_stores
def test_a_run_that_nobody_follows_is_cancelled(make, other, server, ends):
    server.play(["a", hang()])
    runs = make(linger=0.05)
    run, pending = runs.start(agent(server.connect()), on_end=ends), runs.new_id()
    assert str(ends.wait()) == "nobody followed the run for 0.05 s"
    assert type(Seen(other.follow(run)).error) is CancelledError
    eventually(lambda: other.done(pending))
    assert "nobody claimed or followed" in str(Seen(other.follow(pending)).error)


@on_both_stores
def test_a_run_lives_until_its_last_follower_has_left(make, ends):
    runs, first, second = make(linger=0.3), make(), make()
    for _ in range(20):  # Under load, a run may lapse before its followers have come.
        run = runs.new_id()
        stays, leaves = first.follow(run), second.follow(run)
        if not runs.done(run):
            break
    leaves.close()
    patient = make(linger=None).start(agent(ScriptedProvider(hang())))
    unfollowed = runs.new_id()
    eventually(lambda: runs.done(unfollowed))
    work = agent(ScriptedProvider(["a", hang()]))
    threading.Thread(target=lambda: runs.run(work, id=run, on_end=ends)).start()
    assert next(stays) == Text("a") and not runs.done(patient) and not ends.all
    del stays
    collect_garbage()
    assert "nobody followed" in str(ends.wait())


@on_both_stores
def test_a_run_is_deleted_after_its_end_but_not_under_a_follower(make, gate, store, request):
    runs = make(keep=0)
    run = runs.start(agent(ScriptedProvider([pause(gate), "a private answer"])))
    chunks = runs.follow(run)
    gate.set()

    def is_unknown():
        return isinstance(Seen(lambda: [runs.done(run)]).error, UnknownRunError)

    eventually(is_unknown)
    assert Seen(chunks).text == "a private answer"
    if "://" in store:
        eventually(lambda: not request.getfixturevalue("empty_redis").keys("*run:*"))
    else:
        eventually(lambda: "reasonix-runs-writer" not in our_threads())
        runs.close()
        with open(store, "rb") as file:
            assert b"private" not in file.read()


@on_both_stores
def test_closing_ends_runs_with_their_history_and_leaves_no_thread(runs, other, server, ends):
    server.play(["a", hang()])
    run = runs.start(agent(server.connect()), on_end=ends)
    chunks, waiting = other.follow(run), runs.follow(other.new_id())
    assert next(chunks) == Text("a")
    runs.close()
    (error,) = ends.all
    assert type(error) is WorkerLostError and type(Seen(chunks).error) is StreamInterruptedError
    assert "shutting down" in str(error) and error.partial.text == "a" and error.messages
    assert "closed" in str(Seen(waiting).error) and server.disconnected.wait(PATIENCE)
    other.close()
    eventually(lambda: not [name for name in our_threads() if re.match(r"reasonix-runs?\b", name)])
    assert runs.done(run)


def test_only_its_owner_can_read_the_file(make, tmp_path):
    (tmp_path / "touched").touch(0o644)
    for name in ("new", "touched"):
        runs = make(tmp_path / name)
        list(runs.follow(runs.start(lambda cancel: [done()])))
    assert set(map(is_private, tmp_path.iterdir())) == {True}


@pytest.mark.parametrize("path", ["here.db", "~/here.db"])
def test_a_relative_path_outlasts_a_change_of_directory(make, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    runs = make(path)
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    assert not make(tmp_path / "here.db").done(runs.new_id())


@pytest.mark.parametrize(
    "mistake, words",
    [
        (lambda runs, id: Runs(None), "a store is the path"),
        (lambda runs, id: Runs(":memory:"), "a store is the path"),
        (lambda runs, id: Runs("postgres://me:secret@127.0.0.1/db"), "a store is the path"),
        (lambda runs, id: Runs("redis://:secret@127.0.0.1:port"), "URL is not valid"),
        (lambda runs, id: Runs("no/such/folder"), "No such file"),
        (lambda runs, id: Runs("notes.txt"), "not a database"),
        (lambda runs, id: Runs("a", linger=-1), "linger must be"),
        (lambda runs, id: Runs("a", keep=None), "keep must be"),
        (lambda runs, id: runs.start(iter([])), "work must be a function"),
        (lambda runs, id: runs.run(list, id=id, on_end=[]), "on_end must be"),
        (lambda runs, id: runs.start(list, on_end=asyncio.sleep), "not async"),
        (lambda runs, id: runs.new_id(owner=object()), "such as user.pk"),
        (lambda runs, id: runs.follow(id, after=-1), "after must be"),
        (lambda runs, id: runs.sse(id, after="1e3"), "after must be"),
        (lambda runs, id: runs.sse(id, after="9" * 5000), "after must be"),
        (lambda runs, id: runs.follow(id, cancel=False), "threading.Event"),
        (lambda runs, id: runs.sse(id, protocol="aisdk"), "Did you mean 'ai-sdk'"),
        (lambda runs, id: Runs.headers(None), "no protocol"),
    ],
)
def test_a_mistake_is_named_at_the_call(runs, tmp_path, monkeypatch, mistake, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("These are my notes. " * 20)
    with pytest.raises(ConfigError, match=words) as caught:
        mistake(runs, runs.new_id())
    assert "secret" not in str(caught.value)
