"""From a request to a body: the steps that all wires share."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple
from urllib.parse import quote

import attrs

from ..errors import ConfigError
from ..messages import Message, Tool, is_prefill
from ..request import Request, settings_of
from .decoder import WRONG_SHAPE
from .hints import HINTS, hints_of, placed
from .history import repair
from .prose import Overlap
from .schemas import with_root_inline
from .switch import wire_for
from .wire import Json, Target, Wire, merge

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
# An escaped backslash, a surrogate pair, or half of one.
_ESCAPES = r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)"
_NO_SEARCH = (
    "search=True. Web search is on anthropic, gemini, vertex, openrouter, openai-responses, "
    "and on openai and azure at their own addresses."
)


class Prepared(NamedTuple):
    """One request, as it goes out. `wire` is the one that it takes, and that reads its answer."""

    wire: Wire
    path: str
    body: Json
    headers: dict[str, str]


def prepare(own: Wire, request: Request, target: Target) -> Prepared:
    """Return what a provider on the wire `own` sends, or raise `ConfigError`."""
    wire = wire_for(own, request, target)
    path = wire.path.format(model=quote(target.model.removeprefix("models/"), safe="@"))
    with _as_config_error():
        body = body_of(wire, request, target)
        return Prepared(wire, path, body, wire.headers_for(request, body))


def body_of(wire: Wire, request: Request, target: Target) -> Json:
    """Return the body, or raise `ConfigError` for what the target cannot do."""
    takes, hints = set(wire.takes(target)), hints_of(request)
    places = wire.hints_for(request, target) if hints else {}
    if hints.get("citations") and "citations" in places:
        takes.add("text_files")
    if request.search and "search" not in takes:
        raise target.cannot(_NO_SEARCH)
    if request.logprobs is not None and "logprobs" not in takes:
        raise target.cannot("logprobs: it gives no log probabilities")
    messages = list(request.messages)
    if is_prefill(messages[-1]):
        _check_prefill(request, target, takes)
        # After white space a model picks a wrong token, and Claude refuses to go on.
        messages[-1] = attrs.evolve(messages[-1], content=messages[-1].text.rstrip())
    messages = repair(messages, target.vendor, takes, [tool.name for tool in request.tools])
    if not messages:
        raise ConfigError("the request has nothing to send: its messages are empty")
    extra = {name: value for name, value in (request.extra or {}).items() if name != HINTS}
    # Without tools, "auto" and "none" mean nothing, and vendors refuse them.
    choice = request.tool_choice if request.tools or "tools" in extra else None
    tools = [_typed(tool) for tool in request.tools]
    # A copy of a request of messages alone would be the same, and costs a call 3% more.
    if settings_of(request) or messages != list(request.messages):
        request = attrs.evolve(request, messages=messages, tools=tools, tool_choice=choice)
    body = merge(wire.build(request, target), placed(hints, places))
    stay = {name: value for name, value in extra.items() if name not in wire.sampling}
    return merge(merge(body, placed(extra, wire.sampling)), stay)


def overlap_of(last: Message, echoes: bool) -> Overlap | None:
    """Return what the answer to a prefill may repeat of it."""
    return Overlap(last.text, echoes) if is_prefill(last) else None


def _check_prefill(request: Request, target: Target, takes: Collection[str]) -> None:
    if "prefill" not in takes:
        raise target.cannot(f"a prefill: {target.model} is not known to continue an answer")
    thinking = request.effort not in (None, "none")
    obstacles = {
        "a schema": request.schema is not None,
        "a forced tool": request.tool_choice not in (None, "auto", "none"),
        "search": request.search,
        "logprobs": request.logprobs is not None,
        "thinking": thinking and target.traits.family == "claude",
        # It has lost its signature, if it had one.
        "reasoning": request.messages[-1].reasoning and not target.quirks.prefill_with_reasoning,
    }
    for name, present in obstacles.items():
        if present:
            raise target.cannot(f"a prefill together with {name}")


def _typed(tool: Tool) -> Tool:
    """Arguments are always an object, but vendors want to be told."""
    if "type" in tool.parameters:
        return tool
    schema = {"type": "object", "properties": {}, **with_root_inline(tool.parameters)}
    return attrs.evolve(tool, parameters=schema)


def encode(body: Json) -> bytes:
    """Return a body's bytes, or raise `ConfigError`."""
    with _as_config_error():
        text = _encode(body)
    if "\\ud" in text:  # Vendors refuse half a pair, as in a file name that is not UTF-8.
        text = re.sub(_ESCAPES, lambda found: "\\ufffd" if found[1] else found[0], text)
    return text.encode()


@contextlib.contextmanager
def _as_config_error() -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except WRONG_SHAPE as error:
        raise ConfigError(
            f"a schema, extra or message of this request is not valid JSON: {error}"
        ) from None
