"""The usage of a Messages stream."""

from __future__ import annotations

from ..openai_fields import reported_cost
from ..turn import Turn
from ..values import number, optional
from ..wire import Json


class Meter:
    """Each event restates totals, and leaves out or nulls those that did not change."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._totals = _counts({})

    def read(self, usage: Json) -> None:
        totals, counts = self._totals, _counts(usage)
        totals.update({name: count for name, count in counts.items() if count})
        if usage.get("input_tokens") == 0 and (counts["cached"] or counts["written"]):
            totals["fresh"] = 0
        # The totals leave out compaction, advisors and a model that declined.
        if iterations := [_counts(each) for each in usage.get("iterations") or ()]:
            for name, count in counts.items():
                totals[name] = max(count, sum(each[name] for each in iterations))
        self._turn.count(
            totals["fresh"] + totals["cached"] + totals["written"],
            totals["output"],
            total=0,
            cached=totals["cached"],
            written=totals["written"],
            reasoning=totals["thinking"],
            cost=reported_cost(usage),
        )
        self._turn.bill(
            long_cache_write_tokens=totals["long"],
            searches=number((usage.get("server_tool_use") or {}).get("web_search_requests")),
            tier="fast" if usage.get("speed") == "fast" else optional(usage.get("service_tier")),
        )


def _counts(usage: Json) -> dict[str, int]:
    found = {
        "fresh": usage.get("input_tokens"),
        "output": usage.get("output_tokens"),
        "cached": usage.get("cache_read_input_tokens"),
        "written": usage.get("cache_creation_input_tokens"),
        "long": (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens"),
        "thinking": (usage.get("output_tokens_details") or {}).get("thinking_tokens"),
    }
    return {name: number(count) for name, count in found.items()}
