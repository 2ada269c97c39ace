"""The account of a run, a batch, a scope or a broker's request: what it has cost, and its cap."""

from __future__ import annotations

import _thread
import collections
import contextlib
import contextvars
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Protocol

from . import estimate, observe
from .errors import ConfigError, CostLimitError
from .prices import Dollars, Price, dollars, priced
from .request import Request
from .results import EXACT, Usage, cost_is_unknown, known_cost


class Priced(Protocol):
    """What a ledger needs of a provider."""

    @property
    def name(self) -> str: ...

    def _known_price(self) -> Price | None: ...

    def _unknown_fee(self, request: Request) -> str | None: ...

    def _learn(self, cancel: threading.Event) -> None: ...


class Ledger:
    """Sums usage by model. Providers charge it for each attempt in a `CallContext` that holds it.

    What it is charged goes to its `parent` too, whose cap also holds: a row's parent is its batch.
    """

    def __init__(self, max_cost: Dollars | None = None, parent: Ledger | None = None) -> None:
        self._cap = None if max_cost is None else dollars(max_cost, "max_cost")
        self._parent = parent
        #: The scopes that its charges reach.
        self.scopes: tuple[ScopeLedger, ...] = () if parent is None else parent.scopes
        # A dropped stream charges from its finalizer, which must take no lock.
        self._new: collections.deque[tuple[str, Usage]] = collections.deque()
        self._released: collections.deque[Decimal] = collections.deque()
        self._lock = threading.Lock()  # Guards the four below.
        self._by_model: dict[str, Usage] = {}
        self._spent = Decimal(0)
        self._reserved = Decimal(0)
        self._unpriced: str | None = None  # Who has charged a cost that is unknown.

    def call_started(self) -> None:
        """Note that a provider begins a call, for which it will charge."""
        if self._parent is not None:
            self._parent.call_started()

    def charge(self, name: str, usage: Usage, *, attempt: bool = True) -> None:
        """Add what one attempt at the provider `name` cost. A finalizer may call this.

        What a tool reports or a journal remembers is no `attempt`. Scopes do not count it, since
        they saw the calls themselves.
        """
        self._new.append((name, usage))
        if self._lock.acquire(blocking=False):
            try:
                self._enter_new()
            finally:
                self._lock.release()
        if self._parent is not None:
            self._parent.charge(name, usage, attempt=attempt)

    @property
    def usage_by_model(self) -> dict[str, Usage]:
        with self._lock:
            self._enter_new()
            return dict(self._by_model)

    @property
    def usage(self) -> Usage:
        return sum(self.usage_by_model.values(), Usage())

    @property
    def capped(self) -> bool:
        return self._cap is not None or (self._parent is not None and self._parent.capped)

    @property
    def left(self) -> Decimal | None:
        """The dollars that the tightest cap still allows, or None if there is no cap."""
        amounts = [each.left for each in (self._parent, *self.scopes) if each is not None]
        if self._cap is not None:
            with self._lock:
                self._enter_new()
                spent = self._cap if self._unpriced else min(self._spent, self._cap)
            amounts.append(EXACT.subtract(self._cap, spent))
        return min((each for each in amounts if each is not None), default=None)

    def check_prices(self, providers: Iterable[Priced], cancel: threading.Event) -> None:
        """Raise if there is a cap, and it could not be held against one of `providers`."""
        if not self.capped:
            return
        for provider in providers:
            provider._learn(cancel)
            if provider._known_price() is None:
                raise ConfigError(
                    f"max_cost needs a price for every model, and {provider.name} (or a member of "
                    "its pool) has none. Pass connect(..., price=reasonix.Price(input, output)), "
                    "or give it a price in the config file."
                )

    def check_fees(self, provider: Priced, request: Request) -> None:
        """Raise if there is a cap, and `request` asks for something that has no price."""
        if self.capped and (fee := provider._unknown_fee(request)):
            raise ConfigError(
                f"max_cost cannot be held: the request asks for {fee}, which the price of "
                f"{provider.name} does not cover. For web searches, give "
                "Price(..., search=DOLLARS_PER_1000); else drop the option or the cap."
            )

    @contextlib.contextmanager
    def admit(self, provider: Priced, request: Request) -> Iterator[None]:
        """Count the request's input as spent while it is in flight, or refuse it.

        Under a cap it is a `CostLimitError` once the cap is spent or a cost was unknown, and a
        `ConfigError` if the request asks for something that has no price.
        """
        with contextlib.ExitStack() as stack:
            if self._parent is not None:
                stack.enter_context(self._parent.admit(provider, request))
            if self._cap is not None:
                self.check_fees(provider, request)
                tokens = estimate.input_tokens(request)
                reservation = Reservation([self], provider.name, provider._known_price(), tokens)
                stack.callback(reservation.release)
            yield

    def _reserve(self, share: Decimal, cap: Decimal) -> None:
        with self._lock:
            self._enter_new()
            spent = self._spent
            if spent < cap and self._unpriced is not None:
                raise CostLimitError(
                    f"max_cost is ${cap:f}, and cannot be held: the cost of a call to "
                    f"{self._unpriced} is unknown. ${spent.normalize():f} is known to be spent."
                )
            if EXACT.add(spent, self._reserved) < cap:
                self._reserved = EXACT.add(self._reserved, share)
                return
        flying = "" if spent >= cap else ", and the requests in flight will take the rest"
        raise CostLimitError(f"max_cost is ${cap:f}: ${spent.normalize():f} is spent{flying}.")

    def _enter_new(self) -> None:
        # Releases are counted first: each follows its charge, so none is seen without it.
        for _ in range(len(self._released)):
            self._reserved = EXACT.subtract(self._reserved, self._released.popleft())
        while self._new:
            name, usage = self._new.popleft()
            self._by_model[name] = self._by_model.get(name, Usage()) + usage
            self._spent = EXACT.add(self._spent, known_cost(usage))
            if cost_is_unknown(usage):
                self._unpriced = name


