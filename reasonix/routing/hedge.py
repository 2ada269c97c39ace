"""Asking a second member when the first is slow to speak.

Each attempt waits for its first chunk on a thread of its own, and reports to the caller's thread,
which makes every decision. That thread need not watch the cancel event: the attempts do, and report
it. The winner's stream is then read by the caller, like any other.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import time
from collections.abc import Generator
from typing import NamedTuple

from .. import observe
from ..chunks import Chunk
from ..errors import ConnectError, CostLimitError, ReasonixError
from ..request import Request
from ..transport.cancel import LONGEST_SLEEP
from ..transport.threads import start_daemon
from .lineup import Attempt, Lineup


class Begun(NamedTuple):
    first: Chunk
    rest: Generator[Chunk, None, None]


def begin(attempt: Attempt, request: Request) -> Begun:
    chunks = attempt.member.provider.stream(request, cancel=attempt.cancel)
    return Begun(next(chunks), chunks)


class _Racer:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.started = time.monotonic()
        self.error: BaseException | None = None
        self.begun: list[Begun] = []  # Whoever pops the stream owns it.
        self._dismissed = False

    def run(self, request: Request, reports: queue.SimpleQueue[_Racer]) -> None:
        try:
            self.begun.append(begin(self.attempt, request))
        except BaseException as error:  # noqa: BLE001  (It is raised on the caller's thread.)
            self.error = error
        if self._dismissed:
            self._close()
        else:
            reports.put(self)

    def dismiss(self) -> None:
        self._dismissed = True
        self.attempt.cancel.set()
        self.attempt.visit.end()
        self._close()

    def _close(self) -> None:
        try:
            begun = self.begun.pop()
        except IndexError:
            return
        begun.rest.close()


class Race:
    """At most two attempts run at a time."""

    def __init__(self, lineup: Lineup, request: Request, delay: float) -> None:
        self._lineup = lineup
        self._request = request
        self._delay = delay
        self._running: list[_Racer] = []
        self._reports: queue.SimpleQueue[_Racer] = queue.SimpleQueue()
        self._may_hedge = True

    def winner(self) -> tuple[Attempt, Begun]:
        try:
            while self._running or self._start(self._lineup.next()):
                racer = self._next_report()
                self._running.remove(racer)
                if racer.error is None:
                    for loser in self._running:
                        loser.attempt.charge_as_loser(self._request)
                    return racer.attempt, racer.begun.pop()
                if not isinstance(racer.error, ReasonixError):
                    racer.attempt.visit.end()
                    raise racer.error
                self._lineup.failed(racer.attempt, racer.error)
                self._may_hedge = True
            raise self._lineup.error()
        finally:
            for racer in self._running:
                racer.dismiss()

    def _next_report(self) -> _Racer:
        while True:
            seconds = LONGEST_SLEEP
            if self._may_hedge and len(self._running) == 1:
                due = self._running[0].started + self._delay - time.monotonic()
                if due <= 0 and self._reports.empty():
                    self._hedge()
                    continue
                seconds = max(0, min(seconds, due))
            with contextlib.suppress(queue.Empty):
                return self._reports.get(timeout=seconds)

    def _hedge(self) -> None:
        self._may_hedge = False
        with contextlib.suppress(CostLimitError):  # The first may still answer.
            attempt = self._lineup.next(hedge=True)
            if attempt is not None:
                observe.event("hedge", provider=attempt.member.provider.name)
                self._start(attempt)

    def _start(self, attempt: Attempt | None) -> bool:
        if attempt is None:
            return False
        attempt.detach()
        racer = _Racer(attempt)
        self._running.append(racer)
        work = functools.partial(racer.run, self._request, self._reports)
        try:
            start_daemon(work, "reasonix-hedge", f"call {attempt.member.provider.name}")
        except ConnectError as error:
            racer.error = error
            self._reports.put(racer)
        return True
