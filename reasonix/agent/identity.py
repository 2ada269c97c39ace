"""All that decides a run's answer, besides the request, as text. Changing it orphans journals."""

from __future__ import annotations

import json
import math
import uuid
from collections.abc import Mapping
from typing import Any

import attrs

from ..codec import dumps
from ..messages import Message
from ..request import Request
from .fingerprint import fingerprint
from .output import Output
from .plan import Plan
from .tools.function import FunctionTool

MAX_RELEASED_TEXT = 128 * 2**20


def identity(plan: Plan, output: Output | None, data: object) -> str:
    return _text(plan, output, data, {}, output.schema if output else None)


def released_identity(plan: Plan, output: Output | None, data: object) -> str | None:
    """Return the identity as reasonix 0.1 wrote it, if a schema in it was written otherwise.

    Such a schema repeats its parts so often that `dumps` would take minutes. So `dumps` gets a
    stand-in, which is then replaced by text in which each part was encoded once.
    """
    texts: dict[str, str] = {}
    parameters, schema = {}, output.schema if output else None
    try:
        for name, tool in plan.toolbox.tools.items():
            if isinstance(tool, FunctionTool) and (old := tool.released_parameters()):
                parameters[name] = _stand_in(old, texts, tagged=False)
        if output is not None and (old := output.released_schema()):
            schema = _stand_in(old, texts, tagged=True)
    except OverflowError:  # No vendor took a request of that size, so there is no such row.
        return None
    if not texts:
        return None
    text = _text(plan, output, data, parameters, schema)
    for stand_in, real in texts.items():
        text = text.replace(stand_in, real)
    return text


def _text(
    plan: Plan, output: Output | None, data: object, parameters: Mapping[str, Any], schema: object
) -> str:
    tools = plan.toolbox.tools
    specs = [
        attrs.evolve(tool.spec, parameters=parameters[name]) if name in parameters else tool.spec
        for name, tool in tools.items()
    ]
    settings = Request([*plan.system, Message("user")], **{**plan.settings, "tools": specs})
    bound = {name: _counted(tool.identity()) for name, tool in tools.items()}
    parts = [plan.providers[0].name, settings, bound, output.name if output else None, schema]
    given = fingerprint(data)
    return dumps(parts if given is None else [*parts, given])


def _counted(values: Mapping[str, object]) -> dict[str, object]:
    counted: dict[str, object] = {}
    for name, value in values.items():
        if isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value)):
            counted[name] = value
        elif digest := fingerprint(value):
            counted[name] = [digest]
    return counted


def _stand_in(schema: dict[str, Any], texts: dict[str, str], *, tagged: bool) -> dict[str, Any]:
    stand_in = {"stand-in": uuid.uuid4().hex}
    texts[_encoded(stand_in, tagged, {})] = _encoded(schema, tagged, {})
    return stand_in


def _encoded(node: Any, tagged: bool, known: dict[int, str]) -> str:
    """Encode as `dumps` does: it tags a dict, unless that is inside one of our values."""
    if not isinstance(node, (dict, list, tuple)):
        return json.dumps(node)
    if id(node) in known:
        return known[id(node)]
    if isinstance(node, dict):
        opening, closing = ('{"type":"dict","items":{', "}}") if tagged else ("{", "}")
        items = [(f"{json.dumps(name)}:", item) for name, item in node.items()]
    else:
        opening, closing, items = "[", "]", [("", item) for item in node]
    pieces = [opening]
    for place, (label, item) in enumerate(items):
        pieces += ["," if place else "", label, _encoded(item, tagged, known)]
    if sum(map(len, pieces)) > MAX_RELEASED_TEXT:
        raise OverflowError
    known[id(node)] = "".join([*pieces, closing])
    return known[id(node)]
