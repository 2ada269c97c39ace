"""The way into the transport: a pool of connections, and the retries before the head."""

from __future__ import annotations

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import ConfigError, ReasonixError, StreamInterruptedError
from .attempt import Attempt
from .call import Call, Decoder
from .exchange import Exchange
from .policy import Retry, Timeouts
from .retry import back_off, cancelled, next_wait, out_of_time
from .sessions import Sessions
from .terms import terms_of

if TYPE_CHECKING:
    import requests

    from .trace import Trace

T = TypeVar("T")
R = TypeVar("R")

#: Returns what to send and what reads the answer, anew for each try.
Prepare = Callable[[], tuple[Call, Decoder[T]]]


class Client:
    """Safe to share between threads, to fork and to pickle."""

    def __init__(
        self,
        retry: Retry,
        timeouts: Timeouts,
        session: requests.Session | None,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(retry, Retry) or not isinstance(timeouts, Timeouts):
            raise ConfigError("retry takes a reasonix.Retry, and timeouts a reasonix.Timeouts")
        if session is not None and not hasattr(session, "mount"):
            raise ConfigError(f"session must be a requests.Session, not {type(session).__name__}")
        self.retry = retry
        self.timeouts = timeouts
        self._sessions = Sessions(session)
        self._trace: Trace | None = None
        if trace is not None:
            from . import trace as tracing

            self._trace = tracing.Trace(trace)

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.retry, self.timeouts, self._sessions.given), {"_trace": self._trace}

    def open(self, prepare: Prepare[T], cancel: threading.Event) -> Generator[T, None, None]:
        """Send what `prepare` returns until a response head is accepted, and return its items."""
        return self._retrying(prepare, cancel, lambda items: items)

    def fetch(self, prepare: Prepare[T], cancel: threading.Event) -> list[T]:
        """Return all the items. Nobody has seen any, so a body that is cut is asked for again."""
        return self._retrying(prepare, cancel, list)

    def close(self) -> None:
        """Close this process's idle connections. Live streams go on."""
        self._sessions.close()

    def _retrying(
        self,
        prepare: Prepare[T],
        cancel: threading.Event,
        read: Callable[[Generator[T, None, None]], R],
    ) -> R:
        deadline = time.monotonic() + (self.timeouts.total or math.inf)
        pace = terms_of(cancel).pace
        for number in itertools.count(1):  # pragma: no branch
            call, decoder = prepare()
            attempt = Attempt(call, decoder, self.timeouts)
            items = Exchange(attempt, self._sessions, self._trace, cancel, deadline).items()
            try:
                next(items)
                result = read(items)
                break
            except ReasonixError as error:
                cut = isinstance(error, StreamInterruptedError)
                if not (error is attempt.passing_failure or (cut and call.repeatable)):
                    raise
                seconds = next_wait(self.retry, number, error)
                if (pace is not None and not pace.failed(error, seconds)) or seconds is None:
                    raise
                back_off(call.name, self.retry, number, error, seconds, cancel, deadline)
            if pace is not None:
                began = time.monotonic()
                pace.wait(cancel)
                deadline += time.monotonic() - began  # Waiting for a turn is not the call's time.
            if cancel.is_set():
                raise cancelled(call.name)
            if time.monotonic() > deadline:
                raise out_of_time(call.name)
        return result
