"""The logger, and the one hook that sees runs, model calls, tools and their retries.

While nobody listens, each function here only passes its work through. `otel` has the listener.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Generator, Mapping
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

log = logging.getLogger("reasonix")


class Listener(Protocol):
    """The functions of this module, which say what each one is given."""

    def stream(
        self, kind: str, chunks: Generator[T, None, None], facts: Mapping[str, Any]
    ) -> Generator[T, None, None]: ...

    def call(self, kind: str, work: Callable[[], T], facts: Mapping[str, Any]) -> T: ...

    def event(self, name: str, facts: Mapping[str, Any]) -> None: ...

    def headers(self) -> dict[str, str]: ...

    def continuing(self, headers: Any) -> contextlib.AbstractContextManager[None]: ...


listener: Listener | None = None


def stream(kind: str, chunks: Generator[T, None, None], **facts: Any) -> Generator[T, None, None]:
    """Return `chunks`, watched. A "run" and a "chat" each have a `provider` and a `request`."""
    return chunks if listener is None else listener.stream(kind, chunks, facts)


def call(kind: str, work: Callable[[], T], **facts: Any) -> T:
    """Return `work()`, watched. A "tool" has its `call`; "embeddings" have a `provider`."""
    return work() if listener is None else listener.call(kind, work, facts)


def event(name: str, **facts: Any) -> None:
    """Note a "retry", "restart" or the like. Facts are numbers, our own words, or an `error`.

    A turn that is "dropped" has its `usage`, which no chunk or error will bring.
    """
    if listener is not None:
        listener.event(name, facts)


def headers() -> dict[str, str]:
    """Return the headers that carry the current trace to a broker."""
    return {} if listener is None else listener.headers()


def continuing(headers: Any) -> contextlib.AbstractContextManager[None]:
    """Go on with the trace that a client's `headers` name."""
    return contextlib.nullcontext() if listener is None else listener.continuing(headers)


def summary(error: BaseException) -> str:
    """Describe an error for a log. Its message stays out: servers quote the prompt in theirs."""
    facts = (getattr(error, name, None) for name in ("status", "reason", "request_id"))
    return " ".join([type(error).__name__, *(ascii(fact) for fact in facts if fact)])
