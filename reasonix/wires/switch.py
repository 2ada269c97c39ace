"""When a provider on chat completions must take Responses for a request."""

from __future__ import annotations

import functools

import attrs

from ..imports import for_a_call
from ..messages import Message, parts_of
from ..request import Request
from . import wire_named
from .wire import Json, Target, Wire


def wire_for(wire: Wire, request: Request, target: Target) -> Wire:
    """Return the wire that `request` takes, of a provider whose own is `wire`."""
    return _switched() if wire.name == "chat" and _needs_responses(request, target) else wire


def _needs_responses(request: Request, target: Target) -> bool:
    quirks, extra = target.quirks, request.extra or {}
    effort = extra.get("reasoning_effort") or request.effort
    if quirks.needs_responses == "all" or (request.tools and quirks.needs_responses == "tools"):
        return True
    if not quirks.has_responses:
        return False
    if request.search or extra.get("background"):
        return True
    when = target.traits.tools_on_responses
    thinks = effort != "none" and (effort is not None or when == "unless_no_effort")
    return bool(request.tools and when and thinks)


def _build(responses: Wire, request: Request, target: Target) -> Json:
    messages = [_with_name_as_text(message) for message in request.messages]
    return responses.build(attrs.evolve(request, messages=messages), target)


def _with_name_as_text(message: Message) -> Message:
    """The caller chose a wire that has names. An assistant's own is of no use to it."""
    if not message.name:
        return message
    label = [f"{message.name}: "] if message.role in ("user", "system") else []
    return attrs.evolve(message, name=None, content=[*label, *parts_of(message)])


@functools.cache
def _switched() -> Wire:
    sampling = {
        "reasoning_effort": ("reasoning", "effort"),
        "verbosity": ("text", "verbosity"),
        "max_completion_tokens": ("max_output_tokens",),
        "max_tokens": ("max_output_tokens",),
    }
    with for_a_call("the Responses API"):
        responses = wire_named("responses")
    return attrs.evolve(responses, build=functools.partial(_build, responses), sampling=sampling)
