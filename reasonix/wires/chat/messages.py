"""A history as chat completions takes it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ...attachments import Attachment, Image, as_base64, as_url, kind_of
from ...messages import Message, Part, calls_of, parts_of
from .. import history
from ..openai_fields import input_audio
from ..state import BREAKPOINT, CONTROL, cache_marks_of, layout_of, marked_content
from ..wire import Json, Target, present


def messages_of(messages: Sequence[Message], target: Target) -> list[Json]:
    quirks = target.quirks
    if quirks.one_system and any(message.role == "system" for message in messages[1:]):
        texts, rest = history.split_system(messages, target)
        messages = [Message("system", "\n\n".join(texts)), *rest] if texts else rest
    if quirks.one_system:
        messages = list(_users_joined(messages))
    sent = list(_messages(messages, target))
    if quirks.assistant_after_tool:
        sent = list(_bridged(sent))
    if quirks.mark_cache_for and target.model.startswith(quirks.mark_cache_for):
        _make_markable(sent)
        if not any(map(cache_marks_of, messages)):
            _mark_cache(sent)
    return sent


def mark_kinds(target: Target) -> list[str]:
    """Return the kinds of a request's own cache marks that the server takes."""
    quirks = target.quirks
    taken = {CONTROL: quirks.mark_cache_for, BREAKPOINT: "prompt_cache_options" not in quirks.lacks}
    return [kind for kind, takes in taken.items() if takes]


def _marked(sent: Json, message: Message, target: Target) -> Json:
    if message.state:
        for kind in mark_kinds(target):
            sent["content"] = marked_content(sent["content"], message, kind, "text")
    return sent


def _users_joined(messages: Sequence[Message]) -> Iterator[Message]:
    for (role, name), group in itertools.groupby(messages, lambda each: (each.role, each.name)):
        run = list(group)
        if role != "user" or len(run) == 1:
            yield from run
        elif any(map(history.media_of, run)):
            yield Message(role, [part for each in run for part in parts_of(each)], name=name)
        else:
            yield Message(role, "\n\n".join(each.text for each in run), name=name)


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
                sent = {"role": "tool", "tool_call_id": call_id, "content": text}
            elif message.role == "assistant":
                sent = _assistant(message, ids, target)
            else:
                content = _content(message, target)
                sent = {"role": message.role, "content": content, **present(name=message.name)}
            yield _marked(sent, message, target)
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
    if kind_of(part) == "audio":
        return _audio(part, target)
    if kind_of(part) == "video":
        if not target.quirks.video:
            raise target.cannot("video. Send some of its frames as images.")
        return {"type": "video_url", "video_url": {"url": as_url(part)}}
    style = target.quirks.files
    if style is None:
        raise target.cannot("a PDF or other document. Send its text, or its pages as images.")
    if style == "document_url":
        return {"type": "document_url", "document_url": as_url(part)}
    if part.url and style == "data":
        raise target.cannot("a document by URL. Download it, and pass the bytes to File.")
    file = {"filename": part.name or "document.pdf", "file_data": as_url(part)}
    return {"type": "file", "file": file}


def _audio(part: Attachment, target: Target) -> Json:
    style = target.quirks.audio
    if style is None:
        raise target.cannot("audio. Send a transcript.")
    if style == "bare":
        return {"type": "input_audio", "input_audio": part.url or as_base64(part)}
    if style == "url":
        return {"type": "input_audio", "input_audio": {"data": as_url(part)}}
    return input_audio(part, target)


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
    images = [_part(part, target) for part in history.images_of(message, target)]
    sent = {"role": "assistant", "content": _with_signed_thinking(message) or None}
    sent |= present(name=message.name, tool_calls=calls, reasoning_details=details, images=images)
    # A server that we know nothing of gets reasoning_content back if it used that field itself.
    field = quirks.reasoning_field or ("reasoning_content" if state.get("echo") else None)
    if field and not details and (message.reasoning or (calls and quirks.reasoning_required)):
        sent[field] = message.reasoning
    return sent


def _with_signed_thinking(message: Message) -> Any:
    """Mistral wants thinking that it has signed back as parts of the content."""
    parts: list[Json] = [
        {
            "type": "thinking",
            "thinking": [{"type": "text", "text": block["text"]}],
            "signature": block["signature"],
        }
        for block in (message.state or {}).get("signed_thinking", ())
    ]
    if parts and message.text:
        parts.append({"type": "text", "text": message.text})
    return parts or message.text


def _make_markable(messages: list[Json]) -> None:
    """Only a part can have a mark. All get parts, so that none changes shape on the next turn."""
    for message in messages:
        if message["content"] and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]


def _mark_cache(messages: list[Json]) -> None:
    system = [message for message in messages[:1] if message["role"] == "system"]
    for message in (*system, messages[-1]):
        if message["content"]:
            message["content"][-1]["cache_control"] = {"type": "ephemeral"}
