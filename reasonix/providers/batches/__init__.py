"""The vendors' batch APIs, over HTTP."""

from __future__ import annotations

import threading

from ...errors import ConfigError
from ...wires.batches.openai import DIALECTS
from ..http import HTTPProvider
from ..provider import Provider
from .anthropic import AnthropicService
from .gemini import GeminiService
from .openai import OpenAIService
from .service import Service

_SERVICES: dict[str, type[Service]] = {
    **dict.fromkeys(DIALECTS, OpenAIService),
    "anthropic": AnthropicService,
    "gemini": GeminiService,
}


def service_of(provider: Provider, cancel: threading.Event) -> Service:
    if not isinstance(provider, HTTPProvider):
        raise ConfigError(
            f"a vendor batch needs the vendor itself, and {provider.name} is reached through "
            "a broker, a pool or another wrapper"
        )
    if provider.service not in _SERVICES:
        raise ConfigError(
            f"reasonix knows no batch API of {provider.service}. It knows those of "
            f"{', '.join(_SERVICES)}; for a copy of OpenAI's, use openai/MODEL with a base URL."
        )
    return _SERVICES[provider.service](provider, cancel)
