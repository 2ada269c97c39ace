"""Fixtures, which pytest finds by itself once reasonix is installed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import pytest

from ..config.connect import connect
from ..providers.provider import Provider
from . import ScriptedProvider, ScriptedServer


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--reasonix-record",
        action="store_true",
        help="let recorded_model ask the real model for what it has not recorded",
    )


@pytest.fixture
def recorded_model(request: pytest.FixtureRequest) -> Iterator[Callable[..., Provider]]:
    """A function like reasonix.connect, whose models replay what --reasonix-record recorded.

    The answers are kept beside the test's file, in recordings/NAME.sqlite. Replaying needs no key.
    """
    from ..routing.cached import Cached

    recording = bool(request.config.getoption("--reasonix-record", False))
    path = request.path.parent / "recordings" / f"{request.path.stem}.sqlite"
    made: list[Provider] = []

    def model(ref: str | Provider, **options: Any) -> Provider:
        if recording:
            path.parent.mkdir(exist_ok=True)
        elif "bearer" not in options:
            options["api_key"] = "never-sent"
        provider = ref if isinstance(ref, Provider) else connect(ref, **options)
        made.append(Cached(provider, path, offline=not recording))
        return made[-1]

    yield model
    for provider in made:
        provider.close()


@pytest.fixture
def scripted_server() -> Iterator[ScriptedServer]:
    """A running reasonix.testing.ScriptedServer. Give it replies with play()."""
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def scripted_provider() -> ScriptedProvider:
    """A reasonix.testing.ScriptedProvider. Give it replies with play()."""
    return ScriptedProvider()
