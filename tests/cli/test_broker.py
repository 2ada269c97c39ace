import contextlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
import requests

import reasonix
from reasonix.broker.stores import Charge, Cost, Lease, open_store
from reasonix.broker.tokens import mint
from reasonix.testing import hang, pause

from ..observe import PATIENCE, Seen, eventually
from ..sockets import free_port, is_listening, running

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


@pytest.fixture
def beside(cli, monkeypatch):
    """Runs `reasonix broker ...` here and `act` on a thread, and then sends the signal `stop`."""

    def run(act, *args, stop="SIGTERM"):
        def act_and_stop():
            eventually(lambda: signal.getsignal(number) is not ignore)
            try:
                act()
            finally:
                signal.raise_signal(number)

        number, ignore = getattr(signal, stop), lambda *_: None
        with contextlib.ExitStack() as stack:
            stack.callback(signal.signal, number, signal.signal(number, ignore))
            handlers = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT)}
            # The command takes the process for its own.
            patch = stack.enter_context(monkeypatch.context())
            patch.setattr(sys, "setswitchinterval", lambda seconds: None)
            patch.setattr(logging.root, "handlers", [])
            for name in "logThreads", "logProcesses", "logMultiprocessing":
                patch.setattr(logging, name, getattr(logging, name))
            for log in logging.root, logging.getLogger("reasonix.broker"):
                stack.callback(log.setLevel, log.level)
            acted = stack.enter_context(ThreadPoolExecutor(1)).submit(act_and_stop)
            ran = cli("broker", *args)
            acted.result()
            assert handlers == {n: signal.getsignal(n) for n in handlers}
        return ran

    return run


def awaited(pattern, stream):
    """Return the match in what the running command has printed."""
    return eventually(lambda: re.search(pattern, stream.buffer.getvalue().decode()))


def served_url():
    return awaited(r"serving .* at (http://[\d.:]+)", sys.stderr)[1]


def test_tokens_are_added_listed_and_revoked(cli):
    scope = [
        "-m",
        "fast",
        "--expires",
        "2999-01-31",
        "--per-minute",
        5,
        "--streams",
        2,
        "--budget",
        99,
    ]
    secret = cli("broker", "token", "add", "ci", *scope).out.strip()
    assert (
        secret.startswith("rx-")
        and cli("broker", "token", "add", "b", "--expires", "1d").status == 0
    )
    assert cli("broker", "token", "revoke", "b") == (0, "", "")
    _, revoked, active = (line.split() for line in cli("broker", "token", "list").out.splitlines())
    assert revoked[:3] == ["b", "revoked", "*"]
    assert active == ["ci", "active", "fast", "2999-01-31T00:00Z", "5", "2", "99", "0"]


def test_a_tokens_limits_are_changed_and_removed(cli):
    def listed():
        return cli("broker", "token", "list").out.splitlines()[1].split()[4:]

    cli("broker", "token", "add", "ci", "--spend", "$50", "--per", "month", "--streams", 2)
    assert listed() == ["-", "2", "-", "0", "$50", "month", "$0"]
    cli("broker", "token", "set", "ci", "--per", "day", "--streams", "none", "--metrics")
    assert listed() == ["-", "-", "-", "0", "$50", "day", "$0", "yes"]
    cli("broker", "token", "set", "ci", "--spend", "none", "--no-metrics", "--budget", 7)
    assert listed() == ["-", "-", "7", "0"]


def test_usage_shows_dollars_over_a_range_in_three_shapes(cli, tmp_path):
    def usage(*flags):
        return cli("broker", "usage", "--store", tmp_path / "db", *flags).out

    rows = [("2030-01-30", "m", "0.1"), ("2030-01-31", "m", "0.2"), ("2030-02-01", "=x", None)]
    token = mint("ci")[1]
    with contextlib.closing(open_store(tmp_path / "db")) as store:
        for day, model, cost in rows:
            charge = Charge(day, "ci", model, 1, 10, 5)
            store.settle(
                Lease(day, token), charge, Cost(Decimal(cost), charge.requests) if cost else Cost()
            )
    assert usage().split()[:12] == [*Charge._fields, "2030-01-30", "ci", "m", "1", "10", "5"]
    assert [line.split()[-2:] for line in usage("--cost").splitlines()[2:]] == [
        ["$0.2", "0"],
        ["unknown", "1"],
        ["$0.3", "1"],
    ]
    (row,) = json.loads(usage("--cost", "--json", "--by", "token", "--until", "2030-01"))
    assert (row["token"], row["requests"], row["cost"]) == ("ci", 2, 0.3)
    assert usage("--cost", "--csv", "--since", "2030-01-31").splitlines()[1:] == [
        "2030-01-31,ci,m,1,10,5,0.2,0",
        "2030-02-01,ci,'=x,1,10,5,,1",
    ]
    assert usage("--json", "--until", "7d").strip() == "[]"


