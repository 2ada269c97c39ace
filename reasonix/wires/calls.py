"""The calls of a turn: as they arrive, and whether they may run."""

from __future__ import annotations

import json
from typing import Any

from ..messages import InvalidToolCall, ToolCall
from .arguments import Arguments


class PendingCall:
    """A call that is still arriving. `id` is the server's until the call is announced."""

    def __init__(self, slot: dict[str, Any]) -> None:
        self.id = ""
        self.name = ""
        self.arguments = Arguments()
        self.announced = False
        self.server_id = ""
        #: The server says that it did not finish this call.
        self.unfinished = False
        self.slot = slot


def judge(
    pending: list[PendingCall], reason: str | None
) -> tuple[list[ToolCall], list[InvalidToolCall]]:
    """Return the calls that may run and those that may not, of a turn that ended for `reason`."""
    calls, invalid, seen = [], [], set()
    for call in pending:
        arguments = call.arguments.parse(finished=reason in ("stop", "tool_calls"))
        # Some servers open each call with "{}", so before a cut that proves nothing.
        placeholder = arguments == {} and reason == "length" and call is pending[-1]
        doubtful = placeholder or call.unfinished or reason == "content_filter"
        identity = (call.server_id or call.id, call.name, json.dumps(arguments))
        if arguments is None or doubtful or not call.name:
            invalid.append(InvalidToolCall(call.id, call.name, call.arguments.raw))
        elif identity not in seen:  # Else the server has restated it.
            seen.add(identity)
            calls.append(ToolCall(call.id, call.name, arguments))
    return calls, invalid
