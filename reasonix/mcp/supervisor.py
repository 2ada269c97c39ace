"""Keeping one server running for the threads of one process.

A session that has failed or timed out is retired: new requests start another, and it is closed
when the last request that uses it ends. So one thread's timeout costs no other thread its answer.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping

from ..errors import CancelledError, ConfigError, DeadlineError
from ..transport.cancel import LinkedEvent
from ..transport.retry import cancelled
from ..transport.watcher import TICK
from .rpc import Json
from .session import EndedAtProbe, Session
from .threads import in_background


class Supervisor:
    def __init__(self, name: str, new_session: Callable[[], Session], timeout: float) -> None:
        self._name = name
        self._new_session = new_session
        self._timeout = timeout
        self._starting = threading.Lock()  # Held while a session starts. Waiters can be cancelled.
        self._lock = threading.Lock()  # Guards the three below.
        self._closed = False
        self._current: Session | None = None
        self._users: dict[Session, int] = {}

    def start(self, cancel: threading.Event) -> None:
        self._give_back(self._borrow(cancel))

    def request(
        self, method: str, params: Json, cancel: threading.Event, headers: Mapping[str, str]
    ) -> Json:
        session = self._borrow(cancel)
        try:
            with self._timed(session, cancel) as stop:
                return session.request(method, params, stop, headers)
        finally:
            self._give_back(session)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            sessions, self._current = list(self._users), None
        for session in sessions:
            session.channel.close()

    def let_go(self, pid: int) -> None:
        """Close without waiting. A finalizer calls this, so it takes no lock."""
        if os.getpid() == pid and not self._closed:
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self.close, ())

    def _borrow(self, cancel: threading.Event) -> Session:
        """Return a session that has begun, and count the caller among its users."""
        stop = LinkedEvent(cancel, self._timeout)
        while not stop.is_set():
            if self._starting.acquire(timeout=TICK):
                try:
                    return self._running() or self._started(cancel)
                finally:
                    self._starting.release()
        if cancel.is_set():
            raise cancelled(self._name)
        raise DeadlineError(f"{self._name} did not start within {self._timeout:g} s.")

    def _running(self) -> Session | None:
        with self._lock:
            session = self._current
            if session is None:
                return None
            self._users[session] += 1
        if session.channel.usable:
            return session
        self._give_back(session)
        return None

    def _started(self, cancel: threading.Event) -> Session:
        try:
            return self._begun(cancel, probe=True)
        except EndedAtProbe:
            pass
        return self._begun(cancel, probe=False)

    def _begun(self, cancel: threading.Event, *, probe: bool) -> Session:
        self._check_open()
        session = self._new_session()
        with self._lock:
            self._users[session] = 1
        try:
            self._check_open()  # A `close` just now did not know of it.
            with self._timed(session, cancel) as stop:
                session.begin(stop, self._timeout, probe=probe)
            with self._lock:
                self._check_open()
                self._current = session
        except BaseException:
            self._give_back(session)
            raise
        return session

    def _check_open(self) -> None:
        if self._closed:
            raise ConfigError(f"{self._name} is closed")

    @contextlib.contextmanager
    def _timed(self, session: Session, cancel: threading.Event) -> Iterator[threading.Event]:
        """Lend the event that stops a request: on `cancel`, or at the timeout."""
        try:
            yield LinkedEvent(cancel, self._timeout)
        except CancelledError:
            if cancel.is_set():
                raise
            self._retire(session)
            said = f"{self._name} did not answer within {self._timeout:g} s."
            raise DeadlineError(said + session.channel.last_words()) from None

    def _give_back(self, session: Session) -> None:
        if not session.channel.usable:
            self._retire(session)
        with self._lock:
            self._users[session] -= 1
            unused = not self._users[session] and session is not self._current
        if unused:  # A cancel frees its caller at once. With no thread to be had, `close` ends it.
            in_background(lambda: self._end(session))

    def _retire(self, session: Session) -> None:
        with self._lock:
            if self._current is session:
                self._current = None

    def _end(self, session: Session) -> None:
        session.channel.close()
        with self._lock:
            del self._users[session]
