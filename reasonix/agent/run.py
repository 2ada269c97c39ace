"""One run of an agent: turns and tool calls until there is an answer."""

from __future__ import annotations

import threading
from collections.abc import Generator, Sequence
from typing import Any

import attrs

from ..chunks import Chunk, Done, Finished
from ..codec import Mismatch
from ..errors import (
    CancelledError,
    DeadlineError,
    OutputError,
    ReasonixError,
    StepLimitError,
    Unfinished,
)
from ..messages import InvalidToolCall, Message, ToolCall, calls_of
from ..providers.provider import Provider
from ..request import Request
from ..results import Reply, Result
from ..routing.replay import Replayer
from ..transport.cancel import LinkedEvent
from ..transport.policy import Retry
from .output import Output
from .tools.toolbox import Toolbox


@attrs.frozen
class Plan:
    """What an agent was made with."""

    providers: tuple[Provider, ...]
    toolbox: Toolbox
    system: tuple[Message, ...]
    replay: Retry
    max_steps: int
    repairs: int
    settings: dict[str, Any]


class Run:
    """One run. A message enters `_messages` only when it is whole, and before it is yielded."""

    def __init__(
        self,
        plan: Plan,
        template: Request,
        output: Output | None,
        cancel: threading.Event,
        timeout: float | None,
    ) -> None:
        self._plan = plan
        self._template = template
        self._output = output
        self._cancel = cancel
        self._timeout = timeout
        self._stop = cancel if timeout is None else LinkedEvent(cancel, timeout)
        self._messages = list(template.messages)
        self._replayer = Replayer(plan.providers, plan.replay, self._stop)

    def chunks(self) -> Generator[Chunk, None, None]:
        try:
            result = yield from self._loop()
        except ReasonixError as error:
            failure = self._explained(error)
        else:
            yield Finished(result)
            return
        raise failure

    def _loop(self) -> Generator[Chunk, None, Result[Any]]:
        plan, steps, repairs = self._plan, 0, 0
        while True:
            for call in _unanswered(self._messages):
                answer = plan.toolbox.answer(call, self._check)
                self._messages.append(answer.message)
                yield answer
            if steps == plan.max_steps:
                raise StepLimitError(
                    f"the model still calls tools after {steps} turns. "
                    "Raise max_steps, or run this error's messages to go on."
                )
            reply = yield from self._replayer.turn(self._request())
            self._messages.append(reply.message)
            yield Done(reply)
            if calls_of(reply.message):
                steps += 1
                continue
            try:
                return self._result(reply)
            except Mismatch as mismatch:
                problem = str(mismatch)
            if repairs == plan.repairs:
                raise OutputError(f"the answer does not fit the output: {problem}", text=reply.text)
            repairs += 1
            correction = f"That answer is not valid. {problem}\nSend the corrected JSON alone."
            self._messages.append(Message("user", correction))

    def _request(self) -> Request:
        choice = self._template.tool_choice
        fresh = len(self._messages) == len(self._template.messages)
        if choice not in (None, "none") and (not fresh or self._messages[-1].role == "tool"):
            choice = "auto"  # A call forced in every turn would never end.
        messages = (*self._plan.system, *self._messages)
        return attrs.evolve(self._template, messages=messages, tool_choice=choice)

    def _result(self, reply: Reply) -> Result[Any]:
        if self._output and reply.finish_reason in ("length", "content_filter"):
            advice = " Raise max_tokens." if reply.finish_reason == "length" else ""
            raise OutputError(
                f"the answer was cut off ({reply.finish_reason}).{advice}", text=reply.text
            )
        output = self._output.parse(reply.text) if self._output else None
        usage, by_model = self._replayer.usage, self._replayer.usage_by_model
        return Result(reply.text, output, self._messages, reply.finish_reason, usage, by_model)

    def _check(self) -> None:
        if self._stop.is_set():
            raise CancelledError("the run was cancelled")

    def _explained(self, error: ReasonixError) -> ReasonixError:
        if isinstance(error, CancelledError) and self._stop.is_set() and not self._cancel.is_set():
            error = DeadlineError(f"the run took over {self._timeout:g} s", partial=error.partial)
        if isinstance(error, Unfinished) and error.partial is None:
            error.partial = Reply(Message("assistant"))
        error.messages, error.usage = tuple(self._messages), self._replayer.usage
        return error


def _unanswered(messages: Sequence[Message]) -> list[ToolCall | InvalidToolCall]:
    """Return the calls that the history ends in, less those that have their result."""
    answered = []
    for message in reversed(messages):
        if message.role != "tool":
            return [call for call in calls_of(message) if call.id not in answered]
        answered.append(message.tool_call_id)
    return []
