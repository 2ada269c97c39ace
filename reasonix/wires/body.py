"""From a request to a body: the steps that all wires share."""

from __future__ import annotations

import attrs

from ..errors import ConfigError
from ..request import Request
from .history import repair
from .wire import Json, Target, Wire, merge


def body_of(wire: Wire, request: Request, target: Target) -> Json:
    messages = repair(request.messages, target.vendor)
    if not messages:
        raise ConfigError("the request has nothing to send: its messages are empty")
    # Without tools, "auto" and "none" mean nothing, and vendors refuse them.
    choice = request.tool_choice if request.tools or "tools" in (request.extra or ()) else None
    request = attrs.evolve(request, messages=messages, tool_choice=choice)
    extra = dict(request.extra or {})
    for name in [name for name in extra if name in wire.sampling]:
        group, field = wire.sampling[name]
        extra[group] = {field: extra.pop(name), **(extra.get(group) or {})}
    return merge(wire.build(request, target), extra)
