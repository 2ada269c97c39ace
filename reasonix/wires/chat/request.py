"""The body of a chat-completions request."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from ...attachments import Image, as_url
from ...errors import APIError
from ...messages import Message, Part, Tool, calls_of, parts_of
from ...request import TOOL_MODES, Request
from .. import history, schemas
from ..state import layout_of
from ..wire import BUDGETS, Json, Quirks, Target, present


def _level(effort: str) -> Json:
    return {} if effort == "none" else {"reasoning_effort": effort}


EFFORT_STYLES: dict[str, Callable[[str], Json]] = {
    "reasoning_effort": lambda effort: {"reasoning_effort": effort},
    "reasoning": lambda effort: {"reasoning": {"effort": effort}},
    "thinking": lambda effort: {
        "thinking": {"type": "disabled" if effort == "none" else "enabled"},
        **_level(effort),
    },
    "budget": lambda effort: present(
        enable_thinking=effort != "none", thinking_budget=BUDGETS[effort] or None
    ),
    "template": lambda effort: {
        "chat_template_kwargs": {"enable_thinking": effort != "none"},
        **_level(effort),
    },
}


def build(request: Request, target: Target) -> Json:
    quirks, messages, choice = target.quirks, list(request.messages), request.tool_choice
    answer_format: Json | None = None
    if request.schema is not None and request.schema != schemas.ANY_OBJECT and quirks.json_schema:
        strict = schemas.is_strict(request.schema)
        described = {"name": "answer", "schema": request.schema, "strict": strict}
        answer_format = {"type": "json_schema", "json_schema": described}
    elif request.schema is not None:
        answer_format = {"type": "json_object"}
        first = history.text_only(messages.pop(0), target) if messages[0].role == "system" else ""
        system = f"{first}\n\n{schemas.instruction(request.schema)}".lstrip()
        messages.insert(0, Message("system", system))
    sent = list(_messages(messages, target))
    if quirks.assistant_after_tool:
        sent = list(_bridged(sent))
    if quirks.mark_cache_for and target.model.startswith(quirks.mark_cache_for):
        _mark_cache(sent)
    named = {"type": "function", "function": {"name": choice}}
    return present(
        model=target.model,
        stream=True,
        stream_options={"include_usage": True} if quirks.options else None,
        tools=[_tool(tool) for tool in request.tools],
        tool_choice=choice if choice in (None, *TOOL_MODES) else named,
        temperature=request.temperature,
        stop=list(request.stop),
        response_format=answer_format,
        **{quirks.max_tokens_field: request.max_tokens},
        **(EFFORT_STYLES[quirks.effort](request.effort) if request.effort else {}),
        messages=sent,
    )


def amend(error: APIError, quirks: Quirks) -> Quirks:
    said = error.body or ""
    if "stream_options" in said or "include_usage" in said:
        quirks = attrs.evolve(quirks, options=False)
    if "max_tokens" in said and "max_completion_tokens" in said and "support" in said:
        quirks = attrs.evolve(quirks, max_tokens_field="max_completion_tokens")
    return quirks


def _tool(tool: Tool) -> Json:
    function = present(name=tool.name, description=tool.description, parameters=tool.parameters)
    return {"type": "function", "function": {**function, **present(strict=tool.strict or None)}}


def _messages(messages: Sequence[Message], target: Target) -> Iterator[Json]:
    short = target.quirks.short_ids
    ids = history.CallIds("[a-zA-Z0-9]{9}", 9) if short else history.CallIds(".{1,40}")
    for is_result, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        media: list[Part] = []
        for message in run:
            if is_result:
                call_id, _ = ids.of_result(message)
                text = history.result_text(message, flagged=False)
                if attached := history.media_of(message):
                    media += [f"Attached to the result of call {call_id}:", *attached]
                    text = text or "The result is attached to the next message."
                yield {"role": "tool", "tool_call_id": call_id, "content": text}
            elif message.role == "assistant":
                yield _assistant(message, ids, target)
            else:
                content = _content(message, target)
                yield {"role": message.role, "content": content, **present(name=message.name)}
        if media:  # A tool's result cannot hold it.
            yield {"role": "user", "content": [_part(part, target) for part in media]}


def _bridged(messages: list[Json]) -> Iterator[Json]:
    for before, message in zip([{}, *messages], messages):
        if before.get("role") == "tool" and message["role"] in ("user", "system"):
            yield {"role": "assistant", "content": "Noted."}
        yield message


def _content(message: Message, target: Target) -> Any:
    if message.role == "user" and not isinstance(message.content, str) and parts_of(message):
        return [_part(part, target) for part in parts_of(message)]
    return history.text_only(message, target)


def _part(part: Part, target: Target) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": present(url=as_url(part), detail=part.detail)}
    style = target.quirks.files
    if style is None:
        raise target.cannot("a PDF or other document. Send its text, or its pages as images.")
    if style == "document_url":
        return {"type": "document_url", "document_url": as_url(part)}
    if part.url and style == "data":
        raise target.cannot("a document by URL. Download it, and pass the bytes to File.")
    file = {"filename": part.name or "document.pdf", "file_data": as_url(part)}
    return {"type": "file", "file": file}


def _assistant(message: Message, ids: history.CallIds, target: Target) -> Json:
    state, quirks = message.state or {}, target.quirks
    kept = {str(slot.get("call")): slot.get("with", {}) for slot in layout_of(message)}
    calls = [
        {
            "id": ids.of_call(call),
            "type": "function",
            "function": {"name": history.name_of(call), "arguments": history.arguments_text(call)},
            **present(extra_content=kept.get(call.id, {}).get("extra_content")),
        }
        for call in calls_of(message)
    ]
    details = state.get("reasoning_details")
    sent = {"role": "assistant", "content": history.text_only(message, target) or None}
    sent |= present(name=message.name, tool_calls=calls, reasoning_details=details)
    # A server that we know nothing of gets reasoning_content back if it used that field itself.
    field = quirks.reasoning_field or ("reasoning_content" if state.get("echo") else None)
    if field and not details and (message.reasoning or (calls and quirks.reasoning_required)):
        sent[field] = message.reasoning
    return sent


def _mark_cache(messages: list[Json]) -> None:
    for message in messages:  # All of them, so that none changes its shape on the next turn.
        if message["content"] and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
    system = [message for message in messages[:1] if message["role"] == "system"]
    for message in (*system, messages[-1]):
        if message["content"]:
            message["content"][-1]["cache_control"] = {"type": "ephemeral"}
