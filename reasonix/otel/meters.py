"""The GenAI metrics of a model call, under the names that OpenTelemetry's own packages emit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opentelemetry import metrics

_SECONDS = [0.01 * 2**n for n in range(14)]
_TOKENS = [4**n for n in range(14)]
_LABELS = (
    "gen_ai.operation.name",
    "gen_ai.provider.name",
    "gen_ai.request.model",
    "gen_ai.response.model",
    "error.type",
)


class Meters:
    def __init__(self, meter: metrics.Meter) -> None:
        def histogram(name: str, unit: str, what: str, bounds: list[Any]) -> metrics.Histogram:
            return meter.create_histogram(
                f"gen_ai.client.{name}", unit, what, explicit_bucket_boundaries_advisory=bounds
            )

        self._duration = histogram("operation.duration", "s", "A call, with its retries", _SECONDS)
        self._first_chunk = histogram(
            "operation.time_to_first_chunk", "s", "The wait for a call's first chunk", _SECONDS
        )
        self._tokens = histogram("token.usage", "{token}", "A call's tokens", _TOKENS)

    def record(self, facts: Mapping[str, Any], seconds: float) -> None:
        """`facts` are the attributes of the call's span."""
        labels = {name: facts[name] for name in _LABELS if name in facts}
        self._duration.record(seconds, labels)
        if "gen_ai.response.time_to_first_chunk" in facts:
            self._first_chunk.record(facts["gen_ai.response.time_to_first_chunk"], labels)
        for side in ("input", "output"):
            if count := facts.get(f"gen_ai.usage.{side}_tokens"):
                self._tokens.record(count, {**labels, "gen_ai.token.type": side})
