"""A history, as Converse's turns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from ...messages import Message, Part, calls_of, parts_of
from .. import history
from ..wire import Json, Target, present
from . import models
from .media import Media


def turns_of(messages: Sequence[Message], target: Target, has_tools: bool) -> list[Json]:
    """Converse refuses calls and results in a request without tools: there they go as text."""
    if not has_tools and any(map(calls_of, messages)):  # No signature covers such a history.
        messages = [attrs.evolve(message, state=None) for message in messages]
    return _Messages(target, has_tools).of(messages)


class _Messages:
    def __init__(self, target: Target, has_tools: bool) -> None:
        self._target = target
        self._maker = models.maker(target.model)
        self._has_tools = has_tools
        self._ids = history.CallIds("[a-zA-Z0-9_-]{1,64}")
        self._media = Media(target)

    def of(self, messages: Sequence[Message]) -> list[Json]:
        sent: list[Json] = []
        for message in messages:
            role = "assistant" if message.role == "assistant" else "user"
            blocks = list(self._content(message))
            if sent and sent[-1]["role"] == role:
                sent[-1]["content"] += blocks
            elif blocks:
                sent.append({"role": role, "content": blocks})
        if not sent:
            raise self._target.cannot("messages that are all blank")
        if sent[0]["role"] != "user":
            sent.insert(0, {"role": "user", "content": [{"text": "(The conversation begins.)"}]})
        for turn in sent:
            if turn["role"] == "user":
                _put_in_order(turn["content"])
        last = sent[-1]["content"][-1]
        if sent[-1]["role"] == "assistant" and "text" in last:
            last["text"] = last["text"].rstrip()  # Claude refuses to continue from white space.
        return sent

    def _content(self, message: Message) -> Iterator[Json]:
        if message.role == "assistant":
            return self._assistant(message)
        if message.role == "tool":
            return self._result(message)
        return self._blocks(parts_of(message))

    def _blocks(self, parts: Sequence[Part]) -> Iterator[Json]:
        for part in parts:
            if not isinstance(part, str):
                yield self._media.block(part)
            elif part.strip():  # It refuses a blank block.
                yield {"text": part}

    def _assistant(self, message: Message) -> Iterator[Json]:
        for item, fields in history.arrange(message, self._target):
            if isinstance(item, str):
                yield from self._blocks([item])
            elif item is not None:
                call_id, name = self._ids.of_call(item), history.name_of(item)
                if self._has_tools:
                    arguments = history.arguments_of(item)
                    yield {"toolUse": {"toolUseId": call_id, "name": name, "input": arguments}}
                else:
                    yield {"text": f"[Called {name} with {history.arguments_text(item)}]"}
            elif self._goes_back(fields):
                yield fields

    def _goes_back(self, block: Json) -> bool:
        """Unsigned reasoning was cut, or needs no return. Other blocks could name files in S3."""
        if block.keys() == {"reasoningContent"}:
            content = block["reasoningContent"]
            signed = content.get("redactedContent") or content["reasoningText"].get("signature")
            return bool(signed) and self._maker not in models.PLAIN
        if block.keys() == {"toolResult"}:
            parts = block["toolResult"]["content"]
            return self._has_tools and all(part.keys() <= {"text", "json"} for part in parts)
        return self._has_tools and block.keys() == {"toolUse"}

    def _result(self, message: Message) -> Iterator[Json]:
        call_id, call = self._ids.of_result(message)
        rich = self._has_tools and self._maker in models.RICH_RESULTS
        text = history.result_text(message, flagged=rich)
        media = list(self._blocks(history.media_of(message)))
        if not self._has_tools:
            yield {"text": f"[{history.name_of(call)} returned: {text}]"}
            yield from media
            return
        inside = [block for block in media if rich and "audio" not in block]
        content = [*self._blocks([text]), *inside] or [{"text": "(no output)"}]
        status = "error" if message.is_error else "success"
        result = present(toolUseId=call_id, content=content, status=status if rich else None)
        yield {"toolResult": result}
        yield from (block for block in media if block not in inside)


def _put_in_order(blocks: list[Json]) -> None:
    """Results come first in a user's turn, and a document needs some text beside it."""
    blocks.sort(key=lambda block: "toolResult" not in block)
    kinds = {kind for block in blocks for kind in block}
    if "document" in kinds and "text" not in kinds:
        blocks.append({"text": "(See the document.)"})
