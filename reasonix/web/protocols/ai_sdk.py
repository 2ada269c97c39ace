"""The UI message stream of the npm package ``ai``, version 7. A step is one turn and its tools."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

from ...chunks import Chunk, Done, Reasoning, Restart, Text, ToolCallStart, ToolResult
from ...errors import ApprovalPending, ReasonixError
from ...messages import InvalidToolCall, ToolCall
from .encoding import Event, shown_id

_FINISH_REASONS: dict[str | None, str] = {
    "stop": "stop",
    "length": "length",
    "tool_calls": "tool-calls",
    "content_filter": "content-filter",
}


class AISDK:
    """The client throws on a delta or result whose start it has not seen, so we keep track."""

    headers: ClassVar[dict[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}
    trailer: ClassVar[bytes] = b"data: [DONE]\n\n"

    def __init__(self) -> None:
        self._in_step = False
        self._in_turn = False
        self._part: str | None = None
        self._parts = 0
        self._calls: set[str] = set()
        self._finish_reason: str | None = None

    def begin(self) -> Iterator[Event]:
        # With no messageId, the run that follows an approval goes on in the same message.
        yield {"type": "start"}

    def chunk(self, chunk: Chunk) -> Iterator[Event]:
        if isinstance(chunk, (Text, Reasoning, ToolCallStart, ToolCall, Restart)):
            yield from self._enter_turn()
        if isinstance(chunk, Text):
            yield from self._delta("text", chunk.text)
        elif isinstance(chunk, Reasoning):
            yield from self._delta("reasoning", chunk.text)
        elif isinstance(chunk, ToolCallStart):
            yield from self._end_part()
            yield _tool("tool-input-start", chunk, toolName=chunk.name)
        elif isinstance(chunk, ToolCall):
            yield from self._end_part()
            yield self._call(chunk, {})
        elif isinstance(chunk, Restart):
            self._part = None
            self._calls.clear()
            yield {"type": "reset-step"}
        elif isinstance(chunk, Done):
            yield from self._end_part()
            self._in_turn, self._finish_reason = False, chunk.reply.finish_reason
        elif isinstance(chunk, ToolResult):
            yield from self._result(chunk)

    def end(self, error: ReasonixError | None) -> Iterator[Event]:
        yield from self._end_part()
        if isinstance(error, ApprovalPending) and (call := error.call):
            yield self._call(call, call.arguments)
            id = shown_id(call.id)
            yield {"type": "tool-approval-request", "approvalId": id, "toolCallId": id}
            self._finish_reason = "tool_calls"
        elif error is not None:
            # Also for a stop: after its own "abort" event, the client reports success.
            yield {"type": "error", "errorText": type(error).__name__}
            return
        if self._in_step:
            yield {"type": "finish-step"}
        yield {"type": "finish", "finishReason": _FINISH_REASONS.get(self._finish_reason, "other")}

    def _enter_turn(self) -> Iterator[Event]:
        """Also before a restart that has shown nothing, which would erase the turn before it."""
        if self._in_turn:
            return
        if self._in_step:
            yield {"type": "finish-step"}
        self._in_step = self._in_turn = True
        self._calls.clear()
        yield {"type": "start-step"}

    def _delta(self, kind: str, text: str) -> Iterator[Event]:
        if self._part != kind:
            yield from self._end_part()
            self._part = kind
            self._parts += 1
            yield {"type": f"{kind}-start", "id": str(self._parts)}
        yield {"type": f"{kind}-delta", "id": str(self._parts), "delta": text}

    def _end_part(self) -> Iterator[Event]:
        if self._part is not None:
            yield {"type": f"{self._part}-end", "id": str(self._parts)}
            self._part = None

    def _call(self, call: ToolCall | InvalidToolCall, arguments: dict[str, Any]) -> Event:
        self._calls.add(call.id)
        return _tool("tool-input-available", call, toolName=call.name, input=arguments)

    def _result(self, result: ToolResult) -> Iterator[Event]:
        if result.call.id not in self._calls:  # It is invalid, or an earlier run made it.
            yield self._call(result.call, {})
        if result.message.is_error:
            yield _tool("tool-output-error", result.call, errorText="The tool failed.")
        else:
            yield _tool("tool-output-available", result.call, output=None)


def _tool(kind: str, call: ToolCallStart | ToolCall | InvalidToolCall, **fields: object) -> Event:
    # "providerExecuted" keeps the client from running the tool, or from sending its result back.
    return {"type": kind, "toolCallId": shown_id(call.id), **fields, "providerExecuted": True}
