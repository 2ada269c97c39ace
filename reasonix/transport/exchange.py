"""One request and its response, on a reader thread.

Three threads meet here:

========  ===========================================================================
reader    Does all I/O and decoding, and alone closes or pools the connection.
consumer  Only takes from the queue, so nothing can keep it from seeing a cancel.
watcher   Alone cuts the socket, when it sees one of the flags in the table below.
========  ===========================================================================

===========================  ==================  ====================================
The watcher sees             The consumer gets   Note
===========================  ==================  ====================================
``cancel`` set               CancelledError
the generator closed         nothing             Finalizers may only set a flag.
the deadline passed          DeadlineError
``stall_at`` passed          as for silence
``idle_at`` passed           as for silence      The socket has no timeout of its own.
``grace_until`` passed       what was read       The outcome is known; only usage, the
                                                 body's end or an error's text is late.
===========================  ==================  ====================================

The reader detaches the handle before it pools the connection, so a late cut reaches nothing.
A consumer with a `Sink` does the reader's work itself, and the cut is what wakes it.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import os
import queue
import sys
import threading
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ..context import CallContext
from ..errors import (
    CancelledError,
    ConnectError,
    DeadlineError,
    ProtocolError,
    ReasonixError,
    StreamInterruptedError,
    cancelled,
    mark_sent,
    out_of_time,
)
from ..imports import importing
from ..threads import Inbox, start_daemon, watcher
from .attempt import HTTPAttempt, Sessions
from .call import Sink

if TYPE_CHECKING:
    from .reader import Batches, Reader
    from .trace import Trace

T = TypeVar("T")

#: Bytes of decoded items that may wait for the consumer. Past that, the socket stalls.
CAPACITY = 2**20
#: Seconds that a reader thread waits for its caller's next call before it ends.
READER_IDLE_SECONDS = 0.05

_caller = threading.local()


@functools.cache
def _reader_class() -> type[Reader[Any]]:
    with importing:
        from .reader import Reader
    return Reader


class Exchange(Generic[T]):
    """Carries out one `HTTPAttempt`. `deadline` is by `time.monotonic`."""

    def __init__(
        self,
        attempt: HTTPAttempt[T],
        sessions: Sessions,
        trace: Trace | None,
        cancel: CallContext,
        deadline: float,
    ) -> None:
        self._attempt = attempt
        self._name = attempt.call.name
        self._sessions = sessions
        self._trace = trace
        self._cancel = cancel
        self._deadline = deadline
        # An empty batch says that the head is in; None, that the answer is complete.
        self._queue: BoundedQueue[list[T] | ReasonixError | None] = BoundedQueue()
        self._abandoned = False
        self._ended = False
        self._stopped: ReasonixError | None = None
        self._overdue = math.inf

    # The consumer's side.

    def items(self, sink: Sink | None) -> Generator[Any, None, None]:
        """Send the request, yield None once the head is in, and then the decoded items.

        A generator that never started runs no ``finally``; this one starts before it is handed out.
        """
        try:
            # In a caller's own session, no cut reaches a socket before the head.
            if sink is not None and self._sessions.given is None:
                yield from self._read_here(sink)
                return
            start_reader(self._run, f"call {self._name}")
            self._take()
            yield None
            while (batch := self._take()) is not None:
                yield from batch
        except ReasonixError as error:
            self._attempt.decoder.annotate(error)
            if self._attempt.sent and isinstance(error, (CancelledError, DeadlineError)):
                mark_sent(error)
            raise
        finally:
            self._abandoned = True
            if not self._ended:
                watcher().hurry()

    def _take(self) -> list[T] | None:
        if sys.is_finalizing():  # The reader will never run again.
            raise StreamInterruptedError("the interpreter is shutting down", reason="eof")
        item = self._queue.take()
        if self._cancel.is_set():
            raise cancelled(self._name)
        if isinstance(item, ReasonixError):
            raise item
        return item

    def _read_here(self, sink: Sink) -> Generator[Any, None, None]:
        with contextlib.closing(self._batches()) as batches:
            next(batches)
            yield None
            for batch, _ in batches:
                if len(batch) == 1:
                    yield batch[0]
                else:
                    with sink.buffered():
                        yield from batch

    # The watcher's side.

    def _check(self, now: float) -> None:
        attempt = self._attempt
        try:
            stop = self._abandoned or self._cancel.is_set()
        except Exception:  # noqa: BLE001  (An event in a dead manager process must not kill us.)
            stop = True
        if stop:
            self._stop(cancelled(self._name))
        elif now > attempt.grace_until:
            attempt.handle.cut()
        elif now > self._deadline:
            if attempt.grace_until == math.inf:
                self._stop(out_of_time(self._name))
            attempt.handle.cut()
        elif now > attempt.stall_at:
            attempt.stalled = True
            if attempt.has_head:
                attempt.handle.cut()
            else:  # In a lookup or a caller's session, a cut wakes nobody.
                said = f"{self._name} sent no answer in time. Timeouts(stall=...) sets the wait."
                failure = ConnectError(said)
                attempt.retryable_error = failure if attempt.call.repeatable else None
                self._stop(failure)
        elif now > (idle_at := attempt.idle_at):
            # If this process was paused, bytes may be waiting: the reader gets one more round.
            if idle_at == self._overdue:
                attempt.fell_silent = True
                attempt.handle.cut()
            self._overdue = idle_at

    def _stop(self, error: ReasonixError) -> None:
        watcher().remove(self._check)
        self._stopped = error  # First, so that it precedes the reader's view of the cut.
        self._attempt.handle.cut()  # Before the consumer hears, so that nothing is sent after it.
        self._queue.finish(error)

    # The reader's side.

    def _run(self) -> None:
        outcome = None
        try:
            for batch, size in self._batches():
                self._queue.put(batch, size)
        except ReasonixError as error:
            outcome = error.with_traceback(None)
        except BaseException as error:  # noqa: BLE001  (The consumer must never wait in vain.)
            outcome = self._unforeseen(error)
        self._queue.finish(outcome)

    def _batches(self) -> Batches[T]:
        """Yield the reader's batches, watched and traced. Raise only our errors, unchained."""
        trace, outcome = None, None
        try:
            try:
                flag = self._cancel.is_set if self._cancel.needs_polling else None
                watcher().add(self._check, flag)
                new_reader = _reader_class()
            except (OSError, RuntimeError, ImportError) as error:
                raise ConnectError(f"cannot call {self._name}: {error}") from error
            trace = self._trace.begin(self._attempt.call) if self._trace else None
            yield from new_reader(self._attempt, trace).batches(self._sessions)
        except ReasonixError as error:
            outcome = self._stopped or error
            outcome.__context__ = None
        except GeneratorExit:
            outcome = cancelled(self._name)
            raise
        except Exception as error:  # noqa: BLE001
            outcome = self._stopped or self._unforeseen(error)
        finally:
            self._ended = True
            watcher().remove(self._check)
            self._attempt.handle.detach()
            if trace:
                trace.end(outcome)
        # Done comes only now, when the connection is back in its pool and the trace is written.
        if batch := self._attempt.decoder.take():
            yield batch, 0
        if outcome is not None:
            raise outcome

    def _unforeseen(self, error: BaseException) -> ProtocolError:
        said = self._attempt.call.redact(f"{type(error).__name__}: {error}")
        return ProtocolError(f"cannot read the answer of {self._name} ({said})")


