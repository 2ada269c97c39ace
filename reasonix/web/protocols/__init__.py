"""What a browser gets of a run, as server-sent events.

An encoding names each field that it sends. So a new kind of chunk, or a new field, stays on the
server until someone decides otherwise.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator

from ...checks import suggest
from ...chunks import Chunk, Reasoning
from ...errors import ConfigError, ReasonixError
from .. import limits
from .ai_sdk import AISDK
from .encoding import Encoding, Event
from .events import Events

HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Else nginx holds the events back.
}

_ENCODINGS: dict[str, type[Encoding]] = {"events": Events, "ai-sdk": AISDK}
_HEARTBEAT = b":\n\n"


def named(protocol: str) -> type[Encoding]:
    name = str(protocol)
    if name not in _ENCODINGS:
        raise ConfigError(f"there is no protocol {name!r:.40}. {suggest(name, _ENCODINGS)}")
    return _ENCODINGS[name]


def body(
    encoding: Encoding, chunks: Iterable[tuple[int, Chunk | None]], reasoning: bool
) -> Iterator[bytes]:
    """Yield a response's bytes. Its last event is the end or the error, whatever happens."""
    yield _framed(encoding.begin()) or _HEARTBEAT  # A server sends the head with the first bytes.
    spoke, failure = time.monotonic(), None
    try:
        for number, chunk in chunks:
            data = b""
            if chunk is not None and (reasoning or not isinstance(chunk, Reasoning)):
                data = _framed(encoding.chunk(chunk), number)
            if data or chunk is None or time.monotonic() - spoke >= limits.HEARTBEAT:
                yield data or _HEARTBEAT
                spoke = time.monotonic()
    except ReasonixError as error:
        failure = error
    yield _framed(encoding.end(failure)) + encoding.trailer


def _framed(events: Iterable[Event], number: int | None = None) -> bytes:
    # JSON in ASCII holds no line break, so a model's text cannot forge an event.
    frames = [f"data: {json.dumps(event, separators=(',', ':'))}\n\n" for event in events]
    if frames and number is not None:
        frames[-1] = f"id: {number}\n{frames[-1]}"
    return "".join(frames).encode()
