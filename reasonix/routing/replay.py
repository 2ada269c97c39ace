"""Getting one turn whole: replaying it when it is cut, and falling back when that does not help."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Generator, Sequence

from ..chunks import Chunk, Done, Restart
from ..errors import (
    ConnectError,
    RateLimitError,
    ReasonixError,
    StreamInterruptedError,
    Unfinished,
    is_transient,
)
from ..observe import log, summary
from ..providers.provider import Provider
from ..request import Request
from ..results import Reply, Usage
from ..transport.policy import Retry
from ..transport.retry import back_off, next_wait, take_turn


class Replayer:
    """Serves the turns of one run, and keeps the account of all their attempts."""

    def __init__(
        self, providers: Sequence[Provider], retry: Retry, cancel: threading.Event
    ) -> None:
        self._providers = list(providers)
        self._retry = retry
        self._cancel = cancel
        self.usage_by_model: dict[str, Usage] = {}

    @property
    def usage(self) -> Usage:
        return sum(self.usage_by_model.values(), Usage())

    def turn(self, request: Request) -> Generator[Chunk, None, Reply]:
        """Yield the chunks of each attempt, but for `Done`; return the reply that was whole."""
        untried, failures = len(self._providers) - 1, 0
        for attempt in itertools.count(1):  # pragma: no branch
            provider = self._providers[0]
            try:
                reply = yield from self._attempt(provider, request)
                break
            except ReasonixError as error:
                partial = error.partial if isinstance(error, Unfinished) else None
                self._charge(provider, error.usage or (partial.usage if partial else None))
                cut, failures = isinstance(error, StreamInterruptedError), failures + 1
                seconds = next_wait(self._retry, failures, error) if cut else None
                if seconds is None and not (untried and (cut or _is_unavailable(error))):
                    raise
                failure = error
            if cut:
                yield Restart(attempt + 1, failure)
            if seconds is not None:
                back_off(provider.name, self._retry, failures, failure, seconds, self._cancel)
            else:
                # The next one keeps the run: its signatures and its prompt cache are in play now.
                self._providers.append(self._providers.pop(0))
                untried, failures = untried - 1, 0
                successor = self._providers[0].name
                log.warning("%s failed (%s); trying %s", provider.name, summary(failure), successor)
        self._charge(provider, reply.usage)
        return reply

    def _attempt(self, provider: Provider, request: Request) -> Generator[Chunk, None, Reply]:
        take_turn(provider.name, self._cancel)
        with contextlib.closing(provider.stream(request, cancel=self._cancel)) as chunks:
            while not isinstance(chunk := next(chunks), Done):
                yield chunk
        return chunk.reply

    def _charge(self, provider: Provider, usage: Usage | None) -> None:
        if usage is not None:
            so_far = self.usage_by_model.get(provider.name, Usage())
            self.usage_by_model[provider.name] = so_far + usage


def _is_unavailable(error: ReasonixError) -> bool:
    return isinstance(error, (ConnectError, RateLimitError)) or is_transient(error)
