"""Opening pickles that an earlier release wrote, before a class had all of its fields."""

from __future__ import annotations

from typing import Any, TypeVar

import attrs

C = TypeVar("C", bound=type)


def with_later_fields(cls: C) -> C:
    """Decorate a frozen attrs class, so that a field which a pickle lacks gets its default."""
    restore = cls.__setstate__  # type: ignore[attr-defined]
    defaults = {f.name: f.default for f in attrs.fields(cls) if f.kw_only or f.default is None}

    def __setstate__(self: Any, state: Any) -> None:
        for name, default in defaults.items():
            object.__setattr__(self, name, default)
        restore(self, state)

    cls.__setstate__ = __setstate__  # type: ignore[attr-defined]
    return cls
