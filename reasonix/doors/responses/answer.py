"""Writes a Responses answer: reasoning, one message, images, and then the calls.

A turn's signature is known only at its end. In a stream whose text has begun, it therefore comes
in a reasoning item of its own, after the message.
"""

from __future__ import annotations

import secrets
import time
from typing import Any

from ...attachments import Image, as_base64
from ...results import Reply, Usage
from ...wires.wire import Json
from .. import signatures
from ..door import (
    cannot_carry,
    event,
    logprobs_of,
    quoted,
    server_tool_blocks,
    url_citation,
    whole_calls,
)
from ..route import HTTPError
from .request import ID_PREFIX, SERVER_BLOCKS
from .tools import Toolset

#: A response repeats these fields of its request. Here are their defaults.
_REPEATED: Json = {
    "instructions": None, "max_output_tokens": None, "metadata": {}, "parallel_tool_calls": True,
    "reasoning": None, "temperature": None, "text": {"format": {"type": "text"}},
    "tool_choice": "auto", "tools": [], "top_p": None, "truncation": "disabled",
}  # fmt: skip
#: The protocol has no reason for a turn that ended in another way, as a paused one does.
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter", "other": None}
#: For the calls whose arguments are text: the field that has it, and how its events are named.
_STREAMED = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}
#: The door cannot take an approval back, but a turn that waits for one must not look empty.
_SHOWN_WORK = (*SERVER_BLOCKS, "mcp_approval_request")


