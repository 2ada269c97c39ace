"""What an agent was made with, and the request that this makes of a history."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from ..errors import ConfigError
from ..messages import Message, is_paused
from ..providers.provider import Provider
from ..request import Request, RequestLike, make_request, settings_of
from ..transport.policy import Retry
from .output import Output
from .tools.context import Approve
from .tools.toolbox import Toolbox


@attrs.frozen(kw_only=True)
class Plan:
    providers: tuple[Provider, ...]
    #: With those of the agents that are its tools: all that a run may have to pay.
    all_providers: tuple[Provider, ...]
    toolbox: Toolbox
    approve: Approve | None
    system: tuple[Message, ...]
    replay: Retry
    prefill: bool
    max_steps: int
    repairs: int
    parallel: int
    compact: bool | int
    settings: dict[str, Any]

    def template(self, request: RequestLike, output: Output | None) -> Request:
        """Return the caller's messages, with the settings of every turn."""
        given = make_request(request, {})
        if given.tools:
            raise ConfigError("an agent runs functions: pass them as Agent(tools=...)")
        schema = {"schema": output.schema} if output else {}
        return make_request(given, {**self.settings, **settings_of(given), **schema})

    def request(self, template: Request, messages: Sequence[Message], *, first: bool) -> Request:
        choice, last = template.tool_choice, messages[-1]
        if choice not in (None, "none") and (not first or last.role == "tool" or is_paused(last)):
            choice = "auto"  # A call forced in every turn would never end.
        return attrs.evolve(template, messages=(*self.system, *messages), tool_choice=choice)
