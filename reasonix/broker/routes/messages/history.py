"""The system text and messages of a Messages body, read into ours."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from ....attachments import File, Image
from ....errors import ConfigError
from ....formats.openai_dicts import field, url_field
from ....messages import Message, Part, ToolCall
from ....wires.anthropic.messages import MAX_MARKS
from ....wires.state import with_cache_mark
from ....wires.wire import Json
from .. import signatures
from ..door.fields import blocks, objects, required, unsupported
from ..door.intake import Intake

#: Claude Code's first system block. It differs from one request to the next, so for any vendor but
#: Anthropic, which removes it, it would defeat the prompt cache.
_BILLING = "x-anthropic-billing-header:"
#: Where each kind of thinking block has what the client must send back.
_SIGNED = {"thinking": "signature", "redacted_thinking": "data"}
#: How the types end of the blocks that record a vendor's own work.
VENDORS_WORK = ("_tool_use", "_tool_result", "compaction", "fallback")
_TOOL_CHANGES = {
    "tool_addition": "The tool {} is available.",
    "tool_removal": "The tool {} is no longer available.",
}


def read(asked: Json, intake: Intake) -> list[Message]:
    messages = list(_system(blocks(asked, "system", "text"), intake))
    for given in objects(asked, "messages"):
        intake.ignore_rest(given, ("role", "content"), "messages")
        role, content = given.get("role"), blocks(given, "content", "text")
        if role == "user":
            messages += _user(content, intake)
        elif role == "assistant":
            messages += [_assistant(turn, intake) for turn in _turns(content)]
        elif role == "system":
            messages += _system(content, intake)
        else:
            raise ConfigError(f"a role is user, assistant or system; not {role!r:.40}")
    return messages


def tools_at_end(asked: Json) -> list[Json]:
    """Return the body's tools, after the changes that its system messages make."""
    tools = objects(asked, "tools")
    added: dict[str, Json] = {}
    removed: set[str] = set()
    for message in objects(asked, "messages"):
        for block in blocks(message, "content", "text") if message.get("role") == "system" else ():
            if block.get("type") == "tool_removal":
                removed.add(required(_changed(block), "name"))
            elif block.get("type") == "tool_addition":
                tool = _changed(block)
                removed.discard(required(tool, "name"))
                if tool.get("type") != "tool_reference":
                    added[tool["name"]] = tool
    kept = [tool for tool in tools if field(tool, "name", str, "") not in added]
    return [tool for tool in (*kept, *added.values()) if tool.get("name") not in removed]


def _changed(block: Json) -> Json:
    """Return the definition of the tool that a block adds or removes, or the reference to it."""
    tool = field(block, "tool", dict, {})
    if tool.get("type") not in ("tool_reference", "tool_definition"):
        raise unsupported("a change to a tool", tool.get("type"))
    return field(tool, "definition", dict, tool)


def _system(content: list[Json], intake: Intake) -> Iterator[Message]:
    for block in content:
        kind = field(block, "type", str, "")
        if kind in _TOOL_CHANGES:
            text = _TOOL_CHANGES[kind].format(required(_changed(block), "name"))
        elif kind == "text":
            text = field(block, "text", str, "")
        else:
            raise unsupported("a system block", kind)
        if text.startswith(_BILLING) and "\n" not in text and intake.vendor is None:
            intake.ignore("system.billing_header")
        elif text:
            yield _marked(Message("system", text), block)


def _user(content: list[Json], intake: Intake) -> Iterator[Message]:
    parts: list[Part] = []
    marks = []
    for block in content:
        if block.get("type") == "tool_result":
            yield _result(block, intake)
        elif added := _parts(block, intake):
            parts += added
            if block.get("cache_control"):
                marks.append((block, len(parts) - 1))
    if parts:
        message = Message("user", _content(parts))
        for block, index in marks[-MAX_MARKS:]:
            message = _marked(message, block, index)
        yield message


def _result(block: Json, intake: Intake) -> Message:
    inner = blocks(block, "content", "text")
    message = Message(
        "tool",
        _content([part for item in inner for part in _parts(item, intake)]),
        tool_call_id=required(block, "tool_use_id"),
        is_error=field(block, "is_error", bool, False) or block.get("status") == "failed",
    )
    return _marked(message, next((b for b in (block, *inner) if b.get("cache_control")), block))


def _content(parts: list[Part]) -> Part | list[Part]:
    """Lone text is a string, which is all that some chat servers take."""
    return parts[0] if len(parts) == 1 else parts


