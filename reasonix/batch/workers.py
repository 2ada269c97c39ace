"""A window of rows that moves over the input, and the workers that fill it.

The caller's thread reads the input and owns the window. Rows go to the workers and come back
through two queues. Besides, a worker may set `_stop`, and `_capped`, after which no row is taken.
"""

from __future__ import annotations

import contextvars
import itertools
import queue
import sys
import threading
import time
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import attrs

from ..errors import NO_QUOTA, APIError, AuthError, ConfigError, ConnectError, CostLimitError
from ..messages import Message, parts_of
from ..request import Request
from ..results import Outcome, Result
from ..routing.pacing import Pacer
from ..transport.cancel import LinkedEvent
from ..transport.threads import start_daemon
from ..transport.watcher import TICK
from .answers import check_explained, is_empty
from .journal import Journal, JournalError, RowId
from .plan import Items, Plan

#: Unfinished rows that are taken ahead, for each worker.
WINDOW = 8
#: Seconds for which one slow row holds the window. Then the others go on, up to MAX_HELD.
PATIENCE = 2.0
#: Bytes of outcomes that may wait behind a slow row, as `_weight` counts them.
MAX_HELD = 64 * 2**20
#: A 403 may be a filter's verdict on one row. This many, with no answer between, is a bad key.
MAX_FORBIDDEN = 5
#: Seconds that the end of a run waits for workers, which may be about to record a row.
WORKER_GRACE = 1.0


class AtVendor(ConfigError):
    """A row is in a job at the vendor, so asking for it now would pay for it twice."""


class _Done(NamedTuple):
    outcome: Outcome[Any]
    failed_before: bool = False


