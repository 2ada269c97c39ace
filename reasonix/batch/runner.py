"""run_many: a window of rows that moves over the input, and the workers that fill it."""

from __future__ import annotations

import contextvars
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar, overload

from ..agent import Agent
from ..agent.output import Output
from ..checks import check_count, check_number
from ..errors import NO_QUOTA, APIError, AuthError, CancelledError, ConfigError, RateLimitError
from ..messages import Message
from ..request import RequestLike, make_request
from ..results import Outcome, Reply
from ..routing.pacing import RowPacer, SharedPacer
from ..transport import retry
from ..transport.cancel import LinkedEvent, event_or_new
from ..transport.watcher import TICK
from .journal import Journal, JournalError

Item = TypeVar("Item")
T = TypeVar("T")

#: Rows taken ahead of the one to be yielded, for each worker. One slow row stalls the rest beyond.
WINDOW = 8
#: Seconds that all workers wait after a row has given up on a 429 that named no delay.
RATE_LIMIT_PAUSE = 1.0
#: A 403 may be a filter's verdict on one row. This many, with no answer between, is a bad key.
MAX_FORBIDDEN = 5
#: Seconds that the end of a run waits for workers, which may be about to record a row.
WORKER_GRACE = 1.0


@overload
def run_many(
    agent: Agent,
    items: Iterable[Item],
    *,
    prepare: Callable[[Item], RequestLike] | None = None,
    output: type[T],
    workers: int = 8,
    per_minute: float | None = None,
    journal: str | os.PathLike[str] | None = None,
    cancel: threading.Event | None = None,
    timeout: float | None = None,
) -> Generator[Outcome[T], None, None]: ...


@overload
def run_many(
    agent: Agent,
    items: Iterable[Item],
    *,
    prepare: Callable[[Item], RequestLike] | None = None,
    output: object = None,
    workers: int = 8,
    per_minute: float | None = None,
    journal: str | os.PathLike[str] | None = None,
    cancel: threading.Event | None = None,
    timeout: float | None = None,
) -> Generator[Outcome[Any], None, None]: ...


def run_many(
    agent: Agent,
    items: Iterable[Item],
    *,
    prepare: Callable[[Item], RequestLike] | None = None,
    output: Any = None,
    workers: int = 8,
    per_minute: float | None = None,
    journal: str | os.PathLike[str] | None = None,
    cancel: threading.Event | None = None,
    timeout: float | None = None,
) -> Generator[Outcome[Any], None, None]:
    """Run ``agent`` on each item, and yield an `Outcome` for each, in the order of ``items``.

    ``items`` is read lazily, on the caller's thread. ``prepare(item)`` makes the request, on a
    worker; without it each item is a request. ``per_minute`` bounds the requests of all workers
    together, and ``timeout`` each row's run. With ``journal``, a path, finished rows are stored
    before they are yielded, and the same call later yields them again without asking the model.

    A row's error is its outcome. Only a refused key, exhausted quota, a journal that cannot be
    written and ``cancel`` raise.
    """
    if not isinstance(agent, Agent):
        raise ConfigError("run_many takes an Agent: pass reasonix.Agent(provider)")
    if isinstance(items, (str, bytes)) or not isinstance(items, Iterable):
        raise ConfigError(f"items must be an iterable of rows, not {type(items).__name__}")
    check_count("workers", workers)
    if per_minute is not None:
        check_number("per_minute", per_minute, zero=False)
    if timeout is not None:
        check_number("timeout", timeout)
    if output is not None:
        Output(output)  # A type that cannot be described would fail every row.
    batch = _Batch(agent, prepare, output, timeout, SharedPacer(per_minute), event_or_new(cancel))
    return batch.outcomes(items, workers, journal)


