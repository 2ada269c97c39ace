"""Answering one tool call: checking it, asking for approval, running it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Union

import attrs

from ... import observe
from ...chunks import ToolResult
from ...codec import Mismatch
from ...errors import ApprovalPending, CancelledError, ConfigError, ToolError
from ...messages import InvalidToolCall, Message, Tool, ToolCall
from .context import Approve, Scope
from .function import FunctionTool, refuse_async
from .protocol import AgentTool, EndOfRun
from .results import render

ToolLike = Union[Callable[..., Any], AgentTool]
Call = Union[ToolCall, InvalidToolCall]

_GENERATOR = "approve is a generator. It must be a plain function."


@attrs.frozen
class Answer:
    """How a call went: its `result`, unless it stays unanswered, and what ends the run, if any."""

    result: ToolResult | None
    ending: BaseException | None = None


@attrs.frozen
class Approved:
    """A call that may run."""

    call: ToolCall
    work: Callable[[], Any]

    def run(self) -> Answer:
        try:
            return Answer(observe.call("tool", self._result, call=self.call))
        except CancelledError as error:
            return Answer(None, error)
        except EndOfRun as end:
            result = None if end.result is None else _failed(self.call, end.result, end.error)
            return Answer(result, end.error)

    def _result(self) -> ToolResult:
        call = self.call
        try:
            content = render(_settled(self.work(), call.name))
            return ToolResult(call, Message.tool_result(call, content))
        except (CancelledError, EndOfRun):
            raise
        except ToolError as error:
            if error.__cause__ is not None:
                observe.log.info("the tool %s raised ToolError", call.name, exc_info=True)
            return _failed(call, render(str(error)), error)
        except Exception as error:  # noqa: BLE001
            kind = type(error).__name__
            observe.log.error("the tool %s raised %s", call.name, kind, exc_info=error)
            # Its message may hold a password, a query or a path, none of them for the model.
            return _failed(call, f"The tool raised {kind}.", error)


class Toolbox:
    def __init__(self, given: Iterable[ToolLike]) -> None:
        if not isinstance(given, Iterable):
            raise ConfigError("tools takes a list of functions")
        self.tools: dict[str, AgentTool] = {}
        for each in given:
            tool = _as_tool(each)
            if tool.spec.name in self.tools:
                raise ConfigError(
                    f"two tools are named {tool.spec.name}. "
                    "Rename one with reasonix.tool(function, name=...)."
                )
            self.tools[tool.spec.name] = tool

    def admit(self, call: Call, scope: Scope) -> Approved | ToolResult:
        """Return `call` ready to run, or the result that says why it will not."""
        tool = self.tools.get(call.name)
        if tool is None:
            names = ", ".join(self.tools) or "none"
            return _failed(call, f"There is no tool {call.name!r:.80}. The tools are: {names}.")
        if isinstance(call, InvalidToolCall):
            return _failed(call, "Not run: the arguments were cut off, or are not a JSON object.")
        try:
            work = tool.prepare(call.arguments, scope.context(call))
        except Mismatch as mismatch:
            return _failed(call, f"Not run: the arguments are wrong. {mismatch}")
        if scope.approve is not None and not _approves(scope.approve, call):
            return _failed(call, "Not run: this call was not approved.")
        return Approved(call, work)


def _as_tool(given: ToolLike) -> AgentTool:
    # A mock of a function has every attribute.
    if isinstance(given, AgentTool) and isinstance(given.spec, Tool):
        return given
    return FunctionTool(given)


def check_approve(approve: Approve | None) -> None:
    if approve is None:
        return
    if not callable(approve):
        raise ConfigError("approve must be a function of the call")
    refuse_async(approve, "approve")
    if inspect.isgeneratorfunction(approve):
        raise ConfigError(_GENERATOR)


def _approves(approve: Approve, call: ToolCall) -> bool:
    try:
        verdict = _settled(approve(call), "approve")
    except ApprovalPending as pending:
        pending.call = call
        raise
    if inspect.isgenerator(verdict):
        raise ConfigError(_GENERATOR)
    return bool(verdict)


def _settled(value: Any, what: str) -> Any:
    """Return a callback's result. A coroutine is truthy, so it would pass for an approval."""
    if inspect.iscoroutine(value):
        value.close()  # Else Python warns that it was never awaited.
    if inspect.isawaitable(value):
        raise ConfigError(f"{what} returned an awaitable. It must be a plain function.")
    return value


def _failed(call: Call, why: Any, error: Exception | None = None) -> ToolResult:
    return ToolResult(call, Message.tool_result(call, why, is_error=True), error)
