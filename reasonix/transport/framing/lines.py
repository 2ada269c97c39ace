"""A body that has one document on each line."""

from __future__ import annotations

from . import BARE, Event, NotAnAnswer


class Lines:
    def __init__(self, max_event: int) -> None:
        self._max_event = max_event
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[Event]:
        first, *others = data.split(b"\n")
        self._pending += first
        if max(map(len, (self._pending, *others))) > self._max_event:
            raise NotAnAnswer(f"a line is over the limit of {self._max_event >> 20} MiB")
        if not others:
            return []
        whole, self._pending = [self._pending, *others[:-1]], bytearray(others[-1])
        return [event for line in whole for event in _event(bytes(line))]

    def close(self) -> list[Event]:
        return _event(bytes(self._pending))


def _event(line: bytes) -> list[Event]:
    text = line.decode("utf-8-sig", "replace").strip()
    return [(BARE, text)] if text else []
