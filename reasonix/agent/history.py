"""Reading where a run stands from its messages, so that any history can be run again."""

from __future__ import annotations

from collections.abc import Sequence

from ..messages import InvalidToolCall, Message, ToolCall, calls_of, is_paused

_CORRECTION = "That answer is not valid."


def unanswered(messages: Sequence[Message]) -> list[ToolCall | InvalidToolCall]:
    """Return the calls that the history ends in, less those that have their result."""
    start = _start_of_results(messages)
    answered = {message.tool_call_id for message in messages[start:]}
    calls = calls_of(messages[start - 1]) if start else ()
    return [call for call in calls if call.id not in answered]


def add_result(messages: list[Message], result: Message) -> None:
    """Put a result in its call's place: a later call may have finished before the run stopped."""
    start = _start_of_results(messages)
    places = {call.id: place for place, call in enumerate(calls_of(messages[start - 1]))}
    results = [*messages[start:], result]
    messages[start:] = sorted(results, key=lambda each: places.get(each.tool_call_id or "", -1))


def last_answer(messages: Sequence[Message]) -> Sequence[Message]:
    """Return the last message, after the pieces of it that the vendor paused."""
    start = len(messages) - 1
    while start > 0 and is_paused(messages[start - 1]):
        start -= 1
    return messages[start:]


def correction(problem: str) -> Message:
    return Message("user", f"{_CORRECTION} {problem}\nSend the corrected JSON alone.")


def is_correction(message: Message) -> bool:
    return message.role == "user" and message.text.startswith(_CORRECTION)


def _start_of_results(messages: Sequence[Message]) -> int:
    start = len(messages)
    while start > 0 and messages[start - 1].role == "tool":
        start -= 1
    return start
