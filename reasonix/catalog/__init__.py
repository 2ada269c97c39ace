"""What we know of each model: its prices and limits, and what it takes. Nothing is fetched."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..imports import importing

if TYPE_CHECKING:
    from .entries import Entry


def lookup(vendor: str, model: str) -> Entry | None:
    """Return what the catalog has on a model at its vendor's own service. It loads the table."""
    try:
        find = _finder()
    except (OSError, ImportError):  # Out of descriptors: an answer is worth more than its price.
        return None
    return find(vendor, model)


@functools.cache
def _finder() -> Callable[[str, str], Entry | None]:
    """Cached, so that a request does not wait for the lock while another thread imports."""
    with importing:
        from .entries import find
    return find
