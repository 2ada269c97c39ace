"""``GET /v1/models`` and ``/v1/models/ID``, in the shape of the SDK that asks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...codec import dumps
from ...providers.provider import Provider
from ...request import Request
from .door.behind import taken_by
from .native import facts_of


def is_anthropic(headers: Mapping[str, str]) -> bool:
    return "Anthropic-Version" in headers


def listing(names: list[str], headers: Mapping[str, str]) -> dict[str, Any]:
    data = [_entry(name, headers) for name in names]
    if not is_anthropic(headers):
        return {"object": "list", "data": data}
    first, last = (names[0], names[-1]) if names else (None, None)
    return {"data": data, "has_more": False, "first_id": first, "last_id": last}


def description(name: str, provider: Provider, headers: Mapping[str, str]) -> dict[str, Any]:
    takes = taken_by(provider, Request("."))
    ours = {
        "reasonix": dumps(facts_of(provider)),
        "takes": None if takes is None else sorted(takes),
    }
    return _entry(name, headers) | ours


def _entry(name: str, headers: Mapping[str, str]) -> dict[str, Any]:
    if is_anthropic(headers):
        created = "1970-01-01T00:00:00Z"
        return {"id": name, "type": "model", "display_name": name, "created_at": created}
    return {"id": name, "object": "model", "created": 0, "owned_by": "reasonix"}
