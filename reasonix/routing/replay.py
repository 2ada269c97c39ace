"""Getting one turn whole: replaying it when it is cut, and falling back when that does not help."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Generator, Iterator, Sequence

from .. import observe
from ..chunks import Chunk, Done, Restart
from ..errors import (
    APIError,
    ConfigError,
    ProtocolError,
    ReasonixError,
    StreamInterruptedError,
    Unfinished,
)
from ..providers.provider import Provider
from ..request import Request
from ..results import Reply
from ..transport.policy import Retry
from ..transport.retry import back_off, next_wait
from .fallback import Choice, Fallback
from .health import is_unavailable
from .ledger import Ledger
from .prefill import Prefix, can_prefill

#: The `APIError.code` with which Groq rejects a call that its own model wrote badly.
BAD_CALL = "tool_use_failed"


class Replayer:
    """Serves the turns of one run. Every attempt is admitted by `ledger`, and charged to it."""

    def __init__(
        self,
        providers: Sequence[Provider],
        retry: Retry,
        cancel: threading.Event,
        ledger: Ledger,
        *,
        prefill: bool = False,
    ) -> None:
        self._ledger = ledger
        self._fallback = Fallback(providers, ledger.carry(cancel))
        self._retry = retry
        self._prefill = prefill

    @property
    def provider(self) -> Provider:
        """The one that served the last turn, and so is asked first for the next."""
        return self._fallback.current

    def turn(self, request: Request) -> Generator[Chunk, None, Reply]:
        """Yield the chunks of each attempt, but for `Done`; return the reply that was whole."""
        turn = _Turn(request, self._ledger, self._prefill and can_prefill(request))
        with contextlib.closing(self._fallback.choices()) as choices:
            while True:
                choice = next(choices)
                try:
                    return (yield from self._replayed(turn, choice))
                except ReasonixError as error:
                    turn.explain(error)
                    failure = error
                if not choice.give_up(failure):
                    raise self._fallback.verdict(failure)
                yield from turn.recover(failure)

    def _replayed(self, turn: _Turn, choice: Choice) -> Generator[Chunk, None, Reply]:
        for failures in itertools.count(1):  # pragma: no branch
            try:
                reply = yield from turn.attempt(choice)
                break
            except ReasonixError as error:
                seconds = next_wait(self._retry, failures, error) if _may_pass(error) else None
                if seconds is None or not choice.failed(error, seconds):
                    raise
                failure = error
            turn.explain(failure)
            yield from turn.recover(failure)
            back_off(choice.provider.name, self._retry, failures, failure, seconds, choice.cancel)
        choice.completed()
        return reply


class _Turn:
    """The attempts at one turn, and what the caller has been shown of them."""

    def __init__(self, request: Request, ledger: Ledger, prefill: bool) -> None:
        self._request = request
        self._ledger = ledger
        self._attempts = 0
        self._shown = 0  # Chunks, since the last Restart.
        self._prefix = Prefix(request) if prefill else None
        # The request for the rest of the text, and the failure that calls for it.
        self._resume: tuple[Request, ReasonixError] | None = None

    def attempt(self, choice: Choice) -> Generator[Chunk, None, Reply]:
        choice.take_turn()
        self._attempts += 1
        if self._resume is not None:
            (rest, cause), shown = self._resume, self._shown
            observe.event("prefill", attempt=self._attempts, error=cause)
            try:
                return (yield from self._send(choice, rest))
            except (APIError, ConfigError, ProtocolError) as error:
                if self._shown > shown or is_unavailable(error):
                    raise
                was_sent = not isinstance(error, ConfigError)
            self._prefix = None  # It is refused, and would be again.
            yield from self._restart(self._attempts, cause)
            if was_sent:
                choice.take_turn()
        return (yield from self._send(choice, self._request))

    def recover(self, cause: ReasonixError) -> Iterator[Restart]:
        """Prepare for another attempt: to go on, or else to have the caller discard this one."""
        rest = self._prefix.continuation() if self._prefix and is_unavailable(cause) else None
        if rest is not None:
            self._resume = rest, cause
        elif self._shown or isinstance(cause, StreamInterruptedError):
            yield from self._restart(self._attempts + 1, cause)

    def explain(self, error: ReasonixError) -> None:
        if self._prefix is not None and isinstance(error, Unfinished):
            self._prefix.explain(error)

    def _send(self, choice: Choice, request: Request) -> Generator[Chunk, None, Reply]:
        provider, prefix = choice.provider, self._prefix
        if prefix is not None:
            prefix.begin_attempt()
        with self._ledger.admit(provider, request):
            chunks = provider.stream(request, cancel=choice.cancel)
            with contextlib.closing(chunks):
                while not isinstance(chunk := next(chunks), Done):
                    new = chunk if prefix is None else prefix.add(chunk)
                    if new is not None:
                        self._shown += 1
                        yield new
        return chunk.reply if prefix is None else prefix.joined(chunk.reply)

    def _restart(self, attempt: int, cause: ReasonixError) -> Iterator[Restart]:
        self._shown, self._resume = 0, None
        if self._prefix is not None:
            self._prefix = Prefix(self._request)
        observe.event("restart", attempt=attempt, error=cause)
        yield Restart(attempt, cause)


def _may_pass(error: ReasonixError) -> bool:
    bad_call = isinstance(error, APIError) and error.code == BAD_CALL
    return bad_call or isinstance(error, StreamInterruptedError)
