"""What a chat model takes, as far as its name tells. Bedrock's makers are in its own wire.

Each row whose pattern is found in the name, in any letter case, changes what the rows above it set.
A family's first row describes its newest models, and later rows the older ones. So:

- A name that is new to a known family is taken for one of its newest models.
- Any other name gets the defaults, which are what most compatible servers take.
"""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple


class Traits(NamedTuple):
    family: str | None = None
    #: The effort levels that it takes. With none, thinking takes a budget of tokens.
    levels: tuple[str, ...] = ()
    #: It takes a budget, perhaps besides levels.
    budget: bool = True
    #: The type of thinking that means none, on Messages. None if it always thinks.
    thinking_off: str | None = "disabled"
    thinks: bool = True
    #: The max_tokens that is sent where one is required.
    max_tokens: int | None = None
    #: It enforces a schema; and does so in a request with tools.
    schema: bool = True
    schema_with_tools: bool = True
    #: It is known to continue a last assistant message.
    prefill: bool = False
    #: Its thinking is bound to the history, so only its vendor's summary can replace that.
    own_summary: bool = False
    #: It refuses a call in the history that has no signature.
    signed_calls: bool = False
    #: It takes top_p and top_k; and the two penalties.
    sampling: bool = True
    penalties: bool = True
    #: When its tools need Responses: never, "with_effort", or "unless_no_effort".
    tools_on_responses: str | None = None
    #: Its searches are billed by the request, not by the query.
    one_search_fee: bool = False
    #: It takes audio on Responses.
    hears_on_responses: bool = False


_LOW_TO_HIGH = ("low", "medium", "high")
_CLAUDE_4_0 = r"claude-([34]-|3\.|\w+-4([-.][01])?([-@]\d{8}|$))"
_CLAUDE_4_5 = rf"{_CLAUDE_4_0}|claude-\w+-4[-.]5"
_CLAUDE_4 = r"claude-([34]|\w+-4)(?!\d)"
_CLAUDE_5_0 = r"claude-\w+-(5(?![-.]?\d{1,2}\b)|preview)"

_ROWS: list[tuple[str, dict[str, Any]]] = [
    (r"claude", {"family": "claude", "max_tokens": 32000, "own_summary": True}),
    (r"claude", {"levels": (*_LOW_TO_HIGH, "xhigh", "max"), "budget": False}),
    (r"claude", {"thinking_off": None, "sampling": False}),
    (r"claude-sonnet-5", {"thinking_off": "between_tools"}),
    (rf"claude-haiku-5|{_CLAUDE_4}|{_CLAUDE_5_0}", {"thinking_off": "disabled"}),
    (r"claude-(fable|mythos)", {"thinking_off": None}),
    (rf"{_CLAUDE_4}|{_CLAUDE_5_0}", {"own_summary": False}),
    (r"claude-\w+-4[-.]6", {"levels": (*_LOW_TO_HIGH, "max"), "budget": True, "sampling": True}),
    (_CLAUDE_4_5, {"levels": (), "budget": True, "sampling": True, "prefill": True}),
    (_CLAUDE_4_0, {"schema": False}),
    (r"claude-3[-.]5", {"max_tokens": 8192}),
    (r"claude-3-(haiku|sonnet|opus)", {"max_tokens": 4096}),
    #
    (r"gemini-", {"family": "gemini", "levels": _LOW_TO_HIGH, "budget": False}),
    (r"gemini-", {"signed_calls": True, "penalties": False}),
    (r"gemini-4-(hydrogen|neon)", {"levels": (*_LOW_TO_HIGH, "xhigh")}),
    (r"gemini-3(\.[0-6])?-flash", {"levels": ("minimal", *_LOW_TO_HIGH)}),
    (r"gemini-3-pro", {"levels": ("low", "high")}),
    (r"gemini-3\.1-flash.*-image|gemini-nano-banana", {"levels": ("minimal", "high")}),
    (r"gemini-(2\.|3(\.1)?-)", {"prefill": True}),
    (r"gemini-[12]\.", {"levels": (), "budget": True, "signed_calls": False, "penalties": True}),
    (r"gemini-[12]\.", {"schema_with_tools": False, "one_search_fee": True}),
    (r"gemini-2\.5-pro", {"thinking_off": None}),
    (r"gemini-(1\.|2\.0|2\.5-flash-image)", {"thinks": False}),
    (r"gemma", {"family": "gemma", "levels": ("minimal", "high"), "budget": False}),
    (r"gemma-?[123](?!\d)", {"levels": (), "thinks": False}),
    #
    (r"gpt-(5\.([6-9]|\d\d)|[6-9])", {"family": "gpt", "tools_on_responses": "unless_no_effort"}),
    (r"gpt-5\.[45]", {"family": "gpt", "tools_on_responses": "with_effort"}),
    (r"gpt-6\.3-astra", {"hears_on_responses": True}),
]


@functools.lru_cache(maxsize=256)
def traits(model: str) -> Traits:
    found = Traits()
    for pattern, changes in _ROWS:
        if re.search(pattern, model, re.IGNORECASE):
            found = found._replace(**changes)
    return found
