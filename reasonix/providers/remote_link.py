"""The pieces of ``reconnect``: bare bytes, clocks that span several, and the stop."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Generator, Mapping

from ..errors import (
    APIError,
    ReasonixError,
    is_transient,
)
from ..transport.call import Head
from ..transport.client import Client
from ..transport.framing import Event
from ..transport.terms import Pace, Terms
from ..wires.error_reader import ErrorReader
from . import remote_protocol as protocol
from .documents import fetch
from .endpoint import Endpoint
from .reading import Reading
from .remote_frames import own_error

#: Seconds between rejoins that bring nothing. They double from the first to the second.
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1.0
#: For how many seconds we try to get a stop through.
STOPPING = 3.0


class Bare:
    """A framing that cuts nothing."""

    def __init__(self, max_event: int) -> None:
        pass

    def feed(self, data: bytes) -> list[Event]:
        return [("bytes", data.decode("latin-1"))]

    def close(self) -> list[Event]:
        return []


class BareBytes(Reading):
    """Reads one connection's answer, and understands none of it."""

    def __init__(self, errors: ErrorReader) -> None:
        self._errors = errors
        self._out: list[bytes] = []
        self.whole = self.ended = False
        #: The seconds of the hold, and the bytes that this connection carries. None: no hold.
        self.held: tuple[float, int] | None = None
        self.head_cut = False

    def refusal(self, head: Head, body: bytes) -> ReasonixError:
        return own_error(super().refusal(head, body))

    def begin(self, head: Head) -> None:
        with contextlib.suppress(ValueError):
            seconds, size = head.headers.get(protocol.HELD, "").split()
            self.held = float(seconds), int(size)
        # http.client takes a head that was cut between two lines for a whole one.
        self.head_cut = not any(map(head.headers.get, ("Transfer-Encoding", "Content-Length")))

    def feed(self, events: list[Event]) -> None:
        self._out += [data.encode("latin-1") for _, data in events]

    def feed_rest(self, events: list[Event], clean: bool) -> None:
        self.whole = clean

    def take(self) -> list[bytes]:
        out, self._out = self._out, []
        return out


Link = tuple[Generator[bytes, None, None], BareBytes]


class Clock(threading.Event):
    """Is set when `cancel` is, and from the earliest of its times on."""

    def __init__(self, cancel: threading.Event, pace: Pace, seconds: float | None) -> None:
        super().__init__()
        self.terms = Terms(pace=pace)
        self.total = time.monotonic() + (seconds or math.inf)
        self.stall = self.rejoin = math.inf
        self._cancel = cancel

    def is_set(self) -> bool:
        return self._cancel.is_set() or self._left() <= 0

    def wait(self, timeout: float | None = None) -> bool:
        seconds = min(self._left(), threading.TIMEOUT_MAX if timeout is None else timeout)
        self._cancel.wait(max(0, seconds))
        return self.is_set()

    def _left(self) -> float:
        return min(self.total, self.stall, self.rejoin) - time.monotonic()


def send_stop(client: Client, endpoint: Endpoint, headers: Mapping[str, str]) -> None:
    clock, pause = Clock(threading.Event(), _NoRetry(), STOPPING), 0.0
    while not clock.wait(pause):
        try:
            fetch(client, endpoint, protocol.STOP, b"", cancel=clock, headers=headers)
            return
        except ReasonixError as error:
            if isinstance(error, APIError) and not is_transient(error):
                return
        pause = longer(max(pause, 0.1))


class _NoRetry:
    def failed(self, error: ReasonixError, seconds: float | None) -> bool:
        return False

    def wait(self, cancel: threading.Event) -> None:
        """Never called, since no retry is allowed."""


def longer(pause: float) -> float:
    return min(max(2 * pause, FIRST_PAUSE), LONGEST_PAUSE)
