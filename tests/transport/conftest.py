import pytest

from reasonix.transport import client, exchange


@pytest.fixture
def exchanges(monkeypatch):
    """The exchanges that are made, so that a test can let a deadline pass when it chooses."""
    made = []
    monkeypatch.setattr(
        client, "Exchange", lambda *a: made.append(exchange.Exchange(*a)) or made[-1]
    )
    return made
