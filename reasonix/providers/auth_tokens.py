"""Tokens that take time to get.

The libraries that fetch them block, and know no cancel. So a `Fetch` runs on a thread of its own,
and callers wait for it as they wait for a socket. One that nobody waits for runs to its end.
"""

from __future__ import annotations

import copy
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import attrs

from ..errors import ConnectError, ReasonixError
from ..observe import log
from ..transport.retry import cancelled
from ..transport.threads import start_daemon
from ..transport.watcher import TICK
from .auth import Attempt, Signature, key_signature

T = TypeVar("T")

#: A token is renewed this many seconds before it expires, or after half of a shorter life.
RENEW_BEFORE = 240.0
#: So close to its end, a token might expire on its way.
LAST_SECONDS = 10.0
#: The pause after a renewal that failed while the old token was still good.
RETRY_AFTER = 10.0


class Fetch(Generic[T]):
    """Runs `work` at once, in a copy of the caller's context."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._done = threading.Event()
        self._started = time.monotonic()
        self._error: BaseException | None = None
        start_daemon(lambda: self._run(work), "reasonix-token", "get a token")

    def is_running(self, patience: float) -> bool:
        """One that hangs does not count, or it would block its successors for ever."""
        return not self._done.is_set() and time.monotonic() - self._started <= patience

    def result(self, attempt: Attempt, patience: float) -> T:
        deadline = time.monotonic() + patience
        while not self._done.wait(TICK):
            if attempt.cancel.is_set():
                raise cancelled(attempt.name)
            if time.monotonic() > deadline:
                raise ConnectError(f"no token for {attempt.name} came within {patience:g} s")
        if isinstance(self._error, ReasonixError):
            raise copy.copy(self._error)  # Each caller's run writes its own history on it.
        if self._error is not None:
            raise self._error
        return self._value

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except BaseException as error:  # noqa: BLE001  (It is raised on the threads that wait.)
            self._error = error
        finally:
            self._done.set()


@attrs.frozen
class BearerFunction:
    """The caller's function, which does its own caching."""

    function: Callable[[], str] = attrs.field(repr=False)
    patience: float

    def sign(self, attempt: Attempt) -> Signature:
        token = Fetch(self.function).result(attempt, self.patience)
        return key_signature(token, "Authorization", "It came from the function passed as bearer.")


class _Held(NamedTuple):
    value: Any
    renew: float
    expires: float


class _Process:
    """What one process has of a `Renewed`. A forked child must not use its parent's."""

    def __init__(self, source: Callable[[], tuple[Any, float]]) -> None:
        self.source = source
        self.lock = threading.RLock()  # Guards fetch. A signal handler may come in again.
        self.fetch: Fetch[Any] | None = None
        self.held = _Held(None, -math.inf, -math.inf)

    def renew(self) -> Any:
        try:
            value, expires = self.source()
        except ReasonixError as error:
            log.info("a token could not be renewed (%s)", type(error).__name__)
            self.held = self.held._replace(renew=time.time() + RETRY_AFTER)
            raise
        early = min(RENEW_BEFORE, (expires - time.time()) / 2)
        self.held = _Held(value, expires - early, expires - LAST_SECONDS)
        return value


class Renewed(Generic[T]):
    """A secret that is renewed before it expires, once for all threads. A pickle has none of it.

    `new_source` makes a function that returns the secret and its end, in seconds since the epoch.
    """

    def __init__(
        self, new_source: Callable[[], Callable[[], tuple[T, float]]], patience: float
    ) -> None:
        self._new_source = new_source
        self._patience = patience
        self._processes: dict[int, _Process] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Renewed, (self._new_source, self._patience)

    def get(self, attempt: Attempt) -> T:
        pid = os.getpid()
        if pid not in self._processes:
            self._processes.setdefault(pid, _Process(self._new_source()))
        process = self._processes[pid]
        with process.lock:
            fetch = process.fetch
            running = fetch is not None and fetch.is_running(self._patience)
            held, now = process.held, time.time()
            usable = now < held.expires
            if not running and (now >= held.renew or not usable):
                fetch = process.fetch = Fetch(process.renew)
        value: T = fetch.result(attempt, self._patience) if fetch and not usable else held.value
        return value
