"""Hedging: a pool asks a second member when the first is slow to answer."""

from __future__ import annotations

import contextlib
import functools
import time

from .. import estimate, observe
from ..errors import (
    ConnectError,
    CostLimitError,
    ReasonixError,
)
from ..request import Request
from ..threads import Inbox, start_daemon
from .failover import Attempt
from .pool_call import PoolCall, Started, start_stream


class Race:
    """Starts a second attempt when the first has been silent for `delay` seconds.

    At most two attempts run at a time. Each waits for its first chunk on a thread of its own, and
    reports to the caller's thread, which makes every decision. That thread need not watch the
    cancel event: the attempts do, and report it. The caller then reads the winner's stream itself.
    """

    def __init__(self, call: PoolCall, request: Request, delay: float) -> None:
        self._call = call
        self._request = request
        self._delay = delay
        self._running: list[_Racer] = []
        self._reports: Inbox[_Racer] = Inbox()
        self._may_hedge = True

    def winner(self) -> tuple[Attempt, Started]:
        """Return the first attempt that yields a chunk, and stop the other."""
        try:
            while self._running or self._launch(self._call.next()):
                racer = self._next_report()
                self._running.remove(racer)
                if racer.error is None:
                    for loser in self._running:
                        self._charge_loser(loser.attempt)
                    return racer.attempt, racer.started.pop()
                if not isinstance(racer.error, ReasonixError):
                    racer.attempt.end()
                    raise racer.error
                self._call.failed(racer.attempt, racer.error)
                self._may_hedge = True
            raise self._call.error()
        finally:
            for racer in self._running:
                racer.dismiss()

    def _charge_loser(self, attempt: Attempt) -> None:
        """Charge for its input now, since its thread may outlast the winner's whole answer."""
        provider = attempt.provider
        usage = estimate.usage(self._request, provider._known_price())
        self._call.ledgers[attempt].close(provider.name, None if attempt.backing_off else usage)

    def _next_report(self) -> _Racer:
        if self._may_hedge and len(self._running) == 1:
            due = self._running[0].began + self._delay - time.monotonic()
            if not self._reports.wait(due):
                self._hedge()
        return self._reports.take()

    def _hedge(self) -> None:
        self._may_hedge = False
        with contextlib.suppress(CostLimitError):  # The first may still answer.
            attempt = self._call.next(hedge=True)
            if attempt is not None:
                observe.event("hedge", provider=attempt.provider.name)
                self._launch(attempt)

    def _launch(self, attempt: Attempt | None) -> bool:
        if attempt is None:
            return False
        racer = _Racer(attempt)
        self._running.append(racer)
        work = functools.partial(racer.run, self._request, self._reports)
        try:
            start_daemon(work, "reasonix-hedge", f"call {attempt.provider.name}")
        except ConnectError as error:
            racer.error = error
            self._reports.put(racer)
        return True


class _Racer:
    """One attempt of a race, and what its thread has got: a started stream, or an error."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.began = time.monotonic()
        self.error: BaseException | None = None
        self.started: list[Started] = []  # Whoever pops the stream owns it.
        self._dismissed = False

    def run(self, request: Request, reports: Inbox[_Racer]) -> None:
        try:
            self.started.append(start_stream(self.attempt, request, None))
        except BaseException as error:  # noqa: BLE001  (It is raised on the caller's thread.)
            self.error = error
        if self._dismissed:
            self._close()
        else:
            reports.put(self)

    def dismiss(self) -> None:
        """Stop the attempt, and close its stream whenever that comes."""
        self._dismissed = True
        self.attempt.context.set()
        self.attempt.end()
        self._close()

    def _close(self) -> None:
        try:
            started = self.started.pop()
        except IndexError:
            return
        started.rest.close()
