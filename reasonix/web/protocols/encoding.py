"""What an encoding for browsers does."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any, ClassVar, Protocol

from ...chunks import Chunk
from ...errors import ReasonixError

Event = dict[str, Any]

_LONGEST_ID = 64


class Encoding(Protocol):
    """Made for one response, which may begin at any chunk of its run."""

    headers: ClassVar[dict[str, str]]
    #: What follows the last event.
    trailer: ClassVar[bytes]

    def begin(self) -> Iterable[Event]: ...

    def chunk(self, chunk: Chunk) -> Iterable[Event]: ...

    def end(self, error: ReasonixError | None) -> Iterable[Event]: ...


def shown_id(call_id: str) -> str:
    """Return a call's id for a browser. In a long one, a gateway has hidden a signature."""
    if len(call_id) <= _LONGEST_ID:
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:32]
