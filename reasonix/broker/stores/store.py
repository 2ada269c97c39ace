"""What the broker needs from a store."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

import attrs

from ...errors import ReasonixError
from ...prices import Price
from ...results import EXACT
from ..tokens import Token, read_token

#: Stores count money in whole millionths of a millionth of a dollar, so that sums are exact.
_PLACES = 12
#: Those counts have 64 bits. One charge stays well within them.
_MOST = 10**18


class StoreDown(ReasonixError):
    """The store did not answer, or refused a command."""


class Admission(NamedTuple):
    """A store's answer to a request: the `limit` that refuses it, and the seconds to `wait`.

    `limit` is "budget", "spend", "user_spend", "reserved", "user_reserved", "per_minute" or
    "streams"; or empty, to admit it.
    """

    limit: str = ""
    wait: float = 0.0


@attrs.frozen
class Lease:
    """What a request in flight holds: a slot, and a share of its token's budgets.

    Both lapse unless they are renewed. A request that only counts tokens holds neither.
    """

    id: str
    token: Token
    tokens: int = 0
    cost: Decimal = Decimal(0)
    price: Price | None = None
    generates: bool = True
    #: The end user, if the token has a budget for each.
    user: str = ""

    @property
    def takes_slot(self) -> bool:
        return self.generates and self.token.streams is not None

    @property
    def reserves(self) -> bool:
        return self.generates and (self.token.budget is not None or self.token.counts_dollars)


class Charge(NamedTuple):
    """Usage by one token, of one model, on one day in UTC."""

    day: str
    token: str
    model: str
    requests: int
    input_tokens: int
    output_tokens: int


class Cost(NamedTuple):
    """The known dollars of a `Charge`, and for how many of its requests they are the whole cost."""

    dollars: Decimal = Decimal(0)
    requests: int = 0


class Total(NamedTuple):
    """A sum of charges. `units` are the known money; `priced` counts requests of known cost."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    units: int = 0
    priced: int = 0


class FailedRequest(NamedTuple):
    """A request that failed. It has no message, since a vendor's can quote the prompt."""

    time: float
    request_id: str
    token: str
    model: str | None
    status: int
    code: str
    member: str | None = None
    user: str | None = None

    @property
    def group(self) -> str:
        """Each group keeps its latest failures, so a dead secret pushes out no other failure."""
        return f"{self.token} 401" if self.status == 401 else self.token


class NameState(NamedTuple):
    """What is stored under a name. Each field is empty if there is none."""

    #: The digest and the JSON of its token that is not revoked.
    digest: str
    stored: str
    #: The account of its last token that was revoked.
    account: str


#: What usage can be summed by, besides "user".
KEYS = ("day", "token", "model")


class TokenStore(abc.ABC):
    """Each method is atomic, across threads and processes, and may raise `StoreDown`."""

    def add(self, token: Token) -> bool:
        """Store a token, unless one that is not revoked has its name."""
        while not (state := self._state_of(token.name)).digest:
            heir = attrs.evolve(token, account=state.account or token.digest)
            if self._swap(token.name, state, heir, heir.account):
                return True
        return False

    def replace(self, name: str, change: Callable[[Token], Token | None]) -> bool:
        """Put what `change` makes of a token in its place. Return False if there is none.

        The old secret is revoked if the result is None, or has another digest.
        """
        while (state := self._state_of(name)).digest:
            old = read_token(state.stored, state.digest)
            if self._swap(name, state, change(old), old.account):
                return True
        return False

    def revoke(self, name: str) -> bool:
        return self.replace(name, lambda token: None)

    @abc.abstractmethod
    def _state_of(self, name: str) -> NameState: ...

    @abc.abstractmethod
    def _swap(self, name: str, expected: NameState, token: Token | None, account: str) -> bool:
        """Make `token` the name's own, unless the name's state is no longer as `expected`."""

    @abc.abstractmethod
    def find(self, digest: str) -> Token | None: ...

    @abc.abstractmethod
    def tokens(self) -> list[Token]:
        """Return all tokens, revoked ones too, each with what its account has `spent`."""

    @abc.abstractmethod
    def admit(self, lease: Lease) -> Admission:
        """Check the token's limits; if they allow it, count the request and grant the lease."""

    @abc.abstractmethod
    def renew(self, leases: Mapping[str, Lease]) -> None:
        """Extend leases, and restore those that have lapsed. `leases` may shrink meanwhile."""

    @abc.abstractmethod
    def settle(self, lease: Lease, charge: Charge, cost: Cost) -> None:
        """End the lease and record the usage. After `StoreDown` it is safe to call again."""

    @abc.abstractmethod
    def usage(
        self, by: Sequence[str] = KEYS, since: str = "", until: str = ""
    ) -> dict[tuple[str, ...], Total]:
        """Sum usage `by` some of `KEYS` and "user". With "user", only end users' usage counts.

        `since` and `until` are a day, a month or empty. Both ends are included.
        """

    @abc.abstractmethod
    def spending(self, token: Token) -> Decimal:
        """Return the dollars that a token has spent in its present period."""

    @abc.abstractmethod
    def user_spending(self, token: Token) -> dict[str, Decimal]:
        """Return the same for each of its end users."""

    @abc.abstractmethod
    def add_failures(self, failures: Sequence[FailedRequest], strangers: int) -> None:
        """Keep each group's latest failures, and count today's requests with unknown tokens."""

    @abc.abstractmethod
    def failures(self) -> list[FailedRequest]: ...

    @abc.abstractmethod
    def strangers(self) -> dict[str, int]:
        """Return how many requests had an unknown token or none, by day."""

    @abc.abstractmethod
    def check_writable(self) -> None:
        """Make a write that means nothing, to see that the store still takes them."""

    @abc.abstractmethod
    def close(self) -> None: ...


def to_units(dollars: Decimal) -> int:
    return min(math.ceil(dollars.scaleb(_PLACES, EXACT)), _MOST)


def limit_in_units(dollars: Decimal) -> float:
    return float(dollars.scaleb(_PLACES, EXACT))


def to_dollars(units: float | str) -> Decimal:
    return Decimal(units).scaleb(-_PLACES, EXACT)
