"""Embeddings: the checks and the charge that every provider gets, and the requests over HTTP.

Over HTTP the texts go in batches, several at once. The caller's thread takes batches from one queue
with a few helpers, so a single batch starts no thread. The first failure closes the others'
sockets, and no helper outlives the call.
"""

from __future__ import annotations

import collections
import contextlib
import json
from array import array
from collections.abc import Callable, Iterable, Mapping
from urllib.parse import quote

import attrs

from .. import estimate
from ..checks import check_count
from ..context import CallContext
from ..errors import (
    APIError,
    ConfigError,
    ConnectError,
    ContextOverflowError,
    ProtocolError,
    ReasonixError,
    Unfinished,
    add_paid_vectors,
    was_sent,
)
from ..ledger import InnerCalls, Priced, Reservation
from ..prices import priced
from ..results import Embeddings, Usage
from ..threads import longest_sleep, start_daemon
from ..transport.client import Client
from ..wires import embeddings
from ..wires.decoder import WRONG_SHAPE
from ..wires.values import number, well_formed
from .documents import Fetched, fetch
from .endpoint import Endpoint

PURPOSES = ("query", "document")
#: The most requests of one call that run at a time.
AT_ONCE = 4
#: The most bytes of one answer: 2,048 vectors of 4,096 numbers, written out.
MAX_ANSWER = 256 * 2**20
#: A text whose estimate is so many times the window is taken to be over it.
OVER_WINDOW = 1.5
#: The tokens of a window that a model may need to mark a text's start and end.
MARKS = 2
#: No common model reads fewer tokens, so a text or a count below this shows no cut.
SMALLEST_WINDOW = 120


def checked_texts(
    given: str | Iterable[str], dimensions: int | None, purpose: str | None
) -> list[str]:
    """Return the texts as a list, or raise `ConfigError` for a wrong argument of `embed`."""
    if isinstance(given, (bytes, Mapping)) or not isinstance(given, Iterable):
        raise ConfigError(f"embed takes a string or a list of them, not {type(given).__name__}")
    texts = [given] if isinstance(given, str) else list(given)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise ConfigError(f"text {index} is of the type {type(text).__name__}, not a string")
        if not text:
            raise ConfigError(f"text {index} is empty, and vendors refuse that")
    if dimensions is not None:
        check_count("dimensions", dimensions)
    if purpose not in (None, *PURPOSES):
        raise ConfigError(f"purpose is 'query' or 'document', not {purpose!r:.40}")
    return texts


def charged(
    provider: Priced,
    embed: Callable[[CallContext], Embeddings],
    texts: list[str],
    dimensions: int | None,
    context: CallContext,
) -> Embeddings:
    """Call `embed`, check its vectors, and charge for whatever no inner call has paid for."""
    ledger, reservation = context.ledger, None
    if ledger is not None:
        ledger.call_started()
    if capped := next((scope for scope in context.scopes if scope.capped), None):
        capped.check_prices([provider], context)
        tokens = estimated_usage(texts).input_tokens
        reservation = Reservation(context.scopes, provider.name, provider._known_price(), tokens)
    inner_calls = InnerCalls(ledger, reservation)
    context = context.child(ledger=inner_calls)

    def settle(usage: Usage) -> Usage:
        if not inner_calls.account_for(usage):
            usage = priced(usage, provider._known_price())
            if ledger is not None:
                ledger.charge(provider.name, usage)
        return usage

    try:
        made = context.variables_for_provider().run(embed, context)
    except ReasonixError as error:
        error.usage = error.usage and settle(error.usage)
        raise
    else:
        unreported = made.usage == Usage() and made.usage.cost is None
        usage = settle((inner_calls.total or estimated_usage(texts)) if unreported else made.usage)
    finally:
        if reservation is not None:
            reservation.release()
    try:
        _check_vectors(provider.name, made.vectors, len(texts), dimensions)
    except ProtocolError as error:
        error.usage = usage
        raise
    return attrs.evolve(made, usage=usage)


def estimated_usage(texts: list[str]) -> Usage:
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


def refuses_long_texts(service: str, *, at_home: bool) -> bool:
    """Tell whether a server is known to refuse a text over its window. Others cut it in silence."""
    refusers = ("bedrock", "llamacpp", "ollama", "vertex", "vllm", "voyage")
    return service in refusers or (at_home and service in ("azure", "mistral", "openai"))


