"""Which of an agent's providers gets a turn next.

Alone, a run tries them in order, each with all its retries. In a batch it also passes over one that
other rows found down, and comes back to that only if the rest fail too.
"""

from __future__ import annotations

import threading
from collections.abc import Generator, Sequence

from .. import observe
from ..errors import ReasonixError
from ..providers.provider import Provider
from ..transport.retry import cancelled
from ..transport.terms import with_terms
from .health import Visit, is_unavailable, refusal_in
from .pacing import Lane, Pacer

#: A row sits out a Retry-After of up to so many seconds, though a fallback is well.
PATIENCE = 2.0


class Choice:
    """One provider, for as long as a turn stays with it."""

    def __init__(self, provider: Provider, cancel: threading.Event, last: bool) -> None:
        self.provider = provider
        self.cancel = cancel
        self.failure: ReasonixError | None = None
        self._last = last

    def take_turn(self) -> None:
        """Return when the next attempt may start."""
        if self.cancel.is_set():
            raise cancelled(self.provider.name)

    def failed(self, error: ReasonixError, seconds: float | None) -> bool:
        """Note a failed attempt, to be repeated in `seconds` unless None. False forbids that."""
        return True

    def completed(self) -> None:
        """Note that the turn is whole."""

    def give_up(self, error: ReasonixError) -> bool:
        """Note the error that it ended with, and tell whether another provider follows."""
        self.failure = error
        return is_unavailable(error) and not self._last


class Fallback:
    def __init__(self, providers: Sequence[Provider], cancel: threading.Event) -> None:
        self._providers = list(providers)
        self._cancel = cancel
        self._pacer = Pacer.of(cancel)
        self._final: Choice | None = None  # The newest of the provider that is last in order.

    @property
    def current(self) -> Provider:
        return self._providers[0]

    def choices(self) -> Generator[Choice, None, None]:
        """Yield the providers for one turn. The caller gives each up before it takes the next."""
        before, last, self._final = None, self._providers[-1], None
        choices = self._in_order() if self._pacer is None else self._by_health(self._pacer)
        try:
            for choice in choices:
                if before is not None and before.failure is not None:
                    announce(before.provider, before.failure, choice.provider)
                # It keeps the run: its signatures and its prompt cache are in play now.
                while self._providers[0] is not choice.provider:
                    self._providers.append(self._providers.pop(0))
                if choice.provider is last:
                    self._final = choice
                yield choice
                before = choice
        finally:
            choices.close()

    def verdict(self, error: ReasonixError) -> ReasonixError:
        """Return what a turn ends with: if all are down, the error of the last in the list.

        A batch may have asked the first one last, and its spent quota is no reason to stop.
        """
        if is_unavailable(error) and self._final is not None:
            return self._final.failure or error
        return error

    def _in_order(self) -> Generator[Choice, None, None]:
        for number, provider in enumerate(list(self._providers), 1):
            yield Choice(provider, self._cancel, last=number == len(self._providers))

    def _by_health(self, pacer: Pacer) -> Generator[Choice, None, None]:
        untried = [pacer.lane(provider) for provider in self._providers]
        put_off: list[Lane] = []
        while untried:
            lane, visit = _best(untried)
            untried.remove(lane)
            # A turn leaves a provider early only once, so that it ends.
            choice = _PacedChoice(pacer, lane, visit, self._cancel, untried, lane not in put_off)
            try:
                if choice.begin():
                    yield choice
            finally:
                visit.end()
            if choice.left_early:
                put_off.append(lane)
                untried.append(lane)


class _PacedChoice(Choice):
    """A choice in a batch. It is also the `Pace` of the provider's own retries."""

    def __init__(
        self,
        pacer: Pacer,
        lane: Lane,
        visit: Visit,
        cancel: threading.Event,
        others: Sequence[Lane],
        may_leave: bool,
    ) -> None:
        super().__init__(lane.provider, with_terms(cancel, pace=self, pacer=None), not others)
        self.left_early = False
        self._pacer = pacer
        self._lane = lane
        self._visit = visit
        self._others = others if may_leave else ()
        self._has_turn = False

    def begin(self) -> bool:
        """Wait for the first turn. False says that the provider went down meanwhile."""
        self._has_turn = self._queue(self.cancel)
        return not self.left_early

    def take_turn(self) -> None:
        if not self._has_turn:
            self.wait(self.cancel)
        self._has_turn = False
        super().take_turn()

    def wait(self, cancel: threading.Event) -> None:
        if self.failure is None:
            self._lane.wait(cancel, lambda: False)
        elif not self._queue(cancel) and self.left_early:
            raise self.failure

    def failed(self, error: ReasonixError, seconds: float | None) -> bool:
        if seconds is None:
            return False
        if is_unavailable(error):
            self.failure, refusal = error, refusal_in(error)
            long = refusal is not None and (refusal.retry_after or 0) > PATIENCE
            if (long or not self._lane.health.well) and self._can_leave():
                self.left_early = True
                return False
        self._lane.hold_for(error, seconds)
        self._pacer.tell(self.provider, error, seconds)
        return True

    def completed(self) -> None:
        self._visit.completed()

    def give_up(self, error: ReasonixError) -> bool:
        if is_unavailable(error):
            self._visit.failed(error)  # Before the hold, so that nobody queues up behind that.
            self._lane.hold_for(error, None)
        goes_on = super().give_up(error)
        if goes_on:
            self._pacer.tell(self.provider, error, 0.0)
        return goes_on

    def _queue(self, cancel: threading.Event) -> bool:
        taken = self._lane.wait(cancel, self._is_in_vain)
        self.left_early = not taken and not cancel.is_set()
        return taken

    def _is_in_vain(self) -> bool:
        return self._lane.health.rest_left > 0 and self._can_leave()

    def _can_leave(self) -> bool:
        return any(not lane.health.resting for lane in self._others)


def announce(failed: Provider, error: ReasonixError, successor: Provider) -> None:
    observe.log.warning(
        "%s failed (%s); trying %s", failed.name, observe.summary(error), successor.name
    )
    observe.event("fallback", error=error, provider=failed.name, successor=successor.name)


def _best(lanes: Sequence[Lane]) -> tuple[Lane, Visit]:
    for lane in lanes:
        if visit := lane.health.visit():
            return lane, visit
    soonest = min(lanes, key=lambda lane: lane.health.rest_left)
    return soonest, Visit(soonest.health)
