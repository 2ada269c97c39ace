"""The trace file: what each attempt sent and got. docs/observing.rst has the format."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import time
from typing import Any

from ..errors import ConfigError
from ..observe import log
from ..textfile import make_private, open_to_append
from .call import Call, Head, shown
from .framers import Event

VERSION = 1


class Trace:
    """A trace file, which only its owner can read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        os.close(self._open())

    def begin(self, call: Call) -> TracedAttempt:
        """Record a request that is about to be sent, or raise: nothing is paid for yet."""
        return TracedAttempt(self._open(), self._path, call)

    def _open(self) -> int:
        try:
            descriptor = open_to_append(self._path)
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", error)
            raise ConfigError(f"cannot write the trace {self._path}: {why}") from None
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISREG(mode) and mode & 0o077:
            with contextlib.suppress(OSError):
                make_private(self._path)
        return descriptor


class TracedAttempt:
    """Writes one attempt's records. Each is one append, so processes can share the file."""

    def __init__(self, descriptor: int, path: str, call: Call) -> None:
        self.call = call
        self._descriptor = descriptor
        self._path = path
        self._redact = call.redact
        self._id = os.urandom(6).hex()
        self._start = time.monotonic()
        self._failure: str | None = None
        body = call.body.decode("utf-8", "replace") if isinstance(call.body, bytes) else None
        self._write(
            "request",
            version=VERSION,
            time=round(time.time(), 3),
            provider=call.name,
            method=call.method,
            url=self._redact(shown(call.url)),
            body=body and self._value(body),
        )
        if self._failure is not None:
            os.close(descriptor)
            raise ConfigError(f"cannot write the trace {path}: {self._failure}")

    def head(self, head: Head) -> None:
        self._write("head", status=head.status, request_id=head.request_id)

    def events(self, events: list[Event]) -> None:
        for name, data in events:
            self._write("event", name=self._redact(name), data=self._value(data))

    def end(self, error: BaseException | None) -> None:
        outcome = "whole" if error is None else type(error).__name__
        self._write("end", outcome=outcome, message=error and self._redact(str(error)))
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
        if self._failure is not None:  # The answer is paid for, so it goes on.
            log.warning("cannot write the trace %s: %s", self._path, self._failure)

    def _value(self, text: str) -> Any:
        """Return JSON as its value, so that tools such as jq can reach into it."""
        text = self._redact(text)
        try:
            return json.loads(text, parse_constant=str)
        except (ValueError, RecursionError):
            return text

    def _write(self, kind: str, **fields: Any) -> None:
        after = round(time.monotonic() - self._start, 4)
        try:
            record = json.dumps({"attempt": self._id, "after": after, "type": kind, **fields})
            line = record.encode() + b"\n"
            while line:
                line = line[os.write(self._descriptor, line) :]
        except (OSError, RecursionError) as error:
            self._failure = str(getattr(error, "strerror", error))
