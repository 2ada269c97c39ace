"""The class that every provider extends."""

from __future__ import annotations

import abc
import contextlib
import threading
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from .. import imports, observe
from ..chunks import Chunk, Done
from ..errors import ConfigError
from ..prices import Price
from ..request import Request, RequestLike, Settings, make_request
from ..results import Embeddings, Reply
from ..transport.cancel import event_or_new
from ..transport.retry import cancelled
from . import estimate
from .guard import guarded

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = TypeVar("P", bound="Provider")


class _ClassName(str):
    """The name of a provider that has set none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class Provider(abc.ABC):
    """A model to talk to. `connect` returns one; a subclass implements `open`."""

    #: What errors, logs and ``usage_by_model`` call it: ``vendor/model``.
    name: str = ""
    #: What it charges; ``None`` if that is unknown.
    price: Price | None = None
    #: How many tokens of input and output fit; ``None`` if that is unknown.
    context_window: int | None = None
    # True if it only hands requests to other providers, which are observed and charged themselves.
    _only_delegates = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A name that was only made up for a base class must not pass for this one's.
        if not cls.name or (isinstance(cls.name, _ClassName) and "name" not in vars(cls)):
            cls.name = _ClassName(cls.__name__)

    @abc.abstractmethod
    def open(self, request: Request, cancel: threading.Event) -> Iterable[Chunk]:
        """Send ``request`` and return its chunks, ending with `Done`. Only `stream` calls this."""

    def stream(
        self,
        request: RequestLike,
        *,
        cancel: threading.Event | None = None,
        **settings: Unpack[Settings],
    ) -> Generator[Chunk, None, None]:
        """Send the request now, and return a generator that ends with one `Done` or raises.

        ``request`` is a `Request`, a list of messages or a string; ``settings`` are those of a
        `Request`. Setting ``cancel``, or closing or dropping the generator, closes the socket.
        """
        asked = make_request(request, settings)
        chunks = guarded(self, asked, event_or_new(cancel))
        if not self._only_delegates:
            chunks = observe.stream("chat", chunks, provider=self, request=asked)
        next(chunks)
        return chunks

    def complete(
        self,
        request: RequestLike,
        *,
        cancel: threading.Event | None = None,
        **settings: Unpack[Settings],
    ) -> Reply:
        """Return the whole reply, or raise as `stream` does."""
        with contextlib.closing(self.stream(request, cancel=cancel, **settings)) as chunks:
            return next(chunk.reply for chunk in chunks if isinstance(chunk, Done))

    def count_tokens(
        self,
        request: RequestLike,
        *,
        cancel: threading.Event | None = None,
        **settings: Unpack[Settings],
    ) -> int:
        """Return the request's input tokens: the vendor's count if it offers one, else ours."""
        asked, cancel = make_request(request, settings), event_or_new(cancel)
        if cancel.is_set():
            raise cancelled(self.name)
        count = self._count_tokens(asked, cancel)
        return estimate.input_tokens(asked) if count is None else count

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        purpose: str | None = None,
        cancel: threading.Event | None = None,
    ) -> Embeddings:
        """Return one vector for each text, in order. Many texts are split into several requests.

        ``dimensions`` shortens the vectors, where the model can. ``purpose`` is ``"query"`` or
        ``"document"``, for models that tell the two apart.
        """
        with imports.for_a_call(self.name):
            from .texts import embed_checked

        return embed_checked(self, texts, dimensions, purpose, event_or_new(cancel))

    def models(self) -> list[str]:
        """Return the names of the models that the server offers."""
        raise ConfigError(f"{self.name} cannot list models")

    def close(self) -> None:  # noqa: B027  (Most subclasses hold nothing.)
        """Close idle connections. Live streams go on, and the provider can still be used."""

    def __enter__(self: P) -> P:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def _serving_providers(self) -> list[Provider]:
        """Return those that may serve a request: this one, or all behind a pool or a cache."""
        return [self]

    def _learn(self, cancel: threading.Event) -> None:  # noqa: B027
        """Find out `price` and `context_window` now, if that takes a request."""

    def _count_tokens(self, request: Request, cancel: threading.Event) -> int | None:
        """Return the server's count of the input, or None if it has no way to count."""
        return None

    def _embed(
        self, texts: list[str], dimensions: int | None, purpose: str | None, cancel: threading.Event
    ) -> Embeddings:
        """Return a vector for each of `texts`. The arguments are checked; there is some text."""
        raise ConfigError(f"{self.name} cannot make embeddings")
