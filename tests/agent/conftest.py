import time
import types
import uuid

import pytest

from ..sockets import postgres


@pytest.fixture
def skip_an_hour(monkeypatch):
    """Returns a function that lets a timeout pass at a chosen point, on a machine of any speed."""
    skipped = []
    clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped))
    monkeypatch.setattr("reasonix.context.time", clock)
    return lambda: skipped.append(3600)


@pytest.fixture(scope="session")
def postgres_url():
    with postgres() as server:
        yield server.url


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """Where an empty journal can be: a path, or the URL of a schema of its own."""
    if request.param == "sqlite":
        return str(tmp_path / "runs.db")
    url, schema = request.getfixturevalue("postgres_url"), f"test_{uuid.uuid4().hex}"
    import psycopg  # Only now: where there is no server, there may be no libpq either.

    with psycopg.connect(url) as db:
        db.execute(f"CREATE SCHEMA {schema}")
    return f"{url}?options=-csearch_path%3D{schema}"
