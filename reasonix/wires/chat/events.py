"""The events of a chat-completions stream."""

from __future__ import annotations

import json
from typing import Any

from ..decoder import Failure
from ..turn import Turn, string
from ..wire import Events, Json
from .calls import CallMatcher
from .think import ThinkTags

_REASONS = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "eos", "eos_token"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length", "max_output_tokens"), "length"),
    **dict.fromkeys(("model_context_window_exceeded",), "length"),
    **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "tool_calls"),
    **dict.fromkeys(("content_filter", "sensitive", "safety", "refusal"), "content_filter"),
}
_FAILURES = {"error", "network_error", "insufficient_system_resource", "abort"}
_FAILURES |= {"malformed_function_call"}


class ChatEvents(Events):
    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._content = ThinkTags(turn)
        self._calls = CallMatcher(turn)
        self._details: list[tuple[Json, dict[str, list[str]]]] = []
        self._refused = False

    def done(self) -> None:
        self.turn.end(whole=self.turn.has_output())

    def flush(self) -> None:
        self._content.flush()
        for block, texts in self._details:
            block.update({name: "".join(pieces) for name, pieces in texts.items()})
        if self._details:
            self.turn.state["reasoning_details"] = [block for block, _ in self._details]

    def read(self, event: Json) -> None:
        turn = self.turn
        if turn.model is None:
            turn.model = string(event.get("model")) or None
        choices = event.get("choices")
        if event.get("usage") or "x_groq" in event or not choices:
            self._read_envelope(event)
        for choice in choices or ():
            if choice.get("index"):  # Only with n > 1.
                continue
            delta = choice.get("delta")
            if delta is None:
                self._read_whole(choice)
            elif len(delta) == 1 and type(content := delta.get("content")) is str:
                if content:
                    self._content.write(content)
            else:
                self._read_delta(delta)
            if choice.get("finish_reason") or "error" in choice:
                self._finish(choice)

    def _read_envelope(self, event: Json) -> None:
        groq = event.get("x_groq") or {}
        self._count(event.get("usage") or groq.get("usage"))
        if groq.get("error"):
            raise Failure.aborted("error", groq["error"])
        is_error = "error" in (event.get("object"), event.get("type")) or "detail" in event
        has_code = "message" in event and str(event.get("code", 0)) not in ("0", "200", "None")
        if is_error or (has_code and not event.get("choices")):
            raise Failure(event)

    def _read_whole(self, choice: Json) -> None:
        message = choice.get("message")
        if message and not self.turn.has_output():  # After deltas, it only restates them.
            calls = [{**call, "index": i} for i, call in enumerate(message.get("tool_calls") or ())]
            self._read_delta({**message, "tool_calls": calls})

    def _read_delta(self, delta: Json) -> None:
        turn = self.turn
        thought = delta.get("reasoning_content")
        if thought:
            turn.state["echo"] = True
        thought = thought or delta.get("reasoning") or delta.get("reasoning_text")
        if details := delta.get("reasoning_details"):
            shown = "".join(self._keep_detail(detail) for detail in details)
            thought = thought or shown
        turn.reasoning(thought or "")
        content = delta.get("content")
        if isinstance(content, list):
            for part in content:
                turn.reasoning(_flat(part.get("thinking")))
                turn.text(part.get("text"))
        elif content:
            self._content.write(content)
        if refusal := delta.get("refusal"):
            self._refused = True
            turn.text(refusal)
        legacy = delta.get("function_call")  # llama-cpp-python sends each fragment both ways.
        for entry in delta.get("tool_calls") or ([{"function": legacy}] if legacy else ()):
            self._calls.read(entry)

    def _keep_detail(self, detail: Json) -> str:
        """Merge a piece of OpenRouter's reasoning_details into its block, and return its text."""
        self.turn.charge(len(json.dumps(detail)))
        block = self._details[-1][0] if self._details else None
        same = block is not None and all(block.get(k) == detail.get(k) for k in ("type", "index"))
        if not same or "data" in detail or (block or {}).get("signature"):
            self._details.append(({}, {}))
        block, texts = self._details[-1]
        for name, value in detail.items():
            if name in ("text", "summary") and isinstance(value, str):
                texts.setdefault(name, []).append(value)
            elif value or name not in block:
                block[name] = value
        return string(detail.get("text") or detail.get("summary"))

    def _finish(self, choice: Json) -> None:
        self._count(choice.get("usage"))
        if choice.get("error"):
            raise Failure({"error": choice["error"]})
        reason = string(choice.get("finish_reason")).lower()
        native = string(choice.get("native_finish_reason")).lower()
        if failed := _FAILURES & {reason, native}:
            raise Failure.aborted(min(failed))
        if reason not in ("", "null"):
            ours = "length" if _REASONS.get(native) == "length" else _REASONS.get(reason, "other")
            self.turn.mark("content_filter" if self._refused and ours == "stop" else ours)

    def _count(self, usage: Json | None) -> None:
        if usage:
            read = usage.get("prompt_tokens_details") or {}
            wrote = usage.get("completion_tokens_details") or {}
            self.turn.count(
                usage.get("prompt_tokens"),
                usage.get("completion_tokens"),
                total=usage.get("total_tokens"),
                cached=read.get("cached_tokens")
                or usage.get("prompt_cache_hit_tokens")
                or usage.get("cached_tokens")
                or usage.get("cache_read_input_tokens"),
                written=read.get("cache_write_tokens") or usage.get("cache_creation_input_tokens"),
                reasoning=wrote.get("reasoning_tokens") or usage.get("reasoning_tokens"),
            )


def _flat(thinking: Any) -> str:
    if isinstance(thinking, list):
        return "".join(part.get("text") or "" for part in thinking)
    return string(thinking)