class Workers:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._stop = LinkedEvent(plan.cancel)
        pacer = Pacer(plan.per_minute, plan.listener.retrying)
        self._cancel = plan.ledger.carry(pacer.carry(self._stop))
        self._journal: Journal | None = None
        self._todo: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[_Done | BaseException] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._ready: dict[int, Outcome[Any]] = {}
        self._taken = self._unfinished = self._held = self._forbidden = 0
        self._capped: CostLimitError | None = None

    def outcomes(self, items: Items) -> Generator[Outcome[Any], None, None]:
        plan, rows = self._plan, iter(items)
        if plan.journal is not None:
            self._journal = Journal(plan.journal, plan.job)
        try:
            for index in itertools.count():  # pragma: no branch
                self._take(rows, index + plan.workers * WINDOW - self._taken)
                if index == self._taken:
                    break
                plan.check_cancel()
                self._wait_for(index, rows)
                error = self._ready[index].error
                if self._capped is not None and isinstance(error, CostLimitError):
                    yield from self._rows_in_flight(index)
                    raise attrs.evolve(error, usage=plan.ledger.usage)
                self._held -= _weight(self._ready[index])
                yield self._ready.pop(index)
        finally:
            self._shut_down()
        items.raise_if_failed()

    def _take(self, rows: Iterator[tuple[int, Any]], count: int) -> None:
        if self._capped is not None:
            return
        for row in itertools.islice(rows, max(0, count)):
            self._taken += 1
            self._unfinished += 1
            self._todo.put(row)
            if len(self._threads) < self._plan.workers:
                self._start_worker()

    def _wait_for(self, index: int, rows: Iterator[tuple[int, Any]]) -> None:
        window = self._plan.workers * WINDOW
        overtaken = self._taken > index + window
        patient_until = time.monotonic() + (0 if overtaken else PATIENCE)
        while index not in self._ready:
            if time.monotonic() >= patient_until and self._held < MAX_HELD:
                self._take(rows, window - self._unfinished)
            self._receive()

    def _receive(self) -> None:
        plan = self._plan
        try:
            done = self._done.get(timeout=TICK * 4)
        except queue.Empty:  # A worker inside prepare or a tool cannot report a cancel.
            plan.check_cancel()
            if sys.is_finalizing():  # The workers will never run again.
                raise ConnectError("the interpreter is shutting down") from None
            plan.listener.waiting()
            return
        plan.check_cancel()
        if isinstance(done, BaseException):
            raise done
        self._unfinished -= 1
        self._ready[done.outcome.index] = done.outcome
        self._held += _weight(done.outcome)
        plan.listener.finished(*done)

    def _rows_in_flight(self, first: int) -> Iterator[Outcome[Any]]:
        """Let them finish. With no journal to keep them, yield them, and the gaps between."""
        while self._unfinished:
            self._receive()
        paid = [index for index, outcome in self._ready.items() if outcome.result]
        if self._journal is None and paid:
            yield from (self._ready[index] for index in range(first, max(paid) + 1))

    def _start_worker(self) -> None:
        thread = start_daemon(self._work, "reasonix-batch", "start the batch's workers")
        self._threads.append(thread)

    def _shut_down(self) -> None:
        self._stop.set()
        for _ in self._threads:
            self._todo.put(None)
        deadline = time.monotonic() + WORKER_GRACE
        for thread in self._threads:
            # At exit, daemon threads never run again.
            if thread is not threading.current_thread() and not sys.is_finalizing():
                thread.join(max(0, deadline - time.monotonic()))
        if self._journal is not None:
            self._journal.close()

    # The workers' side.

    def _work(self) -> None:
        while (row := self._todo.get()) is not None and not self._stop.is_set():
            try:
                done = contextvars.copy_context().run(self._run_row, *row)
            except BaseException as error:  # noqa: BLE001  (It ends the run, on the caller's thread.)
                self._done.put(error)
                self._stop.set()
            else:
                if done.outcome.error is None or not self._stop.is_set():
                    self._done.put(done)

    def _run_row(self, index: int, item: Any) -> _Done:
        journal, request, row = self._journal, None, None
        try:
            request = self._plan.request(item)
            if journal is not None:
                row = journal.identify(request)
                if result := journal.result(row, request):
                    return _Done(Outcome(index, result, resumed=True))
            return _Done(Outcome(index, self._ask(request, row)))
        except Exception as error:
            if request is not None and self._ends_the_run(error):
                raise
            if isinstance(error, CostLimitError) and self._plan.ledger.capped:
                self._capped = error
            elif journal and row and not self._stop.is_set():
                return _Done(Outcome(index, error=error), journal.record_failure(row))
            return _Done(Outcome(index, error=error))

    def _ask(self, request: Request, row: RowId | None) -> Result[Any]:
        plan, journal = self._plan, self._journal
        if self._capped is not None:  # The ledger would refuse it too, but only after its turn.
            raise CostLimitError(str(self._capped), messages=request.messages)
        if journal and row and journal.is_at_vendor(row):
            raise AtVendor(
                f"{journal.path} has rows in a job at the vendor. Run with vendor_batch "
                "(--vendor-batch) to collect it first; cancel it at the vendor to end it sooner."
            )
        result = plan.agent.run(
            request, output=plan.output, cancel=self._cancel, timeout=plan.timeout, data=plan.data
        )
        self._forbidden = 0
        if is_empty(result, request):
            check_explained(result)
        elif journal and row:
            journal.record(row, request, result)
        return result

    def _ends_the_run(self, error: Exception) -> bool:
        if isinstance(error, AuthError) and error.status == 403:
            self._forbidden += 1
            return self._forbidden >= MAX_FORBIDDEN
        no_quota = isinstance(error, APIError) and error.code == NO_QUOTA
        return no_quota or isinstance(error, (AuthError, JournalError, AtVendor))


def _weight(outcome: Outcome[Any]) -> int:
    """Return about how many bytes an outcome holds. An error holds its traceback's frames."""
    size = 4096 if outcome.result else 32768
    for message in getattr(outcome.result or outcome.error, "messages", None) or ():
        if isinstance(message, Message):
            parts = [part if isinstance(part, str) else part.data for part in parts_of(message)]
            size += sum(map(sys.getsizeof, [*parts, message.reasoning]))
    return size
