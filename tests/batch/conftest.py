import pytest

from reasonix.batch.vendor import jobs
from reasonix.formats import database
from reasonix.testing.batches import ScriptedBatchService


def prompt_of(request):
    """Return the last text of a request in any wire."""
    body = request.json
    last = (body.get("messages") or body.get("input") or body["contents"])[-1]
    parts = last.get("content") or last["parts"]
    return parts if isinstance(parts, str) else parts[0]["text"]


def shout(request):
    return prompt_of(request).upper()


def open_unsynced(*args, open=database.open, **options):
    """Waiting for the disk is most of a test's time, and only a power cut could tell."""
    db = open(*args, **options)
    assert db.execute("PRAGMA synchronous").fetchone() == (2,), "a journal syncs each commit"
    db.execute("PRAGMA synchronous = OFF")
    return db


@pytest.fixture(autouse=True)
def unsynced(monkeypatch):
    monkeypatch.setattr(database, "open", open_unsynced)


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(jobs, "FIRST_POLL", 0.001)
    monkeypatch.setattr(jobs, "LISTED_WITHIN", 0)
    with ScriptedBatchService(shout) as running:
        yield running
