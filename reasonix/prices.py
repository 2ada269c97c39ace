"""What a model charges."""

from __future__ import annotations

import decimal
from decimal import Decimal
from typing import Any, NamedTuple, Optional, Union

import attrs

from .errors import ConfigError
from .results import EXACT, Usage

Dollars = Union[Decimal, float, str]

_MOST, _LEAST = 10**12, Decimal("1e-20")


def dollars(amount: Dollars, name: str = "a price") -> Decimal:
    """Return an amount as it was typed: the float 0.1 is exactly a tenth."""
    try:
        number = Decimal(str(amount).strip())
        if 0 <= number < _MOST:
            rounded = number.quantize(_LEAST, context=EXACT)
            return (number if number == rounded else rounded).copy_abs()
    except decimal.DecimalException:
        pass
    raise ConfigError(f"{name} must be a number of US dollars, 0 or more; not {amount!r:.40}")


def _required(amount: Dollars) -> Decimal:
    return dollars(amount)


def _optional(amount: Optional[Dollars]) -> Optional[Decimal]:
    return None if amount is None else dollars(amount)


@attrs.frozen
class Price:
    """US dollars for a million tokens. Each is kept as a ``Decimal``.

    ``cached`` is for input that is read from the prompt cache, and ``cache_write`` for input that
    is written to it. Left out, they are ``input``.
    """

    input: Decimal = attrs.field(converter=_required)
    output: Decimal = attrs.field(converter=_required)
    cached: Optional[Decimal] = attrs.field(default=None, converter=_optional, kw_only=True)
    cache_write: Optional[Decimal] = attrs.field(default=None, converter=_optional, kw_only=True)
    # The catalog's prices know more than four rates. `dumps` keeps only those.
    _schedule: Any = attrs.field(default=None, init=False, eq=False, repr=False)

    def _cost(self, usage: Usage, billed: Billed) -> Decimal | None:
        if self._schedule is not None:
            cost: Decimal | None = self._schedule.cost(usage, billed)
            return cost
        fresh = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        rates = (self.input, self.output, self.cached, self.cache_write)
        counts = (fresh, usage.output_tokens, usage.cached_tokens, usage.cache_write_tokens)
        with decimal.localcontext(EXACT):
            total = sum((self.input if r is None else r) * n for r, n in zip(rates, counts))
            return Decimal(total) / (2_000_000 if billed.batch else 1_000_000)


class Billed(NamedTuple):
    """What a vendor bills a turn by, besides the counts of its `Usage`."""

    #: It went through the vendor's batch API.
    batch: bool = False
    #: The service tier that the answer names, such as "flex" or "priority".
    tier: Optional[str] = None
    searches: int = 0
    #: Those of the cache_write_tokens that are kept for an hour.
    long_cache_write_tokens: int = 0
    #: Those of the input and output tokens that are sound or images.
    input_audio_tokens: int = 0
    output_audio_tokens: int = 0
    output_image_tokens: int = 0


def scheduled(price: Price, schedule: object) -> Price:
    """Return a copy of `price` that leaves the cost of a turn to the catalog's `schedule`."""
    copy = attrs.evolve(price)
    object.__setattr__(copy, "_schedule", schedule)
    return copy


def priced(usage: Usage, price: Price | None, billed: Billed = Billed()) -> Usage:  # noqa: B008
    """Return the usage of one turn with its cost. A cost that it has already wins."""
    if price is None or usage.cost is not None:
        return usage
    return attrs.evolve(usage, cost=price._cost(usage, billed))
