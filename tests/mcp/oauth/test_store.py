"""Logins in a file, across processes, and as journals know them."""

import base64
import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

import reasonix
from reasonix import AuthError, ConfigError
from reasonix.mcp import OAuth
from reasonix.mcp.oauth.login import Login, log_out
from reasonix.mcp.server import identity
from reasonix.testing import ScriptedProvider, call

from ...observe import PATIENCE, eventually
from .test_login import result

FIXTURE = Path(__file__).parents[2] / "formats" / "mcp-logins-1.sqlite"
posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork, or Unix permissions")


def sql(store, statement):
    with contextlib.closing(sqlite3.connect(store)) as db, db:
        return db.execute(statement).fetchall()


def workers(guarded, store, how, *journal):
    """Return what nine calls from three processes give, just after their token has expired."""
    if how == "gevent":
        pytest.importorskip("gevent")
    script = Path(__file__).with_name("workers.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, script, guarded.where, store, how, *journal], **pipes
    ) as child:
        assert child.stdout.readline() == "ready\n"
        guarded.expire()
        return child.communicate("\n", timeout=3 * PATIENCE)[0].splitlines()


def test_a_stored_login_needs_no_browser_and_leaves_no_old_token(guarded, store):
    guarded.connect(guarded.auth(store=store))
    guarded.expire()
    assert result(guarded.connect(OAuth(store=store)).tools()).text == "3"
    kept = [token for token in guarded.issuer.issued if token.encode() in store.read_bytes()]
    assert kept == guarded.issuer.issued[-2:] and list(store.parent.iterdir()) == [store]


