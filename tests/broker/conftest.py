import contextlib

import pytest

import reasonix
from reasonix.broker import Broker
from reasonix.broker.limits import Limits

TOKEN = "master-token-0123456789"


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


def remote(broker, token=TOKEN, model="m", **options):
    options.setdefault("retry", reasonix.Retry(attempts=1))
    return reasonix.connect(f"broker/{model}", base_url=broker.url, api_key=token, **options)