class _Batch(Generic[Item]):
    def __init__(
        self,
        agent: Agent,
        prepare: Callable[[Item], RequestLike] | None,
        output: Any,
        timeout: float | None,
        pacer: SharedPacer,
        cancel: threading.Event,
    ) -> None:
        self._agent = agent
        self._prepare: Callable[[Any], RequestLike] = prepare or (lambda item: item)
        self._output = output
        self._timeout = timeout
        self._pacer = pacer
        self._stop = LinkedEvent(cancel)
        self._journal: Journal | None = None
        self._todo: queue.SimpleQueue[tuple[int, Item] | None] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[Outcome[Any] | BaseException] = queue.SimpleQueue()
        self._forbidden = 0
        self._input_error: Exception | None = None
        self._threads: list[threading.Thread] = []

    def outcomes(
        self, items: Iterable[Item], workers: int, journal: str | os.PathLike[str] | None
    ) -> Generator[Outcome[Any], None, None]:
        rows, taken = self._rows(items), 0
        ready: dict[int, Outcome[Any]] = {}
        if journal is not None:
            self._journal = Journal(journal, self._agent._plan, self._output)
        try:
            for index in itertools.count():  # pragma: no branch
                for row in itertools.islice(rows, index + workers * WINDOW - taken):
                    taken += 1
                    self._todo.put(row)
                    if len(self._threads) < workers:
                        self._start_worker()
                if index == taken:
                    break
                self._check()
                while index not in ready:
                    outcome = self._next_done()
                    ready[outcome.index] = outcome
                yield ready.pop(index)
        finally:
            self._shut_down()
        if self._input_error is not None:
            raise self._input_error

    def _rows(self, items: Iterable[Item]) -> Generator[tuple[int, Item], None, None]:
        """Number the items. If their source fails, the rows before that are still finished."""
        try:
            yield from enumerate(items)
        except Exception as error:  # noqa: BLE001
            self._input_error = error

    def _check(self) -> None:
        if self._stop.parent.is_set():
            raise CancelledError("the batch was cancelled", partial=Reply(Message("assistant")))

    def _next_done(self) -> Outcome[Any]:
        while True:
            try:
                done = self._done.get(timeout=TICK * 4)
            except queue.Empty:  # A worker inside prepare or a tool cannot report a cancel.
                self._check()
                continue
            self._check()
            if isinstance(done, BaseException):
                raise done
            return done

    def _start_worker(self) -> None:
        run = contextvars.copy_context().run
        thread = threading.Thread(
            target=run, args=(self._work,), name="reasonix-batch", daemon=True
        )
        thread.start()
        self._threads.append(thread)

    def _shut_down(self) -> None:
        self._stop.set()
        for _ in self._threads:
            self._todo.put(None)
        deadline = time.monotonic() + WORKER_GRACE
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        if self._journal is not None:
            self._journal.close()

    def _work(self) -> None:
        while (row := self._todo.get()) is not None and not self._stop.is_set():
            try:
                outcome = contextvars.copy_context().run(self._run_row, *row)
            except BaseException as error:  # noqa: BLE001  (It ends the run, on the caller's thread.)
                self._done.put(error)
                self._stop.set()
            else:
                if outcome.error is None or not self._stop.is_set():
                    self._done.put(outcome)

    def _run_row(self, index: int, item: Item) -> Outcome[Any]:
        journal, request = self._journal, None
        try:
            request = make_request(self._prepare(item), {})
            row, result = journal.find(request) if journal else (None, None)
            if result is not None:
                return Outcome(index, result, resumed=True)
            retry.pacer.set(RowPacer(self._pacer, self._stop))
            result = self._agent.run(
                request, output=self._output, cancel=self._stop, timeout=self._timeout
            )
            self._forbidden = 0
            if journal and row:
                journal.record(row, request, result)
            return Outcome(index, result)
        except Exception as error:
            if request is not None and self._ends_the_run(error):
                raise
            if isinstance(error, RateLimitError):
                self._pacer.hold(min(error.retry_after or RATE_LIMIT_PAUSE, retry.MAX_RETRY_AFTER))
            return Outcome(index, error=error)

    def _ends_the_run(self, error: Exception) -> bool:
        if isinstance(error, AuthError) and error.status == 403:
            self._forbidden += 1
            return self._forbidden >= MAX_FORBIDDEN
        no_quota = isinstance(error, APIError) and error.code == NO_QUOTA
        return no_quota or isinstance(error, (AuthError, JournalError))
