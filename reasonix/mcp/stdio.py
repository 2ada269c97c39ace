"""The channel to a server that is our child: one JSON message on each line.

Three threads own its pipes, one each, so a server that reads nothing or prints without end can
block no caller. Callers only wait on their own queue, and look at their stop event each tick.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from ..errors import ConnectError, ProtocolError, ReasonixError
from ..transport.body import PIECE
from ..transport.framing import NotAnAnswer
from ..transport.framing.lines import Lines
from ..transport.retry import cancelled
from ..transport.watcher import TICK
from . import rpc, threads
from .process import Process
from .rpc import Json

#: Lines that are no message, between two answers. Many servers print a banner.
MAX_RUBBISH = 1000
#: How much of what a server printed goes into an error, in characters.
TAIL = 2000
#: Seconds for which we go on reading after it has ended.
LAST_OUTPUT = 0.5


class StdioChannel:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str | None,
        redact: Callable[[str], str],
        respond: rpc.Respond,
    ) -> None:
        self._name = name
        self._redact = redact
        self._respond = respond
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._waiting: dict[object, queue.SimpleQueue[Json]] = {}
        self._failure: tuple[type[ReasonixError], str] | None = None
        self._unasked = self._rubbish = 0
        self._stderr, self._last_rubbish = b"", ""
        self._stderr_ended = threading.Event()
        self._process = Process(command, env, cwd)
        self._process.close_input = functools.partial(self._outbox.put, None)
        try:
            for work in (self._write, self._read_errors, self._read):
                threads.start(work, f"start {name}")
        except ConnectError:
            self.close()
            raise

    @property
    def usable(self) -> bool:
        return self._failure is None and self._process.status is None

    def request(self, message: Json, headers: Mapping[str, str], stop: threading.Event) -> Json:
        inbox = self._waiting[message["id"]] = queue.SimpleQueue()
        gone_at = None
        try:
            self._put(message)
            while not stop.is_set():
                failure = self._failure  # Before the look at the inbox, which is filled earlier.
                with contextlib.suppress(queue.Empty):
                    return inbox.get(timeout=TICK)
                if failure is not None:
                    kind, what = failure
                    raise kind(f"{self._name} {what}.{self.last_words()}")
                if self._process.status is not None:  # A child of its own may hold its output open.
                    gone_at = gone_at or time.monotonic()
                    if time.monotonic() > gone_at + LAST_OUTPUT:
                        self._fail(ConnectError, self._ending())
        finally:
            del self._waiting[message["id"]]
        raise cancelled(self._name)

    def notify(self, message: Json, headers: Mapping[str, str], stop: threading.Event) -> None:
        self._put(message)

    def abandon(self, notice: Json, headers: Mapping[str, str]) -> None:
        self._put(notice)

    def listen(self, headers: Mapping[str, str], stop: threading.Event) -> None:
        pass

    def last_words(self) -> str:
        # Redacted before it is cut, so that the cut leaves no part of a secret.
        errors = self._redact(self._stderr.decode("utf-8", "replace"))[-TAIL:].strip()
        rubbish = self._redact(self._last_rubbish)[:200]
        said = f" It printed a line that is no MCP message: {rubbish!r}." if rubbish else ""
        return said + (f" Its stderr ends with: {errors}" if errors else "")

    def close(self) -> None:
        self._fail(ConnectError, "was closed")
        self._process.end()

    def _put(self, message: Json) -> None:
        self._outbox.put(rpc.encode(message) + b"\n")

    def _fail(self, kind: type[ReasonixError], what: str) -> None:
        self._failure = self._failure or (kind, what)

    def _ending(self) -> str:
        status = self._process.status
        return "closed its output" if status is None else f"ended with status {status}"

    def _write(self) -> None:
        # A server that has stopped reading is reported by its output, or by a timeout.
        with contextlib.suppress(OSError, ValueError), self._process.stdin as pipe:
            while (data := self._outbox.get()) is not None:
                view = memoryview(data)
                while view:
                    view = view[pipe.write(view) :]

    def _read_errors(self) -> None:
        with contextlib.suppress(OSError, ValueError), self._process.stderr as pipe:
            while data := pipe.read(PIECE):
                self._stderr = (self._stderr + data)[-8 * TAIL :]
        self._stderr_ended.set()

    def _read(self) -> None:
        lines = Lines(rpc.MAX_MESSAGE)
        try:
            with contextlib.suppress(OSError, ValueError), self._process.stdout as pipe:
                while data := pipe.read(PIECE):
                    for _, line in lines.feed(data):
                        self._receive(line)
        except NotAnAnswer as error:
            self._fail(ProtocolError, f"was stopped: {error}")
        if self._stderr_ended.wait(LAST_OUTPUT):
            self._process.ended_within(LAST_OUTPUT)
        self._fail(ConnectError, self._ending())
        self._process.end()

    def _receive(self, line: str) -> None:
        messages = rpc.decode(line)
        if not messages:
            self._last_rubbish, self._rubbish = line[: 8 * TAIL], self._rubbish + 1
        for message in messages:
            self._unasked += 1
            if rpc.is_request(message):
                self._put(self._respond(message))
            elif "method" not in message and (inbox := self._inbox_for(message)):
                self._unasked = self._rubbish = 0
                inbox.put(message)
        if self._rubbish > MAX_RUBBISH:
            raise NotAnAnswer(f"it printed over {MAX_RUBBISH} lines that are no messages")
        if self._unasked > rpc.MAX_UNASKED:
            raise NotAnAnswer(f"it sent over {rpc.MAX_UNASKED} messages and no answer")

    def _inbox_for(self, response: Json) -> queue.SimpleQueue[Json] | None:
        """A server that cannot read a request has no id to answer. A lone request is that one.

        Other responses with no id come from servers that answer notifications.
        """
        waiting = self._waiting.copy()
        unread = rpc.error_code(response) in (rpc.PARSE_ERROR, rpc.INVALID_REQUEST)
        if response["id"] is None and unread and len(waiting) == 1:
            return waiting.popitem()[1]
        return waiting.get(response["id"])
