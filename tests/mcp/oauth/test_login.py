"""Logging in, renewing a token, and what becomes of the call that met the refusal."""

import contextlib
import logging
import pickle
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl, urlsplit

import pytest
import requests

import reasonix
import reasonix.mcp
from reasonix import AuthError, CancelledError, ConfigError
from reasonix.mcp import OAuth
from reasonix.testing import ScriptedProvider, call

from ...observe import PATIENCE, eventually
from ...sockets import free_port, is_listening
from .. import fake
from ..conftest import use
from .guarded import SECRET, Guarded

SUM = {"a": 1, "b": 2}


def agent_for(tools, name="add", **options):
    return reasonix.Agent(ScriptedProvider(call(name, SUM), "done"), tools=tools, **options)


def result(tools, name="add", **options):
    return agent_for(tools, name).run("Go.", **options).messages[2]


def fields(url):
    return dict(parse_qsl(urlsplit(url).query))


@pytest.mark.parametrize("era", ["new", "old"])
def test_a_person_logs_in_once_and_an_expired_token_is_refreshed(era):
    with Guarded(era) as guarded:
        tools = guarded.connect(headers={"X-Team": "search"}).tools()
        (page,), (client,) = guarded.pages, guarded.issuer.forms("/register")
        assert (page["resource"], page["scope"]) == (guarded.where, "read")
        assert page["code_challenge_method"] == "S256" and len(page["state"]) > 40
        assert client["application_type"] == "native"
        assert not is_listening(urlsplit(page["redirect_uri"]).port)
        guarded.expire()
        assert result(tools).text == "3"
        assert (len(guarded.ran), guarded.refreshes, len(guarded.pages)) == (1, 1, 1)
        assert sum(m.get("method") == "initialize" for m in guarded.messages) == (era == "old")
        described = [handler.headers for handler, _ in guarded.seen if handler.path != "/mcp/"]
        for headers in [*described, *(headers for _, _, headers in guarded.issuer.seen)]:
            assert "X-Team" not in headers and "Authorization" not in headers


@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post"])
def test_a_program_logs_in_as_itself_and_its_secret_is_not_stored(guarded, store, method):
    guarded.issuer.metadata["token_endpoint_auth_methods_supported"] = [method]
    tools = guarded.connect(guarded.program(store=store, scope="read more")).tools()
    guarded.expire()
    assert result(tools).text == "3"
    forms = guarded.issuer.forms("/token", "client_credentials")
    assert [form["scope"] for form in forms] == ["read more"] * 2
    assert ("client_secret" in forms[0]) == method.endswith("post")
    assert b"s3cret" not in store.read_bytes() and not guarded.pages


def test_a_secret_with_a_browser_is_a_persons_login(guarded, store):
    uri = f"http://localhost:{free_port()}/back"
    auth = guarded.program(store=store, open_url=guarded.browser, redirect_uri=uri)
    tools = guarded.connect(auth).tools()
    guarded.expire()
    assert result(tools).text == "3" and guarded.refreshes == 1
    assert [page["redirect_uri"] for page in guarded.pages] == [uri]
    assert b"s3cret" not in store.read_bytes() and not guarded.issuer.forms("/register")


def test_many_threads_share_one_refresh_and_one_page(guarded):
    tools = guarded.connect().tools()
    for pages in (1, 2):
        guarded.expire()
        with ThreadPoolExecutor(12) as pool:
            assert {each.text for each in pool.map(result, [tools] * 12)} == {"3"}
        assert (guarded.refreshes, len(guarded.pages)) == (pages, pages)
        guarded.issuer.refresh.clear()


def test_a_token_is_refreshed_before_it_expires(guarded, monkeypatch):
    tools, later = guarded.connect().tools(), time.time() + 3590
    monkeypatch.setattr(time, "time", lambda: later)
    before = len(guarded.seen)
    assert result(tools).text == "3"
    assert (guarded.refreshes, len(guarded.seen)) == (1, before + 1)


@pytest.mark.parametrize("failure", [(503, {}), (403, "a proxy's page"), (200, "<html>")])
def test_a_refresh_that_fails_in_passing_keeps_the_login(guarded, failure):
    tools = guarded.connect().tools()
    guarded.expire()
    guarded.issuer.before["/token"] = lambda form: failure
    assert result(tools).text.startswith("Not run: the login server")
    assert guarded.refreshes == 1
    guarded.issuer.before.clear()
    assert result(tools).text == "3" and len(guarded.pages) == 1