@posix
def test_serve_pools_a_name_given_twice_and_writes_no_trace(server, config, tmp_path):
    config(
        f"endpoints.up.base_url = '{server.url}'\n"
        f"endpoints.down.base_url = 'http://127.0.0.1:{free_port()}'"
    )
    server.play("hello")
    port, environment = free_port(), {**os.environ, "REASONIX_TRACE": str(tmp_path / "trace")}
    environment["REASONIX_BROKER_TOKEN"] = "t" * 20
    serve = [sys.executable, "-m", "reasonix", "broker", "serve", "--port", port]
    serve += ["-m", "m=down/a", "-m", "m=up/b", "-m", "m=down/c"]
    with running(*serve, port=port, env=environment):
        remote = reasonix.connect("broker/m", base_url=f"127.0.0.1:{port}", api_key="t" * 20)
        assert remote.complete("hi").provider == "up/b"
    assert not (tmp_path / "trace").exists()


@pytest.mark.parametrize(
    "args, said",
    [
        (["token", "add", "taken"], "already"),
        (["token", "add", "two words"], "name"),
        (["token", "add", "a", "--streams", "0"], "--streams"),
        (["token", "add", "a", "--expires", "soon"], "30d"),
        (["token", "add", "a", "--expires", "2001-01-01"], "past"),
        (["token", "revoke", "nobody"], "no active token"),
        (["token", "add", "a", "--spend", "lots"], "US dollars"),
        (["token", "add", "a", "--per", "day"], "--spend"),
        (["token", "set", "taken", "--per", "day"], "--spend"),
        (["token", "set", "taken"], "name a limit"),
        (["token", "set", "nobody", "--spend", "1"], "no active token"),
        (["usage", "--since", "soon"], "YYYY-MM-DD"),
        (["usage", "--since", "2030-02", "--until", "2030-01"], "after"),
        (["usage", "--by", "colour"], "--by"),
        (["usage", "--store", "mistyped.db"], "no store"),
        (["token", "add", "a", "--admin", "--spend", "1"], "calls no model"),
        (["token", "rotate", "nobody"], "no active token"),
        (["errors", "--since", "soon"], "15m"),
        (["serve"], "name models"),
        (["serve", "-m", "ollama/m", "--host", "0.0.0.0"], "--insecure"),
    ],
)
def test_a_mistake_is_named(cli, args, said):
    cli("broker", "token", "add", "taken")
    ran = cli("broker", *args)
    assert (ran.status, ran.out) == (2, "") and said in ran.err


@posix
def test_serve_makes_a_token_once_and_sigterm_lets_streams_finish(cli, server, config):
    config(
        f"aliases.fast = 'lab/m'\nbroker.models = ['fast']\nendpoints.lab.base_url = '{server.url}'"
    )
    go, port = threading.Event(), free_port()
    server.play(["a", pause(go), "b"])
    command = [sys.executable, "-m", "reasonix", "broker", "serve", "--port", port]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with running(*command, **pipes) as process:
        secret = process.stdout.readline()
        stream = reasonix.connect(
            "broker/fast", base_url=f"127.0.0.1:{port}", api_key=secret
        ).stream("hi")
        process.terminate()
        eventually(lambda: not is_listening(port))
        go.set()
        assert Seen(stream).reply.text == "ab" and process.wait(PATIENCE) == 0
        log = process.stderr.read()
    assert log.count("route=stream token=default model=fast") == 1 and secret.strip() not in log
    assert cli("broker", "usage").out.splitlines()[1].split()[1:] == [
        "default",
        "fast",
        "1",
        "10",
        "5",
    ]


