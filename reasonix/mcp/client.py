"""What a `Server` and its tools share: a way to send requests, from any thread or forked child."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import ConfigError
from .rpc import Json, SessionExpired
from .session import Session
from .supervisor import Supervisor


class Client:
    """`identity` is a hash of where the server is, and of who we are to it."""

    def __init__(
        self,
        name: str,
        new_session: Callable[[], Session],
        timeout: float,
        redact: Callable[[str], str],
        identity: str,
    ) -> None:
        self.name = name
        self.redact = redact
        self.identity = identity
        self._new_session = new_session
        self._timeout = timeout
        # By process. A child leaves its parent's entry alone: a dead thread may hold its lock.
        self._supervisors: dict[int, Supervisor] = {}
        self._closed = False

    def start(self, cancel: threading.Event) -> None:
        """See that the server runs."""
        self._supervisor().start(cancel)

    def request(
        self, method: str, params: Json, cancel: threading.Event, headers: Mapping[str, str]
    ) -> Json:
        try:
            return self._supervisor().request(method, params, cancel, headers)
        except SessionExpired:
            return self._supervisor().request(method, params, cancel, headers)

    def close(self) -> None:
        self._closed = True
        if supervisor := self._supervisors.get(os.getpid()):
            supervisor.close()

    def __reduce__(self) -> Any:
        raise ConfigError("an MCP server cannot be pickled. Connect to it in each process.")

    def _supervisor(self) -> Supervisor:
        pid = os.getpid()
        if pid not in self._supervisors:
            made = Supervisor(self.name, self._new_session, self._timeout)
            if self._supervisors.setdefault(pid, made) is made:
                weakref.finalize(self, made.let_go, pid).atexit = False
        if self._closed:  # After the above, so that `close` either is seen or sees the entry.
            raise ConfigError(f"{self.name} is closed")
        return self._supervisors[pid]