def gemini_window(
    client: Client, endpoint: Endpoint, model: str, context: CallContext
) -> int | None:
    """Ask Gemini for the window of a model that is newer than the catalog."""
    path = f"/models/{quote(model.removeprefix('models/'), safe='@')}"
    facts = fetch(client, endpoint, path, cancel=context).value
    return (number(facts.get("inputTokenLimit")) or None) if isinstance(facts, dict) else None


@attrs.frozen
class LengthGuard:
    """Finds the texts that a server would cut in silence, or has cut.

    `count` asks the server for a text's tokens, if it has a route for that. If not, a text that
    might fill the `window` is sent alone, so that the answer's usage is that text's.
    """

    name: str
    window: int | None
    count: Callable[[str, CallContext], int | None] | None

    def check_all(self, texts: list[str]) -> None:
        """Raise, before any request, if a text is far over the window."""
        if self.window is None:
            return
        for index, text in enumerate(texts):
            has_more_words = len(text.split(maxsplit=self.window)) > self.window
            if has_more_words or (not self.count and self._looks_too_long(text)):
                raise self._too_long(f"text {index}")

    def next_request(self, texts: list[str], context: CallContext) -> list[str]:
        """Return the first of `texts`, as many as may go in one request."""
        for index, text in enumerate(texts):
            if self._fills_window(len(text.encode())):  # No text has more tokens than bytes.
                tokens = self.count(text, context) if self.count else None
                if self._looks_too_long(text) if tokens is None else self._fills_window(tokens):
                    raise self._too_long(f"a text of {len(text):,} characters")
                if tokens is None:
                    return texts[: index or 1]
        return texts

    def was_cut(self, texts: list[str], tokens: int) -> bool:
        """Tell whether the `tokens` that a server says it read show that it stopped early."""
        if len(texts) == 1 and self._fills_window(tokens):
            return True
        words = [len(text.split()) for text in texts]  # Each word is at least one token.
        return min(max(words), tokens) >= SMALLEST_WINDOW and tokens < sum(words)

    def _fills_window(self, tokens: int) -> bool:
        return self.window is not None and tokens >= self.window - MARKS

    def _looks_too_long(self, text: str) -> bool:
        return self.window is not None and estimate.text_tokens(text) > OVER_WINDOW * self.window

    def _too_long(self, which: str) -> ContextOverflowError:
        return ContextOverflowError(
            f"{which} is over the {self.window:,} tokens that {self.name} reads, and the server "
            "might cut it without a word. Split it into shorter texts."
        )


def ask_for(
    texts: list[str], model: str, dimensions: int | None, purpose: str | None
) -> embeddings.EmbeddingRequest:
    return embeddings.EmbeddingRequest([*map(well_formed, texts)], model, dimensions, purpose)