def test_a_failed_early_refresh_leaves_the_token_that_still_works(guarded):
    guarded.issuer.more = {"expires_in": "0.000001"}
    guarded.issuer.before["/token"] = lambda form: (
        (400, {"error": "server_error"}) if form["grant_type"] == "refresh_token" else None
    )
    tools = guarded.connect().tools()
    assert result(tools).text == "3" and guarded.refreshes and len(guarded.pages) == 1


def test_a_client_that_the_issuer_forgot_is_registered_again(guarded):
    tools = guarded.connect().tools()
    guarded.issuer.before["/token"] = lambda form: (
        (401, {"error": "invalid_client"}) if form["grant_type"] == "refresh_token" else None
    )
    guarded.expire()
    assert result(tools).text == "3" and len(guarded.issuer.forms("/register")) == 2


def test_more_scope_is_asked_at_another_port_if_the_first_is_taken(guarded):
    guarded.needs["add"] = "write"
    tools = guarded.connect().tools()
    with socket.create_server(("127.0.0.1", urlsplit(guarded.pages[0]["redirect_uri"]).port)):
        assert result(tools).text == "3"
    first, second = guarded.pages
    assert first["redirect_uri"] != second["redirect_uri"]
    assert first["client_id"] != second["client_id"]


def test_a_redirect_uri_whose_port_is_taken_is_named(guarded):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        where = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"cannot listen for the login at {where}"):
            guarded.connect(guarded.auth(redirect_uri=f"http://{where}/back"))


def test_a_server_that_does_not_say_where_to_log_in(guarded):
    guarded.description["authorization_servers"] = []
    with pytest.raises(AuthError, match="names no authorization server"):
        guarded.connect()
    guarded.description.clear()
    with pytest.raises(AuthError, match="does not say where"):
        guarded.connect()


def test_a_call_is_sent_only_once_more_after_a_401(guarded):
    tools = guarded.connect().tools()
    guarded.behind = lambda handler, message: handler.head(401)
    assert "HTTP 401" in result(tools).text and len(guarded.ran) == 2


def test_a_403_for_another_reason_starts_no_login(guarded):
    tools = guarded.connect().tools()
    guarded.behind = lambda handler, message: handler.head(403)
    assert "HTTP 403" in result(tools).text
    assert (len(guarded.ran), len(guarded.pages), guarded.refreshes) == (1, 1, 0)


@pytest.mark.parametrize("can_refresh", [True, False])
def test_a_401_on_resuming_a_stream_never_sends_the_call_again(can_refresh):
    def behind(handler, message):
        if message.get("method") == "tools/call":
            guarded.expire()
            can_refresh or guarded.issuer.refresh.clear()
            behind.id = message["id"]
            handler.head(200, "text/event-stream")
            return handler.wfile.write(b"id: 1\nretry: 1\ndata:\n\n")
        if handler.command == "GET":
            handler.head(200, "text/event-stream")
            return handler.event({"id": behind.id, "result": fake.text("resumed")})
        return False

    with Guarded("old") as guarded:
        guarded.behind = behind
        text = result(guarded.connect().tools()).text
        assert text == "resumed" if can_refresh else text.startswith("The tool may have run")
        assert (len(guarded.ran), len(guarded.pages)) == (1, 1)


@pytest.mark.parametrize("era", ["new", "old"])
def test_a_token_that_expires_while_a_question_waits_does_not_restart_the_call(era):
    with Guarded(era) as guarded:
        server = guarded.connect(elicit=lambda question, form: guarded.expire() or {})
        assert "accept" in use(server, "ask").text
        assert ["requestState" in params for params in guarded.ran].count(False) == 1


def test_more_scope_is_asked_for_beside_the_old_and_only_once(guarded):
    guarded.needs = {"add": "write", "echo": "never"}
    tools = guarded.connect().tools()
    assert result(tools).text == "3"
    guarded.issuer.before["/authorize"] = lambda form: form.update(scope="read write")
    assert "HTTP 403" in result(tools, "echo").text and "HTTP 403" in result(tools, "echo").text
    assert [page["scope"] for page in guarded.pages] == ["read", "read write", "read write never"]
    assert len(guarded.issuer.forms("/register")) == 1


