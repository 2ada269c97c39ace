"""What a provider says of its model.

A subclass from before these attributes may use their names for something else, which is ignored.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..prices import Price

if TYPE_CHECKING:
    from .provider import Provider


def price_of(provider: Provider) -> Price | None:
    price = provider.price
    return price if isinstance(price, Price) else None


def window_of(provider: Provider) -> int | None:
    tokens = provider.context_window
    return tokens if isinstance(tokens, int) else None
