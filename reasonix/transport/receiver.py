"""Reading a chunked body straight from a socket of ours.

With a timeout, Python polls before each read, and gives up the GIL for both. Among many streams
those turns cost more than the decoding does. So the socket blocks while the body streams, and the
watcher keeps the ``idle`` limit, as it keeps all the others.
"""

from __future__ import annotations

import io
import math
import socket
import sys
import time
from typing import Any

from .attempt import Attempt
from .policy import socket_timeout

# Elsewhere that is untested, so the socket keeps its timeout.
_CUT_ENDS_A_READ = sys.platform == "linux"


class Receiver:
    """`buffered` is the file through which the head was read from `sock`."""

    def __init__(
        self, sock: socket.socket, buffered: io.BufferedReader, attempt: Attempt[Any]
    ) -> None:
        self._socket = sock
        self._buffered: io.BufferedReader | None = buffered
        self._attempt = attempt
        self._idle = attempt.timeouts.idle or math.inf
        self._blocks = False

    def read(self, size: int) -> bytes:
        if self._buffered is not None:
            data = self._buffered.read1(size)  # What came with the head. A short answer ends here.
            if len(data) < size:
                self._buffered = None
            return data
        if not self._blocks and _CUT_ENDS_A_READ:
            self._blocks = True
            self._socket.settimeout(None)
        self._attempt.idle_at = time.monotonic() + self._idle
        try:
            return self._socket.recv(size)
        finally:
            self._attempt.idle_at = math.inf

    def release(self) -> None:
        """Give the socket its timeout back, for the next request."""
        if self._blocks:
            self._socket.settimeout(socket_timeout(self._idle))
