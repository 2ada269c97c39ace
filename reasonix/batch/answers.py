"""Whether a row has its answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from ..agent.job import Job
from ..errors import OutputError, ReasonixError, StepLimitError
from ..messages import is_paused, parts_of
from ..request import Request
from ..results import CUT_SHORT, Reply, Result, Usage

#: How many jobs may go on with a turn that the vendor keeps pausing.
MAX_PAUSES = 10


def is_empty(result: Result[Any], request: Request) -> bool:
    """Tell whether a run has nothing to show: no text, no image and no tool that did its work."""
    if result.text.strip():
        return False
    given = set(map(id, request.messages))
    added = [message for message in result.messages if id(message) not in given]
    ran_tool = any(message.role == "tool" and not message.is_error for message in added)
    made = [part for message in added if message.role == "assistant" for part in parts_of(message)]
    return not ran_tool and all(isinstance(part, str) for part in made)


def check_explained(empty: Result[Any]) -> None:
    """Raise unless the finish reason tells the caller why a result is empty."""
    if empty.finish_reason not in CUT_SHORT:
        raise OutputError(
            "the model's answer is empty", text="", messages=empty.messages, usage=empty.usage
        )


class Verdict(NamedTuple):
    """What the replies from a vendor's jobs come to. `sequel` is the request that would go on."""

    result: Result[Any] | None = None
    error: ReasonixError | None = None
    sequel: Request | None = None
    is_final: bool = False


def judge(job: Job, request: Request, replies: Sequence[Reply]) -> Verdict:
    """Go through a row's replies as a run would. With no sequel or final result, it starts over."""
    verdict, usage, repairs, pauses = Verdict(), Usage(), 0, 0
    for reply in replies:
        usage += reply.usage or Usage()
        try:
            result = job.result(verdict.sequel or request, attrs.evolve(reply, usage=usage))
            if not is_empty(result, request):
                return Verdict(result, is_final=True)
            check_explained(result)
            return Verdict(result)
        except (OutputError, StepLimitError) as error:
            if is_paused(reply.message):
                pauses += 1
            elif error.messages[-1].role == "user":
                repairs += 1
            else:
                return Verdict(error=error)
            if repairs > job.repairs or pauses > MAX_PAUSES:
                return Verdict(error=error)
            verdict = Verdict(error=error, sequel=attrs.evolve(request, messages=error.messages))
    return verdict