class ResponsesWriter:
    def __init__(self, model: str, asked: Json, toolset: Toolset) -> None:
        self._toolset = toolset
        self._envelope = {
            "id": ID_PREFIX + secrets.token_hex(12),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            **{k: usual if asked.get(k) is None else asked[k] for k, usual in _REPEATED.items()},
        }
        self._sequence = -1
        self._output: list[Json] = []  # The items that are done.
        self._id = ""  # That of the open item.
        self._thoughts: list[str] = []  # The reasoning that no finished item has.
        # The start of a delta's event, while its item is open.
        self._text = self._thinking = ""

    def opening(self) -> bytes:
        response = self._response("in_progress", [])
        created = self._event("response.created", response=response)
        return created + self._event("response.in_progress", response=response)

    def text(self, piece: str) -> bytes:
        if not self._text:
            return self._begin_text() + self.text(piece)
        self._sequence = number = self._sequence + 1
        return f'{self._text}{quoted(piece)}, "sequence_number": {number}}}\n\n'.encode()

    def reasoning(self, piece: str) -> bytes:
        if not (self._thinking or self._text):
            return self._begin_thinking() + self.reasoning(piece)
        self._thoughts.append(piece)
        if self._text:  # It waits for the item that follows the message.
            return b""
        self._sequence = number = self._sequence + 1
        return f'{self._thinking}{quoted(piece)}, "sequence_number": {number}}}\n\n'.encode()

    def closing(self, reply: Reply) -> bytes:
        last = [*server_tool_blocks(reply, _SHOWN_WORK), *self._last_items(reply)]
        signed = signatures.signature(reply.message) if reply.message.state else None
        events = []
        if self._text:
            events.append(self._end_text(reply))
        if self._thinking:
            events.append(self._end_thinking(signed))
        elif signed or self._thoughts:
            last.insert(0, _reasoning(_new_id("rs"), "".join(self._thoughts), signed))
        events += map(self._whole_item, last)
        response = self._finished(reply, self._output)
        events.append(self._event(f"response.{response['status']}", response=response))
        return b"".join(events)

    def failure(self, error: HTTPError) -> bytes:
        """The openai SDK raises on the first event, and Codex reads the second."""
        start = self.opening() if self._sequence < 0 else b""
        cause = {"code": error.code, "message": str(error)}
        told = self._event("error", **cause, param=None, **error.body)
        response = self._response("failed", self._output, error=cause)
        return start + told + self._event("response.failed", response=response)

    def body(self, reply: Reply) -> Json:
        output = self._last_items(reply)
        if reply.text or not output:
            output.insert(0, _message(_new_id("msg"), reply))
        output = [*server_tool_blocks(reply, _SHOWN_WORK), *output]
        if reply.reasoning or reply.message.state:
            signed = signatures.signature(reply.message) if reply.message.state else None
            output.insert(0, _reasoning(_new_id("rs"), reply.reasoning, signed))
        return self._finished(reply, output)

    def _last_items(self, reply: Reply) -> list[Json]:
        calls = [{"id": _new_id("fc"), **self._toolset.item(call)} for call in whole_calls(reply)]
        return [{**item, "status": "completed"} for item in (*map(_image, reply.images), *calls)]

    def _begin_text(self) -> bytes:
        before = self._end_thinking(None) if self._thinking else b""
        self._id = _new_id("msg")
        item = {"id": self._id, "type": "message", "role": "assistant", "content": []}
        place = self._place(content_index=0)
        self._text = _delta_start("response.output_text.delta", **place, logprobs=[])
        part = {"type": "output_text", "text": "", "annotations": []}
        added = self._added({**item, "status": "in_progress"})
        return before + added + self._event("response.content_part.added", **place, part=part)

    def _end_text(self, reply: Reply) -> bytes:
        item, place = _message(self._id, reply), self._place(content_index=0)
        part = item["content"][0]
        events = [
            self._event(
                "response.output_text.annotation.added", **place, annotation_index=i, annotation=one
            )
            for i, one in enumerate(part["annotations"])
        ]
        events += [
            self._event(
                "response.output_text.done", **place, text=reply.text, logprobs=part["logprobs"]
            ),
            self._event("response.content_part.done", **place, part=part),
            self._done(item),
        ]
        return b"".join(events)

    def _begin_thinking(self) -> bytes:
        self._id = _new_id("rs")
        place = self._place(summary_index=0)
        self._thinking = _delta_start("response.reasoning_summary_text.delta", **place)
        added = self._added(_reasoning(self._id, "", None))
        part = {"type": "summary_text", "text": ""}
        return added + self._event("response.reasoning_summary_part.added", **place, part=part)

    def _end_thinking(self, signed: str | None) -> bytes:
        text, place = "".join(self._thoughts), self._place(summary_index=0)
        self._thinking, self._thoughts = "", []
        part = {"type": "summary_text", "text": text}
        events = [
            self._event("response.reasoning_summary_text.done", **place, text=text),
            self._event("response.reasoning_summary_part.done", **place, part=part),
            self._done(_reasoning(self._id, text, signed)),
        ]
        return b"".join(events)

    def _whole_item(self, item: Json) -> bytes:
        if item["type"] not in _STREAMED:
            return self._added(item) + self._done(item)
        name, kind = _STREAMED[item["type"]]
        self._id = item["id"]
        events = [
            self._added({**item, name: "", "status": "in_progress"}),
            self._event(f"{kind}.delta", **self._place(), delta=item[name]),
            self._event(f"{kind}.done", **self._place(), name=item["name"], **{name: item[name]}),
            self._done(item),
        ]
        return b"".join(events)

    def _place(self, **within: int) -> Json:
        return {"item_id": self._id, "output_index": len(self._output), **within}

    def _added(self, item: Json) -> bytes:
        return self._event("response.output_item.added", output_index=len(self._output), item=item)

    def _done(self, item: Json) -> bytes:
        index = len(self._output)
        self._output.append(item)
        return self._event("response.output_item.done", output_index=index, item=item)

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._sequence += 1
        return event(kind, **fields, sequence_number=self._sequence)

    def _finished(self, reply: Reply, output: list[Json]) -> Json:
        response = self._response(_status(reply), output, usage=_usage(reply.usage))
        if reply.finish_reason in _INCOMPLETE:
            response["incomplete_details"] = {"reason": _INCOMPLETE[reply.finish_reason]}
        return response

    def _response(self, status: str, output: list[Json], **fields: Any) -> Json:
        empty = {"error": None, "incomplete_details": None, "usage": None}
        return {**self._envelope, "status": status, "output": output, **empty, **fields}


def _delta_start(kind: str, **fields: Any) -> str:
    return event(kind, **fields).decode().removesuffix("}\n\n") + ', "delta": '


def _new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


def _status(reply: Reply) -> str:
    return "incomplete" if reply.finish_reason in _INCOMPLETE else "completed"


def _message(item_id: str, reply: Reply) -> Json:
    cited = [{"type": "url_citation", **url_citation(one, reply.text)} for one in reply.citations]
    part = {"type": "output_text", "text": reply.text, "annotations": cited}
    return {
        "id": item_id,
        "type": "message",
        "role": "assistant",
        "status": _status(reply),
        "content": [{**part, "logprobs": logprobs_of(reply)}],
    }


def _reasoning(item_id: str, text: str, signed: str | None) -> Json:
    summary = [{"type": "summary_text", "text": text}] if text else []
    return {"id": item_id, "type": "reasoning", "summary": summary, "encrypted_content": signed}


def _image(image: Image) -> Json:
    if image.data is None:
        raise cannot_carry("the model gave an image by URL, which Responses cannot carry")
    return {
        "id": _new_id("ig"),
        "type": "image_generation_call",
        "output_format": (image.media_type or "").removeprefix("image/"),
        "result": as_base64(image),
    }


def _usage(usage: Usage | None) -> Json | None:
    if usage is None:
        return None
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
