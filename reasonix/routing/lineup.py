"""One request's way through a pool: who is asked next, who may retry, and what it all cost."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..errors import AuthError, CancelledError, ConfigError, ReasonixError
from ..messages import is_prefill
from ..providers import estimate
from ..providers.http import HTTPProvider
from ..providers.provider import Provider
from ..request import Request
from ..results import Usage
from ..transport.cancel import LinkedEvent
from ..transport.retry import cancelled
from ..transport.terms import terms_of, with_terms
from .fallback import announce
from .health import Visit, is_unavailable
from .ledger import Ledger
from .members import Member, Members

T = TypeVar("T")


def is_members_fault(error: ReasonixError) -> bool:
    return is_unavailable(error) or isinstance(error, AuthError)


class Attempt:
    """One member's try. It is also the `Pace` of that member's own retries."""

    def __init__(self, lineup: Lineup, member: Member, visit: Visit, resting: bool) -> None:
        self.member = member
        self.visit = visit
        self.resting = resting
        self.error: ReasonixError | None = None
        #: It has spoken, so nobody can take its place. It may still have to rejoin its stream.
        self.serving = False
        self.ledger = _AttemptLedger(lineup.ledger)
        self.cancel = with_terms(lineup.cancel, pace=self, account=self.ledger)
        self._lineup = lineup
        self._pace = terms_of(lineup.cancel).pace
        self._in_flight = True

    def detach(self) -> None:
        """Prepare to run on another thread, and to be stopped alone by setting `cancel`."""
        self.cancel = with_terms(LinkedEvent(self.cancel), relay=None)

    def charge_as_loser(self, request: Request) -> None:
        """Charge for its input now: its thread may outlast the winner's whole answer."""
        usage = estimate.usage(request, self.member.price) if self._in_flight else None
        self.ledger.close(self.member.provider.name, usage)

    def failed(self, error: ReasonixError, seconds: float | None) -> bool:
        self._in_flight = False
        if seconds is None or not (self.serving or self._lineup.may_retry(self)):
            return False
        return self._pace is None or self._pace.failed(error, seconds)

    def wait(self, cancel: threading.Event) -> None:
        if self._pace is not None:
            self._pace.wait(cancel)
        self._in_flight = True


class _AttemptLedger(Ledger):
    def __init__(self, parent: Ledger) -> None:
        super().__init__(parent=parent)
        self._closing = threading.Lock()  # Guards _closed.
        self._closed = False

    @property
    def charged(self) -> Usage | None:
        return self.usage if self.usage_by_model else None

    def charge(self, name: str, usage: Usage) -> None:
        with self._closing:
            if not self._closed:
                super().charge(name, usage)

    def close(self, name: str, guess: Usage | None) -> None:
        """Take no more charges. If none has come, `guess` stands for it."""
        with self._closing:
            self._closed = True
        if guess is not None and self.charged is None:
            super().charge(name, guess)


class Lineup:
    """Members that are well come first. Those at rest are asked only when no other is left."""

    def __init__(
        self,
        members: Members,
        candidates: Sequence[Member],
        request: Request | None,
        cancel: threading.Event,
    ) -> None:
        self.cancel = cancel
        self.ledger = Ledger.under(cancel)
        self._members = members
        self._untried = list(candidates)
        self._request = request
        self._attempts: list[Attempt] = []
        self._retrier: Attempt | None = None
        self._fatal: Attempt | None = None
        self._admitted = contextlib.ExitStack()

    def __enter__(self) -> Lineup:
        return self

    def __exit__(self, *exception: object) -> None:
        self._admitted.close()

    def in_turn(self, work: Callable[[Attempt], T]) -> tuple[Attempt, T]:
        """Return the first attempt for which `work` returns, and what it returned."""
        while (attempt := self.next()) is not None:
            try:
                return attempt, work(attempt)
            except ReasonixError as error:
                self.failed(attempt, error)
            except BaseException:
                attempt.visit.end()
                raise
        raise self.error()

    def next(self, *, hedge: bool = False) -> Attempt | None:
        """Begin the next attempt, if there is one to make. It raises only `CostLimitError`."""
        if self._fatal is not None or (self._attempts and self.cancel.is_set()):
            return None
        picked = self._members.pick(self._untried, self._request, anyway=not hedge)
        if picked is None:
            return None
        attempt = Attempt(self, *picked)
        # Our caller has admitted one request. That covers any number that were refused.
        if self._request is not None and (hedge or self.ledger.usage_by_model):
            try:
                admission = self.ledger.admit(attempt.member.provider, self._request)
                self._admitted.enter_context(admission)
            except ReasonixError as error:
                attempt.visit.end()
                error.usage = self.ledger.usage
                raise
        self._untried = [member for member in self._untried if member is not attempt.member]
        if self._attempts and (before := self._attempts[-1]).error is not None:
            announce(before.member.provider, before.error, attempt.member.provider)
        self._attempts.append(attempt)
        return attempt

    def failed(self, attempt: Attempt, error: ReasonixError) -> None:
        attempt.error = error
        if is_members_fault(error):
            attempt.visit.failed(error)
        elif not self._is_inability(error):
            self._fatal = self._fatal or attempt
        attempt.visit.end()

    def may_retry(self, attempt: Attempt) -> bool:
        """Only the last does. While one was well, those at rest do not count."""
        if self._retrier not in (None, attempt):
            return False
        rivals = [m for m in self._untried if attempt.resting or not m.health.resting]
        last = attempt is self._attempts[-1] and not any(self._is_able(m.provider) for m in rivals)
        # If another's rest has ended meanwhile, the right to retry passes on with the request.
        self._retrier = attempt if last else None
        return last

    def error(self) -> ReasonixError:
        """Return the error of a request that nobody answered."""
        attempt = self._fatal or self._retrier or self._last_able() or self._attempts[0]
        error = attempt.error
        assert error is not None
        usage = error.usage
        if self.cancel.is_set() and not isinstance(error, CancelledError):
            error = cancelled(attempt.member.provider.name)
        error.usage = self.total(attempt, usage)
        return error

    def total(self, attempt: Attempt, usage: Usage | None) -> Usage | None:
        """Return the `usage` of `attempt`, plus whatever the others have cost."""
        others = [each.ledger.charged for each in self._attempts if each is not attempt]
        costs = [cost for cost in others if cost is not None]
        return sum(costs, usage or attempt.ledger.usage) if costs else usage

    def _last_able(self) -> Attempt | None:
        able = [each for each in self._attempts if not isinstance(each.error, ConfigError)]
        return able[-1] if able else None

    def _is_inability(self, error: ReasonixError) -> bool:
        """What one member cannot do, another may. But a prefill is not worth a lesser member."""
        prefilled = self._request is not None and is_prefill(self._request.messages[-1])
        return isinstance(error, ConfigError) and not prefilled

    def _is_able(self, provider: Provider) -> bool:
        if self._request is not None and isinstance(provider, HTTPProvider):
            try:
                provider.prepare(self._request)
            except ConfigError as error:
                return not self._is_inability(error)
        return True
