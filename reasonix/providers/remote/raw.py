"""One connection's answer as raw bytes, which `rejoin` counts before it reads them."""

from __future__ import annotations

import contextlib

from ...errors import ReasonixError
from ...transport.call import Head
from ...transport.framing import Event
from ...wires.error_reader import ErrorReader
from ..reading import Items
from . import protocol
from .frames import own_error


class RawFraming:
    """A framing that cuts nothing."""

    def __init__(self, max_event: int) -> None:
        pass

    def feed(self, data: bytes) -> list[Event]:
        return [("bytes", data.decode("latin-1"))]

    def close(self) -> list[Event]:
        return []


class RawBytes(Items[bytes]):
    """Reads one connection's answer, and understands none of it."""

    def __init__(self, errors: ErrorReader) -> None:
        super().__init__(errors)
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
