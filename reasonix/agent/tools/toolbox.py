"""Answering one tool call: checking it, asking for approval, running it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ...chunks import ToolResult
from ...codec import Mismatch
from ...errors import ApprovalPending, CancelledError, ConfigError, ToolError
from ...messages import InvalidToolCall, Message, ToolCall
from ...observe import log
from .function import FunctionTool, refuse_async, render, settled

Approve = Callable[[ToolCall], object]


class Toolbox:
    def __init__(self, functions: Iterable[Callable[..., Any]], approve: Approve | None) -> None:
        if not isinstance(functions, Iterable):
            raise ConfigError("tools takes a list of functions")
        self.tools: dict[str, FunctionTool] = {}
        for tool in map(FunctionTool, functions):
            if self.tools.setdefault(tool.spec.name, tool) is not tool:
                raise ConfigError(f"two tools are named {tool.spec.name}. Set one's __name__.")
        if approve is not None:
            if not callable(approve):
                raise ConfigError("approve must be a function of the call")
            refuse_async(approve, "approve")
        self._approve = approve

    def answer(self, call: ToolCall | InvalidToolCall, check: Callable[[], None]) -> ToolResult:
        """Run `call` if it may run. `check` raises if the run has been stopped."""
        check()
        tool = self.tools.get(call.name)
        if tool is None:
            names = ", ".join(self.tools) or "none"
            return _failed(call, f"There is no tool {call.name!r:.80}. The tools are: {names}.")
        if isinstance(call, InvalidToolCall):
            return _failed(call, "Not run: the arguments were cut off, or are not a JSON object.")
        try:
            run = tool.prepare(call.arguments)
        except Mismatch as mismatch:
            return _failed(call, f"Not run: the arguments are wrong. {mismatch}")
        if not self._approved(call):
            return _failed(call, "Not run: this call was not approved.")
        check()  # A person may have taken a while.
        return _run(call, run)

    def _approved(self, call: ToolCall) -> bool:
        try:
            return self._approve is None or bool(settled(self._approve(call), "approve"))
        except ApprovalPending as pending:
            pending.call = call
            raise


def _run(call: ToolCall, run: Callable[[], Any]) -> ToolResult:
    try:
        return ToolResult(call, Message.tool_result(call, render(settled(run(), call.name))))
    except CancelledError:
        raise
    except ToolError as error:
        if error.__cause__ is not None:
            log.info("the tool %s raised ToolError", call.name, exc_info=True)
        return _failed(call, render(str(error)), error)
    except Exception as error:  # noqa: BLE001
        return _crashed(call, error)


def _crashed(call: ToolCall, error: Exception) -> ToolResult:
    log.error("the tool %s raised %s", call.name, type(error).__name__, exc_info=error)
    # Its message may hold a password, a query or a path, none of them for the model.
    return _failed(call, f"The tool raised {type(error).__name__}.", error)


def _failed(
    call: ToolCall | InvalidToolCall, why: Any, error: Exception | None = None
) -> ToolResult:
    return ToolResult(call, Message.tool_result(call, why, is_error=True), error)
