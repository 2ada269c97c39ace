"""What is recorded of each request: a line in the log, a count, and if it failed, why."""

from __future__ import annotations

import collections
import json
import logging
import os
import re
import threading
import time
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from ..doors.route import HTTPError, http_error
from ..errors import (
    ConnectError,
    DeadlineError,
    ProtocolError,
    ReasonixError,
    StreamInterruptedError,
)
from ..results import EXACT, Usage, cost_is_unknown, known_cost
from .limits import Limits
from .metrics import Metrics
from .stores import FailedRequest, StoreDown, TokenStore

log = logging.getLogger("reasonix.broker")

REQUEST_ID = "Reasonix-Request-Id"

#: Clients of other protocols are told "upstream_error" for all of these.
_CODES = {
    StreamInterruptedError: "stream_interrupted",
    ConnectError: "upstream_unreachable",
    DeadlineError: "upstream_timeout",
    ProtocolError: "upstream_malformed",
}
#: Some servers put a sentence where the code belongs, and that may quote the prompt.
_IS_CODE = re.compile(r"[\w.-]{1,64}", re.ASCII).fullmatch


def new_request_id() -> str:
    return f"req_{os.urandom(10).hex()}"


def write_line(level: int, address: str, facts: Mapping[str, object]) -> None:
    """Log a request. Its record has the attribute `facts`, for formatters that want fields."""
    if log.isEnabledFor(level):
        words = [
            f"{name}={value if type(value) is int else _word(value)}"
            for name, value in facts.items()
        ]
        # As log.log does, without its search for the calling line.
        record = log.makeRecord(log.name, level, __file__, 0, " ".join([address, *words]), (), None)
        record.facts = {"address": address, **facts}
        log.handle(record)


def _word(value: object) -> object:
    if isinstance(value, str):
        is_plain = value.isprintable() and " " not in value and '"' not in value
        return value if is_plain else json.dumps(value)
    if isinstance(value, Decimal):
        return f"{value:f}"
    return "-" if value is None else value


class LogEntry:
    """The facts of one request. None of them is a client's text but `user`, which is not logged."""

    def __init__(self, address: str, metrics: Metrics, failures: PendingFailures) -> None:
        self.request_id = new_request_id()
        self.facts: dict[str, Any] = {}
        self.user: str | None = None
        #: Whether a failure goes to the store.
        self.is_kept = True
        self._address = address
        self._metrics = metrics
        self._failures = failures
        self._started = time.monotonic()
        #: The status that a failure stands for. Once a stream has begun, the client's is 200.
        self._failed_with: int | None = None

    def note_end(self, outcome: object, usage: Usage, member: str | None, *, left: bool) -> None:
        """Note how the call to the provider ended."""
        end = type(outcome).__name__ if isinstance(outcome, ReasonixError) else "whole"
        self.facts |= {
            "end": "client-left" if left else end,
            "in": usage.input_tokens,
            "out": usage.output_tokens,
            "cost": None if cost_is_unknown(usage) else known_cost(usage).normalize(EXACT),
            "member": member,
        }
        if isinstance(outcome, ReasonixError) and not left:
            told = http_error(outcome)
            told.reason = _CODES.get(type(outcome), told.code)
            self.note_refusal(told)

    def note_refusal(self, error: HTTPError) -> None:
        """Note why the request failed. The first reason counts, since later ones follow from it."""
        if self._failed_with is None:
            self._failed_with = error.status
            self.facts["code"] = error.reason if _IS_CODE(error.reason) else "upstream_error"

    def fork(self, route: str) -> LogEntry:
        """Return a copy, to log the same request a second time under `route`."""
        other = LogEntry(self._address, self._metrics, self._failures)
        other.request_id = self.request_id
        other.facts = {name: self.facts[name] for name in ("route", "token", "model")}
        other.facts["route"] = route
        return other

    def write(self, status: int | None) -> None:
        facts = self.facts
        end = facts.get("end", "whole" if status and status < 400 else "refused")
        self._metrics.ended(facts.get("route", ""), facts.get("model", ""), end, str(status or ""))
        if self._failed_with is not None and self.is_kept:
            self._keep(self._failed_with)
        seconds = round(time.monotonic() - self._started, 3)
        line = {"request_id": self.request_id, **facts, "status": status, "seconds": seconds}
        write_line(logging.INFO, self._address, line)

    def _keep(self, status: int) -> None:
        facts = self.facts
        if "token" in facts:
            about = (facts["token"], facts.get("model"), status, facts["code"], facts.get("member"))
            self._failures.add(FailedRequest(time.time(), self.request_id, *about, self.user))
        elif status == 401:
            self._failures.count_stranger()


class PendingFailures:
    """Failures on their way to the store. A flood makes few writes, and no answer waits."""

    def __init__(self, store: TokenStore | None, limits: Limits) -> None:
        self._store = store
        self._most = limits.failures
        self._flushing = threading.Lock()  # So that a reader who flushes sees all before it.
        self._lock = threading.Lock()  # Guards the two below.
        self._by_group: dict[str, collections.deque[FailedRequest]] = {}
        self._strangers = 0

    def add(self, failure: FailedRequest) -> None:
        with self._lock:
            kept = self._by_group.setdefault(failure.group, collections.deque(maxlen=self._most))
            kept.append(failure)

    def count_stranger(self) -> None:
        with self._lock:
            self._strangers += 1

    def flush(self) -> None:
        with self._flushing:
            with self._lock:
                taken, self._by_group = self._by_group, {}
                strangers, self._strangers = self._strangers, 0
            try:
                if self._store and (taken or strangers):
                    failures = [failure for kept in taken.values() for failure in kept]
                    self._store.add_failures(failures, strangers)
            except StoreDown:
                with self._lock:
                    for group, newer in self._by_group.items():
                        taken.setdefault(group, collections.deque(maxlen=self._most)).extend(newer)
                    self._by_group = taken
                    self._strangers += strangers
                raise
