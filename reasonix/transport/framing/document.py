"""A body that is one document."""

from __future__ import annotations

from . import BARE, Event, NotAnAnswer


class Document:
    def __init__(self, max_event: int) -> None:
        self._max_event = max_event
        self._data = bytearray()

    def feed(self, data: bytes) -> list[Event]:
        self._data += data
        if len(self._data) > self._max_event:
            raise NotAnAnswer(f"the body is over the limit of {self._max_event >> 20} MiB")
        return []

    def close(self) -> list[Event]:
        data, self._data = self._data, bytearray()
        return [(BARE, data.decode("utf-8-sig", "replace"))]
