"""An agent with the options of its runs, for a batch: what it is, would send, and makes of that."""

from __future__ import annotations

from typing import Any

import attrs

from ..codec import Mismatch
from ..errors import OutputError, ReasonixError, StepLimitError
from ..messages import calls_of, is_paused
from ..request import Request, RequestLike, make_request
from ..results import Reply, Result, Usage
from . import history
from .agent import Agent, plan_of
from .identity import identity, released_identity
from .output import Output, refuse_cut_off


class Job:
    """Making one checks `output`, as a run would."""

    def __init__(self, agent: Agent, output: Any = None, data: Any = None) -> None:
        self._plan = plan_of(agent)
        self._output = None if output is None else Output(output)
        self._data = data
        #: The agent's provider, then its fallbacks.
        self.providers = self._plan.providers
        #: With those of the agents that are its tools. A cap needs the prices of all.
        self.all_providers = self._plan.all_providers
        self.has_tools = bool(self._plan.toolbox.tools)
        self.repairs = self._plan.repairs

    def identity(self) -> str:
        """Return all that decides an answer, besides the request."""
        return identity(self._plan, self._output, self._data)

    def released_identity(self) -> str | None:
        """Return the identity under which reasonix 0.1 stored the same rows, if that is another.

        It can be many megabytes long: ask only for a journal of that release, and hash it once.
        """
        return released_identity(self._plan, self._output, self._data)

    def request(self, given: RequestLike) -> Request:
        """Return the first request that a run of `given` would send."""
        template = self._plan.template(given, self._output)
        return self._plan.request(template, template.messages, first=True)

    def result(self, given: RequestLike, reply: Reply) -> Result[Any]:
        """Return the result of a run of `given` that got `reply`.

        If the run would go on, this raises `OutputError` or `StepLimitError`, whose ``messages``
        are what it would send next: they end in the correction, or in the paused turn.
        """
        messages = [*make_request(given, {}).messages, reply.message]
        usage = reply.usage or Usage()
        by_model = {reply.provider or self.providers[0].name: usage}
        text = "".join(piece.text for piece in history.last_answer(messages))
        try:
            if calls_of(reply.message) or is_paused(reply.message):
                raise StepLimitError("the model has not answered yet: it needs another turn")
            if self._output is not None:
                refuse_cut_off(reply)
            return self.restore(Result(text, None, messages, reply.finish_reason, usage, by_model))
        except Mismatch as mismatch:
            messages.append(history.correction(str(mismatch)))
            why = f"the answer does not fit the output: {mismatch}"
            error: ReasonixError = OutputError(why, text=reply.text)
        except ReasonixError as raised:
            error = raised
        error.messages, error.usage = tuple(messages), usage
        raise error

    def restore(self, result: Result[Any]) -> Result[Any]:
        """Return a stored result with its output, read from its messages, or raise `Mismatch`."""
        if self._output is None:
            return result
        answer = history.last_answer(result.messages)
        if "".join(piece.text for piece in answer) == result.text and answer:
            return attrs.evolve(result, output=self._output.read(answer).value)
        # An attachment in the answer was stored as a note, which is no part of its text.
        return attrs.evolve(result, output=self._output.parse(result.text))
