"""Keeping one server running for the threads of one process.

A session that has failed or timed out is retired: new requests start another, and it is closed
when the last request that uses it ends. So one thread's timeout costs no other thread its answer.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from ..errors import CancelledError, DeadlineError
from ..transport.cancel import LinkedEvent
from ..transport.retry import cancelled
from ..transport.watcher import TICK
from .session import Session


class Supervisor:
    def __init__(self, name: str, new_session: Callable[[], Session], timeout: float) -> None:
        self._name = name
        self._new_session = new_session
        self._timeout = timeout
        self._closed = False
        self._starting = threading.Lock()  # Held while a session starts. Waiters can be cancelled.
        self._lock = threading.Lock()  # Guards _closed and the two below.
        self._current: Session | None = None
        self._users: dict[Session, int] = {}

    @contextlib.contextmanager
    def session(self, cancel: threading.Event) -> Iterator[Session]:
        """Lend a session that has begun."""
        with contextlib.ExitStack() as lent:
            while not self._starting.acquire(timeout=TICK):
                if cancel.is_set():
                    raise cancelled(self._name)
            try:
                session = self._running(lent, cancel)
            finally:
                self._starting.release()
            yield session

    @contextlib.contextmanager
    def timed(self, session: Session, cancel: threading.Event) -> Iterator[threading.Event]:
        """Lend the event that stops a request: on `cancel`, or at the timeout."""
        try:
            yield LinkedEvent(cancel, self._timeout)
        except CancelledError:
            if cancel.is_set():
                raise
            self._retire(session)
            said = f"{self._name} did not answer within {self._timeout:g} s."
            raise DeadlineError(said + session.channel.last_words()) from None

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

    def _running(self, lent: contextlib.ExitStack, cancel: threading.Event) -> Session:
        if (session := self._current) is not None:
            if lent.enter_context(self._using(session)) and session.channel.usable:
                return session
            self._retire(session)
        session = self._new_session()
        with self._lock:
            self._users[session] = 0
        lent.enter_context(self._using(session, new=True))
        with self.timed(session, cancel) as stop:
            session.begin(stop, self._timeout)
        with self._lock:
            self._current = None if self._closed else session
        return session

    @contextlib.contextmanager
    def _using(self, session: Session, *, new: bool = False) -> Iterator[bool]:
        """Count a user, and tell whether that came in time: the session may just have retired."""
        with self._lock:
            in_time = new or session is self._current
            if in_time:
                self._users[session] += 1
        try:
            yield in_time
        finally:
            if in_time:
                self._leave(session)

    def _leave(self, session: Session) -> None:
        if not session.channel.usable:
            self._retire(session)
        with self._lock:
            self._users[session] -= 1
            unused = not self._users[session] and session is not self._current
        if unused:  # On a thread, so that a cancel frees its caller at once.
            with contextlib.suppress(RuntimeError):  # It stays listed, for `close`.
                end = threading.Thread(target=self._end, args=[session], name="reasonix-mcp")
                end.daemon = True
                end.start()

    def _retire(self, session: Session) -> None:
        with self._lock:
            if self._current is session:
                self._current = None

    def _end(self, session: Session) -> None:
        session.channel.close()
        with self._lock:
            del self._users[session]
