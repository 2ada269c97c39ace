"""The thread that looks after every client whose handler waits for a model.

A handler is blocked in its provider, so it can neither send heartbeats nor see its client leave.
The monitor does both for it. A client has nothing to send until our answer ends, so a socket that
turns readable has been closed.
"""

from __future__ import annotations

import contextlib
import selectors
import threading
import time
from collections.abc import Iterator

from ...transport.watcher import TICK
from .events import EventStream

#: On Windows, select takes 512 sockets at a time.
GROUP = 500
#: Seconds between two looks for heartbeats that are due.
BEAT_TICK = 0.025


class Monitor:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the three below.
        # Most answers end within a tick, and are never registered with a selector.
        self._new: set[EventStream] = set()
        self._registered: dict[EventStream, selectors.BaseSelector] = {}
        self._groups: list[selectors.BaseSelector] = [selectors.DefaultSelector()]
        self._busy = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="reasonix-monitor", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def watching(self, stream: EventStream) -> Iterator[None]:
        """End this before the answer's last bytes: after them, the client may speak again."""
        with self._lock:
            self._new.add(stream)
            if not self._busy.is_set():
                self._busy.set()
        try:
            yield
        finally:
            with self._lock:
                self._forget(stream)
            stream.quiet()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._busy.set()
        self._thread.join()
        with self._lock:
            self._registered.clear()
            for group in self._groups:
                group.close()

    def _run(self) -> None:
        next_beats = 0.0
        while self._busy.wait() and not self._closed:
            time.sleep(TICK)
            now, due = time.monotonic(), []
            with self._lock:
                gone = self._find_gone()
                if now >= next_beats:
                    next_beats = now + BEAT_TICK
                    due = [s for s in (*self._registered, *self._new) if now >= s.next_beat]
                if not (self._new or self._registered or self._closed):
                    self._busy.clear()
            for stream in gone:
                stream.lose()
            for stream in due:
                with contextlib.suppress(OSError, ValueError):  # It has just ended.
                    stream.beat()

    def _find_gone(self) -> list[EventStream]:
        gone: list[EventStream] = []
        with contextlib.suppress(OSError):  # Out of descriptors: the next tick tries again.
            for stream in list(self._new):
                group = self._group_with_room()
                group.register(stream.socket, selectors.EVENT_READ, stream)
                self._registered[stream] = group
                self._new.remove(stream)
        for group in self._groups:
            if group.get_map():
                gone += [key.data for key, _ in group.select(0)]
        for stream in gone:
            self._forget(stream)
        return gone

    def _group_with_room(self) -> selectors.BaseSelector:
        for group in self._groups:
            if len(group.get_map()) < GROUP:
                return group
        self._groups.append(selectors.DefaultSelector())
        return self._groups[-1]

    def _forget(self, stream: EventStream) -> None:
        self._new.discard(stream)
        if (group := self._registered.pop(stream, None)) is not None:
            group.unregister(stream.socket)
