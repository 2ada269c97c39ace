import contextlib
import json
import sys

import pytest

from ..sockets import free_port, running
from ..test_examples import EXAMPLES


@pytest.fixture(autouse=True)
def examples_use_the_server(clean_environment, server, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES))
    monkeypatch.chdir(tmp_path)


def echo(request):
    return request.json["messages"][-1]["content"]


@contextlib.contextmanager
def gunicorn(app, kind, *more, port=None):
    """Two workers, forked from a master that has imported `app`. Yields the URL and the master."""
    port = port or free_port()
    options = ["--preload", "-k", kind, "-w", 2, "-b", f"127.0.0.1:{port}", *more]
    options += ["--threads", 8] if kind == "gthread" else []
    with running(sys.executable, "-m", "gunicorn", *options, app, port=port) as master:
        yield f"http://127.0.0.1:{port}", master


def events_of(response):
    """Yield the server-sent events of a streamed response, as they come."""
    response.raise_for_status()
    with response:
        for line in response.iter_lines(1):
            if line.startswith(b"data: "):
                yield json.loads(line[6:])
