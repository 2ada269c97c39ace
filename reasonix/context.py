"""The context of a call: when it must stop, who pays for it, and who decides on its retries.

`Provider.open` hands providers a `threading.Event`, and that is the one thing which every wrapper
passes on. So the context is that event. It reaches the calls that are made with it.
`CallContext.of` adds to a call's context the scopes in which that call starts.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from .errors import ConfigError, ReasonixError
from .ledger import Ledger, ScopeLedger, reaching
from .threads import TICK, Inbox, watcher

T = TypeVar("T")

_INHERIT: Any = object()

#: The scopes that the running code is in, the outermost first.
entered_scopes: contextvars.ContextVar[tuple[ScopeLedger, ...]] = contextvars.ContextVar(
    "reasonix_scopes", default=()
)
#: While a provider's own code runs in a scope: the ledger for the calls that it makes without
#: passing its `cancel` on. The scope would otherwise count them, and then the provider's reply too.
_provider_ledger: contextvars.ContextVar[Ledger | None] = contextvars.ContextVar(
    "reasonix_provider_ledger", default=None
)


def check_cancel(cancel: object) -> None:
    if cancel is not None and not (hasattr(cancel, "is_set") and hasattr(cancel, "wait")):
        raise ConfigError(f"cancel must be a threading.Event, not {type(cancel).__name__}")


class RetryPolicy(Protocol):
    """Can forbid or delay the retries that a provider's `Retry` allows.

    Both methods run on the caller's thread.
    """

    def failed(self, error: ReasonixError, seconds: float | None) -> bool:
        """Note a failed attempt, and return whether it may be retried.

        `seconds` is the planned wait, or None if the provider gives up anyway.
        """

    def wait(self, cancel: threading.Event) -> None:
        """Return when the retry may start or `cancel` is set. Raise to give up."""


class _NoRetries:
    def failed(self, error: ReasonixError, seconds: float | None) -> bool:
        return False

    def wait(self, cancel: threading.Event) -> None: ...


NO_RETRIES: RetryPolicy = _NoRetries()


class CallContext(threading.Event):
    """A cancel event that also carries a call's deadline, ledger and retry policy.

    It counts as set once it is set itself, its `parent` or a scope's event is, or its `deadline`
    has passed. Setting it sets no other, so we can stop our work and leave the caller's event.

    A thread cannot wait on two events. So `wait` leaves a queue with each context of the chain, and
    sleeps on that. A caller's plain event at the top notifies nobody, so the watcher polls it.
    """

    def __init__(self, parent: threading.Event | None = None, timeout: float | None = None) -> None:
        # Event's own flag and lock stay unmade: every method that would use them is replaced.
        self.parent = parent
        #: By `time.monotonic`. Change it with `move_deadline`.
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        #: Is charged for each attempt that is made in this context.
        self.ledger: Ledger | None = None
        self.retry_policy: RetryPolicy | None = None
        self.scopes: tuple[ScopeLedger, ...] = ()
        # The parent, if it is a context; and the plain events of the caller and of the scopes.
        self._above: CallContext | None = None
        self._plain: threading.Event | _Either | None = parent
        if isinstance(parent, CallContext):
            self.ledger, self.retry_policy = parent.ledger, parent.retry_policy
            self._above, self._plain, self.scopes = parent, parent._plain, parent.scopes
        #: Whether there is such a plain event, which only polling sees being set.
        self.needs_polling = self._plain is not None
        self._stopped = False
        self._armed = timeout is not None  # It has ever been set, or had a deadline.
        self._sleepers: set[Inbox[None]] = set()

    @staticmethod
    def of(cancel: threading.Event | None) -> CallContext:
        """Return the context for a call that was given `cancel`. Every call starts here."""
        context = CallContext.unscoped(cancel)
        if not (scopes := entered_scopes.get()):
            return context
        if context is not cancel:
            context.ledger = _provider_ledger.get()
        new = [each for each in scopes if not (each.stranded or each in context.scopes)]
        return context._within(new) if new else context

    @staticmethod
    def unscoped(cancel: threading.Event | None) -> CallContext:
        """Do as `of` does, but add no scope: a request that cleans up must outlive a cancel."""
        if isinstance(cancel, CallContext):
            return cancel
        check_cancel(cancel)
        return CallContext(cancel)

    def child(
        self,
        *,
        timeout: float | None = None,
        ledger: Ledger | None = _INHERIT,
        retry_policy: RetryPolicy | None = _INHERIT,
    ) -> CallContext:
        """Return a context that stops with this one, when it is set, or after `timeout` seconds.

        It has this one's ledger and retry policy, unless others are given. It stays in its scopes.
        """
        child = CallContext(self, timeout)
        if ledger is not _INHERIT:
            child.ledger = reaching(ledger, self.scopes) if self.scopes else ledger
        if retry_policy is not _INHERIT:
            child.retry_policy = retry_policy
        return child

    def keep_scopes(self, chunks: Generator[T, None, None]) -> Generator[T, None, None]:
        """Return `chunks`, which then runs in the scopes of now, wherever it is resumed.

        It is for a generator that runs a user's code, which may start calls of its own.
        """
        return RunningIn(contextvars.copy_context(), chunks) if self.scopes else chunks

    def variables_for_provider(self) -> contextvars.Context:
        """Return the context variables under which a provider's code is to serve this call."""
        variables = contextvars.copy_context()
        variables.run(entered_scopes.set, self.scopes)
        variables.run(_provider_ledger.set, self.ledger)
        return variables

    def set(self) -> None:
        """Stop the calls in this context. This takes no lock, so a finalizer may call it."""
        self._armed = self._stopped = True
        self._wake()
        if not self.needs_polling:
            watcher().hurry()

    def clear(self) -> None:
        self._stopped = False

    def is_set(self) -> bool:
        context: CallContext | None = self  # A loop, not a recursion: this runs for each chunk.
        while context is not None:
            if context._armed and (context._stopped or time.monotonic() >= context.deadline):
                return True
            context = context._above
        return self._plain is not None and self._plain.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        end = math.inf if timeout is None else time.monotonic() + timeout
        chain = self._chain()
        alarm: Inbox[None] = Inbox()
        longest = math.inf
        try:
            for context in chain:
                context._sleepers.add(alarm)
            try:
                if self.needs_polling:
                    top = [context for context in chain if context._plain is self._plain][-1]
                    watcher().add(top._poll_parent)
            except RuntimeError:  # No thread can be started, so this one must poll for itself.
                longest = TICK
            while not self.is_set() and (now := time.monotonic()) < end:
                until = min(end, now + longest, *(context.deadline for context in chain))
                if alarm.wait(until - now):
                    alarm.take()
        finally:
            for context in chain:
                context._sleepers.discard(alarm)
        return self.is_set()

    def move_deadline(self, deadline: float) -> None:
        """Change the deadline, also for the threads that are waiting for it."""
        self._armed, self.deadline = True, deadline
        self._wake()

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Put off every deadline of the chain by the time that is spent inside the block."""
        now = time.monotonic()
        left = {c: c.deadline - now for c in self._chain() if now < c.deadline < math.inf}
        for context in left:
            context.deadline = math.inf
        try:
            yield
        finally:
            for context, seconds in left.items():
                context.move_deadline(time.monotonic() + seconds)

    def __repr__(self) -> str:
        return f"<cancel event: {'set' if self.is_set() else 'unset'}>"

    def _at_fork_reinit(self) -> None:
        """Event's would renew its lock."""

    def _within(self, scopes: Sequence[ScopeLedger]) -> CallContext:
        child = CallContext(self)
        child.scopes += tuple(scopes)
        child.ledger = reaching(self.ledger, scopes)
        for event in (scope.cancel for scope in scopes if scope.cancel is not None):
            child._plain = event if child._plain is None else _Either(child._plain, event)
            child.needs_polling = True
        return child

    def _chain(self) -> list[CallContext]:
        chain = [self]
        while (above := chain[-1]._above) is not None:
            chain.append(above)
        return chain

    def _wake(self) -> None:
        for alarm in self._sleepers.copy():
            alarm.put(None)

    def _poll_parent(self, now: float) -> None:
        """Runs on the watcher, for as long as a thread sleeps in `wait`."""
        if not self._sleepers:
            watcher().remove(self._poll_parent)
            if self._sleepers:  # One came just now, and its own `add` was undone.
                watcher().add(self._poll_parent)
            return
        try:
            stop = self.is_set()
        except Exception:  # noqa: BLE001  (The sleepers will meet it, on their own threads.)
            stop = True
        if stop:
            self._wake()


class _Either:
    def __init__(self, one: threading.Event | _Either, other: threading.Event) -> None:
        self._one, self._other = one, other

    def is_set(self) -> bool:
        return self._one.is_set() or self._other.is_set()


class RunningIn(Generator[T, None, None]):
    """An iterator whose every step runs under the same context variables."""

    def __init__(self, variables: contextvars.Context, items: Iterator[T]) -> None:
        self._run, self._items = variables.run, items

    def send(self, value: None) -> T:
        return self._run(next, self._items)

    def throw(self, error: Any, *rest: Any) -> T:
        if not isinstance(self._items, Generator):
            raise error
        item: T = self._run(self._items.throw, error, *rest)
        return item

    def close(self) -> None:
        if hasattr(self._items, "close"):
            self._run(self._items.close)