def test_the_wait_for_a_login_is_outside_the_timeout(guarded, monkeypatch):
    def slow(url):
        monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + 100)
        guarded.browser(url)

    guarded.needs = {"add": "write"}
    assert use(guarded.connect(guarded.auth(open_url=slow)), "add", SUM).text == "3"
    assert len(guarded.pages) == 2


@pytest.mark.parametrize("how", ["argument", "scope"])
def test_a_cancel_ends_the_wait_even_if_open_url_blocks(guarded, how):
    stop, done, urls = threading.Event(), threading.Event(), []
    auth = guarded.auth(open_url=lambda url: (urls.append(url), stop.set(), done.wait(PATIENCE)))
    scope = reasonix.scope(cancel=stop) if how == "scope" else contextlib.nullcontext()
    with pytest.raises(CancelledError), scope:
        guarded.connect(auth, cancel=stop if how == "argument" else None)
    done.set()
    assert not is_listening(urlsplit(fields(urls[0])["redirect_uri"]).port)


def test_a_call_that_is_cancelled_during_its_login_is_made_when_the_run_goes_on(guarded):
    stop, guarded.needs = threading.Event(), {"add": "write"}
    browsers = [guarded.browser, lambda url: stop.set(), guarded.browser]
    tools = guarded.connect(guarded.auth(open_url=lambda url: browsers.pop(0)(url))).tools()
    agent = agent_for(tools)
    with pytest.raises(CancelledError) as caught:
        agent.run("Go.", cancel=stop)
    assert not guarded.ran
    assert agent.run(caught.value.messages).messages[2].text == "3"


def test_close_ends_the_wait(guarded):
    guarded.needs = {"add": "write"}
    browsers = [guarded.browser, lambda url: server.close()]
    server = guarded.connect(guarded.auth(open_url=lambda url: browsers.pop(0)(url)))
    assert use(server, "add", SUM).text.endswith("is closed")


def test_a_cancel_during_a_refresh_does_not_lose_the_rotated_token(guarded):
    tools, stop, freed = guarded.connect().tools(), threading.Event(), threading.Event()
    guarded.expire()
    guarded.issuer.before["/token"] = lambda form: stop.set() or freed.wait(PATIENCE)
    with pytest.raises(CancelledError):
        result(tools, cancel=stop)
    freed.set()
    assert result(tools).text == "3" and (guarded.refreshes, len(guarded.pages)) == (1, 1)


def test_threads_that_wait_for_a_login_share_its_refusal(guarded, monkeypatch):
    guarded.needs, waiting = {"add": "write"}, set()
    tools = guarded.connect().tools()

    def deny(form):
        eventually(lambda: len(waiting) == 3)
        back = f"state={form['state']}&iss={guarded.issuer.url}&error=access_denied"
        return 302, f"{form['redirect_uri']}?{back}"

    class Watched(reasonix.mcp.client.CallContext):
        def is_set(self):
            if traceback.extract_stack(limit=2)[0].name == "_turn":
                waiting.add(threading.get_ident())
            return super().is_set()

    monkeypatch.setattr("reasonix.mcp.client.CallContext", Watched)
    guarded.issuer.before["/authorize"] = deny
    with ThreadPoolExecutor(4) as pool:
        texts = {each.text for each in pool.map(result, [tools] * 4)}
    assert texts == {"Not run: the login was refused ('access_denied')."}
    assert len(guarded.pages) == 2


def test_only_the_answer_with_our_state_counts(guarded):
    statuses = []

    def browser(url):
        back, state = fields(url)["redirect_uri"], fields(url)["state"]
        with socket.create_connection(("127.0.0.1", urlsplit(back).port)):  # It stays silent.
            for query in "", "code=x", "state=é&error=no", f"state={state}&code=a&code=b":
                statuses.append(requests.get(f"{back}?{query}").status_code)
            guarded.browser(url)

    guarded.connect(guarded.auth(open_url=browser))
    assert statuses == [400] * 4 and len(guarded.issuer.forms("/token")) == 1


@pytest.mark.parametrize("iss", ["", "&iss=", "&iss=http://127.0.0.1:1", "&iss=ISSUER/"])
@pytest.mark.parametrize("rest", ["code=c", "error=call_this_number"])
def test_an_answer_from_another_issuer_is_neither_used_nor_shown(guarded, iss, rest):
    rest += iss.replace("ISSUER", guarded.issuer.url)
    guarded.issuer.before["/authorize"] = lambda form: (
        302,
        f"{form['redirect_uri']}?state={form['state']}&{rest}",
    )
    with pytest.raises(AuthError, match=r"^the login came back without the right issuer[^(]*$"):
        guarded.connect()
    assert not guarded.issuer.forms("/token")


