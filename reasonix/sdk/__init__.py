"""`http_client`: reasonix underneath the openai and anthropic SDKs.

`transport` decides what becomes of each request, which `call` has described. Either `passed` sends
it where the SDK meant it to go, over `connections`, while `reading` looks at the answer; or
`routed` hands it to a provider. `answers` has what both tell the SDK.

The SDKs are built on httpx, or on its fork httpx2. We depend on neither, so the one in use is
passed around as a value called `httpx`.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from typing import Any, Literal

from ..errors import ConfigError
from ..prices import Price
from ..providers.provider import Provider
from .transport import transport_class

__all__ = ["http_client"]

_LIBRARIES = ("httpx2", "httpx")


def http_client(
    models: Mapping[str, Provider] | None = None,
    *,
    prices: Mapping[str, Price] | None = None,
    library: Literal["httpx", "httpx2"] | None = None,
) -> Any:
    """Return a client for ``OpenAI(http_client=...)`` or ``Anthropic(http_client=...)``.

    Requests go where the SDK sends them, unchanged. But a stream that is cut raises the SDK's
    error, and a `scope` can cancel, cap and count each call.

    A request whose ``model`` is a key of ``models`` goes to that provider instead, without the
    SDK's key. ``prices``, by the model's name, replaces the catalog's price at any host.
    The client is one of ``httpx2`` or ``httpx``, whichever the imported SDKs are built on, unless
    ``library`` names one. It is synchronous.
    """
    routes = _checked("models", models, Provider, '{"gpt-6-luna": reasonix.connect(...)}')
    rates = _checked("prices", prices, Price, '{"my-model": reasonix.Price(0.5, 2)}')
    httpx = _import(library or _demanded())
    # With the library's default timeout, an SDK applies its own.
    return httpx.Client(transport=transport_class(httpx)(routes, rates), follow_redirects=True)


def _checked(name: str, given: object, kind: type, example: str) -> dict[str, Any]:
    if given is None:
        return {}
    if isinstance(given, Mapping) and all(
        isinstance(key, str) and isinstance(value, kind) for key, value in given.items()
    ):
        return dict(given)
    raise ConfigError(f"{name} maps a model's name to a {kind.__name__}, as in {example}")


def _demanded() -> str:
    """Return the library of the imported SDKs. Anthropic's decides: OpenAI's takes either."""
    for sdk in ("anthropic", "openai"):
        # It is the library's own class, though the SDK overwrites its `__module__`.
        timeout = getattr(sys.modules.get(sdk), "Timeout", None)
        for library in _LIBRARIES:
            if timeout and timeout is getattr(sys.modules.get(library), "Timeout", None):
                return library
    return next(filter(importlib.util.find_spec, _LIBRARIES), _LIBRARIES[0])


def _import(library: str) -> Any:
    if library not in _LIBRARIES:
        raise ConfigError(f'library is "httpx2" or "httpx", not {library!r:.40}')
    try:
        return importlib.import_module(library)
    except ImportError:
        raise ConfigError(
            f"http_client needs {library}, which is not installed. It comes with the openai or "
            "anthropic SDK that is built on it."
        ) from None
