"""What an agent needs of a tool. Functions, other agents and MCP servers' tools each provide it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from ...errors import ReasonixError
from ...messages import Tool
from .context import Context


@runtime_checkable
class AgentTool(Protocol):
    @property
    def spec(self) -> Tool:
        """What the model is told."""

    def prepare(self, arguments: dict[str, Any], context: Context) -> Callable[[], Any]:
        """Return the call, ready to run, or raise `Mismatch`. It is not approved yet.

        The call may be made on any thread. If it raises `CancelledError` it stays unanswered, and
        is made again when the run goes on; so one that may have had its effect raises `ToolError`.
        """

    def identity(self) -> Mapping[str, object]:
        """Return, by name, the values that decide its results besides the arguments."""


class EndOfRun(Exception):
    """Raised by a call to end the run with `error`. Unless None, `result` answers the call."""

    def __init__(self, error: ReasonixError, result: str | None) -> None:
        super().__init__(error, result)
        self.error = error
        self.result = result
