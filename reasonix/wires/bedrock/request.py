"""The body of a ConverseStream request."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...formats import jsontext
from ...messages import Message, Part, parts_of
from ...request import Request
from .. import history, schemas
from ..anthropic import request as claude
from ..wire import Json, Target, present
from . import models
from .media import Media

_CHOICES: dict[str, Json] = {"required": {"any": {}}}
#: Makers whose models take a result's status, and media inside it.
_RICH_RESULTS = ("anthropic", "amazon")
#: Makers whose models enforce no schema, and refuse reasoning in a history.
_PLAIN = ("amazon", "meta", "cohere", "ai21", "writer")
_LEVELS = {"minimal": "low", "xhigh": "high", "max": "high"}
_CACHE_POINT = {"cachePoint": {"type": "default"}}


def build(request: Request, target: Target) -> Json:
    history.refuse_openai_fields(request.messages, target, detail=False)
    texts, rest = history.split_system(request.messages, target)
    enforced = None
    if target.quirks.json_schema and models.maker(target.model) not in _PLAIN:
        enforced = claude.enforced_schema(request, target)
    if request.schema is not None and enforced is None:
        texts.append(schemas.instruction(request.schema))
    system: list[Json] = [{"text": text} for text in texts if text.strip()]
    # Converse has no way to forbid calls but to offer no tool.
    tools = [] if request.tool_choice == "none" else _tools(request, target)
    has_tools = bool(tools) or "toolConfig" in (request.extra or ())
    messages = _Messages(target, has_tools).of(rest)
    if target.quirks.options and models.caches(target.model):
        _mark_cache(system or tools)
        _mark_cache(messages[-1]["content"])
    max_tokens, own_fields = _reasoning(request, target)
    return present(
        inferenceConfig=present(
            maxTokens=max_tokens, temperature=request.temperature, stopSequences=list(request.stop)
        ),
        additionalModelRequestFields=own_fields,
        outputConfig=enforced and _output_config(enforced),
        toolConfig=tools and present(tools=tools, toolChoice=_choice(request.tool_choice)),
        system=system,
        messages=messages,
    )


def _output_config(schema: Json) -> Json:
    named = {"name": "answer", "schema": jsontext.compact(schema)}
    return {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": named}}}


def _tools(request: Request, target: Target) -> list[Json]:
    enforces = target.quirks.json_schema and models.maker(target.model) not in _PLAIN
    specs = [
        present(
            name=tool.name,
            description=tool.description,
            inputSchema={"json": schema},
            strict=(strict and enforces) or None,
        )
        for tool, (schema, strict) in zip(request.tools, claude.tool_schemas(request, target))
    ]
    return [{"toolSpec": spec} for spec in specs]


def _choice(choice: str | None) -> Json | None:
    if choice is None or choice == "auto":  # The default, which some models refuse to be told.
        return None
    return _CHOICES.get(choice, {"tool": {"name": choice}})


def _reasoning(request: Request, target: Target) -> tuple[int | None, Json]:
    """Return maxTokens, and the fields in which the model's maker wants the effort."""
    effort, model = request.effort, target.model
    maker = models.maker(model)
    if maker == "anthropic" and (effort or "claude" in model):
        max_tokens, thinking, level = claude.thinking(request, target)
        return max_tokens, present(thinking=thinking, output_config=present(effort=level))
    if effort is None or (effort == "none" and maker in _PLAIN):
        return request.max_tokens, {}
    level = _LEVELS.get(effort, effort)
    if maker == "amazon":
        fields: Json = {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": level}}
    elif maker in _PLAIN:
        raise target.cannot(f"effort for {model}")
    elif maker == "openai" and "gpt-oss" not in model:
        fields = {"reasoning": {"effort": "low" if effort == "minimal" else effort}}
    else:
        fields = {"reasoning_effort": level}
    return request.max_tokens, fields


class _Messages:
    """Converse refuses calls and results in a request without tools: there they go as text."""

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
            read = {"assistant": self._assistant, "tool": self._result}.get(message.role)
            blocks = list(read(message) if read else self._blocks(parts_of(message)))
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
            return bool(signed) and self._maker not in _PLAIN
        if block.keys() == {"toolResult"}:
            parts = block["toolResult"]["content"]
            return self._has_tools and all(part.keys() <= {"text", "json"} for part in parts)
        return self._has_tools and block.keys() == {"toolUse"}

    def _result(self, message: Message) -> Iterator[Json]:
        call_id, call = self._ids.of_result(message)
        rich = self._has_tools and self._maker in _RICH_RESULTS
        text = history.result_text(message, flagged=rich)
        media = list(self._blocks(history.media_of(message)))
        if not self._has_tools:
            yield {"text": f"[{history.name_of(call)} returned: {text}]"}
            yield from media
            return
        inside = [block for block in media if rich and "audio" not in block]
        content = [*self._blocks([text]), *inside] or [{"text": "(no output)"}]
        status = "error" if message.is_error else "success"
        yield {
            "toolResult": present(
                toolUseId=call_id, content=content, status=(rich and status) or None
            )
        }
        yield from (block for block in media if block not in inside)


def _put_in_order(blocks: list[Json]) -> None:
    """Results come first in a user's turn, and a document needs some text beside it."""
    blocks.sort(key=lambda block: "toolResult" not in block)
    kinds = {kind for block in blocks for kind in block}
    if "document" in kinds and "text" not in kinds:
        blocks.append({"text": "(See the document.)"})


def _mark_cache(blocks: list[Json]) -> None:
    """A cache point may follow neither reasoning nor a document that Bedrock has to convert."""
    for at in reversed(range(len(blocks))):
        converted = blocks[at].get("document", {}).get("format", "pdf") != "pdf"
        if "reasoningContent" not in blocks[at] and not converted:
            blocks.insert(at + 1, _CACHE_POINT)
            return
