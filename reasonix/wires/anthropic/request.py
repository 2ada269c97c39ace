"""The body of a Messages request."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ...attachments import Image, as_base64
from ...messages import Message, Part, parts_of
from ...request import Request
from .. import history, schemas
from ..wire import BUDGETS, Json, Target, present

# max_tokens is required. The default is the first that matches, and fits each such model.
_MAX_TOKENS = {r"claude-3-(haiku|sonnet|opus)": 4096, r"claude-3-5": 8192, r"claude": 32000}
_OTHER_MAX_TOKENS = 8192
# Claude before 4.5 enforces no schema. Up to 4.5, thinking takes a budget, as on other servers.
_BEFORE_4_5 = r"claude-(3|\w+-4(-[01])?([-@]\d{8}|$))"
_UP_TO_4_5 = rf"{_BEFORE_4_5}|claude-\w+-4-5"
_CHOICES = {"auto": {"type": "auto"}, "none": {"type": "none"}, "required": {"type": "any"}}


def build(request: Request, target: Target) -> Json:
    history.refuse_openai_fields(request.messages, target, detail=False)
    texts, rest = history.split_system(request.messages, target)
    enforced = enforced_schema(request, target)
    if request.schema is not None and enforced is None:
        texts.append(schemas.instruction(request.schema))
    system = list(_blocks(texts))
    tools = [
        present(
            name=tool.name,
            description=tool.description,
            input_schema=tool.parameters,
            strict=tool.strict or None,
        )
        for tool in request.tools
    ]
    messages = _messages(rest, target)
    _mark_cache(system or tools)
    _mark_cache(messages[-1]["content"])
    max_tokens, thinks, level = thinking(request, target)
    choice = request.tool_choice
    return present(
        model=target.model,
        stream=True,
        max_tokens=max_tokens,
        temperature=request.temperature,
        stop_sequences=list(request.stop),
        thinking=thinks,
        output_config=present(
            effort=level, format=enforced and {"type": "json_schema", "schema": enforced}
        ),
        tool_choice=choice and _CHOICES.get(choice, {"type": "tool", "name": choice}),
        tools=tools,
        system=system,
        messages=messages,
    )


def enforced_schema(request: Request, target: Target) -> Json | None:
    """Return the answer's schema as Claude can enforce it, or None if it must be an instruction."""
    if request.schema is None or re.search(_BEFORE_4_5, target.model):
        return None
    return schemas.for_anthropic(request.schema)


def tool_schemas(request: Request, target: Target) -> list[tuple[Json, bool]]:
    """Return each tool's schema as Claude takes it, and whether Claude is to enforce it."""
    return [(tool.parameters, tool.strict) for tool in request.tools]


def thinking(request: Request, target: Target) -> tuple[int, Json | None, str | None]:
    """Return max_tokens, the thinking field and the effort level."""
    effort, model = request.effort, target.model
    usual = next((size for mark, size in _MAX_TOKENS.items() if re.search(mark, model)), None)
    max_tokens = request.max_tokens or usual or _OTHER_MAX_TOKENS + BUDGETS[effort or "none"]
    if effort in (None, "none"):
        return max_tokens, {"type": "disabled"} if effort else None, None
    if usual and not re.search(_UP_TO_4_5, model):
        level = "low" if effort == "minimal" else effort
        return max_tokens, {"type": "adaptive", "display": "summarized"}, level
    least = BUDGETS["minimal"]
    if max_tokens <= least:
        raise target.cannot(f"effort with max_tokens of {least} or less: thinking needs that many")
    budget = max(least, min(BUDGETS[effort], max_tokens * 3 // 4))
    return max_tokens, {"type": "enabled", "budget_tokens": budget}, None


def _messages(messages: Sequence[Message], target: Target) -> list[Json]:
    ids = history.CallIds("[a-zA-Z0-9_-]{1,64}")
    sent: list[Json] = []
    for message in messages:
        role, blocks = "user", list(_blocks(parts_of(message)))
        if message.role == "assistant":
            role, blocks = "assistant", list(_assistant(message, ids, target))
        elif message.role == "tool":
            result = {"type": "tool_result", "tool_use_id": ids.of_result(message)[0]}
            blocks = [result | present(content=blocks, is_error=message.is_error or None)]
        if sent and sent[-1]["role"] == role:
            sent[-1]["content"] += blocks
        elif blocks:
            sent.append({"role": role, "content": blocks})
    if not sent:
        raise target.cannot("messages that are all blank")
    last = sent[-1]["content"][-1]
    if sent[-1]["role"] == "assistant" and isinstance(last.get("text"), str):
        last["text"] = last["text"].rstrip()  # It refuses to continue from white space.
    return sent


def _assistant(message: Message, ids: history.CallIds, target: Target) -> Iterator[Json]:
    for item, fields in history.arrange(message, target):
        if isinstance(item, str):
            yield from _blocks([item])
        elif item is not None:
            name, arguments = history.name_of(item), history.arguments_of(item)
            yield {"type": "tool_use", "id": ids.of_call(item), "name": name, "input": arguments}
        elif _goes_back(fields):
            yield fields


def _goes_back(block: Json) -> bool:
    """Unsigned thinking was cut. Blocks that no model makes could name the account's files."""
    kind = str(block.get("type"))
    if kind == "thinking":
        return bool(block.get("signature"))
    return kind.endswith(("_thinking", "compaction", "_tool_use", "_tool_result"))


def _blocks(parts: Sequence[Part]) -> Iterator[Json]:
    for part in parts:
        if not isinstance(part, str):
            source = {"type": "base64", "media_type": part.media_type, "data": as_base64(part)}
            yield {
                "type": "image" if isinstance(part, Image) else "document",
                "source": {"type": "url", "url": part.url} if part.url else source,
            }
        elif part.strip():  # It refuses a blank block.
            yield {"type": "text", "text": part}


def _mark_cache(blocks: list[Json]) -> None:
    for block in reversed(blocks):
        if block.get("type") not in ("thinking", "redacted_thinking"):
            block["cache_control"] = {"type": "ephemeral"}
            return
