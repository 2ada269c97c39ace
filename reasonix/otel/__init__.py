"""OpenTelemetry spans and metrics, by the GenAI conventions. It needs the extra ``otel``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import observe
from ..errors import ConfigError

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

__all__ = ["instrument", "uninstrument"]


def instrument(
    *, tracer_provider: TracerProvider | None = None, meter_provider: MeterProvider | None = None
) -> None:
    """Report runs, model calls, tools and embeddings, by default to the global providers."""
    try:
        from .spans import Spans
    except ImportError:
        raise ConfigError("OpenTelemetry needs a package: pip install opentelemetry-api") from None
    observe.listener = Spans(tracer_provider, meter_provider)


def uninstrument() -> None:
    """Stop reporting. Spans that are open still end."""
    observe.listener = None


class _Instrumentor:
    """What ``opentelemetry-instrument`` finds through our entry point."""

    def instrument(self, **options: Any) -> None:
        instrument(
            tracer_provider=options.get("tracer_provider"),
            meter_provider=options.get("meter_provider"),
        )

    def uninstrument(self, **options: Any) -> None:
        uninstrument()

    def instrumentation_dependencies(self) -> list[str]:
        return []
