"""Telling a broker to stop a stream that it holds. It takes a closed socket for a drop."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Mapping

from ...errors import APIError, ReasonixError, is_transient
from ...transport.client import Client
from ...transport.terms import OnThisThread, Terms
from ..documents import fetch
from ..endpoint import Endpoint
from . import protocol
from .deadlines import Deadlines, longer

#: For how many seconds we try to get a stop through.
PATIENCE = 3.0

#: The stops of all streams that may still run.
_pending: set[Stop] = set()


class Stop:
    """One stream's stop. Unless it is sent or dismissed, it is sent when the program exits."""

    def __init__(self, client: Client, endpoint: Endpoint, headers: Mapping[str, str]) -> None:
        self._client = client
        self._endpoint = endpoint
        self._headers = headers
        self._pid = os.getpid()
        self._once = threading.Lock()  # Taken by the first `send_soon`, and never released.
        _pending.add(self)

    def dismiss(self) -> None:
        _pending.discard(self)

    def send_soon(self) -> None:
        if self._once.acquire(blocking=False):
            thread = threading.Thread(
                target=self.send, args=[PATIENCE], name="reasonix-stop", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # The generation then ends with its hold.
                thread.start()

    def send(self, seconds: float) -> None:
        terms = Terms(pace=_OneTry(), relay=OnThisThread())
        cancel = Deadlines(threading.Event(), terms, seconds)
        path, headers, pause = protocol.STOP, self._headers, 0.0
        # A forked child must leave its parent's streams alone.
        while self in _pending and self._pid == os.getpid() and not cancel.wait(pause):
            try:
                fetch(self._client, self._endpoint, path, b"", cancel=cancel, headers=headers)
                break
            except ReasonixError as error:
                if isinstance(error, APIError) and not is_transient(error):
                    break
            pause = longer(max(pause, 0.1))
        self.dismiss()


class _OneTry:
    """The pace of a call that is tried once."""

    def failed(self, error: ReasonixError, seconds: float | None) -> bool:
        return False

    def wait(self, cancel: threading.Event) -> None: ...


@atexit.register
def _send_pending() -> None:
    deadline = time.monotonic() + PATIENCE
    for stop in list(_pending):
        if (left := deadline - time.monotonic()) > 0:
            stop.send(left)
