"""The agent's public face."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from ..checks import check_count, check_number
from ..chunks import Chunk, Finished
from ..errors import ConfigError
from ..messages import Message
from ..providers.provider import Provider
from ..request import AgentSettings, RequestLike, make_request, settings_of
from ..results import Result
from ..transport.cancel import event_or_new
from ..transport.policy import Retry
from .output import Output
from .run import Plan, Run
from .tools.toolbox import Approve, Toolbox

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


class Agent:
    """Replays cut turns, runs ``tools`` and returns typed results.

    It holds no conversation, so threads can share one. ``fallback`` are the providers that take
    over, in order. ``max_steps`` bounds the turns that call tools, and ``repairs`` the further
    tries at a valid ``output``. ``approve(call)`` returns true or false, or raises
    `ApprovalPending`. ``settings`` are those of a `Request`, whose own take precedence.
    """

    def __init__(
        self,
        provider: Provider,
        *,
        tools: Iterable[Callable[..., Any]] = (),
        system: str | None = None,
        fallback: Sequence[Provider] = (),
        replay: Retry = Retry(attempts=6),  # noqa: B008
        max_steps: int = 20,
        repairs: int = 2,
        approve: Approve | None = None,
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
        toolbox = Toolbox(tools, approve)
        specs = [tool.spec for tool in toolbox.tools.values()]
        checked = settings_of(make_request("check", {**settings, "tools": specs}))
        opening = (Message("system", system),) if system else ()
        self._plan = Plan(providers, toolbox, opening, replay, max_steps, repairs, checked)

    def stream(
        self,
        request: RequestLike,
        *,
        output: Any = None,
        cancel: threading.Event | None = None,
        timeout: float | None = None,
    ) -> Generator[Chunk, None, None]:
        """Return a generator of the run: a `Done` for each turn, and `Finished` last.

        ``output`` is a type, or a JSON Schema as a dict. ``timeout`` is in seconds, for the whole
        run. Whatever `ReasonixError` ends the run carries its ``messages`` and ``usage`` so far.
        """
        given = make_request(request, {})
        if given.tools:
            raise ConfigError("an agent runs functions: pass them as Agent(tools=...)")
        if timeout is not None:
            check_number("timeout", timeout)
        parser = None if output is None else Output(output)
        schema = {"schema": parser.schema} if parser else {}
        template = make_request(given, {**self._plan.settings, **settings_of(given), **schema})
        return Run(self._plan, template, parser, event_or_new(cancel), timeout).chunks()

    @overload
    def run(
        self,
        request: RequestLike,
        *,
        output: type[T],
        cancel: threading.Event | None = None,
        timeout: float | None = None,
    ) -> Result[T]: ...

    @overload
    def run(
        self,
        request: RequestLike,
        *,
        output: None = None,
        cancel: threading.Event | None = None,
        timeout: float | None = None,
    ) -> Result[None]: ...

    @overload
    def run(
        self,
        request: RequestLike,
        *,
        output: object,
        cancel: threading.Event | None = None,
        timeout: float | None = None,
    ) -> Result[Any]: ...

    def run(
        self,
        request: RequestLike,
        *,
        output: Any = None,
        cancel: threading.Event | None = None,
        timeout: float | None = None,
    ) -> Result[Any]:
        """Run to the end as `stream` does, and return the result."""
        chunks = self.stream(request, output=output, cancel=cancel, timeout=timeout)
        with contextlib.closing(chunks):
            return next(chunk.result for chunk in chunks if isinstance(chunk, Finished))

    def __repr__(self) -> str:
        return f"<Agent on {self._plan.providers[0].name}>"
