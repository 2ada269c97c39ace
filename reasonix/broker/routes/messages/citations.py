"""A reply's citations, as Messages has them: on the text blocks that they support."""

from __future__ import annotations

from ....attachments import File
from ....messages import parts_of
from ....request import Request
from ....results import Citation, Reply
from ....wires.state import layout_of
from ....wires.wire import Json

#: A citation, after the start and end of its span in the reply's text.
Cited = tuple[int, int, Json]


def of(reply: Reply, request: Request) -> list[Cited]:
    if not reply.citations:
        return []
    size = len(reply.text)
    return _as_they_came(reply) or [
        (one.start or 0, size if one.end is None else one.end, _location(one, request))
        for one in reply.citations
    ]


def text_blocks(reply: Reply, request: Request) -> list[Json]:
    """Return the text, split wherever a citation's span starts or ends."""
    text, cited = reply.text, of(reply, request)
    edges = {edge for start, end, _ in cited for edge in (start, end) if 0 < edge < len(text)}
    cuts = sorted({0, len(text), *edges})
    blocks: list[Json] = []
    for left, right in zip(cuts, cuts[1:]):
        blocks.append({"type": "text", "text": text[left:right]})
        # An empty span still has to be somewhere: on the block that ends there, or the first.
        sources = [
            c for start, end, c in cited if min(start, end - 1) < right and left < (end or 1)
        ]
        if sources:
            blocks[-1]["citations"] = sources
    return blocks


def _as_they_came(reply: Reply) -> list[Cited]:
    """Claude's own citations have pages and indexes, for which `Citation` has no fields."""
    cited, start = [], 0
    for slot in layout_of(reply.message):
        end = start + slot.get("text", 0)
        cited += [(start, end, one) for one in slot.get("with", {}).get("citations") or ()]
        start = end
    return cited


def _location(citation: Citation, request: Request) -> Json:
    quote = citation.quote or ""
    if citation.url:
        return {
            "type": "web_search_result_location",
            "url": citation.url,
            "title": citation.title,
            "cited_text": quote,
            "encrypted_index": "",
        }
    index, start = _find(quote, request)
    return {
        "type": "char_location",
        "cited_text": quote,
        "document_index": index,
        "document_title": citation.title,
        "start_char_index": max(start, 0),
        "end_char_index": start + len(quote) if start >= 0 else 0,
    }


def _find(quote: str, request: Request) -> tuple[int, int]:
    """Return the first text document that has `quote`, and where; -1 if none has."""
    parts = (part for message in request.messages for part in parts_of(message))
    for index, file in enumerate(part for part in parts if isinstance(part, File)):
        if file.data and file.media_type == "text/plain":
            start = file.data.decode("utf-8", "replace").find(quote)
            if start >= 0:
                return index, start
    return 0, -1
