"""What a door's writer consists of, and what all writers need."""

from __future__ import annotations

import json
from typing import Any, Protocol

from ....messages import ToolCall
from ....results import Citation, Logprob, Reply
from ....wires.state import layout_of
from ....wires.wire import Json
from ...http.error import HTTPError

#: Returns text as a JSON string. It is what `json.dumps` ends in, without the way there.
quoted = json.encoder.encode_basestring_ascii


#: What OpenAI reports for a token that is too unlikely to tell.
_LEAST_LOGPROB = -9999.0


class Writer(Protocol):
    """Turns one answer into a protocol's bytes: `body` alone, or the others in their order.

    `text` and `reasoning` run for every chunk, so they only put `quoted` text between pieces that
    were made once. Calls wait for `closing`, so that no client sees half of one. `closing` and
    `body` raise `HTTPError`, and change nothing, if the protocol cannot carry the reply.
    """

    def opening(self) -> bytes: ...

    def text(self, piece: str) -> bytes: ...

    def reasoning(self, piece: str) -> bytes: ...

    def closing(self, reply: Reply) -> bytes: ...

    def failure(self, error: HTTPError) -> bytes: ...

    def body(self, reply: Reply) -> Json: ...


def event(kind: str, **fields: Any) -> bytes:
    """Return a named event, as Messages and Responses frame them."""
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def unfit(why: str) -> HTTPError:
    return HTTPError(502, "upstream_error", why)


def whole(reply: Reply) -> tuple[ToolCall, ...]:
    """Return the calls to send. Without a broken one, its turn must not pass for an answer."""
    if reply.invalid_tool_calls and reply.finish_reason in ("stop", "tool_calls"):
        raise unfit("the model wrote a tool call whose arguments are not a JSON object")
    return reply.tool_calls


def vendors_work(reply: Reply, endings: tuple[str, ...]) -> list[Json]:
    """Return the record of tools that the vendor ran: its blocks whose types have these endings."""
    opaque = [slot.get("with", {}) for slot in layout_of(reply.message)]
    return [block for block in opaque if str(block.get("type")).endswith(endings)]


def url_citation(citation: Citation, text: str) -> Json:
    """Return OpenAI's fields for a citation. One with no span is a source of all the `text`."""
    return {
        "url": citation.url or "",
        "title": citation.title or "",
        "start_index": citation.start or 0,
        "end_index": len(text) if citation.end is None else citation.end,
    }


def logprobs_of(reply: Reply) -> list[Json]:
    """Return the log probabilities in OpenAI's shape."""
    return [_logprob(chosen) for chosen in reply.logprobs]


def _logprob(chosen: Logprob) -> Json:
    top = [_token(token, logprob) for token, logprob in chosen.top.items()]
    return {**_token(chosen.token, chosen.logprob), "top_logprobs": top}


def _token(token: str, logprob: float) -> Json:
    encoded = list(token.encode("utf-8", "replace"))
    return {"token": token, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": encoded}
