"""Real clients, each with an empty home, a clean environment and no network but loopback."""

import os
import socket
import subprocess

import pytest

from reasonix.broker import Broker

TOKEN = "client-token-0123456789"
PATIENCE = 180


@pytest.fixture(autouse=True)
def only_loopback():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "run these through tests/clients/isolated, or tox -e clients"


@pytest.fixture
def broker(server, vendor):
    """A broker whose model "smart" is the scripted server, on the wire of the test's `vendor`."""
    # Codex offers its custom tools only to a model whose name it knows.
    models = dict.fromkeys(["smart", "gpt-5.5"], server.connect(vendor))
    with Broker(models, token=TOKEN) as running:
        yield running


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "stock.txt").write_text("4711 nuts\n")
    return tmp_path / "project"


@pytest.fixture
def run(home, project):
    """Runs a client in the project's folder, and returns what it printed."""

    def run(*command, **variables):
        done = subprocess.run(
            command,
            cwd=project,
            env={"PATH": os.environ["PATH"], "HOME": str(home), **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
