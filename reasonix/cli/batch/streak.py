"""Telling a vendor that is ill, or a setting that is wrong, from rows that are bad."""

from __future__ import annotations

from typing import Any

from ...errors import (
    APIError,
    ConfigError,
    ConnectError,
    ContextOverflowError,
    DeadlineError,
    ProtocolError,
    StreamInterruptedError,
    UnknownModelError,
)
from ...results import Outcome

#: Failures beyond one for each worker. So a short outage, which fails each once, stops nothing.
MARGIN = 8
#: What a failure weighs. A refusal that may be the row's own costs little time, and weighs less.
_CERTAIN, _DOUBTFUL = 3, 1
_NEVER_THE_ROWS = (404, 405, 429, 502, 503, 529)


class Streak:
    """Counts the rows that failed, since the last answer, for a cause that is not their own."""

    def __init__(self, workers: int, rows: int) -> None:
        self._limit = workers + MARGIN
        self._left = rows
        self._weight = 0
        self._has_worked = False
        self.length = 0

    def add(self, outcome: Outcome[Any], failed_before: bool) -> bool:
        """Tell whether to stop. Near the end, finishing is as quick and writes the output."""
        self._left -= 1
        if outcome.error is None:
            self._has_worked = True
            if not outcome.resumed:
                self._weight = self.length = 0
            return False
        weight = self._weigh(outcome.error, failed_before)
        self._weight += weight
        self.length += weight > 0
        is_long = self._weight >= self._limit * _CERTAIN
        return weight > 0 and is_long and self._left > self._limit

    def _weigh(self, error: Exception, failed_before: bool) -> int:
        status = (error.status or 500) if isinstance(error, APIError) else 0
        if status == 429 and "request too large" in str(error).lower():
            status = 400  # OpenAI's words for one row that is over the tokens of a whole minute.
        if isinstance(error, (ConnectError, UnknownModelError)) or status in _NEVER_THE_ROWS:
            return _CERTAIN
        if failed_before or isinstance(error, ContextOverflowError) or status == 413:
            return 0
        if isinstance(error, (StreamInterruptedError, DeadlineError, ProtocolError)):
            return _CERTAIN
        if status >= 500 or status == 408:
            return _CERTAIN
        # Some vendors answer 400 to a wrong model or setting. One answer proves those right.
        in_a_run = isinstance(error, ConfigError) and bool(error.messages)
        return _DOUBTFUL if (status or in_a_run) and not self._has_worked else 0
