"""A provider that keeps whole turns in a file, and plays them back."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Generator, Iterator
from decimal import Decimal
from typing import Any

import attrs

from ..checks import database_name
from ..chunks import Chunk, Done, Reasoning, Text, ToolCallDelta, ToolCallStart
from ..codec import dumps, loads
from ..errors import CancelledError, ConfigError, ProtocolError
from ..formats import database, jsontext
from ..formats.shared_connection import SharedConnection
from ..observe import log
from ..prices import Price
from ..providers.facts import price_of, window_of
from ..providers.provider import Provider
from ..request import Request
from ..results import Embeddings, Reply, Usage
from ..transport.terms import terms_of

FORMAT = database.Format(
    name="cache",
    application_id=0x52784331,
    version=1,
    tables=["CREATE TABLE answers (key BLOB PRIMARY KEY, answer TEXT)"],
)


class Cached(Provider):
    """Keeps ``provider``'s whole turns in the SQLite file at ``path``, by its name and the request.

    A turn that is kept comes back at no cost, with no request. With ``offline``, any other is a
    `ConfigError`. Embeddings and token counts are kept likewise.
    """

    _only_delegates = True

    def __init__(
        self, provider: Provider, path: str | os.PathLike[str], *, offline: bool = False
    ) -> None:
        if not isinstance(provider, Provider):
            raise ConfigError("Cached takes a provider, as reasonix.connect() returns it")
        where = database_name(path, f"a cache is the path of a file, not {path!r:.40}")
        self.name = provider.name
        self._provider = provider
        self._path = os.path.abspath(os.path.expanduser(where))
        self._offline = offline
        self._connection = _connection_to(self._path, offline)
        self._get(b"")  # Find out now if the file cannot be used.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connection = _connection_to(self._path, self._offline)

    @property
    def price(self) -> Price | None:  # type: ignore[override]
        return Price(0, 0) if self._offline else price_of(self._provider)

    @property
    def context_window(self) -> int | None:  # type: ignore[override]
        return window_of(self._provider)

    def open(self, request: Request, cancel: threading.Event) -> Iterator[Chunk]:
        key = self._key(request)
        kept = self._find(key, Reply)
        if kept is None:
            chunks = self._recording(key, self._provider.stream(request, cancel=cancel))
            next(chunks)  # Started at once, so that closing it closes the provider's.
            return chunks
        usage = self._free(kept.provider, kept.usage or Usage(), cancel)
        return _played(attrs.evolve(kept, usage=kept.usage and usage))

    def models(self) -> list[str]:
        if self._offline:
            raise ConfigError(f"{self.name} is offline, and cannot list models")
        return self._provider.models()

    def close(self) -> None:
        self._provider.close()

    def _serving_providers(self) -> list[Provider]:
        return self._provider._serving_providers()

    def _learn(self, cancel: threading.Event) -> None:
        if not self._offline:
            self._provider._learn(cancel)

    def _embed(
        self, texts: list[str], dimensions: int | None, purpose: str | None, cancel: threading.Event
    ) -> Embeddings:
        key = self._key("embed", texts, dimensions, purpose)
        kept: Embeddings | None = self._find(key, Embeddings)
        if kept is not None:
            return attrs.evolve(kept, usage=self._free(None, kept.usage, cancel))
        made = self._provider.embed(texts, dimensions=dimensions, purpose=purpose, cancel=cancel)
        self._keep(key, made)
        return made

    def _count_tokens(self, request: Request, cancel: threading.Event) -> int:
        key = self._key("count", request)
        count: int | None = self._find(key, int)
        if count is None:
            count = self._provider.count_tokens(request, cancel=cancel)
            self._keep(key, count)
        return count

    def _recording(
        self, key: bytes, chunks: Generator[Chunk, None, None]
    ) -> Generator[Any, None, None]:
        """Yield None, and then `chunks`. Keep the turn if it is whole."""
        with contextlib.closing(chunks):
            try:
                yield None
                for chunk in chunks:
                    if isinstance(chunk, Done):
                        self._keep(key, chunk.reply)
                    yield chunk
            except CancelledError as error:
                chunks.throw(error)  # If it was thrown in, the provider has yet to add its cost.
                raise

    def _free(self, name: str | None, usage: Usage, cancel: threading.Event) -> Usage:
        free, account = attrs.evolve(usage, cost=Decimal(0)), terms_of(cancel).account
        if account is not None:
            account.charge(name or self.name, free)
        return free

    def _key(self, *asked: object) -> bytes:
        """Changing this orphans caches."""
        return hashlib.sha256(dumps([self.name, *asked]).encode()).digest()

    def _find(self, key: bytes, kind: type) -> Any:
        text = self._get(key)
        try:
            kept = None if text is None else loads(text)
        except ProtocolError:
            kept = None
        if isinstance(kept, kind):
            return kept
        if self._offline:
            state = "no" if text is None else "a damaged"
            raise ConfigError(
                f"the cache {self._path} has {state} answer of {self.name} to this request. "
                "Record it: run once without offline (with pytest, pass --reasonix-record)."
            )
        if text is not None:
            log.warning("the cache %s has a damaged answer; asking again", self._path)
        return None

    def _get(self, key: bytes) -> Any:
        try:
            with self._connection.use() as db:
                row = db.execute("SELECT answer FROM answers WHERE key = ?", [key]).fetchone()
        except database.ERRORS as error:
            why = getattr(error, "strerror", error)
            raise ConfigError(f"cannot use the cache {self._path}: {why}") from None
        return row and row[0]

    def _keep(self, key: bytes, answer: object) -> None:
        try:
            text = dumps(answer)
            with self._connection.use() as db:
                db.execute("REPLACE INTO answers VALUES (?, ?)", [key, text])
        except (ConfigError, *database.ERRORS) as error:  # The answer is paid for, so it goes on.
            log.warning("cannot write to the cache %s: %s", self._path, error)


def _connection_to(path: str, offline: bool) -> SharedConnection:
    """It does not stay open, so the file can be copied or deleted at any time."""
    if offline:
        connect = functools.partial(database.open_to_read, path, FORMAT)
    else:
        connect = functools.partial(database.open, path, FORMAT, one_file=True)
    return SharedConnection(connect, stay_open=False)


def _played(reply: Reply) -> Iterator[Chunk]:
    if reply.reasoning:
        yield Reasoning(reply.reasoning)
    if reply.text:
        yield Text(reply.text)
    for call in reply.tool_calls:
        yield ToolCallStart(call.id, call.name)
        yield ToolCallDelta(call.id, jsontext.compact(call.arguments))
    yield from reply.tool_calls
    yield Done(reply)
