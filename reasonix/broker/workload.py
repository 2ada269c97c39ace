"""The requests in progress: how much memory their bodies take, and when the last has ended."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Iterator

from .http.error import HTTPError, busy
from .limits import Limits

#: Python's own default: the seconds that a busy thread keeps the GIL while another waits for it.
_USUAL_SWITCH_INTERVAL = 0.005


class Workload:
    def __init__(self, limits: Limits) -> None:
        self.closing = False
        self._limits = limits
        self._changed = threading.Condition()  # Guards the four below.
        self._jobs: set[Job] = set()
        self._bytes: collections.Counter[str] = collections.Counter()
        self._total = 0
        self._cancelled = False
        self._parsing = threading.Lock()  # Held while a large body is parsed.

    def begin(self, token: str) -> Job:
        """Count a request until the job is closed."""
        job = Job(self, token)
        with self._changed:
            self._jobs.add(job)
            if self._cancelled:
                job.cancel.set()
        return job

    @contextlib.contextmanager
    def parsing(self, body: bytes) -> Iterator[None]:
        """Parse large bodies one at a time: each takes several times its size meanwhile."""
        if len(body) <= self._limits.large_body:
            yield
            return
        most = self._limits.json_marks
        if sum(map(body.count, (b",", b"[", b"{"))) > most:
            raise HTTPError(413, "body_too_large", f"the body has over {most} JSON items")
        with self._parsing:
            # `broker serve` lengthens the interval, which suits threads that soon wait again.
            interval = sys.getswitchinterval()
            sys.setswitchinterval(min(interval, _USUAL_SWITCH_INTERVAL))
            try:
                yield
            finally:
                sys.setswitchinterval(interval)

    def wait_until_idle(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs, seconds)

    def cancel_all(self) -> None:
        """Cancel every job, those that are about to begin too."""
        with self._changed:
            self._cancelled = True
            for job in self._jobs:
                job.cancel.set()

    def _grow(self, job: Job, size: int) -> None:
        if self.closing:
            raise busy("is shutting down")
        with self._changed:
            mine = self._bytes[job.token] + size
            if self._total + size > self._limits.bodies or mine > self._limits.token_bodies:
                raise busy("holds too many large requests")
            self._bytes[job.token] = mine
            self._total += size
            job.size += size

    def _end(self, job: Job) -> None:
        with self._changed:
            self._jobs.remove(job)
            self._bytes[job.token] -= job.size
            self._total -= job.size
            if not self._jobs:
                self._changed.notify_all()


class Job:
    """One request in progress. `cancel` is set when its client leaves, or the broker closes."""

    def __init__(self, workload: Workload, token: str) -> None:
        self.token = token
        self.size = 0
        self.cancel = threading.Event()
        self._workload = workload

    def make_room(self, size: int) -> None:
        """Count `size` more bytes of body, or refuse."""
        self._workload._grow(self, size)

    def close(self) -> None:
        self._workload._end(self)
