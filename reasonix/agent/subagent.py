"""An agent as another agent's tool."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ..chunks import Finished, ToolResult
from ..codec.annotations import Field
from ..codec.converter import structure_fields
from ..codec.schema import describe_fields
from ..errors import (
    ApprovalPending,
    CancelledError,
    ConfigError,
    CostLimitError,
    ReasonixError,
    ToolError,
)
from ..messages import Tool
from ..results import CUT_SHORT
from .identity import identity
from .plan import Plan
from .run import Run
from .tools.context import Context, scope_of
from .tools.declared import check_name
from .tools.protocol import EndOfRun

_FIELDS = [Field("task", str, True)]
_NOTES = {"task": "The whole task. It sees nothing else of this conversation."}
_STOPPED = "It was stopped before it finished, but had already called: {}."
_FAILED = "It failed with {}, but had already called: {}."


class SubAgent:
    def __init__(self, plan: Plan, name: str, description: str) -> None:
        check_name(name)
        self.plan = plan
        self.spec = Tool(name, description, describe_fields(_FIELDS, _NOTES, name))

    def prepare(self, arguments: dict[str, Any], context: Context) -> Callable[[], str]:
        return functools.partial(self._run, structure_fields(arguments, _FIELDS)["task"], context)

    def identity(self) -> dict[str, object]:
        return {"agent": identity(self.plan, None, None)}

    def _run(self, task: str, context: Context) -> str:
        plan, outer = self.plan, scope_of(context)
        run = Run(
            plan,
            plan.template(task, None),
            outer.ledger.carry(context.cancel),
            data=outer.data,
            approve=outer.approve if plan.approve is None else plan.approve,
        )
        called: dict[str, None] = {}
        try:
            with contextlib.closing(run.chunks()) as chunks:
                while not isinstance(chunk := next(chunks), Finished):
                    if isinstance(chunk, ToolResult):
                        called[chunk.call.name] = None
        except ApprovalPending:
            ending: ReasonixError = ConfigError(
                f"approve raised ApprovalPending inside {self.spec.name}, but an agent that is a "
                "tool cannot pause. Give it an approve that returns true or false."
            )
        except CancelledError:
            ending = CancelledError("the run was cancelled")  # Its partial text is not the run's.
        except (CostLimitError, ConfigError) as error:
            ending = error
        except ReasonixError as error:
            if not called:
                raise
            raise ToolError(_FAILED.format(type(error).__name__, ", ".join(called))) from error
        else:
            result = chunk.result
            if result.finish_reason in CUT_SHORT:
                raise ToolError(f"Its answer was cut off ({result.finish_reason}): {result.text}")
            return result.text
        # Left unanswered, it would start over when the run goes on, and repeat those calls.
        raise EndOfRun(ending, _STOPPED.format(", ".join(called)) if called else None)
