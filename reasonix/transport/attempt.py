"""What the three threads of an exchange share."""

from __future__ import annotations

import math
import time
from typing import Generic, TypeVar

from ..errors import ReasonixError
from .call import Call, Decoder
from .handle import SocketHandle
from .policy import Timeouts

T = TypeVar("T")


class Attempt(Generic[T]):
    """The reader writes it and the watcher looks, one field at a time, so it needs no lock."""

    def __init__(self, call: Call, decoder: Decoder[T], timeouts: Timeouts) -> None:
        self.call = call
        self.decoder = decoder
        self.timeouts = timeouts
        self.handle = SocketHandle()
        #: When the watcher must cut the socket, and for which reason.
        self.grace_until = self.stall_at = self.idle_at = math.inf
        #: A response head has come.
        self.has_head = False
        #: The failure before the head, if another try may succeed.
        self.passing_failure: ReasonixError | None = None
        #: The watcher has cut the socket at `stall_at`, or at `idle_at`.
        self.stalled = self.fell_silent = False

    def await_output(self) -> None:
        self.stall_at = time.monotonic() + (self.timeouts.stall or math.inf)