class BatchSender:
    """Makes the requests of one call. Its threads share lists and a deque, which need no lock."""

    def __init__(
        self,
        client: Client,
        endpoint: Endpoint,
        service: str,
        ask: embeddings.EmbeddingRequest,
        guard: LengthGuard | None,
        context: CallContext,
    ) -> None:
        self._client, self._endpoint, self._guard = client, endpoint, guard
        self._route = embeddings.route_for(service, ask.model)
        if self._route is embeddings.OLLAMA:
            root = self._endpoint.base_url.removesuffix("/v1")
            self._endpoint = attrs.evolve(self._endpoint, base_url=root)
        model = quote(ask.model.removeprefix("models/"), safe="@")
        self._path = self._route.path.format(model=model)
        # What a refusal teaches us changes these two, for the rest of the call.
        self._ask, self._most = ask, self._route.inputs
        self._stop = context.child()
        self._waiting = collections.deque(enumerate(self._route.batches(ask.texts)))
        self._vectors: list[list[array[float]]] = [[] for _ in self._waiting]
        self._finished: list[tuple[list[str], list[array[float]]]] = []
        self._usages: list[Usage] = []
        self._failures: list[BaseException] = []
        self._model = ask.model

    def run(self) -> Embeddings:
        helpers = []
        try:
            with contextlib.suppress(ConnectError):  # Out of threads: fewer do the same work.
                for _ in range(min(AT_ONCE, len(self._waiting)) - 1):
                    helpers.append(start_daemon(self._work, "reasonix-embed", "embed"))
            self._work()
            for helper in helpers:
                while helper.is_alive():
                    helper.join(longest_sleep())
        except BaseException as interrupt:
            self._failures.append(interrupt)
            raise
        finally:
            self._stop.set()
            for texts, made in self._finished[:] if self._failures else ():
                paid = embeddings.as_lists(made)
                for failure in self._failures[:]:
                    add_paid_vectors(failure, zip(texts, paid))
        usage = sum(self._usages, Usage())
        if self._failures:
            # Ctrl-C must not hide behind an earlier failure, which the caller may go on from.
            interrupts = [each for each in self._failures if not isinstance(each, Exception)]
            failure = (interrupts or self._failures)[0]
            if isinstance(failure, ReasonixError) and self._usages:
                failure.usage = usage
            raise failure
        vectors = embeddings.as_lists([each for batch in self._vectors for each in batch])
        return Embeddings(vectors, usage, self._model)

    def _work(self) -> None:
        while not self._failures:
            try:
                index, texts = self._waiting.popleft()
            except IndexError:
                return
            try:
                self._vectors[index] = self._embed(texts)
            except BaseException as failure:  # noqa: BLE001  (The caller's thread raises it.)
                self._failures.append(failure)
                # A caller can go on without a long text, and would pay again for what we cut off.
                if not isinstance(failure, ContextOverflowError):
                    self._stop.set()

    def _embed(self, texts: list[str]) -> list[array[float]]:
        vectors: list[array[float]] = []
        while len(vectors) < len(texts):
            some = texts[len(vectors) :][: self._most]
            if self._guard:
                some = self._guard.next_request(some, self._stop)
            ask = self._ask._replace(texts=some)
            try:
                made = self._read(self._send(ask), ask.texts)
                self._finished.append((ask.texts, made))
                vectors += made
            except Unfinished as error:
                if was_sent(error):
                    self._usages.append(estimated_usage(ask.texts))
                raise
            except APIError as error:
                if len(ask.texts) > 1 and embeddings.wants_fewer(error):
                    self._most = min(self._most, (len(ask.texts) + 1) // 2)
                elif ask.packed and embeddings.wants_floats(error):
                    self._ask = self._ask._replace(packed=False)
                else:
                    if isinstance(error, ContextOverflowError):
                        _advise_splitting(error)
                    raise
        return vectors

    def _send(self, ask: embeddings.EmbeddingRequest) -> Fetched:
        body = json.dumps(self._route.body(ask), separators=(",", ":")).encode()
        return fetch(
            self._client, self._endpoint, self._path, body, cancel=self._stop, limit=MAX_ANSWER
        )

    def _read(self, fetched: Fetched, texts: list[str]) -> list[array[float]]:
        name, value = self._endpoint.name, fetched.value
        fetched.raise_for_error()
        try:
            answer = self._route.read(value, fetched.head.headers)
            vectors = [embeddings.floats(vector) for vector in answer.vectors]
        except (*WRONG_SHAPE, OverflowError):
            raise ProtocolError(f"{name} did not send a vector of numbers for each text") from None
        tokens = answer.tokens or sum(map(estimate.text_tokens, texts))
        self._usages.append(Usage(tokens, cost=answer.cost, estimated=not answer.tokens))
        if isinstance(value.get("model"), str) and value["model"]:
            self._model = value["model"]
        if len(vectors) != len(texts):
            raise ProtocolError(f"{name} sent {len(vectors)} vectors for {len(texts)} texts")
        if answer.truncated or (self._guard and self._guard.was_cut(texts, answer.tokens)):
            raise ContextOverflowError(
                f"{name} cut a text that was too long (its answer shows it)."
            )
        return vectors


def _advise_splitting(error: ContextOverflowError) -> None:
    """Replace the error's advice, which is to shorten a history, with advice about texts."""
    said = error.message[: error.message.rfind(").") + 2].replace("the prompt", "a text", 1)
    error.message = f"{said} Split it into shorter texts."
    error.args = (error.message,)
