"""``POST /v1/stream``: our own protocol, codec frames over SSE."""

from __future__ import annotations

from collections.abc import Mapping

from ...chunks import Chunk, Done
from ...codec import dumps, loads
from ...errors import ReasonixError
from ...providers.remote import HEARTBEAT_HEADER
from ...request import Request
from ...results import Reply
from .. import limits
from ..link import Link
from ..refusal import invalid


class NativeRoute:
    def __init__(self, body: bytes, headers: Mapping[str, str], link: Link) -> None:
        asked = loads(body)
        if not (
            isinstance(asked, dict)
            and isinstance(asked.get("model"), str)
            and isinstance(asked.get("request"), Request)
        ):
            raise invalid('the body must be reasonix.dumps({"model": name, "request": request})')
        self.model: str = asked["model"]
        self.request: Request = asked["request"]
        self._link = link
        try:
            wanted = float(headers.get(HEARTBEAT_HEADER, limits.HEARTBEAT))
        except ValueError:
            raise invalid(f"{HEARTBEAT_HEADER} must be a number of seconds") from None
        self._heartbeat = max(limits.MIN_HEARTBEAT, min(limits.HEARTBEAT, wanted))

    def admitted(self) -> None:
        # The head goes out now: from here on, the client leaves every retry to us.
        self._link.beat_every(self._heartbeat)
        self._link.write(b"")

    def opened(self) -> None:
        self._link.write(b"event: open\ndata: {}\n\n")

    def chunk(self, chunk: Chunk) -> None:
        self._link.write(f"event: chunk\ndata: {dumps(chunk)}\n\n".encode())

    def end(self, outcome: Reply | ReasonixError) -> None:
        name, value = ("chunk", Done(outcome)) if isinstance(outcome, Reply) else ("error", outcome)
        self._link.write(f"event: {name}\ndata: {dumps(value)}\n\n".encode(), last=True)
