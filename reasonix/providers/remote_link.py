"""The pieces of ``reconnect``: one connection's bare bytes, and clocks that span several."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Generator

from ..errors import (
    ReasonixError,
)
from ..transport.call import Head
from ..transport.framing import Event
from ..transport.terms import Terms
from ..wires.error_reader import ErrorReader
from . import remote_protocol as protocol
from .reading import Reading
from .remote_frames import own_error

#: Seconds between rejoins that bring nothing. They double from the first to the second.
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1.0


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

    def __init__(self, cancel: threading.Event, terms: Terms, seconds: float | None) -> None:
        super().__init__()
        self.terms = terms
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


def longer(pause: float) -> float:
    return min(max(2 * pause, FIRST_PAUSE), LONGEST_PAUSE)
