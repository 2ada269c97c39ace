"""What Converse takes depends on who made the model, which its id tells."""

from __future__ import annotations

import re

#: Makers whose models take a result's status, and media inside it.
RICH_RESULTS = ("anthropic", "amazon")
#: Makers whose models enforce no schema, and refuse reasoning in a history.
PLAIN = ("amazon", "meta", "cohere", "ai21", "writer")

# As in us.anthropic.claude-sonnet-5-5, with or without the region, and perhaps inside an ARN.
_ID = re.compile(r"(?:.*/)?(?:[a-z-]+\.(?=[a-z0-9]+\.[a-z]))?(([a-z0-9]+)\.[a-z].*)")


def maker(model: str) -> str:
    """An id that names none, such as an application's inference profile, is taken for Claude's."""
    found = _ID.fullmatch(model)
    return found[2] if found else "anthropic"


def own_id(model: str) -> str:
    """Return the id of the model behind a regional inference profile."""
    found = _ID.fullmatch(model)
    return found[1] if found else model


def caches(model: str) -> bool:
    return "claude" in model and not re.search(r"claude-(v2|instant|3-(5-s|haiku|s|opus))", model)
