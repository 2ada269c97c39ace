"""The terms on which a call is made: who paces its retries, and who is charged for it.

They ride on the call's cancel event, the one thing that every wrapper around a provider passes on.
So they reach exactly the calls that are made under that event, and never those of a tool.
"""

from __future__ import annotations

import threading
from typing import Any, Protocol

import attrs

from ..errors import ReasonixError
from ..results import Usage


class Pace(Protocol):
    """Has a say in the retries of one provider. Both methods run on the caller's thread."""

    def failed(self, error: ReasonixError, seconds: float | None) -> bool:
        """Note a failed attempt, to be retried in `seconds` unless None. False forbids that."""

    def wait(self, cancel: threading.Event) -> None:
        """Return when a retry may start, or when `cancel` is set. Or give up, and raise."""


class Account(Protocol):
    def charge(self, name: str, usage: Usage) -> None:
        """Add what one attempt at the provider `name` cost. A finalizer may call this."""


class Relay(Protocol):
    """A consumer that only passes chunks on. It reads the socket itself, with no reader thread.

    So it must close its stream itself, and a cancel cannot free it from a DNS lookup.
    """

    def hold(self) -> None:
        """Several chunks came at once, and follow without a wait."""

    def flush(self) -> None:
        """That was the last of them; the next may take a while."""


class OnThisThread:
    """A `Relay` with nothing to pass on. It is for a call at exit, when no thread can start."""

    def hold(self) -> None:
        pass

    def flush(self) -> None:
        pass


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Terms:
    pace: Pace | None = None
    account: Account | None = None
    relay: Relay | None = None
    #: A batch's `routing.pacing.Pacer`, from which each provider gets its `pace`.
    pacer: object = None
    #: An `embed` that fails puts here the vectors that were paid for, by their text.
    salvage: dict[str, list[float]] | None = None


_NONE = Terms()


class _Carrier(threading.Event):
    """Is another event in all but its terms."""

    def __init__(self, event: threading.Event, terms: Terms) -> None:
        self.event: threading.Event = bare(event)
        self.terms = terms
        names = ("is_set", "wait", "set", "clear")
        vars(self).update({name: getattr(event, name) for name in names if hasattr(event, name)})

    def __repr__(self) -> str:
        return f"<cancel event: {'set' if self.is_set() else 'unset'}>"


def bare(cancel: threading.Event) -> threading.Event:
    """Return the event that `cancel` stands for."""
    return cancel.event if isinstance(cancel, _Carrier) else cancel


def terms_of(cancel: threading.Event) -> Terms:
    terms = getattr(cancel, "terms", _NONE)
    return terms if isinstance(terms, Terms) else _NONE


def with_terms(cancel: threading.Event, **changes: Any) -> threading.Event:
    """Return an event that is set when `cancel` is, and has its terms but for `changes`."""
    return _Carrier(cancel, attrs.evolve(terms_of(cancel), **changes))


def without_terms(cancel: threading.Event) -> threading.Event:
    return cancel if terms_of(cancel) is _NONE else _Carrier(cancel, _NONE)
