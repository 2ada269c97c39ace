"""What we know of each model: its prices and limits, and what it takes. Nothing is fetched."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..imports import importing

if TYPE_CHECKING:
    from .entries import Entry


def lookup(vendor: str, model: str) -> Entry | None:
    """Return what the catalog has on a model at its vendor's own service. It loads the table."""
    try:
        with importing:
            from .entries import find
    except (OSError, ImportError):  # Out of descriptors: an answer is worth more than its price.
        return None

    return find(vendor, model)
