"""One run of an agent: turns and tool calls until there is an answer."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Generator
from typing import Any

from .. import observe
from ..chunks import Chunk, Compacted, Done, Finished, Restart
from ..codec import Mismatch
from ..errors import (
    CancelledError,
    ContextOverflowError,
    DeadlineError,
    OutputError,
    ReasonixError,
    StepLimitError,
    Unfinished,
)
from ..messages import Message, calls_of, is_paused
from ..prices import Dollars
from ..request import Request
from ..results import Reply, Result
from ..routing.ledger import Ledger
from ..routing.replay import Replayer
from ..transport.cancel import LinkedEvent
from . import history
from .compaction import Compactor
from .output import Output, refuse_cut_off
from .partial import Partials
from .plan import Plan
from .tools.calls import answer_calls
from .tools.context import Approve, Scope


class Run:
    """One run. A message enters `_messages` only when it is whole, and before it is yielded."""

    def __init__(
        self,
        plan: Plan,
        template: Request,
        cancel: threading.Event,
        *,
        output: Output | None = None,
        timeout: float | None = None,
        data: Any = None,
        approve: Approve | None = None,
        max_cost: Dollars | None = None,
        partial: bool = False,
    ) -> None:
        self._plan = plan
        self._template = template
        self._output = output
        self._cancel = cancel
        self._timeout = timeout
        self._stop = cancel if timeout is None else LinkedEvent(cancel, timeout)
        self._ledger = Ledger.under(self._stop, max_cost)
        # Tools get an event of their own, which we can set without touching the caller's.
        self._scope = Scope(LinkedEvent(self._stop), data, approve, self._ledger)
        prefill = plan.prefill and output is None
        self._replayer = Replayer(
            plan.providers, plan.replay, self._stop, self._ledger, prefill=prefill
        )
        self._compactor = (
            Compactor(plan.compact, self._replayer, self._stop) if plan.compact else None
        )
        self._partials = Partials(output.wrapped) if partial and output else None
        self._messages = list(template.messages)
        self._shown = False  # Whether the caller has a part of a turn that is not whole.
        self._turns = 0

    def chunks(self) -> Generator[Chunk, None, None]:
        try:
            self._ledger.check_prices(self._plan.all_providers)  # A broker is asked for its own.
        except ReasonixError as error:
            failure = self._explained(error)
        else:
            provider = self._plan.providers[0]
            return observe.stream("run", self._chunks(), provider=provider, request=self._template)
        raise failure

    def _chunks(self) -> Generator[Chunk, None, None]:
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
            yield from self._answer_calls()
            if steps == plan.max_steps:
                doing = "pauses" if is_paused(self._messages[-1]) else "calls tools"
                raise StepLimitError(
                    f"the model still {doing} after {steps} turns. "
                    "Raise max_steps, or run this error's messages to go on."
                )
            reply = yield from self._turn()
            self._messages.append(reply.message)
            self._turns += 1
            yield Done(reply)
            if calls_of(reply.message) or is_paused(reply.message):
                steps += 1
                continue
            try:
                return (yield from self._result(reply))
            except Mismatch as mismatch:
                problem = str(mismatch)
            if repairs == plan.repairs:
                raise OutputError(f"the answer does not fit the output: {problem}", text=reply.text)
            repairs += 1
            self._messages.append(history.correction(problem))

    def _answer_calls(self) -> Generator[Chunk, None, None]:
        calls = history.unanswered(self._messages)
        if not calls:
            return
        results = answer_calls(self._plan.toolbox, calls, self._scope, self._plan.parallel)
        with contextlib.closing(results):
            for result in results:
                history.add_result(self._messages, result.message)
                yield result
        if self._scope.cancel.is_set():
            raise CancelledError("the run was cancelled")

    def _turn(self) -> Generator[Chunk, None, Reply]:
        if self._compactor is not None:
            return self._turn_that_fits(self._compactor)
        if self._partials is not None:
            return self._watched(self._request())
        return self._replayer.turn(self._request())

    def _turn_that_fits(self, compactor: Compactor) -> Generator[Chunk, None, Reply]:
        shorter = compactor.if_near_limit(self._request(), self._messages)
        while True:
            if shorter is not None:
                self._messages = shorter
                yield Compacted(tuple(shorter))
            request = self._request()
            try:
                reply = yield from self._watched(request)
            except ContextOverflowError as error:
                overflow = error
            else:
                compactor.note_turn(request, reply)
                return reply
            shorter = compactor.shorter(request, self._messages)
            if shorter is None:
                raise overflow
            if self._shown:
                yield from self._passed_on(Restart(2, overflow))

    def _watched(self, request: Request) -> Generator[Chunk, None, Reply]:
        self._shown = False
        if self._partials is not None:
            self._partials.begin_turn(continued=is_paused(self._messages[-1]))
        with contextlib.closing(self._replayer.turn(request)) as chunks:
            while True:
                try:
                    chunk = next(chunks)
                except StopIteration as end:
                    reply: Reply = end.value
                    return reply
                yield from self._passed_on(chunk)

    def _passed_on(self, chunk: Chunk) -> Generator[Chunk, None, None]:
        self._shown = not isinstance(chunk, Restart)
        yield chunk
        if self._partials is not None:
            yield from self._partials.after(chunk)

    def _request(self) -> Request:
        return self._plan.request(self._template, self._messages, first=self._turns == 0)

    def _result(self, reply: Reply) -> Generator[Chunk, None, Result[Any]]:
        answer, output = history.last_answer(self._messages), None
        if self._output is not None:
            refuse_cut_off(reply)
            output, data = self._output.read(answer)
            if self._partials is not None:
                yield from self._partials.whole(data)
        text = "".join(piece.text for piece in answer)
        usage, by_model = self._ledger.usage, self._ledger.usage_by_model
        return Result(text, output, self._messages, reply.finish_reason, usage, by_model)

    def _explained(self, error: ReasonixError) -> ReasonixError:
        if isinstance(error, CancelledError) and self._stop.is_set() and not self._cancel.is_set():
            error = DeadlineError(f"the run took over {self._timeout:g} s", partial=error.partial)
        if isinstance(error, Unfinished) and error.partial is None:
            error.partial = Reply(Message("assistant"))
        error.messages, error.usage = tuple(self._messages), self._ledger.usage
        return error
