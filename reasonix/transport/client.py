"""The way into the transport: a pool of connections, and the retries before the head."""

from __future__ import annotations

import functools
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import ConfigError, ReasonixError
from .policy import Retry, Timeouts
from .retry import back_off, next_wait, out_of_time, take_turn
from .terms import terms_of

if TYPE_CHECKING:
    import requests

    from .call import Call, Decoder

T = TypeVar("T")

# Held while requests is imported. A child forked in the middle of that could never import it.
_importing = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire,
        after_in_parent=_importing.release,
        after_in_child=_importing.release,
    )


@functools.cache
def _network() -> tuple[Any, Callable[[str], requests.Session]]:
    """Import requests at the first request. By then a preloaded gevent worker has patched ssl."""
    with _importing:
        from .exchange import Exchange
        from .session import new_session
    return Exchange, new_session


class Client:
    """Safe to share between threads, to fork and to pickle."""

    def __init__(self, retry: Retry, timeouts: Timeouts, session: requests.Session | None) -> None:
        if not isinstance(retry, Retry) or not isinstance(timeouts, Timeouts):
            raise ConfigError("retry takes a reasonix.Retry, and timeouts a reasonix.Timeouts")
        if session is not None and not hasattr(session, "mount"):
            raise ConfigError(f"session must be a requests.Session, not {type(session).__name__}")
        self.retry = retry
        self.timeouts = timeouts
        self._given = session
        # By process. A child keeps its parent's entry untouched: a dead thread may hold its locks.
        self._sessions: dict[int, requests.Session] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.retry, self.timeouts, self._given)

    def open(
        self, prepare: Callable[[], tuple[Call, Decoder[T]]], cancel: threading.Event
    ) -> Generator[T, None, None]:
        """Send what `prepare` returns, anew for each try, until a response head is accepted."""
        new_exchange, new_session = _network()
        deadline = time.monotonic() + (self.timeouts.total or math.inf)
        pace = terms_of(cancel).pace
        for attempt in itertools.count(1):  # pragma: no branch
            call, decoder = prepare()
            pid = os.getpid()
            session = self._given or self._sessions.get(pid)
            session = session or self._sessions.setdefault(pid, new_session(call.url))
            exchange = new_exchange(call, decoder, self.timeouts, cancel, deadline)
            items: Generator[T, None, None] = exchange.items(session, self._given is None)
            try:
                next(items)
                break
            except ReasonixError as error:
                passing = error is exchange.passing_failure
                seconds = next_wait(self.retry, attempt, error) if passing else None
                if passing and pace is not None and not pace.failed(error, seconds):
                    raise
                if seconds is None:
                    raise
                back_off(call.name, self.retry, attempt, error, seconds, cancel, deadline)
            if pace is not None:
                pace.wait(cancel)
            take_turn(call.name, cancel)
            if time.monotonic() > deadline:
                raise out_of_time(call.name)
        return items

    def close(self) -> None:
        """Close this process's idle connections. Live streams go on."""
        session = self._sessions.pop(os.getpid(), None)
        if session is not None:
            session.close()
