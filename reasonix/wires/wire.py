"""What a wire consists of, and the ways in which the servers on one wire differ."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from ..errors import APIError, ConfigError
from ..request import Request

if TYPE_CHECKING:
    from .turn import Turn

Json = dict[str, Any]

#: Thinking tokens for each effort, for vendors that take a budget in place of a level.
BUDGETS = {"none": 0, "minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
BUDGETS.update(xhigh=24576, max=24576)


@attrs.frozen(kw_only=True)
class Quirks:
    """How a server departs from its wire. The defaults suit most."""

    #: The header for the key, if not the wire's own.
    key_header: str | None = None
    max_tokens_field: str = "max_tokens"
    #: Whether to send stream_options (chat) or ask for encrypted reasoning (Responses).
    options: bool = True
    #: If not, a schema becomes JSON mode and an instruction.
    json_schema: bool = True
    #: A key of chat.request.EFFORT_STYLES.
    effort: str = "reasoning_effort"
    #: Where an assistant's reasoning goes back, and whether turns with calls must have it.
    reasoning_field: str | None = None
    reasoning_required: bool = False
    #: Call ids must be nine letters or digits.
    short_ids: bool = False
    #: Only the assistant may follow a tool's result.
    assistant_after_tool: bool = False
    #: How it takes documents: "data", "data_or_url", "document_url", or None if it does not.
    files: str | None = "data"
    #: Models with this prefix cache only what is marked.
    mark_cache_for: str | None = None


@attrs.frozen
class Target:
    """Whom a request is for. Opaque state goes back only to the `vendor` that made it."""

    vendor: str
    model: str
    quirks: Quirks = Quirks()

    def cannot(self, what: str) -> ConfigError:
        return ConfigError(f"{self.vendor} cannot take {what}")


class Events:
    """Reads one response's JSON events into a `Turn`. Each wire has a subclass."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn

    def read(self, event: Json) -> None:
        """Read an event, or a whole answer that was not streamed."""
        raise NotImplementedError

    def done(self) -> None:
        """Note a ``[DONE]``, or the end of a whole JSON answer. Only on one wire is it a mark."""
        self.turn.end()

    def flush(self) -> None:
        """Hand over whatever was held back, now that the turn is whole."""


def _no_amendment(error: APIError, quirks: Quirks) -> Quirks:
    return quirks


def _openai_models(page: Any) -> tuple[list[Any], Mapping[str, str]]:
    if isinstance(page, list):
        return [model["id"] for model in page], {}
    ids = [model["id"] for model in page["data"] or ()]
    return ids, {"after": page.get("last_id") or ids[-1]} if page.get("has_more") and ids else {}


@attrs.frozen(kw_only=True)
class Wire:
    name: str
    #: The path below the base URL; ``{model}`` is filled in.
    path: str
    build: Callable[[Request, Target], Json]
    events: type[Events]
    key_header: str = "Authorization"
    headers: Mapping[str, str] = attrs.Factory(dict)
    #: The version that the vendor's SDK appends to a base URL, if it does.
    version: str | None = None
    #: Where this wire keeps the sampling fields that chat completions has at the top.
    sampling: Mapping[str, tuple[str, str]] = attrs.Factory(dict)
    #: From a page of the model list, its names and the query for the next page.
    models: Callable[[Any], tuple[list[Any], Mapping[str, str]]] | None = _openai_models
    #: What cuts the answer into events, if not SSE: a framing of the transport's.
    framing: Callable[[int], Any] | None = None
    #: From a refusal that names an optional field of ours, the quirks that avoid it.
    amend: Callable[[APIError, Quirks], Quirks] = _no_amendment


def merge(body: Json, extra: Json | None) -> Json:
    """Return `body` with `extra` merged in, changing neither."""
    merged = dict(body)
    for name, value in (extra or {}).items():
        ours = merged.get(name)
        if value is None:
            merged.pop(name, None)
        elif isinstance(ours, dict) and isinstance(value, dict):
            merged[name] = merge(ours, value)
        elif name == "tools" and isinstance(ours, list) and isinstance(value, list):
            merged[name] = ours + value
        else:
            merged[name] = value
    return merged


def present(**fields: Any) -> Json:
    """Return the fields that have a value. Zero and false are values."""
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}
