"""The documented set-up: examples/nginx.conf, two replicas and one Redis."""

import contextlib
import subprocess
import sys

import pytest

import reasonix
from reasonix.testing import hang

from ..broker.links import link
from ..observe import PATIENCE, Seen, eventually
from ..sockets import free_port, program, running
from ..test_examples import EXAMPLES

BROKER = [sys.executable, "-m", "reasonix", "broker"]


@pytest.fixture
def cluster(redis_url, tls, authority, tmp_path, monkeypatch):
    """Yields the replicas' processes, and a function from a token's flags to a provider."""
    monkeypatch.setenv("REASONIX_BROKER_STORE", redis_url)
    monkeypatch.setenv("REASONIX_BROKER_TOKEN", "master-token-0123456789")
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    for name in ("cert.pem", "key.pem"):
        pem.write_to_path(str(tmp_path / name))
    site = (EXAMPLES / "nginx.conf").read_text().replace("/etc/reasonix", str(tmp_path))
    with contextlib.ExitStack() as stack:
        replicas = []
        for documented in ("8771", "8772"):
            port = free_port()
            serve = [*BROKER, "serve", "-m", "m=openai/m", "--port", port]
            replicas.append(stack.enter_context(running(*serve, port=port)))
            site = site.replace(f":{documented};", f":{port};")
        port = free_port()
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (tmp_path / "nginx.conf").write_text(
            f"daemon off; pid {tmp_path}/pid; events {{}} http {{ access_log off;"
            + "".join(f"{kind}_temp_path {tmp_path};" for kind in kinds)
            + site.replace("listen 443", f"listen 127.0.0.1:{port}")
            + "}"
        )
        stack.enter_context(
            running(program("nginx"), "-e", "stderr", "-c", tmp_path / "nginx.conf", port=port)
        )

        def connect(*flags, through=lambda port: port, **options):
            secret = subprocess.check_output([*BROKER, "token", "add", "ci", *flags], text=True)
            url, once = f"https://127.0.0.1:{through(port)}", reasonix.Retry(attempts=1)
            return reasonix.connect("broker/m", base_url=url, api_key=secret, retry=once, **options)

        yield replicas, connect


def test_a_limit_is_shared_by_the_replicas(server, cluster):
    server.play("hello")
    provider = cluster[1]("--per-minute", "4")
    errors = [Seen(lambda: provider.stream("hi")).error for _ in range(8)]
    assert [error and error.code for error in errors] == [None] * 4 + ["broker_rate_limit"] * 4
    assert server.connections == 2  # One from each replica.


def test_a_cancel_passes_through_nginx(server, cluster):
    server.play(["a", hang()])
    cluster[1]().stream("hi").close()
    assert server.disconnected.wait(PATIENCE)


def test_a_rejoin_and_a_stop_find_their_replica(server, cluster, raw_server):
    proxies, words = [], [f"wörd{n} " for n in range(200)]

    def flaky(port):
        proxies.append(raw_server(link(port, 24_000, "close")))
        return proxies[0].port

    provider = cluster[1](through=flaky, reconnect=60)
    server.play(words * 3)
    for _ in range(12):
        assert Seen(provider.stream("hi")).text == "".join(words * 3)
    assert len(server.requests) == 12 and len(proxies[0].connections) > 24
    for _ in range(6):
        server.play(["a", hang()])
        provider.stream("hi").close()
        assert server.disconnected.wait(PATIENCE)


def test_a_run_survives_a_killed_replica_whose_slot_comes_back(server, cluster):
    replicas, connect = cluster
    provider = connect("--streams", "2")
    server.play(["half", hang()], "whole", ["held", hang()], "free")
    run = reasonix.Agent(provider).stream("hi")
    assert next(run) == reasonix.Text("half")
    replicas[0].kill()  # nginx's round robin starts with it.
    assert Seen(run).kinds == ["Restart", "Text", "Done", "Finished"]
    with contextlib.closing(provider.stream("hi")):
        assert Seen(lambda: provider.stream("hi")).error.code == "broker_stream_limit"
        eventually(lambda: Seen(lambda: provider.stream("hi")).text == "free")