class BoundedQueue(Generic[T]):
    """Carries items to one consumer, bounded by the bytes that they were decoded from.

    The consumer returns a receipt for each item that it takes, and a producer that is over capacity
    waits for receipts. So the count belongs to one thread, and no lock is needed.
    """

    def __init__(self) -> None:
        self._items: Inbox[tuple[T, int]] = Inbox()
        self._receipts: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._held: float = 0

    def put(self, item: T, size: int) -> None:
        """Add an item, then wait until there is room again. Only the producer calls this."""
        self._items.put((item, size))
        self._held += size
        while self._held > CAPACITY:
            self._held -= self._receipts.get()

    def finish(self, item: T) -> None:
        """Add the last item and free the producer for good. Any thread may call this."""
        self._items.put((item, 0))
        self._receipts.put(math.inf)

    def take(self) -> T:
        item, size = self._items.take()
        self._receipts.put(size)
        return item


def start_reader(work: Callable[[], None], purpose: str) -> None:
    """Run `work` on a reader thread: an idle one of this caller's, or else a new one.

    Starting and ending a thread adds a third to a short call's cost. A reader serves only the
    thread or greenlet that started it, so under gevent it is always on its caller's hub.
    """
    offers: list[_Offer] = vars(_caller).setdefault("offers", [])
    in_context = functools.partial(contextvars.copy_context().run, work)
    with contextlib.suppress(IndexError):
        while not offers.pop().take(in_context):
            pass
        return
    first = _Offer()
    first.take(in_context)
    serve = functools.partial(_serve, first, offers)
    start_daemon(serve, "reasonix-reader", purpose, shared=True)


def _serve(offer: _Offer, offers: list[_Offer]) -> None:
    while offer.fulfil():
        offer = _Offer()
        offers.append(offer)


class _Offer:
    """An idle reader thread's offer to do one piece of work.

    Its caller may take it just as the reader withdraws it. The first to `setdefault` decides. There
    is no lock, so a Ctrl-C in between cannot leave the reader waiting.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()  # A forked child has the offer, but not the thread.
        self._decided: dict[str, Callable[[], None] | None] = {}
        self._taken: Inbox[None] = Inbox()

    def take(self, work: Callable[[], None]) -> bool:
        if self._pid != os.getpid() or self._decided.setdefault("work", work) is not work:
            return False
        self._taken.put(None)
        return True

    def fulfil(self) -> bool:
        """Wait for the work and do it, or withdraw. Tell whether there was any."""
        self._taken.wait(READER_IDLE_SECONDS)
        work = self._decided.setdefault("work", None)
        if work is None:
            return False
        self._decided["work"] = None  # The thread's arguments would keep its first call alive.
        work()
        return True
