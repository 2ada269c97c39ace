"""Getting one turn whole: replaying it when it is cut, and falling back when that does not help."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Generator, Iterator, Sequence

from .. import observe
from ..chunks import Chunk, Done, Restart
from ..errors import APIError, ReasonixError, StreamInterruptedError
from ..providers.provider import Provider
from ..request import Request
from ..results import Reply, Usage
from ..transport.policy import Retry
from ..transport.retry import back_off, next_wait, take_turn
from .fallback import Choice, Fallback
from .ledger import Ledger

#: The `APIError.code` with which Groq rejects a call that its own model wrote badly.
BAD_CALL = "tool_use_failed"


class Replayer:
    """Serves the turns of one run. Every attempt is admitted by `ledger`, and charged to it."""

    def __init__(
        self,
        providers: Sequence[Provider],
        retry: Retry,
        cancel: threading.Event,
        ledger: Ledger | None = None,
        *,
        prefill: bool = False,
    ) -> None:
        self._ledger = ledger or Ledger.under(cancel)
        self._fallback = Fallback(providers, self._ledger.carry(cancel))
        self._retry = retry
        self._prefill = prefill

    @property
    def provider(self) -> Provider:
        """The one that served the last turn, and so is asked first for the next."""
        return self._fallback.current

    @property
    def usage_by_model(self) -> dict[str, Usage]:
        return self._ledger.usage_by_model

    @property
    def usage(self) -> Usage:
        return self._ledger.usage

    def turn(self, request: Request) -> Generator[Chunk, None, Reply]:
        """Yield the chunks of each attempt, but for `Done`; return the reply that was whole."""
        self._attempts, self._shown = 0, False
        with contextlib.closing(self._fallback.choices()) as choices:
            while True:
                choice = next(choices)
                try:
                    return (yield from self._replayed(choice, request))
                except ReasonixError as error:
                    if not choice.give_up(error):
                        raise
                    failure = error
                yield from self._restart(failure)

    def _replayed(self, choice: Choice, request: Request) -> Generator[Chunk, None, Reply]:
        for failures in itertools.count(1):  # pragma: no branch
            choice.take_turn()
            take_turn(choice.provider.name, choice.cancel)
            try:
                reply = yield from self._attempt(choice, request)
                break
            except ReasonixError as error:
                seconds = next_wait(self._retry, failures, error) if _may_pass(error) else None
                if seconds is None or not choice.failed(error, seconds):
                    raise
                failure = error
            yield from self._restart(failure)
            back_off(choice.provider.name, self._retry, failures, failure, seconds, choice.cancel)
        choice.completed()
        return reply

    def _attempt(self, choice: Choice, request: Request) -> Generator[Chunk, None, Reply]:
        self._attempts += 1
        with self._ledger.admit(choice.provider, request):
            chunks = choice.provider.stream(request, cancel=choice.cancel)
            with contextlib.closing(chunks):
                while not isinstance(chunk := next(chunks), Done):
                    self._shown = True
                    yield chunk
        return chunk.reply

    def _restart(self, cause: ReasonixError) -> Iterator[Restart]:
        if self._shown or isinstance(cause, StreamInterruptedError):
            self._shown = False
            observe.event("restart", attempt=self._attempts + 1, error=cause)
            yield Restart(self._attempts + 1, cause)


def _may_pass(error: ReasonixError) -> bool:
    bad_call = isinstance(error, APIError) and error.code == BAD_CALL
    return bad_call or isinstance(error, StreamInterruptedError)
