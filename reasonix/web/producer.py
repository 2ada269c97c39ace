"""Doing one run's work: its chunks go to the store, its outcome to ``on_end``, and then it ends.

The chunk that may be the last is held back and stored with the end. So a follower that has seen
it can count on what ``on_end`` saved.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Union

from ..chunks import Chunk, Done, Finished
from ..errors import (
    CancelledError,
    ConfigError,
    ProtocolError,
    ReasonixError,
    StreamInterruptedError,
    Unfinished,
)
from ..messages import calls_of
from ..observe import log, summary
from ..results import Reply, Result
from ..transport.cancel import TellingEvent
from . import limits, records
from .errors import StoreError
from .follower import lost
from .outbox import Outbox
from .stores import Batch, State, Store

Ending = Union[Result[Any], Reply, Exception]
Work = Callable[[threading.Event], Iterable[Chunk]]
OnEnd = Callable[[Any], object]


class Producer:
    """`produce` runs on one thread. Any thread may tell it to end, by the other methods."""

    def __init__(self, store: Store, run: str, filled: threading.Event) -> None:
        self.run = run
        self.outbox = Outbox(run, filled)
        self.finished = threading.Event()
        #: The error that ended the run, if the store did not take it.
        self.unstored: StoreError | None = None
        #: Its ``linger`` is too short to wait for the next round.
        self.impatient = False
        self._store = store
        self._cancel = TellingEvent()
        self._reason: ReasonixError | None = None
        self._failure: ReasonixError | None = None
        self._encoder = records.Encoder()
        self._held: list[str] = []
        self._size = 0

    def notice(self, state: State | None) -> None:
        """Act on what the store says of this run."""
        if state is None or (state.over and not state.ended):
            self.fail(lost(state))
        elif state.stopped:
            self._cancel.set()
        elif state.abandoned:
            self.interrupt(CancelledError(f"nobody followed the run for {state.linger:g} s"))
        else:
            self.impatient = state.linger is not None and state.linger < 5 * limits.ROUND

    def interrupt(self, reason: ReasonixError) -> None:
        """Cancel the work. If that is what ends it, the run's error is `reason`."""
        if not self._cancel.is_set():
            self._reason = reason
            self._cancel.set()

    def fail(self, error: ReasonixError) -> None:
        """Cancel the work and store no more of it. However it ends, the run's error is `error`."""
        self._failure = self._failure or error
        self._cancel.set()
        self.outbox.close()

    def produce(self, work: Work, on_end: OnEnd | None) -> None:
        ending: Ending
        try:
            ending = self._consume(work)
        except ReasonixError as error:
            ending = error
        except Exception as error:  # noqa: BLE001
            log.error("the work of a run raised %s", type(error).__name__, exc_info=error)
            ending = error
        except BaseException as error:  # Ctrl-C, or a worker that is told to exit.
            why = f"the run was ended by {type(error).__name__}"
            self._end(StreamInterruptedError(why, reason="reset"), on_end)
            raise
        self._end(ending, on_end)

    def _consume(self, work: Work) -> Result[Any] | Reply:
        last, dropped = None, 0
        with _closing(work(self._cancel)) as chunks:
            for last in chunks:
                if self._failure is None:
                    self._put(last)
                    continue
                dropped += 1
                if dropped > limits.DROPPED:  # It does not heed `cancel`.
                    break
        if isinstance(last, Finished):
            return last.result
        if isinstance(last, Done):
            return last.reply
        if self._cancel.is_set():
            raise CancelledError("the run was cancelled")
        raise StreamInterruptedError("the run's work ended without Done or Finished", reason="eof")

    def _put(self, chunk: Chunk) -> None:
        try:
            record = self._encoder.chunk(chunk)
        except ConfigError as error:
            self._give_up(error)
            return
        self._size += len(record)
        if self._size > limits.RUN_SIZE:
            why = f"the run is over the limit of {limits.RUN_SIZE >> 20} MiB"
            self._give_up(ProtocolError(why))
            return
        if self._held:
            self.outbox.put(self._held.pop())
        if _may_be_last(chunk):
            self._held.append(record)
        else:
            self.outbox.put(record)

    def _give_up(self, error: ReasonixError) -> None:
        """Fail for a chunk's fault. Those before it are sound, so followers get them."""
        self._cancel.set()
        self.outbox.drain()
        self.fail(error)

    def _end(self, ending: Ending, on_end: OnEnd | None) -> None:
        number = self.outbox.drain() + 1
        tail = [] if self._failure else self._held
        if self._failure is not None:
            ending = _with_progress(self._failure, ending)
        elif self._reason is not None and isinstance(ending, CancelledError):
            ending = _with_progress(self._reason, ending)
        if isinstance(ending, Exception):
            log.info("a run ended with %s", summary(ending))
            tail.append(records.ending(ending))
        try:
            if on_end is not None:
                on_end(ending)
        except Exception as error:  # noqa: BLE001
            log.error("the on_end of a run raised %s", type(error).__name__, exc_info=error)
        finally:
            self._store_end(number, "\n".join(tail))

    def _store_end(self, number: int, text: str) -> None:
        try:
            self._store.append([Batch(self.run, number, text, last=True)])
        except StoreError as error:
            log.error("the end of a run was not stored: %s", error)
            self.unstored = error
            # With the history in it, the end may just be too large for the room that is left.
            with contextlib.suppress(StoreError):
                self._store.append([Batch(self.run, number, records.ending(error), last=True)])


def _may_be_last(chunk: Chunk) -> bool:
    """A turn with calls is not held back: its tools may take long."""
    if isinstance(chunk, Done):
        return not calls_of(chunk.reply.message)
    return isinstance(chunk, Finished)


@contextlib.contextmanager
def _closing(chunks: Iterable[Chunk]) -> Iterator[Iterable[Chunk]]:
    if not isinstance(chunks, Iterable):
        raise ConfigError(
            f"a run's work must return chunks, as stream() does; not a {type(chunks).__name__}"
        )
    try:
        yield chunks
    finally:
        if hasattr(chunks, "close"):
            chunks.close()


def _with_progress(error: ReasonixError, ending: Ending) -> ReasonixError:
    """Give `error` what the work had done and cost, so that ``on_end`` can still save that."""
    if isinstance(ending, (Result, ReasonixError)):
        error.messages = ending.messages
    if isinstance(ending, (Result, Reply, ReasonixError)):
        error.usage = ending.usage
    if isinstance(error, Unfinished) and isinstance(ending, Unfinished):
        error.partial = ending.partial
    return error