@posix
def test_the_file_is_for_its_owner_alone(guarded, store):
    guarded.connect(guarded.auth(store=store))
    assert (store.stat().st_mode & 0o777, store.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    store.chmod(0o644)
    guarded.connect(OAuth(store=store))
    assert store.stat().st_mode & 0o777 == 0o600


def test_version_1(tmp_path):
    store = shutil.copy(FIXTURE, tmp_path)
    login = Login(OAuth(store=store, scope="read"), "it", "https://mcp.test/mcp")
    assert login.identity() == ("0123456789abcdef0123456789abcdef", 0)
    assert login.sign(None).headers == {"Authorization": "Bearer example-access"}
    assert login.redact("example-refresh") == "[redacted]"


def test_a_file_that_cannot_be_used_is_left_alone_before_any_login(guarded, store, tmp_path):
    guarded.connect(guarded.auth(store=store))
    sql(store, "UPDATE logins SET login = '[]'")
    sql(newer := shutil.copy(store, tmp_path / "newer"), "PRAGMA user_version = 2")
    (notes := tmp_path / "notes").write_text("my notes, which are not a database")
    for path, said in (
        (store, "damaged"),
        (newer, "Upgrade reasonix"),
        (notes, "not a database"),
        (notes / "below", "cannot use the store"),
    ):
        with pytest.raises(ConfigError, match=said):
            guarded.connect(guarded.auth(store=path))
    assert len(guarded.pages) == 1 and notes.read_text().startswith("my notes")


@posix
@pytest.mark.parametrize("how", ["threads", "gevent"])
def test_processes_that_share_a_store_refresh_once(guarded, store, how):
    calls = lambda: sum(m.get("method") != "tools/list" for m in guarded.messages)  # noqa: E731
    guarded.connect(guarded.auth(store=store))
    before = calls()
    # The refresh waits until the others have been refused too.
    guarded.issuer.before["/token"] = lambda form: eventually(lambda: calls() >= before + 6)
    assert workers(guarded, store, how) == ["3"] * 9
    assert (guarded.refreshes, len(guarded.issuer.forms("/authorize"))) == (1, 1)


@posix
def test_without_a_store_a_fork_leaves_the_refresh_token_to_its_parent(guarded):
    assert workers(guarded, "", "threads") == ["3"] * 9
    assert (guarded.refreshes, len(guarded.issuer.forms("/authorize"))) == (1, 3)


def test_a_killed_holders_lease_lapses_and_the_wait_can_be_cancelled(guarded, store):
    tools = guarded.connect(guarded.auth(store=store)).tools()
    sql(store, f"UPDATE logins SET holder = 'killed', held_since = {time.time()}")
    guarded.expire()
    with pytest.raises(reasonix.DeadlineError):
        result(tools, timeout=0.3)
    assert guarded.refreshes == 0
    sql(store, "UPDATE logins SET held_since = held_since - 31")
    assert result(tools).text == "3"


def test_a_refresh_in_flight_does_not_undo_a_logout(guarded, store):
    del guarded.issuer.metadata["revocation_endpoint"]
    tools = guarded.connect(guarded.auth(store=store)).tools()
    guarded.expire()
    guarded.issuer.before["/token"] = lambda form: log_out(str(store), None, None)
    result(tools)
    with pytest.raises(AuthError, match="asks for a login"):
        guarded.connect(OAuth(store=store))


@pytest.mark.parametrize("asks_late", [False, True])
def test_a_batchs_journal_tells_logins_apart_but_not_tokens(guarded, store, tmp_path, asks_late):
    def requests_for(auth):
        provider = ScriptedProvider("done")
        tools = guarded.connect(auth).tools()
        agent = reasonix.Agent(provider, tools=tools)
        list(reasonix.run_many(agent, ["a"], journal=tmp_path / "journal"))
        assert result(tools).text == "3"
        guarded.expire()
        return len(provider.requests)

    if asks_late:
        guarded.needs = dict.fromkeys(["server/discover", "tools/list"])
    assert requests_for(guarded.auth(store=store)) == 1
    assert [requests_for(guarded.auth(store=store)) for _ in range(2)] == [0, 0]
    assert requests_for(guarded.auth(store=tmp_path / "another")) == 1
    log_out(str(store), None, None)
    assert requests_for(guarded.auth(store=store)) == 1
    assert [requests_for(guarded.program(client_id=name)) for name in "aba"] == [1, 1, 0]


def token_of(account, new):
    """Return what makes JWTs that name `account`. For None, they are opaque."""
    claims = base64.urlsafe_b64encode(json.dumps({"sub": account}).encode()).rstrip(b"=")
    return (lambda kind: f"e30.{claims.decode()}.{new(kind)}") if account else new


@pytest.mark.parametrize(("second", "requests"), [("ann", 1), ("bob", 2)])
def test_more_scope_for_another_account_is_another_login(guarded, tmp_path, second, requests):
    new, provider = guarded.issuer.new, ScriptedProvider("done")
    guarded.issuer.new, guarded.needs = token_of("ann", new), {"add": "write"}
    tools = guarded.connect().tools()
    agent = reasonix.Agent(provider, tools=tools)
    list(reasonix.run_many(agent, ["a"], journal=tmp_path / "journal"))
    guarded.issuer.new = token_of(second, new)
    assert result(tools).text == "3" and len(guarded.pages) == 2
    list(reasonix.run_many(agent, ["a"], journal=tmp_path / "journal"))
    assert len(provider.requests) == requests


@pytest.mark.parametrize("key", [None, "tenant 7"])
@pytest.mark.parametrize(("first", "second"), [(None, None), ("ann", None), (None, "ann")])
def test_more_scope_for_an_account_that_is_not_named_needs_the_users_word(
    guarded, store, tmp_path, first, second, key
):
    def resumed(journal="journal", key=key, **options):
        provider = ScriptedProvider(call("add", {"a": 1, "b": 2}), "done")
        agent = reasonix.Agent(provider, tools=guarded.connect(guarded.auth(store=store)).tools())
        (row,) = reasonix.run_many(agent, ["a"], journal=tmp_path / journal, key=key, **options)
        assert row.result.messages[2].text == "3"
        return row.resumed

    new = guarded.issuer.new
    guarded.issuer.new, guarded.needs = token_of(first, new), {"add": "write"}
    guarded.connect(guarded.auth(store=store))
    guarded.issuer.new = token_of(second, new)
    assert not resumed() and len(guarded.pages) == 2  # Its tool asked for more scope.
    with pytest.raises(ConfigError, match=r"same account.*server_moved=True"):
        resumed()
    assert [resumed("new journal"), resumed("new journal"), resumed(key="bob")] == [0, 1, 0]
    with pytest.raises(ConfigError, match="same account"):
        resumed()
    assert resumed(server_moved=True) and resumed()


def test_a_server_without_a_login_keeps_its_stored_key(start):
    far = start("http", "new")
    tool = far.connect().tools(repeatable=True)[0]
    assert tool.identity() == {"server": identity(far.where, {}, {}), "name": "add"}
    assert tool.repeatable
