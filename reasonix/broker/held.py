"""All the streams that can be rejoined: finding them, bounding their memory, and ending holds."""

from __future__ import annotations

import collections
import threading

from ..transport.watcher import watcher
from .backlog import Backlog
from .http.error import busy
from .limits import Limits

#: What a backlog counts for besides its bytes, so that empty ones are bounded too.
_OVERHEAD = 2048
#: Seconds between two looks for holds that are over.
_SWEEP = 0.05

#: A token's digest, and the id that its client chose. So another token finds nothing.
Key = tuple[str, str]


class HeldStreams:
    def __init__(self, limits: Limits, longest_hold: float) -> None:
        self.longest_hold = longest_hold
        self._limits = limits
        self._lock = threading.Lock()  # Guards all that follows. It is taken before a backlog's.
        self._backlogs: dict[Key, Backlog] = {}
        self._counted: dict[Key, int] = {}
        self._by_token: collections.Counter[str] = collections.Counter()
        self._total = 0
        self._finished: dict[Key, None] = {}  # Oldest first. They give way to new streams.
        self._next_sweep = 0.0
        self._closed = False

    def find(self, key: Key) -> Backlog | None:
        return self._backlogs.get(key)

    def claim(self, key: Key, hold: float, cancel: threading.Event) -> tuple[Backlog, bool]:
        """Return the stream's backlog, and whether it is new. Then the caller must `finish` it."""
        with self._lock:
            if key in self._backlogs:
                return self._backlogs[key], False
            self._make_room(key[0], self._limits.backlog)
            backlog = Backlog(self._limits.backlog, hold, cancel)
            self._add(key, backlog, self._limits.backlog)
            return backlog, True

    def finish(self, key: Key, backlog: Backlog) -> None:
        """Its generation is over. It is kept a while, in case its last bytes did not arrive."""
        with self._lock:
            if self._backlogs.get(key) is backlog:
                self._count(key, min(len(backlog) + _OVERHEAD, self._limits.backlog))
                self._finished[key] = None

    def discard(self, key: Key, backlog: Backlog) -> None:
        with self._lock:
            if self._backlogs.get(key) is backlog:
                self._remove(key)

    def stop(self, key: Key) -> None:
        """A stop can overtake its own request, so one for an unknown stream is remembered."""
        with self._lock:
            if key not in self._backlogs:
                self._make_room(key[0], _OVERHEAD)
                self._add(key, Backlog(0, self.longest_hold, threading.Event()), _OVERHEAD)
                self._finished[key] = None
            self._backlogs[key].stop()

    def running(self) -> int:
        return len(self._backlogs) - len(self._finished)

    def waiting(self) -> int:
        with self._lock:
            return sum(backlog.waiting for backlog in self._backlogs.values())

    def stop_waiting(self) -> None:
        """Stop the streams that nobody follows: a broker that closes takes no more rejoins."""
        with self._lock:
            for key, backlog in list(self._backlogs.items()):
                backlog.hold_seconds = 0
                if backlog.waiting:
                    self._remove(key)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for key in list(self._backlogs):
                self._remove(key)

    def _make_room(self, digest: str, size: int) -> None:
        while True:
            mine_full = self._by_token[digest] + size > self._limits.token_backlogs
            if not mine_full and self._total + size <= self._limits.backlogs:
                return
            oldest = next((k for k in self._finished if k[0] == digest or not mine_full), None)
            if oldest is None:
                raise busy("holds too many streams that can be rejoined")
            self._remove(oldest)

    def _add(self, key: Key, backlog: Backlog, size: int) -> None:
        if self._closed:  # A late stop would keep the watcher alive for a whole hold.
            raise busy("is shutting down")
        try:
            watcher().add(self._sweep)
        except RuntimeError:
            raise busy("is out of threads") from None
        self._backlogs[key] = backlog
        self._count(key, size)

    def _count(self, key: Key, size: int) -> None:
        change = size - self._counted.get(key, 0)
        self._counted[key] = size
        self._by_token[key[0]] += change
        self._total += change

    def _remove(self, key: Key) -> None:
        self._backlogs.pop(key).stop()
        self._count(key, 0)
        del self._counted[key]
        self._finished.pop(key, None)
        if not self._backlogs:
            watcher().remove(self._sweep)

    def _sweep(self, now: float) -> None:
        if now >= self._next_sweep:
            # With very many streams, looking at all of them is worth doing less often.
            self._next_sweep = now + max(_SWEEP, len(self._backlogs) * 1e-5)
            with self._lock:
                for key in [k for k, backlog in self._backlogs.items() if now >= backlog.expires]:
                    self._remove(key)
