"""The generator that a caller holds, and what it adds to any provider's chunks.

- It ends with one `Done`, or raises. A cancel is seen between any two chunks.
- An error that leaves a turn half delivered has that half as its ``partial``.
- Each attempt is priced and charged once, however it ends: by estimate, if the server did not say.
"""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import attrs

from .. import observe
from ..chunks import Chunk, Done, Reasoning, Text, ToolCallDelta
from ..errors import APIError, ConfigError, ReasonixError, StreamInterruptedError, Unfinished
from ..messages import Message
from ..prices import priced
from ..request import Request
from ..results import Reply, Usage
from ..transport.retry import cancelled
from ..transport.terms import terms_of, with_terms
from . import estimate
from .facts import price_of

if TYPE_CHECKING:
    from .provider import Provider

#: Grows in each forked child. Asking for the pid at every chunk would be a system call.
_forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _forks.append(None))


def guarded(
    provider: Provider, request: Request, cancel: threading.Event
) -> Generator[Any, None, None]:
    """Open the stream and yield None; then yield its chunks."""
    shown = _Shown(provider, request)
    account = None if provider._only_delegates else terms_of(cancel).account
    source: Iterator[Chunk] = iter(())
    forks, is_cancelled, usage = len(_forks), cancel.is_set, None
    try:
        if is_cancelled():
            raise cancelled(provider.name)
        # If it wraps another provider, that one must not charge for the same turn.
        inner = cancel if account is None else with_terms(cancel, account=None)
        source = iter(provider.open(request, inner))
        shown.opened = True
        yield None
        while True:
            if len(_forks) != forks:
                raise ConfigError(f"this stream of {provider.name} belongs to the parent process")
            chunk = next(source, None)
            if is_cancelled():
                raise _tell(source, cancelled(provider.name), chunk)
            if type(chunk) is Text:
                shown.text.write(chunk.text)
            elif type(chunk) is Reasoning:
                shown.reasoning.write(chunk.text)
            elif type(chunk) is ToolCallDelta:
                shown.arguments.write(chunk.fragment)
            elif chunk is None:
                raise StreamInterruptedError(f"{provider.name} ended without Done", reason="eof")
            elif isinstance(chunk, Done):
                reply = shown.completed(chunk.reply)
                usage = reply.usage
                break
            yield chunk
    except ReasonixError as error:
        shown.explain(error)
        usage, shown.opened = error.usage, False
        raise
    except GeneratorExit:
        watched = observe.listener is not None and not provider._only_delegates
        if (account is not None or watched) and len(_forks) == forks:
            usage = shown.cost(_tell(source, cancelled(provider.name), None).usage)
            observe.event("dropped", usage=usage)
        raise
    finally:
        if hasattr(source, "close"):
            source.close()
        if account is not None and (usage is not None or shown.opened):
            account.charge(provider.name, usage or shown.cost(None))
    yield Done(reply)


class _Shown:
    """What the caller has got of a turn."""

    def __init__(self, provider: Provider, request: Request) -> None:
        self._provider = provider
        self._request = request
        self.opened = False
        self.text = io.StringIO(newline="")
        self.reasoning = io.StringIO(newline="")
        self.arguments = io.StringIO(newline="")

    def cost(self, reported: Usage | None) -> Usage:
        return estimate.usage(self._request, price_of(self._provider), self._output(), reported)

    def completed(self, reply: Reply) -> Reply:
        if self._provider._only_delegates:
            return reply
        if reply.usage is None and not self._output():  # It may have come with Done alone.
            self.text.write(reply.reasoning + reply.text)
        usage = reply.usage and priced(reply.usage, price_of(self._provider))
        return attrs.evolve(reply, usage=usage, provider=reply.provider or self._provider.name)

    def explain(self, error: ReasonixError) -> None:
        """Add to `error` the text that was delivered, and what the turn has cost."""
        if isinstance(error, Unfinished):
            # The reasoning has lost its signature, so it is marked as no vendor's.
            reasoning = self.reasoning.getvalue()
            state = {"vendor": ""} if reasoning else None
            message = Message("assistant", self.text.getvalue(), reasoning=reasoning, state=state)
            known = error.partial or Reply(message)
            served = known.provider or self._provider.name
            error.partial = attrs.evolve(
                known, message=message, finish_reason=None, provider=served
            )
            error.usage = error.usage or known.usage
        if self._provider._only_delegates:
            return
        refusal = isinstance(error, APIError) or isinstance(error.__cause__, APIError)
        if self.opened and not (refusal and error.usage is None and not self._output()):
            error.usage = self.cost(error.usage)
        elif error.usage is not None:
            error.usage = priced(error.usage, price_of(self._provider))

    def _output(self) -> str:
        return self.reasoning.getvalue() + self.text.getvalue() + self.arguments.getvalue()


def _tell(source: Iterator[Chunk], error: ReasonixError, last: Chunk | None) -> ReasonixError:
    """Raise `error` inside `source`, so that it can add what the turn has cost."""
    if isinstance(source, Generator):
        with contextlib.suppress(ReasonixError, StopIteration):
            source.throw(error)
    if isinstance(last, Done):
        error.usage = error.usage or last.reply.usage
    return error
