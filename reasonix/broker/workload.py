"""The requests in progress: how much memory their bodies take, and when the last has ended."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading

from ..transport.cancel import TellingEvent
from .http.error import HTTPError, busy
from .limits import Limits

#: Python's own default: the seconds that a busy thread keeps the GIL while another waits for it.
_USUAL_SWITCH_INTERVAL = 0.005


class _Switching:
    """Shortens the process's switch interval while some job has much to compute.

    `broker serve` lengthens it, which suits threads that soon wait again. Beside one that does
    not, each step of every other stream would wait that long.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the two below.
        self._jobs: set[Job] = set()
        self._before = _USUAL_SWITCH_INTERVAL

    def hurry(self, job: Job) -> None:
        with self._lock:
            if not self._jobs:
                self._before = sys.getswitchinterval()
                sys.setswitchinterval(min(self._before, _USUAL_SWITCH_INTERVAL))
            self._jobs.add(job)

    def relax(self, job: Job) -> None:
        if job in self._jobs:
            with self._lock:
                self._jobs.remove(job)
                if not self._jobs:
                    sys.setswitchinterval(self._before)


_switching = _Switching()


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

    def parsing(self, job: Job, body: bytes) -> contextlib.AbstractContextManager[object]:
        """Parse large bodies one at a time: each takes several times its size meanwhile."""
        if len(body) <= self._limits.large_body:
            return contextlib.nullcontext()
        marks, most = sum(map(body.count, (b",", b"[", b"{"))), self._limits.json_marks
        if marks > most:
            raise HTTPError(413, "body_too_large", f"the body has over {most} JSON items")
        if marks > self._limits.many_marks:
            _switching.hurry(job)
        return self._parsing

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
        self.cancel: threading.Event = TellingEvent()
        self._workload = workload

    def make_room(self, size: int) -> None:
        """Count `size` more bytes of body, or refuse."""
        self._workload._grow(self, size)

    def sent_on(self) -> None:
        """Its body has gone to the vendor, so the computing is over."""
        _switching.relax(self)

    def close(self) -> None:
        _switching.relax(self)
        self._workload._end(self)
