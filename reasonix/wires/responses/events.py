"""The events of a Responses stream."""

from __future__ import annotations

from typing import Any

import attrs

from ..decoder import Failure
from ..turn import PendingCall, Turn, string
from ..wire import Events, Json, present

_INCOMPLETE = {
    "max_output_tokens": "length",
    "max_tokens": "length",
    "content_filter": "content_filter",
}
_THOUGHTS = (
    "response.reasoning_summary_text.delta",
    "response.reasoning_text.delta",
    "response.reasoning.delta",
)
_ENDS = ("response.completed", "response.incomplete", "response.failed", "response.done")


@attrs.define
class _Item:
    """An output item. What was `streamed` must not be read again from its final form."""

    call: PendingCall | None = None
    kept: Json | None = None
    #: The arguments that a call had when it was added.
    opening: Any = None
    streamed: bool = False


class ResponsesEvents(Events):
    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        # Some servers send no output_index, and others change an item's id with every event.
        self._by_key: dict[Any, _Item] = {}
        self._items: dict[str, list[_Item]] = {}
        self._refused = False

    def flush(self) -> None:
        for item in self._items.get("function_call", ()):
            if item.call is not None and not len(item.call.arguments):
                self.turn.arguments(item.call, item.opening)

    def read(self, event: Json) -> None:
        turn, kind = self.turn, event.get("type")
        if kind == "response.output_text.delta":
            self._streams("message", event)
            turn.text(event["delta"])
        elif kind in _THOUGHTS:
            self._streams("reasoning", event)
            turn.reasoning(event["delta"])
        elif kind == "response.refusal.delta":
            self._streams("message", event)
            self._refused = True
            turn.text(event["delta"])
        elif kind == "response.function_call_arguments.delta":
            self._add_arguments(self._find("function_call", event), event["delta"], final=False)
        elif kind == "response.function_call_arguments.done":
            self._add_arguments(self._find("function_call", event), event["arguments"], final=True)
        elif kind == "response.output_item.added":
            if ("function_call", event["item"].get("call_id")) not in self._by_key:
                self._begin(event["item"], event.get("output_index"))
        elif kind == "response.output_item.done":
            data = event["item"]
            item = self._find(data.get("type", ""), event)
            self._complete(item or self._begin(data, event.get("output_index")), data)
        elif kind in _ENDS:
            self._end(event.get("response") or {}, kind.partition(".")[2])
        elif kind in ("error", "response.error"):
            raise Failure(event)
        elif kind == "response.created":
            turn.model = string((event.get("response") or {}).get("model")) or None
        elif event.get("object") == "response" and event.get("status") not in (
            "queued",
            "in_progress",
        ):
            self._end(event, "completed")

    def _find(self, kind: str, event: Json) -> _Item | None:
        data = event.get("item") or {}
        keys = (
            data.get("call_id"),
            event.get("output_index"),
            event.get("item_id"),
            data.get("id"),
        )
        for key in keys:
            if (kind, key) in self._by_key:
                return self._by_key[kind, key]
        identified = data.get("call_id") or event.get("output_index") is not None
        return None if identified or kind not in self._items else self._items[kind][-1]

    def _streams(self, kind: str, event: Json) -> None:
        item = self._by_key.get((kind, event.get("output_index"))) or self._find(kind, event)
        (item or self._begin({"type": kind}, event.get("output_index"))).streamed = True

    def _begin(self, data: Json, index: Any) -> _Item:
        turn, kind, item = self.turn, data.get("type", ""), _Item()
        if kind == "function_call":
            item.call = turn.begin_call(data.get("call_id") or data.get("id"), data.get("name"))
            item.opening = data.get("arguments")
            if item.call.name:
                turn.announce(item.call)
        elif kind == "message":
            turn.begin_text(**present(phase=data.get("phase")))
        elif kind == "reasoning":
            item.kept = {"type": "reasoning", "summary": []}
            turn.keep(item.kept)
        else:  # A server-side tool.
            return item
        self._items.setdefault(kind, []).append(item)
        for key in (index, data.get("id"), data.get("call_id")):
            if key is not None:
                turn.charge(len(str(key)))
                self._by_key[kind, key] = item
        return item

    def _add_arguments(self, item: _Item | None, text: Any, *, final: bool) -> None:
        if item is not None and item.call is not None:
            (self.turn.restate if final else self.turn.arguments)(item.call, text)

    def _complete(self, item: _Item, data: Json) -> None:
        turn, kind = self.turn, data.get("type", "")
        if item.call is not None:
            turn.identify(item.call, "", item.call.name or string(data.get("name")))
            item.call.unfinished = data.get("status") == "incomplete"
            self._add_arguments(item, data.get("arguments"), final=True)
        elif item.kept is not None:
            # Without its id: with one, the vendor demands the ids of the items that followed too.
            fields = ("summary", "content", "encrypted_content")
            item.kept.update(present(**{name: data.get(name) for name in fields}))
            turn.charge(len(str(item.kept)))
        if kind in ("message", "reasoning") and not item.streamed:
            for part in [*(data.get("summary") or ()), *(data.get("content") or ())]:
                item.streamed = True
                self._refused = self._refused or bool(part.get("refusal"))
                write = turn.text if kind == "message" else turn.reasoning
                write(part.get("text") or part.get("refusal") or "")

    def _end(self, response: Json, status: str) -> None:
        turn = self.turn
        turn.model = string(response.get("model")) or turn.model
        if usage := response.get("usage"):
            read = usage.get("input_tokens_details") or {}
            turn.count(
                usage.get("input_tokens"),
                usage.get("output_tokens"),
                total=usage.get("total_tokens"),
                cached=read.get("cached_tokens"),
                written=read.get("cache_write_tokens"),
                reasoning=(usage.get("output_tokens_details") or {}).get("reasoning_tokens"),
            )
        statuses = {status, string(response.get("status"))}
        if response.get("error"):
            raise Failure({"error": response["error"]})
        if statuses & {"failed", "cancelled"}:
            raise Failure.aborted("failed")
        self._read_output(response.get("output") or [])
        if "incomplete" in statuses:
            reason = (response.get("incomplete_details") or {}).get("reason")
            turn.mark(_INCOMPLETE.get(string(reason), "other"))
        else:
            turn.mark("content_filter" if self._refused else "stop")
        turn.end()

    def _read_output(self, output: list[Json]) -> None:
        """Take from the final output what the stream left out. Its positions and ids may differ."""
        streamed = {kind: iter(list(items)) for kind, items in self._items.items()}
        calls = sum(data.get("type") == "function_call" for data in output)
        missed = calls > len(self._items.get("function_call", ()))
        for data in output:
            kind = data.get("type", "")
            item = next(streamed.get(kind, iter(())), None)
            if kind == "function_call":
                item = self._by_key.get((kind, data.get("call_id")))
            # An item that matches none of its kind in the stream may restate one: leave it.
            if item is not None or kind not in streamed or (kind == "function_call" and missed):
                self._complete(item or self._begin(data, None), data)