def test_serve_takes_models_from_flags_and_a_token_from_the_environment(beside, monkeypatch):
    monkeypatch.setenv("REASONIX_BROKER_TOKEN", "t" * 20)
    names = []

    def client():
        remote = reasonix.connect("broker/a", base_url=served_url(), api_key="t" * 20)
        names.extend(remote.models())

    ran = beside(client, "serve", "-m", "a=ollama/x", "-m", "vllm/y", "--port", 0, stop="SIGINT")
    assert (ran.status, ran.out, names) == (130, "", ["a", "vllm/y"])


@posix
@pytest.mark.parametrize(
    "names, grace",
    [(["SIGTERM"], 0), (["SIGTERM", "SIGTERM"], 600), (["SIGTERM", "SIGHUP", "SIGINT"], 600)],
)
def test_no_signal_to_stop_loses_the_charge_of_an_open_stream(cli, server, config, names, grace):
    config(f"broker.models = ['m=lab/m']\nendpoints.lab.base_url = '{server.url}'")
    port = free_port()
    server.play(["a", hang()])
    command = [sys.executable, "-m", "reasonix", "broker", "serve", "--port", port]
    with running(*command, "--grace", grace, stdout=subprocess.PIPE, text=True) as process:
        secret = process.stdout.readline()
        remote = reasonix.connect("broker/m", base_url=f"127.0.0.1:{port}", api_key=secret)
        stream = remote.stream("hi")
        assert next(stream) == reasonix.Text("a")
        for name in names:
            process.send_signal(getattr(signal, name))
            eventually(lambda: not is_listening(port))
        assert Seen(stream).interrupted
        process.wait(PATIENCE)
    (row,) = json.loads(cli("broker", "usage", "--json").out)
    assert row["requests"] == 1 and row["output_tokens"] > 0


def test_the_list_of_tokens_has_columns_that_can_be_told_apart(cli):
    first = cli("broker", "token", "add", "app", "--user-spend", 1, "--per", "day").out
    assert cli("broker", "token", "rotate", "app").out not in ("", first)
    header, row = map(str.split, cli("broker", "token", "list").out.splitlines())
    assert dict(list(zip(header, row))[6:]) == {
        "token_budget": "-",
        "tokens_used": "0",
        "dollar_budget": "-",
        "per": "day",
        "dollars_used": "$0",
        "user_budget": "$1",
    }
    (listed,) = json.loads(cli("broker", "token", "list", "--json").out)
    assert (listed["name"], listed["user_spend"], listed["spend"]) == ("app", 1, None)


@posix
def test_sighup_reloads_under_load_and_a_wrong_file_changes_nothing(cli, server, config, tmp_path):
    def write(name, dollars, key):
        config(
            f"broker.models = ['m=lab/m', '{name}=lab/m']\n[endpoints.lab]\nkey_env = '{key}'\n"
            f"base_url = '{server.url}'\nprice = {{input = {dollars}, output = 0}}"
        )

    def logged(word):
        lines = map(json.loads, (tmp_path / "log").read_text().split("\n")[:-1])
        return [line for line in lines if line.get("message", "").startswith(word)]

    def reload(word):
        count = len(logged(word))
        process.send_signal(signal.SIGHUP)
        return eventually(lambda: logged(word)[count:])[0]["message"]

    def hammer():
        costs = []
        while not go.is_set():
            costs.append(steady.complete("hi").usage.cost)
        return costs

    def connect(model):
        return reasonix.connect(f"broker/{model}", base_url=f"127.0.0.1:{port}", api_key=secret)

    write("old", 1000, "KEY_A")
    go, port = threading.Event(), free_port()
    server.play(["a", pause(go), "b"], "hello")
    secret = cli("broker", "token", "add", "ci").out.strip()
    command = [sys.executable, "-m", "reasonix", "broker", "serve", "--log", "json", "--port", port]
    env = {**os.environ, "KEY_A": "key-a", "KEY_B": "key-b"}
    with (
        open(tmp_path / "log", "w") as log,
        running(*command, port=port, env=env, stderr=log) as process,
        ThreadPoolExecutor(3) as pool,
    ):
        stream = connect("old").stream("hi")
        steady = connect("m")  # A client reads the config file too, which will be wrong.
        clients = [pool.submit(hammer) for _ in range(3)]
        try:
            write("new", 2000, "KEY_B")
            assert reload("reloaded").endswith("m, new")
            config("broker.models = [")
            assert "reasonix.toml: Invalid value" in reload("not reloaded")
            write("newer", 3000, "KEY_UNSET")
            assert "KEY_UNSET" in reload("not reloaded")
            config("")
        finally:
            go.set()
        costs = [cost for client in clients for cost in client.result()]
        costs += [Seen(stream).reply.usage.cost, connect("new").complete("hi").usage.cost]
        assert costs[-2:] == [Decimal("0.01"), Decimal("0.02")]
        assert server.requests[-1].headers["authorization"] == "Bearer key-b"
        assert isinstance(Seen(lambda: connect("old").stream("hi")).error, reasonix.ConfigError)
        process.terminate()
        assert process.wait(PATIENCE) == 0
    (row,) = json.loads(cli("broker", "usage", "--json", "--by", "token").out)
    assert (row["requests"], row["cost"]) == (len(costs), float(sum(costs)))
    (line,) = (line for line in logged("") if line.get("model") == "new")
    assert (line["cost"], line["member"], line["status"]) == (0.02, "lab/m", 200)
    assert "model_not_found" in cli("broker", "errors", "--since", "1h").out


