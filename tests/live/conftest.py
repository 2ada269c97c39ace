"""A real server. See "Live tests" in docs/architecture.rst for the variables."""

import os
import shlex
import subprocess

import pytest
import requests

import reasonix

from ..observe import eventually
from ..sockets import running

URL, KEY, MODEL = (os.environ.get(f"REASONIX_LIVE_{name}", "") for name in ("URL", "KEY", "MODEL"))
VENDORS = os.environ.get("REASONIX_LIVE_VENDORS", "openai").split(",")
SERVE = os.environ.get("REASONIX_LIVE_SERVE")

every_wire = pytest.mark.parametrize("vendor", VENDORS)
llamacpp = pytest.mark.skipif(not SERVE, reason="needs REASONIX_LIVE_SERVE, for llama.cpp")


def get(path):
    try:
        return requests.get(
            URL.removesuffix("/v1") + path, headers={"Authorization": f"Bearer {KEY}"}
        )
    except requests.ConnectionError:
        return None


@pytest.fixture(autouse=True)
def process():
    assert URL and MODEL, "set REASONIX_LIVE_URL, REASONIX_LIVE_KEY and REASONIX_LIVE_MODEL"
    if not SERVE:
        yield None
        return
    with running(*shlex.split(SERVE), stderr=subprocess.DEVNULL) as started:
        eventually(lambda: get("/health"))
        yield started


def connect(vendor=VENDORS[0], url=URL):
    return reasonix.connect(f"{vendor}/{MODEL}", base_url=url, api_key=KEY)