class InnerCalls(Ledger):
    """Records the calls that one provider makes to others, so that none is charged twice."""

    def __init__(self, parent: Ledger | None, reservation: Reservation | None = None) -> None:
        super().__init__(parent=parent)
        self._reservation = reservation
        self._started = False
        self._charges: list[tuple[str, Usage]] = []

    def call_started(self) -> None:
        self._started = True
        if self._reservation is not None:  # The inner call makes its own.
            self._reservation.release()
        super().call_started()

    def charge(self, name: str, usage: Usage, *, attempt: bool = True) -> None:
        self._started = True
        self._charges.append((name, usage))
        if self._parent is not None:
            self._parent.charge(name, usage, attempt=attempt)

    @property
    def total(self) -> Usage | None:
        return sum((usage for _, usage in self._charges), Usage()) if self._charges else None

    def account_for(self, usage: Usage | None, served_by: str | None = None) -> bool:
        """Return whether a reply or error with this `usage` came from the inner calls.

        It did if it names one of them, has no counts of its own, or has the counts of one call or
        of several in a row.
        """
        if usage is None:
            return self._started
        tokens, sums = (0, 0), {(0, 0)}
        for name, each in self._charges:
            tokens = tokens[0] + each.input_tokens, tokens[1] + each.output_tokens
            before = tokens[0] - usage.input_tokens, tokens[1] - usage.output_tokens
            if name == served_by or before in sums:
                return True
            sums.add(tokens)
        return False


class ScopeLedger(Ledger):
    """The account of one `scope`. It has no parent: each scope of a call is charged on its own."""

    def __init__(
        self,
        cancel: threading.Event | None,
        max_cost: Dollars | None,
        on_usage: Callable[[str, Usage], object] | None,
    ) -> None:
        super().__init__(max_cost)
        self.cancel = cancel
        #: Its block has ended on another thread, so the one that entered it could not be told.
        self.stranded = False
        self._on_usage = on_usage
        _live_scopes.add(self)

    def report(self, name: str, usage: Usage) -> None:
        """Call the user's `on_usage`, if the attempt has cost anything."""
        if self._on_usage is None or usage.cost == 0 or (usage.cost is None and usage == Usage()):
            return
        if _collecting.get():  # The collector may have interrupted the holder of any lock.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(contextvars.Context().run, (self.report, name, usage))
                return
        try:
            self._on_usage(name, usage)
        except Exception:  # noqa: BLE001
            observe.log.exception("on_usage failed for a call to %s", name)


_live_scopes: weakref.WeakSet[ScopeLedger] = weakref.WeakSet()
_collecting = contextvars.ContextVar("reasonix_collecting", default=False)


def _renew_locks() -> None:
    """A scope goes on in a forked child, where the thread that held its lock is gone."""
    for scope in _live_scopes:
        scope._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)


def charge_while_collecting(ledger: Ledger, name: str, usage: Usage) -> None:
    """Charge for a stream that the garbage collector closes. `on_usage` runs on another thread."""
    token = _collecting.set(True)
    try:
        ledger.charge(name, usage)
    finally:
        _collecting.reset(token)


def reaching(ledger: Ledger | None, scopes: Iterable[ScopeLedger]) -> Ledger | None:
    """Return a ledger whose charges reach `ledger`, and each of `scopes` once."""
    missing = tuple(each for each in scopes if ledger is None or each not in ledger.scopes)
    return _ToScopes(ledger, missing) if missing else ledger


class _ToScopes(Ledger):
    """Passes charges to its parent, and to some scopes that the parent does not reach."""

    def __init__(self, parent: Ledger | None, scopes: tuple[ScopeLedger, ...]) -> None:
        super().__init__(parent=parent)
        self._own = scopes
        self.scopes += scopes

    def charge(self, name: str, usage: Usage, *, attempt: bool = True) -> None:
        scopes = self._own if attempt else ()
        for scope in scopes:
            scope.charge(name, usage)
        if self._parent is not None:
            self._parent.charge(name, usage, attempt=attempt)
        for scope in scopes:
            scope.report(name, usage)

    @property
    def capped(self) -> bool:
        return super().capped or any(scope.capped for scope in self._own)

    @contextlib.contextmanager
    def admit(self, provider: Priced, request: Request) -> Iterator[None]:
        for scope in self._own:
            with scope.admit(provider, request):
                pass  # Only a look ahead: the call will make its own `Reservation`.
        with super().admit(provider, request):
            yield


class Reservation:
    """One call's input, which counts as spent under the caps of `ledgers` until `release`.

    Making it raises `CostLimitError` if a cap is spent, and `ConfigError` if there is a cap and
    no `price`. Charge the call before releasing it.
    """

    def __init__(
        self, ledgers: Iterable[Ledger], name: str, price: Price | None, input_tokens: int
    ) -> None:
        self._holders: list[Ledger] = []
        self._share = priced(Usage(input_tokens), price).cost or Decimal(0)
        try:
            for ledger in ledgers:
                if ledger._cap is not None:
                    if price is None:
                        raise ConfigError(f"max_cost needs a price, and {name} has none.")
                    ledger._reserve(self._share, ledger._cap)
                    self._holders.append(ledger)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Give it back. A finalizer may call this, and it may be called again."""
        with contextlib.suppress(IndexError):
            while True:
                self._holders.pop()._released.append(self._share)