def test_serve_runs_where_there_is_no_sighup(beside, monkeypatch):
    monkeypatch.delattr(signal, "SIGHUP", raising=False)
    assert beside(served_url, "serve", "-m", "vllm/y", "--port", 0, stop="SIGINT").status == 130


@posix
def test_each_line_of_the_log_has_its_time_and_a_reload_has_one_line(beside, config):
    def operator():
        served_url()
        for text, said in ("broker.models = ['vllm/b']", "reloaded;"), ("\n", "not reloaded"):
            config(text)
            signal.raise_signal(signal.SIGHUP)
            awaited(said, sys.stderr)

    config("broker.models = ['vllm/a']")
    ran = beside(operator, "serve", "--port", 0)
    timed = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} (.*)"
    _, _, reloaded, refused, last = (re.fullmatch(timed, ln)[1] for ln in ran.err.splitlines())
    assert (reloaded, last) == ("reloaded; serving vllm/b", "stopping; streams have 30 s to finish")
    assert refused.startswith("not reloaded, so the old config stays: name models with -m")
    assert ran.status == 0


def test_a_stranger_is_a_line_of_the_json_log_and_a_count_among_the_errors(beside, cli):
    def stranger():
        assert requests.get(f"{served_url()}/v1/models").status_code == 401
        awaited('"status"', sys.stderr)

    ran = beside(stranger, "serve", "-m", "vllm/a", "--log", "json", "--port", 0)
    lines = [json.loads(line) for line in ran.err.splitlines()]
    assert all(re.fullmatch(r"[\d-]{10}T[\d:]{8}\.\d{3}Z", line["time"]) for line in lines)
    assert [(line["route"], line["status"]) for line in lines if "status" in line] == [
        ("models", 401)
    ]
    assert (lines[-1]["level"], lines[-1]["message"][:8]) == ("info", "stopping")
    assert cli("broker", "errors").err.endswith("which are only counted: 1\n")


@posix
@pytest.mark.parametrize("hard, raised", [(5000, 5000), (10**6, 8192), (-1, 8192)])
def test_serve_asks_for_enough_descriptors_within_the_hard_limit(beside, monkeypatch, hard, raised):
    asked = []
    monkeypatch.setattr("resource.getrlimit", lambda _: (1024, hard))
    monkeypatch.setattr("resource.setrlimit", lambda _, limits: asked.append(limits))
    beside(served_url, "serve", "-m", "vllm/a", "--port", 0)
    assert asked == [(raised, hard)]


def test_the_demo_has_something_in_each_section_of_the_page(beside):
    def visitor():
        url, token = awaited(r"(?s)(http\S+).*(rx-\S+).*Ctrl-C", sys.stdout).groups()
        headers = {"X-Api-Key": token}
        for path in ("tokens", "usage", "users", "errors"):
            assert len(requests.get(url + path, headers=headers).json()) > 1
        assert '"resting": true' in requests.get(f"{url}status", headers=headers).text

    assert beside(visitor, "demo").status == 0
