"""The threads that serve a server, and no one caller."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from ..errors import ReasonixError
from ..transport.threads import start_daemon


def start(work: Callable[[], None], purpose: str) -> None:
    """It gets none of the caller's context variables: it may run `elicit` for another caller."""
    start_daemon(work, "reasonix-mcp", purpose, shared=True)


def in_background(work: Callable[[], None]) -> None:
    """Start work that nobody waits for, if a thread can be had."""

    def quietly() -> None:
        with contextlib.suppress(ReasonixError):
            work()

    with contextlib.suppress(ReasonixError):
        start(quietly, "tend to an MCP server")
