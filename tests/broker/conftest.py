import contextlib
import io
from decimal import Decimal

import attrs
import pytest

import reasonix
from reasonix.broker import Broker
from reasonix.broker.limits import Limits
from reasonix.broker.stores import Charge, Cost, open_store
from reasonix.cli import main
from reasonix.storage import redis, sql

from ..observe import PATIENCE

TOKEN = "master-token-0123456789"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A loaded machine must not trip the few seconds that a store may take."""
    monkeypatch.setattr(sql, "LOCK_WAIT", PATIENCE)
    monkeypatch.setattr(redis, "TIMEOUT", PATIENCE)


@pytest.fixture
def start(server):
    """Starts brokers that offer the scripted server as the model "m"."""
    with contextlib.ExitStack() as stack:

        def make(provider=None, limits=None, **options):
            limited = type("Broker", (Broker,), {"_limits": limits or Limits()})
            models = {"m": provider or server.connect(), "other": server.connect()}
            return stack.enter_context(limited(models, **{"token": TOKEN, **options}))

        yield make


@pytest.fixture
def broker(start):
    return start()


@pytest.fixture(params=["sqlite", "redis"])
def where(request, tmp_path):
    return request.getfixturevalue("redis_url") if request.param == "redis" else tmp_path / "db"


@pytest.fixture
def store(where):
    with contextlib.closing(open_store(where)) as opened:
        yield opened


def remote(broker, token=TOKEN, model="m", **options):
    options.setdefault("retry", reasonix.Retry(attempts=1))
    return reasonix.connect(f"broker/{model}", base_url=broker.url, api_key=token, **options)


def add_token(where, name, *flags):
    """Return the secret of a new token, made as an operator makes one."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["broker", "token", "add", name, "--store", str(where), *map(str, flags)]) == 0
    return printed.getvalue().strip()


def charges(store):
    """Return the store's usage, without its dollars."""
    return [Charge(*key, *total[:3]) for key, total in store.usage().items()]


def costs(store):
    rows = store.usage().items()
    return {key: Cost(Decimal(t.units) / 10**12, t.priced) for key, t in rows if any(t[3:])}


def change(store, name, **fields):
    return store.replace(name, lambda token: attrs.evolve(token, **fields))
