"""What the model behind a door takes, and messages without what it does not."""

from __future__ import annotations

from collections.abc import Collection

import attrs

from ....attachments import Image
from ....messages import Message, parts_of
from ....providers.http import HTTPProvider
from ....providers.provider import Provider
from ....providers.remote import RemoteProvider
from ....request import Request


def taken_by(provider: Provider, request: Request) -> frozenset[str] | None:
    """Return what every member takes, of those that can tell: see `HTTPProvider.takes`."""
    members = provider._serving_providers()
    told = [m.takes(request) for m in members if isinstance(m, (HTTPProvider, RemoteProvider))]
    known = [taken for taken in told if taken is not None]
    return frozenset.intersection(*known) if known else None


def has_name_or_detail(message: Message) -> bool:
    return bool(message.name) or any(map(_is_low_detail, parts_of(message)))


def without_lacking(message: Message, taken: Collection[str], ignored: set[str]) -> Message:
    """Return `message` with no name or detail but those `taken`. Add each loss to `ignored`."""
    parts = list(parts_of(message))
    if "detail" not in taken and any(map(_is_low_detail, parts)):
        ignored.add("detail")
        parts = [_in_full(part) if isinstance(part, Image) else part for part in parts]
        message = attrs.evolve(message, content=parts)
    if not message.name or "name" in taken:
        return message
    if message.role == "assistant":  # The model would learn to begin its answers with a name.
        ignored.add("messages.name")
    elif parts and isinstance(parts[0], str):
        parts[0] = f"{message.name}: {parts[0]}"
    else:
        parts.insert(0, f"{message.name}:")
    return attrs.evolve(message, content=parts, name=None)


def _is_low_detail(part: object) -> bool:
    return isinstance(part, Image) and part.detail == "low"


def _in_full(image: Image) -> Image:
    return Image(image.url or image.data or b"", media_type=image.media_type)
