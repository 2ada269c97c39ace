"""What the broker and its client agree on. docs/broker-protocol.rst describes it."""

from __future__ import annotations

import base64
import struct
from collections.abc import Callable

from ...attachments import File
from ...messages import is_paused, is_prefill, parts_of
from ...request import Request
from ...wires.hints import HINTS

STREAM = "/stream"
#: As STREAM, for a request with "needs". The first release would ignore those, and lacks this path.
STRICT_STREAM = "/stream/strict"
REJOIN = "/stream/rejoin"
STOP = "/stream/stop"
EMBED = "/embed"
COUNT = "/count"

# The client's headers.
REVISION = "Reasonix-Revision"
HEARTBEAT = "Reasonix-Heartbeat"
RECONNECT = "Reasonix-Reconnect"
STREAM_ID = "Reasonix-Stream"
POSITION = "Reasonix-Position"
# The broker's: for how many seconds it holds the stream, and how many bytes one connection carries.
HELD = "Reasonix-Held"


def _has_made_images(request: Request) -> bool:
    parts = (p for m in request.messages if m.role == "assistant" for p in parts_of(m))
    return not all(isinstance(part, str) for part in parts)


def _has_media(request: Request) -> bool:
    files = (p for m in request.messages for p in parts_of(m) if isinstance(p, File))
    return any((file.media_type or "").startswith(("audio/", "video/")) for file in files)


#: What a request may need that the first release would drop or misread.
FEATURES: dict[str, Callable[[Request], bool]] = {
    "search": lambda request: bool(request.search),
    "logprobs": lambda request: request.logprobs is not None,
    "prefill": lambda request: is_prefill(request.messages[-1]),
    "paused turns": lambda request: is_paused(request.messages[-1]),
    "images by the model": _has_made_images,
    "audio and video": _has_media,
    "hints": lambda request: HINTS in (request.extra or ()),
}


def needs(request: Request) -> list[str]:
    return [name for name, is_used in FEATURES.items() if is_used(request)]


def pack(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}d", *vector)).decode()


def unpack(text: str) -> list[float]:
    """Raise ValueError or TypeError if `pack` did not write `text`."""
    data = base64.b64decode(text, validate=True)
    if len(data) % 8:
        raise ValueError("a vector ends inside a number")
    return list(struct.unpack(f"<{len(data) // 8}d", data))
