"""The input items of a Responses body, read into our messages."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from ....attachments import File, Image, is_url
from ....errors import ConfigError
from ....formats import jsontext
from ....formats.openai_dicts import field, url_field
from ....messages import InvalidToolCall, Message, Part, ToolCall
from ....wires.wire import Json, present
from .. import signatures
from ..door.fields import blocks, objects, required, unsupported
from ..door.intake import Intake
from ..door.marks import marked
from .tools import CALLS, Toolset, call_of

_OUTPUTS = ("tool_search_output", *(f"{call}_output" for call in CALLS))
#: The items that record the work of a vendor's own tools.
VENDORS_WORK = (
    "web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools",
)  # fmt: skip


def read(items: list[Json], toolset: Toolset, intake: Intake) -> Iterator[Message]:
    turn = _Turn(intake)
    for item in items:
        kind = field(item, "type", str, "message" if "role" in item else "item_reference")
        if kind in VENDORS_WORK or item.get("execution") == "server":
            turn.work.append(kind)
        elif kind == "additional_tools":
            toolset.add(objects(item, "tools"), loaded=True)
        elif kind in _OUTPUTS:
            yield from turn.end()
            yield marked(_result(item, toolset, intake), {}, item.get("output"), intake)
        elif kind == "message" and item.get("role") != "assistant":
            yield from turn.end()
            yield marked(_message(item, intake), {}, item.get("content"), intake)
        else:
            if turn.is_over_at(kind):
                yield from turn.end()
            turn.add(kind, item)
    yield from turn.end()


class _Turn:
    """Gathers the items of one assistant turn."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._reset()

    def is_over_at(self, kind: str) -> bool:
        """A turn of ours has one message and one signature, in either order."""
        return bool(self._signed and self._texts) and kind in ("message", "reasoning")

    def add(self, kind: str, item: Json) -> None:
        if kind in CALLS:
            self._calls.append(call_of(item))
            self._layout.append({"call": self._calls[-1].id, "with": {}})
        elif kind == "message":
            text = _message(item, self._intake).text
            self._texts.append(f"\n\n{text}" if self._texts and text else text)
            phase = field(item, "phase", str, "") if self._intake.vendor else ""
            self._layout.append({"text": len(self._texts[-1]), "with": present(phase=phase)})
        elif kind == "reasoning":
            self._add_reasoning(item)
        elif kind == "image_generation_call":
            encoding = field(item, "output_format", str, "png")
            self._images.append(Image(f"data:image/{encoding};base64,{required(item, 'result')}"))
        elif kind == "compaction" and self._intake.vendor:
            content = required(item, "encrypted_content")
            self._layout.append({"with": {"type": kind, "encrypted_content": content}})
        elif kind == "item_reference":
            raise ConfigError("the broker stores no items: send each one whole, with store=false")
        else:
            raise unsupported("an input item", kind)

    def end(self) -> Iterator[Message]:
        if not self._signed:  # Else the signature has that work.
            self._intake.ignore(*(f"input.{kind}" for kind in self.work))
        if self._layout or self._images or self._signed:
            text = "".join(self._texts)
            message = Message(
                "assistant",
                [text, *self._images] if self._images else text,
                reasoning="".join(self._thoughts),
                tool_calls=[call for call in self._calls if isinstance(call, ToolCall)],
                invalid_tool_calls=[c for c in self._calls if isinstance(c, InvalidToolCall)],
            )
            if self._signed:
                message = self._intake.opener.restore(message, self._signed)
            elif any(slot["with"] for slot in self._layout):
                state = {"vendor": self._intake.vendor, "layout": self._layout}
                message = self._intake.opener.screen(attrs.evolve(message, state=state))
            yield message
        self._reset()

    def _add_reasoning(self, item: Json) -> None:
        summary, sealed = objects(item, "summary"), field(item, "encrypted_content", str, "")
        shown = [*summary, *objects(item, "content")]
        self._thoughts += [field(part, "text", str, "") for part in shown]
        if sealed.startswith(signatures.PREFIX):
            self._signed = sealed
        elif sealed and self._intake.vendor:  # It came straight from the vendor.
            kept = {"type": "reasoning", "summary": summary, "encrypted_content": sealed}
            self._layout.append({"with": kept})
        elif sealed:
            self._intake.ignore("input.encrypted_content")

    def _reset(self) -> None:
        self.work: list[str] = []
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._images: list[Image] = []
        self._calls: list[ToolCall | InvalidToolCall] = []
        self._layout: list[Json] = []
        self._signed = ""


def _message(item: Json, intake: Intake) -> Message:
    role = item.get("role")
    if role not in ("user", "assistant", "system", "developer"):
        raise ConfigError(f"a role is user, assistant, system or developer; not {role!r:.40}")
    parts = [_part(part, intake) for part in blocks(item, "content", "input_text")]
    if role == "user":
        return Message(role, parts[0] if len(parts) == 1 else parts)
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) < len(parts):
        raise ConfigError(f"a message of the role {role!r} takes only text")
    if role == "assistant":
        return Message(role, "".join(texts))
    return Message("system", "\n\n".join(texts))


def _result(item: Json, toolset: Toolset, intake: Intake) -> Message:
    parts: list[Part]
    if item["type"] == "tool_search_output":
        found = toolset.add(objects(item, "tools"), loaded=True)
        parts = [f"Now available: {', '.join(found)}." if found else "No tool was found."]
    elif item["type"] == "shell_call_output":
        parts = [jsontext.compact(objects(item, "output"))]
    else:
        parts = [_part(part, intake) for part in blocks(item, "output", "input_text")]
    return Message(
        "tool",
        parts[0] if len(parts) == 1 else parts,
        # The output of local_shell has its call's id as its own.
        tool_call_id=field(item, "call_id", str, "") or required(item, "id"),
        is_error=item.get("status") == "failed",
    )


def _part(part: Json, intake: Intake) -> Part:
    kind = part.get("type")
    if kind in ("input_text", "output_text", "text"):
        return field(part, "text", str, "")
    if kind == "refusal":
        return field(part, "refusal", str, "")
    if kind not in ("input_image", "input_file"):
        raise unsupported("a content part", kind)
    if part.get("file_id"):
        return intake.stored_file(part)
    if kind == "input_image":
        return Image(url_field(part, "image_url"), detail=field(part, "detail", str, "") or None)
    name = field(part, "filename", str, "") or None
    if part.get("file_url"):
        return File(url_field(part, "file_url"), name=name)
    data = required(part, "file_data")
    return File(data if is_url(data) else f"data:;base64,{data}", name=name)