def test_a_login_that_nobody_finishes_or_whose_browser_fails_ends(guarded, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        guarded.connect(guarded.auth(open_url=lambda url: 1 / 0))
    monkeypatch.setattr("reasonix.mcp.oauth.redirect.LOGIN_TIMEOUT", 0)
    with pytest.raises(AuthError, match="nobody finished"):
        guarded.connect(guarded.auth(open_url=lambda url: None))
    with pytest.raises(AuthError, match=r"Pass OAuth\(open_url"):
        guarded.connect(OAuth())


def test_a_token_goes_only_to_the_server_that_it_was_issued_for(guarded, store):
    with Guarded("new") as other:
        auth = guarded.auth(store=store)
        for each in (guarded, other, guarded):
            each.connect(auth)
        assert len(guarded.pages) == 2
        sent = str([dict(handler.headers) for handler, _ in other.seen] + other.issuer.seen)
        assert not any(token in sent for token in guarded.issuer.issued)


def test_no_secret_reaches_a_repr_a_log_an_error_or_a_trace(
    guarded, caplog, capfd, tmp_path, monkeypatch
):
    monkeypatch.setenv("REASONIX_TRACE", str(tmp_path / "trace"))
    caplog.set_level(logging.DEBUG, "reasonix")
    auth, said = guarded.auth(), []
    server = guarded.connect(auth)
    tools, issued = server.tools(), guarded.issuer.issued
    guarded.expire()
    guarded.issuer.before["/token"] = lambda form: (500, {"error": str(form)})
    said.append(result(tools).text)
    guarded.issuer.before.clear()
    tokens = lambda: " ".join(issued[1:])  # noqa: E731
    for answer in (
        lambda h, m: h.document(200, {"id": m["id"], **fake.error(1, tokens())}),
        lambda h, m: h.document(
            200, {"id": m["id"], "result": {**fake.text(tokens()), "isError": True}}
        ),
        lambda h, m: h.document(401, tokens()),
    ):
        guarded.behind = answer
        said.append(result(tools).text)
    wrong = guarded.program(client_secret=SECRET + "x")
    for attempt in (server.tools, lambda: guarded.connect(wrong)):
        with pytest.raises(AuthError) as caught:
            attempt()
        error = caught.value
        said += [*traceback.format_exception(type(error), error, None), pickle.dumps(error)]
    assert all("[redacted]" in text for text in said[:4])
    basic = guarded.issuer.seen[-1][2]["Authorization"][6:]
    everything = str([said, auth, wrong, server, tools, caplog.text, capfd.readouterr()])
    assert not [secret for secret in [*issued, "s3cret", basic] if secret in everything]
    assert not (tmp_path / "trace").exists()
    with pytest.raises(ConfigError, match="cannot be pickled"):
        pickle.dumps(wrong)


@pytest.mark.parametrize(
    "options, said",
    [
        ({"client_id": "a", "client_secret": "b"}, "needs issuer"),
        ({"client_secret": "b", "issuer": "https://a.test"}, "needs its client_id"),
        ({"client_secret": ""}, "client_secret must be one line"),
        ({"scope": ["a"]}, "scope must be one line"),
        ({"scope": "“read”"}, "scope is words of ASCII"),
        ({"issuer": "a.test"}, "issuer is a URL"),
        ({"redirect_uri": "https://a.test/back"}, "on this machine"),
        ({"redirect_uri": "http://localhost:99999"}, "has a port"),
        ({"store": 3}, "path of a file"),
        ({"open_url": "firefox"}, "must be a function"),
    ],
)
def test_wrong_settings(options, said):
    with pytest.raises(ConfigError, match=said):
        OAuth(**options)


def test_wrong_uses(guarded, monkeypatch):
    monkeypatch.setattr("reasonix.mcp.server.McpClient", None)  # So nothing can be sent.
    for where, options, said in (
        ("http://mcp.test/", {}, "needs an https URL"),
        (["true"], {}, "auth is for a URL"),
        (guarded.where, {"headers": {"authorization": "x"}}, "not both"),
        (guarded.where, {"auth": "token"}, "takes a reasonix.mcp.OAuth"),
    ):
        with pytest.raises(ConfigError, match=said):
            reasonix.mcp.connect(where, **{"auth": OAuth(), **options})
