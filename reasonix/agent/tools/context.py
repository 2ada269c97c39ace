"""What a tool can know of the run that calls it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import attrs

from ...errors import ConfigError
from ...messages import ToolCall
from ...results import Usage
from ...routing.ledger import Ledger
from ...transport.terms import without_terms

Approve = Callable[[ToolCall], object]


@attrs.frozen
class Scope:
    """What all the calls of one run share, and hand on to an agent that is a tool."""

    cancel: threading.Event
    data: Any
    approve: Approve | None
    ledger: Ledger

    def context(self, call: ToolCall) -> Context:
        context = Context(call, without_terms(self.cancel), self.data)
        context._scope = self
        return context


class Context:
    """The agent passes this to a tool's parameter that is annotated with it, unseen by the model.

    ``call`` is the `ToolCall` being answered. ``cancel`` is an event that is set on the run's
    cancel or timeout. ``data`` is what the caller passed to the run.
    """

    def __init__(
        self, call: ToolCall, cancel: threading.Event | None = None, data: Any = None
    ) -> None:
        self.call = call
        self.cancel = threading.Event() if cancel is None else cancel
        self.data = data
        self._scope = Scope(self.cancel, data, None, Ledger())

    def add_usage(self, usage: Usage | None) -> None:
        """Count what the tool spent, such as a reply's ``usage``, for the run and its cap."""
        if usage is None:  # As a reply's is, when the server sent none.
            return
        if not isinstance(usage, Usage):
            raise ConfigError(f"add_usage takes a reasonix.Usage, not {type(usage).__name__}")
        self._scope.ledger.charge(f"tool:{self.call.name}", usage)

    def __repr__(self) -> str:
        return f"<Context of a call to {self.call.name}>"


def scope_of(context: Context) -> Scope:
    return context._scope
