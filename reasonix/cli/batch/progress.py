"""Showing how a batch goes: a bar on a terminal, else a line now and then."""

from __future__ import annotations

import collections
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import tqdm

from ...batch.plan import Listener
from ...errors import CostLimitError, ReasonixError
from ...results import Outcome
from ...routing.ledger import Ledger
from ..terminal import dollars, harmless, note
from .report import status_of
from .streak import Streak

if TYPE_CHECKING:
    from ...wires.batches import Status

#: Seconds between two lines on a stderr that is no terminal, and between two looks of the bar.
LINE_EVERY, REDRAW_EVERY = 30.0, 1.0


class Progress(Listener):
    """With a `streak`, it stops the batch when that says so."""

    def __init__(self, total: int, ledger: Ledger, streak: Streak | None) -> None:
        self._total = total
        self._ledger = ledger
        self._streak = streak
        self._bar: tqdm.tqdm[Any] | None = None
        self._done = self._failed = self._retries = 0
        self._news: collections.deque[ReasonixError] = collections.deque()  # From the workers.
        self._trouble: ReasonixError | None = None
        self._states: dict[str, str] = {}
        self._next_line = self._next_redraw = 0.0

    def __enter__(self) -> Progress:
        if sys.stderr.isatty():
            self._bar = tqdm.tqdm(total=self._total, unit="row")
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.set_postfix(self._figures(), refresh=False)
            self._bar.close()

    def finished(self, outcome: Outcome[Any], failed_before: bool) -> None:
        if isinstance(outcome.error, CostLimitError):
            return
        self._done += 1
        self._failed += status_of(outcome) == "failed"
        if self._bar is not None:
            self._bar.update()
        if self._streak is not None and self._streak.add(outcome, failed_before):
            raise ReasonixError(
                f"stopped, since {self._streak.length} rows in a row failed. Finished rows are "
                "kept: the same command goes on from here, and --keep-going tries every row. "
                f"The last: {outcome.error}"
            )
        self.waiting()

    def retrying(self, provider: str, error: ReasonixError, seconds: float) -> None:
        self._news.append(error)

    def waiting(self) -> None:
        now = time.monotonic()
        while self._news:
            self._retries, self._trouble = self._retries + 1, self._news.popleft()
        if self._bar is not None and now >= self._next_redraw:
            self._next_redraw = now + REDRAW_EVERY
            self._bar.set_postfix(self._figures())
        if self._trouble is not None and now >= self._next_line:
            self._say(
                f"{self._done} of {self._total} rows; {self._failed} failed; "
                f"{self._retries} retries. The last: {self._trouble}"
            )
            self._trouble = None

    def polled(self, jobs: Mapping[str, Status]) -> None:
        self._done = min(self._total, sum(job.succeeded + job.failed for job in jobs.values()))
        self._failed = sum(job.failed for job in jobs.values())
        if self._bar is not None:
            self._bar.update(self._done - self._bar.n)
        self.waiting()
        is_due = self._bar is None and time.monotonic() >= self._next_line
        for id, job in jobs.items():
            if self._states.get(id) != job.state or (is_due and not job.ended):
                self._states[id] = job.state
                self._say(
                    f"job {id}: {job.state}; {job.succeeded} of {job.total} done, "
                    f"{job.failed} failed"
                )

    def complete(self, failed: int) -> None:
        """Count all rows as done: a vendor's counts leave out those that were resumed."""
        self._failed = failed
        if self._bar is not None:
            self._bar.update(self._total - self._bar.n)

    def _say(self, message: str) -> None:
        self._next_line = time.monotonic() + LINE_EVERY
        if self._bar is None:
            note(message)
        else:
            self._bar.write(f"reasonix: {harmless(message)}", file=sys.stderr)

    def _figures(self) -> dict[str, str]:
        usage = self._ledger.usage
        figures = {
            "failed": str(self._failed),
            "tokens": str(usage.input_tokens + usage.output_tokens),
            "cost": dollars(usage),
            "retries": str(self._retries or ""),
        }
        return {name: figure for name, figure in figures.items() if figure}
