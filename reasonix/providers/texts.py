"""What `Provider.embed` adds to any provider: checks of the texts and vectors, and the cost."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import attrs

from .. import observe
from ..checks import check_count
from ..errors import ConfigError, ProtocolError, ReasonixError
from ..prices import priced
from ..results import Embeddings, Usage
from ..transport.retry import cancelled
from ..transport.terms import terms_of, with_terms
from . import estimate
from .facts import price_of

if TYPE_CHECKING:
    from .provider import Provider

PURPOSES = ("query", "document")


def embed_checked(
    provider: Provider,
    given: str | Iterable[str],
    dimensions: int | None,
    purpose: str | None,
    cancel: threading.Event,
) -> Embeddings:
    texts = _texts(given)
    if dimensions is not None:
        check_count("dimensions", dimensions)
    if purpose not in (None, *PURPOSES):
        raise ConfigError(f"purpose is 'query' or 'document', not {purpose!r:.40}")
    if cancel.is_set():
        raise cancelled(provider.name)
    if not texts:
        return Embeddings([])
    if provider._only_delegates:
        return provider._embed(texts, dimensions, purpose, cancel)
    account, inner = terms_of(cancel).account, with_terms(cancel, account=None)

    def embed() -> Embeddings:
        usage = None
        try:
            made = provider._embed(texts, dimensions, purpose, inner)
            guess = made.usage == Usage() and made.usage.cost is None
            usage = _estimate(texts) if guess else made.usage
            usage = priced(usage, price_of(provider))
            _check_vectors(provider.name, made.vectors, len(texts), dimensions)
            return attrs.evolve(made, usage=usage)
        except ReasonixError as error:
            usage = error.usage = usage or (error.usage and priced(error.usage, price_of(provider)))
            raise
        finally:
            if account is not None and usage is not None:
                account.charge(provider.name, usage)

    return observe.call("embeddings", embed, provider=provider)


def _texts(given: str | Iterable[str]) -> list[str]:
    if isinstance(given, (bytes, Mapping)) or not isinstance(given, Iterable):
        raise ConfigError(f"embed takes a string or a list of them, not {type(given).__name__}")
    texts = [given] if isinstance(given, str) else list(given)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise ConfigError(f"text {index} is of the type {type(text).__name__}, not a string")
        if not text:
            raise ConfigError(f"text {index} is empty, and vendors refuse that")
    return texts


def _estimate(texts: list[str]) -> Usage:
    return Usage(sum(map(estimate.text_tokens, texts)), estimated=True)


def _check_vectors(name: str, vectors: list[list[float]], count: int, size: int | None) -> None:
    if len(vectors) != count:
        raise ProtocolError(f"{name} sent {len(vectors)} vectors for {count} texts")
    sizes = sorted(set(map(len, vectors)))
    if size is not None and sizes != [size]:
        raise ProtocolError(
            f"{name} sent vectors of {sizes[-1]} numbers, not {size}. Leave dimensions out."
        )
    if len(sizes) > 1 or not sizes[0]:
        raise ProtocolError(f"{name} sent vectors that are empty or differ in size")
