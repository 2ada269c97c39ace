"""What the log and the metrics are told of a request."""

from __future__ import annotations

import logging
import time

from ..errors import ReasonixError
from ..results import Usage
from .metrics import Metrics

log = logging.getLogger("reasonix.broker")


class Entry:
    """Only our own words and the operator's go into `facts`, and never a client's."""

    def __init__(self, address: str, metrics: Metrics) -> None:
        self.facts: dict[str, object] = {}
        self._address = address
        self._metrics = metrics
        self._started = time.monotonic()

    def note_end(self, outcome: object, usage: Usage, *, left: bool) -> None:
        end = type(outcome).__name__ if isinstance(outcome, ReasonixError) else "whole"
        self.facts["end"] = "client-left" if left else end
        self.facts |= {"in": usage.input_tokens, "out": usage.output_tokens}

    def fork(self, route: str) -> Entry:
        """Return an entry for the same request, which stands for `route`."""
        other = Entry(self._address, self._metrics)
        other.facts = {**self.facts, "route": route}
        return other

    def write(self, status: int | None) -> None:
        facts = self.facts
        end = facts.get("end", "whole" if status == 200 else "refused")
        labels = (facts.get("route", ""), facts.get("model", ""), end, status or "")
        self._metrics.ended(*map(str, labels))
        if log.isEnabledFor(logging.INFO):
            facts |= {"status": status or "-", "seconds": f"{time.monotonic() - self._started:.3f}"}
            log.info("%s %s", self._address, " ".join(f"{k}={v}" for k, v in facts.items()))
