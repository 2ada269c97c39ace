"""The agent's public face."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from ..checks import check_count, check_number
from ..chunks import Chunk, Finished
from ..errors import ConfigError
from ..messages import Message
from ..prices import Dollars
from ..providers.provider import Provider
from ..request import AgentSettings, RequestLike, make_request, settings_of
from ..results import Result
from ..transport.cancel import event_or_new
from ..transport.policy import Retry
from .output import Output
from .plan import Plan
from .run import Run
from .subagent import SubAgent
from .tools.context import Approve
from .tools.protocol import AgentTool
from .tools.toolbox import Toolbox, ToolLike, check_approve

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


class Agent:
    """Replays cut turns, runs ``tools`` and returns typed results.

    It holds no conversation, so threads can share one. ``fallback`` are the providers that take
    over, in order. ``max_steps`` bounds the turns that call tools, and ``repairs`` the further
    tries at a valid ``output``. ``approve(call)`` returns true or false, or raises
    `ApprovalPending`. Up to ``parallel`` calls of a turn run at once, on threads. With ``compact``,
    true or a number of input tokens, older turns give way to a summary. With ``prefill``, a turn
    that is cut in plain text goes on from there, where the model takes that. ``settings`` are those
    of a `Request`, whose own take precedence.
    """

    def __init__(
        self,
        provider: Provider,
        *,
        tools: Iterable[ToolLike] = (),
        system: str | None = None,
        fallback: Sequence[Provider] = (),
        replay: Retry = Retry(attempts=6),  # noqa: B008
        max_steps: int = 20,
        repairs: int = 2,
        approve: Approve | None = None,
        parallel: int = 1,
        compact: bool | int = False,
        prefill: bool = False,
        **settings: Unpack[AgentSettings],
    ) -> None:
        others = fallback if isinstance(fallback, (list, tuple)) else [fallback]
        providers = (provider, *others)
        if not all(isinstance(each, Provider) for each in providers):
            raise ConfigError("an agent takes providers, as reasonix.connect() returns them")
        if not isinstance(replay, Retry):
            raise ConfigError("replay takes a reasonix.Retry")
        check_count("max_steps", max_steps)
        check_count("repairs", repairs, least=0)
        check_count("parallel", parallel)
        if not isinstance(compact, bool):
            check_count("compact, unless true or false,", compact)
        if not isinstance(prefill, bool):
            raise ConfigError(f"prefill is true or false, not {prefill!r:.40}")
        check_approve(approve)
        toolbox = Toolbox(tools)
        specs = [tool.spec for tool in toolbox.tools.values()]
        inner = [tool.plan for tool in toolbox.tools.values() if isinstance(tool, SubAgent)]
        self._plan = Plan(
            providers=providers,
            all_providers=providers + tuple(p for plan in inner for p in plan.all_providers),
            toolbox=toolbox,
            approve=approve,
            system=(Message("system", system),) if system else (),
            replay=replay,
            prefill=prefill,
            max_steps=max_steps,
            repairs=repairs,
            parallel=parallel,
            compact=compact,
            settings=settings_of(make_request("check", {**settings, "tools": specs})),
        )

    def stream(
        self,
        request: RequestLike,
        *,
        output: Any = None,
        cancel: threading.Event | None = None,
        timeout: float | None = None,
        data: Any = None,
        approve: Approve | None = None,
        max_cost: Dollars | None = None,
        partial: bool = False,
    ) -> Generator[Chunk, None, None]:
        """Return a generator of the run: a `Done` for each turn, and `Finished` last.

        ``output`` is a type, or a JSON Schema as a dict; with ``partial`` it is also yielded as it
        grows. ``timeout`` is in seconds and ``max_cost`` in US dollars, for the whole run. Tools
        find ``data`` in their `Context`. ``approve`` replaces the agent's own. Whatever
        `ReasonixError` ends the run carries its ``messages`` and ``usage`` so far.
        """
        if timeout is not None:
            check_number("timeout", timeout)
        if partial and output is None:
            raise ConfigError("partial=True needs an output. Plain text comes as Text chunks.")
        check_approve(approve)
        parser = None if output is None else Output(output)
        run = Run(
            self._plan,
            self._plan.template(request, parser),
            event_or_new(cancel),
            output=parser,
            timeout=timeout,
            data=data,
            approve=self._plan.approve if approve is None else approve,
            max_cost=max_cost,
            partial=partial,
        )
        return run.chunks()

    @overload
    def run(
        self,
        request: RequestLike,
        *,
        output: type[T],
        cancel: threading.Event | None = None,
        timeout: float | None = None,
        data: Any = None,
        approve: Approve | None = None,
        max_cost: Dollars | None = None,
    ) -> Result[T]: ...

    @overload
    def run(
        self,
        request: RequestLike,
        *,
        output: None = None,
        cancel: threading.Event | None = None,
        timeout: float | None = None,
        data: Any = None,
        approve: Approve | None = None,
        max_cost: Dollars | None = None,
    ) -> Result[None]: ...

    @overload
    def run(
        self,
        request: RequestLike,
        *,
        output: object,
        cancel: threading.Event | None = None,
        timeout: float | None = None,
        data: Any = None,
        approve: Approve | None = None,
        max_cost: Dollars | None = None,
    ) -> Result[Any]: ...

    def run(
        self,
        request: RequestLike,
        *,
        output: Any = None,
        cancel: threading.Event | None = None,
        timeout: float | None = None,
        data: Any = None,
        approve: Approve | None = None,
        max_cost: Dollars | None = None,
    ) -> Result[Any]:
        """Run to the end as `stream` does, and return the result."""
        chunks = self.stream(
            request,
            output=output,
            cancel=cancel,
            timeout=timeout,
            data=data,
            approve=approve,
            max_cost=max_cost,
        )
        with contextlib.closing(chunks):
            return next(chunk.result for chunk in chunks if isinstance(chunk, Finished))

    def as_tool(self, name: str, description: str) -> AgentTool:
        """Return a tool for another agent, which runs this one on a ``task`` string.

        It runs under the outer run's cancel, ``data``, usage, cap and, if it has none, ``approve``.
        """
        return SubAgent(self._plan, name, description)

    def __repr__(self) -> str:
        return f"<Agent on {self._plan.providers[0].name}>"


def plan_of(agent: Agent) -> Plan:
    return agent._plan