def _parts(block: Json, intake: Intake) -> list[Part]:
    kind = block.get("type")
    parts: list[Part]
    if kind == "text":
        parts = [field(block, "text", str, "")]
    elif kind == "tool_reference":
        parts = [_TOOL_CHANGES["tool_addition"].format(required(block, "tool_name"))]
    elif kind not in ("image", "document", "search_result"):
        raise unsupported("a content block", kind)
    else:
        if field(block, "citations", dict, {}).get("enabled"):
            intake.hint("citations", True)
        parts = [field(block, "context", str, ""), *_attachments(block, intake)]
    return [part for part in parts if part]


def _attachments(block: Json, intake: Intake) -> list[Part]:
    title = field(block, "title", str, "") or None
    if block["type"] == "search_result":
        return _document(
            objects(block, "content"), f"{title} ({required(block, 'source')})", intake
        )
    source = field(block, "source", dict, {})
    kind = source.get("type")
    if kind == "file":
        return [intake.stored_file(block)]
    if kind in ("text", "content") and block["type"] == "document":
        content = blocks(source, "data" if kind == "text" else "content", "text")
        return _document(content, title, intake)
    if kind == "base64":
        url = f"data:{required(source, 'media_type')};base64,{required(source, 'data')}"
    elif kind == "url":
        url = url_field(source, "url")
    else:
        raise unsupported("a source", kind)
    return [Image(url) if block["type"] == "image" else File(url, name=title)]


def _document(content: list[Json], title: str | None, intake: Intake) -> list[Part]:
    """Return a document that is made of blocks: its text as one file, and then its images."""
    parts = [part for block in content for part in _parts(block, intake)]
    text = "\n".join(part for part in parts if isinstance(part, str))
    file = File(text.encode("utf-8", "replace"), media_type="text/plain", name=title)
    return [file, *(part for part in parts if not isinstance(part, str))]


def _turns(content: list[Json]) -> Iterator[list[Json]]:
    """Split where a client has joined turns, as it may after a pause.

    Each had one signature: in its first block, or in a redacted one that only calls follow.
    """
    turn: list[Json] = []
    carrier = None
    for block in content:
        signs = bool(_our_signature(block))
        is_late = carrier == "redacted_thinking" and block.get("type") != "tool_use"
        if carrier and (signs or is_late):
            yield turn
            turn, carrier = [], None
        if signs:
            carrier = block["type"]
        turn.append(block)
    yield turn


def _our_signature(block: Json) -> str:
    kind = field(block, "type", str, "")
    signed = field(block, _SIGNED[kind], str, "") if kind in _SIGNED else ""
    return signed if signed.startswith(signatures.PREFIX) else ""


def _assistant(content: list[Json], intake: Intake) -> Message:
    texts, thoughts, calls = [], [], []
    layout: list[Json] = []
    signed = ""
    for block in content:
        kind = field(block, "type", str, "")
        if kind == "text":
            texts.append(field(block, "text", str, ""))
            layout.append({"text": len(texts[-1]), "with": {}})
        elif kind == "tool_use":
            arguments = field(block, "input", dict, {})
            calls.append(ToolCall(required(block, "id"), required(block, "name"), arguments))
            layout.append({"call": calls[-1].id, "with": {}})
        elif kind not in _SIGNED and not kind.endswith(VENDORS_WORK):
            raise unsupported("an assistant's block", kind)
        elif _our_signature(block):
            signed = _our_signature(block)
            thoughts.append(field(block, "thinking", str, ""))
        elif intake.vendor is None:  # It came straight from Anthropic, and only that can read it.
            intake.ignore(f"messages.{kind}")
        else:
            layout.append({"with": {k: v for k, v in block.items() if k != "cache_control"}})
    message = Message("assistant", "".join(texts), reasoning="".join(thoughts), tool_calls=calls)
    if signed:
        message = intake.opener.restore(message, signed)
    elif any(slot["with"] for slot in layout):
        state = {"vendor": intake.vendor, "layout": layout}
        message = intake.opener.screen(attrs.evolve(message, state=state))
    return _marked(message, next((b for b in content if b.get("cache_control")), {}))


def _marked(message: Message, block: Json, part: int | None = None) -> Message:
    """Return `message` with the cache mark of `block`, if that has one."""
    mark = field(block, "cache_control", dict, {})
    return with_cache_mark(message, field(mark, "ttl", str, "") or None, part) if mark else message
