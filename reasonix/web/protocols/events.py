"""Our own events, for a few lines of JavaScript around an ``EventSource``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

from ...chunks import Chunk, Done, Reasoning, Restart, Text, ToolCallStart, ToolResult
from ...errors import ApprovalPending, ReasonixError
from ...messages import InvalidToolCall, ToolCall
from .encoding import Event, shown_id


class Events:
    """One event for a chunk, whatever came before: a rejoin neither loses nor doubles any."""

    headers: ClassVar[dict[str, str]] = {}
    trailer: ClassVar[bytes] = b""

    def begin(self) -> Iterator[Event]:
        return iter(())

    def chunk(self, chunk: Chunk) -> Iterator[Event]:
        if isinstance(chunk, Text):
            yield {"type": "text", "text": chunk.text}
        elif isinstance(chunk, Reasoning):
            yield {"type": "reasoning", "text": chunk.text}
        elif isinstance(chunk, Restart):
            yield {"type": "restart"}
        elif isinstance(chunk, Done):
            yield {"type": "turn", "finish_reason": chunk.reply.finish_reason}
        elif isinstance(chunk, ToolCallStart):
            yield _tool(chunk, "started")
        elif isinstance(chunk, ToolCall):
            yield _tool(chunk, "called")
        elif isinstance(chunk, ToolResult):
            yield _tool(chunk.call, "failed" if chunk.message.is_error else "done")

    def end(self, error: ReasonixError | None) -> Iterator[Event]:
        if isinstance(error, ApprovalPending) and (call := error.call):
            named = {"id": shown_id(call.id), "name": call.name}
            yield {"type": "approval", **named, "arguments": call.arguments}
            yield {"type": "end"}
        elif error is not None:
            yield {"type": "error", "error": type(error).__name__}
        else:
            yield {"type": "end"}


def _tool(call: ToolCallStart | ToolCall | InvalidToolCall, state: str) -> Event:
    return {"type": "tool", "id": shown_id(call.id), "name": call.name, "state": state}
