"""The runs that this process runs or follows, and the two threads that serve them all.

===============  ========================================================================
Thread           Work
===============  ========================================================================
``runs-writer``  Stores the waiting chunks of every run in one step. Each tick it renews
                 the leases of runs and of followers, and deletes what is due.
``runs-poller``  Waits for news from the store; wakes followers and cancels stopped runs.
                 Each tick it looks at all of them, since a lapse of time is no news.
===============  ========================================================================

Each is alive only while it has work. A run or follower is added here *before* it reads the store,
so no news can fall between its read and the poller's.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Collection

from ..errors import StreamInterruptedError
from ..observe import log
from . import limits
from .errors import StoreError
from .follower import Follower
from .producer import OnEnd, Producer, Work
from .stores import Store


class Process:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._lock = threading.Lock()  # Guards _producers and _followers.
        self._producers: dict[str, Producer] = {}
        self._followers: set[Follower] = set()
        self._filled = threading.Event()
        self._writer = _Loop("reasonix-runs-writer", self._write)
        self._poller = _Loop("reasonix-runs-poller", self._poll)
        self._renew_at = self._look_at = 0.0
        self._left_to_sweep = False
        self._closed = False

    def add_producer(self, run: str) -> Producer:
        """Return the producer of a run that is claimed. Pass it to `produce` or `remove`."""
        producer = Producer(self.store, run, self._filled)
        with self._lock:
            self._producers[run] = producer
        try:
            self._start_threads()
        except BaseException:
            self.remove(producer)
            raise
        return producer

    def produce(self, producer: Producer, work: Work, on_end: OnEnd | None) -> None:
        try:
            self._look([producer.run])
            producer.produce(work, on_end)
        finally:
            self.remove(producer)

    def remove(self, producer: Producer) -> None:
        with self._lock:
            del self._producers[producer.run]
        if producer.unstored is not None:  # Those of other processes must wait for the lease.
            for follower in self._of([producer.run])[1]:
                follower.dismiss(str(producer.unstored))
        producer.finished.set()

    def add_follower(self, follower: Follower) -> None:
        with self._lock:
            self._followers.add(follower)
        self._start_threads()
        with contextlib.suppress(StoreError):  # A full store can still be read.
            self.store.follow([follower.run], limits.FOLLOWER_LEASE)

    def sweep_later(self) -> None:
        self._writer.start()

    def close(self) -> None:
        """End the runs, then send the followers away."""
        producers, _ = self._of()
        for producer in producers:
            why = "the run's process is shutting down"
            producer.interrupt(StreamInterruptedError(why, reason="reset"))
        deadline = time.monotonic() + limits.GRACE
        for producer in producers:
            producer.finished.wait(max(0, deadline - time.monotonic()))
        for follower in self._of()[1]:
            follower.dismiss("the store was closed")
            follower.gone = True
        self._closed = True
        self._filled.set()
        for loop in (self._writer, self._poller):
            loop.join(max(0, deadline - time.monotonic()))
        self.store.close()

    def _start_threads(self) -> None:
        self._writer.start()
        self._poller.start()

    def _of(self, runs: Collection[str] | None = None) -> tuple[list[Producer], list[Follower]]:
        """Return the producers and the followers of `runs`, or else of all."""
        with self._lock:
            if runs is None:
                return list(self._producers.values()), list(self._followers)
            producers = [self._producers[run] for run in runs if run in self._producers]
            return producers, [each for each in self._followers if each.run in runs]

    def _write(self) -> bool:
        self._filled.wait(max(0, self._renew_at - time.monotonic()))
        self._filled.clear()
        wrote = self._append()
        if self._closed or time.monotonic() >= self._renew_at:
            self._renew_at = time.monotonic() + limits.TICK
            self._renew()
        elif not self._producers:
            return True  # What has just ended is for the next sweep to find.
        if wrote:
            time.sleep(limits.BATCH)
        return bool(self._producers or self._followers or self._left_to_sweep)

    def _append(self) -> bool:
        taken = {each: batch for each in self._of()[0] if (batch := each.outbox.take())}
        if not taken:
            return False
        refused: Collection[str] = [producer.run for producer in taken]
        try:
            refused = self.store.append(list(taken.values()))
            self._look(refused)  # Their states say why.
        except StoreError as error:
            _fail(taken, error)
        finally:
            for producer in taken:
                if producer.run in refused:
                    producer.fail(StoreError("the store did not take the run's chunks"))
                producer.outbox.settle(stored=producer.run not in refused)
        return True

    def _renew(self) -> None:
        with self._lock:
            gone = {each for each in self._followers if each.gone}
            self._followers -= gone
        producers, followers = self._of()
        followed = {each.run for each in followers}
        left = {each.run for each in gone} - followed
        try:
            if producers:
                self.store.renew([each.run for each in producers])
        except StoreError as error:
            _fail(producers, error)
        self._left_to_sweep = False
        with contextlib.suppress(StoreError):  # If it is down, the poller tells the followers.
            if left:
                self.store.follow(left, 0)
                followed = {each.run for each in self._of()[1]}  # One may have come meanwhile.
            if followed:
                self.store.follow(followed, limits.FOLLOWER_LEASE)
        with contextlib.suppress(StoreError):
            self._left_to_sweep = self.store.sweep() and not self._closed

    def _poll(self) -> bool:
        try:
            changed = self.store.changed()
        except StoreError as error:
            self._store_is_down(error, None)
            time.sleep(limits.TICK / 5)
        else:
            if changed:
                producers, followers = self._of(set(changed))
                for follower in followers:
                    follower.wake()
                self._look([each.run for each in producers])
        if time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + limits.TICK
            producers, followers = self._of()
            self._look({each.run for each in producers} | {each.run for each in followers})
        return bool(self._producers or self._followers)

    def _look(self, runs: Collection[str]) -> None:
        if not runs:
            return
        producers, followers = self._of(set(runs))
        try:
            states = self.store.states(runs)
        except StoreError as error:
            self._store_is_down(error, runs)
            return
        for producer in producers:
            producer.notice(states.get(producer.run))
        for follower in followers:
            follower.notice(states.get(follower.run))

    def _store_is_down(self, error: StoreError, runs: Collection[str] | None) -> None:
        """A run that can no longer be stopped must not go on. Followers ask for themselves."""
        producers, followers = self._of(runs)
        _fail(producers, error)
        for follower in followers:
            follower.wake()


def _fail(producers: Collection[Producer], error: StoreError) -> None:
    if producers:
        log.warning("%s; ending %d runs", error, len(producers))
    for producer in producers:
        producer.fail(StoreError(str(error)))  # One each: it gets the run's messages.


class _Loop:
    """A thread that calls `step` for as long as that returns true, and once after each `start`."""

    def __init__(self, name: str, step: Callable[[], bool]) -> None:
        self._name = name
        self._step = step
        self._lock = threading.Lock()  # Guards _wanted and _thread.
        self._wanted = False
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with self._lock:
            self._wanted = True
            if self._thread is None or not self._thread.is_alive():
                thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                thread.start()
                self._thread = thread

    def join(self, seconds: float) -> None:
        if thread := self._thread:
            thread.join(seconds)

    def _run(self) -> None:
        while True:
            busy = self._step()
            with self._lock:
                if not (busy or self._wanted):
                    self._thread = None
                    return
                self._wanted = False
