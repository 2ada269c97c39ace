"""The vendors' embedding routes: what a request may hold, its body, and how its answer reads."""

from __future__ import annotations

import array
import binascii
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import attrs

from ..errors import APIError, ConfigError
from ..request import Request
from .openai_fields import reported_cost
from .values import number
from .wire import Events, Json, Target, Wire, present

_TASKS = {None: None, "query": "RETRIEVAL_QUERY", "document": "RETRIEVAL_DOCUMENT"}
_TOO_MANY = re.compile(
    r"(?<!physical )batch.?size|submitted batch|more batches|too many inputs"
    r"|tokens.per.request|at most \d+ requests",
    re.IGNORECASE,
).search


class Ask(NamedTuple):
    texts: list[str]
    model: str
    dimensions: int | None
    purpose: str | None
    #: Whether to ask for base64, where the route has it.
    packed: bool = True


class Answer(NamedTuple):
    """`vectors` are as the vendor spells them. `tokens` is 0 if it gave no count."""

    vectors: list[Any]
    tokens: int
    #: The vendor says that it cut a text.
    truncated: bool = False
    cost: Decimal | None = None


@attrs.frozen
class Route:
    path: str
    body: Callable[[Ask], Json]
    #: From the answer's JSON and headers.
    read: Callable[[Any, Mapping[str, str]], Answer]
    #: The most texts, and the most tokens, in one request.
    inputs: int
    tokens: float = math.inf

    def batches(self, texts: list[str]) -> Iterator[list[str]]:
        """Split `texts`. No tokenizer makes more tokens than bytes, so those are what we count."""
        batch: list[str] = []
        total = 0
        for text in texts:
            size = 2 + (len(text) if text.isascii() else len(text.encode("utf-8", "replace")))
            if batch and (len(batch) == self.inputs or total + size > self.tokens):
                yield batch
                batch, total = [], 0
            batch.append(text)
            total += size
        yield batch


def route_for(service: str, model: str) -> Route:
    """`service` is a preset's name."""
    if service == "anthropic" or (service == "vertex" and model.startswith("claude-")):
        raise ConfigError("Claude makes no embeddings. Use another model, such as voyage/voyage-4.")
    if service == "bedrock":
        return _COHERE if "cohere" in model else _TITAN
    if service == "vertex":
        one_content = re.search(r"gemini-embedding-[1-9]|maas", model)
        return _VERTEX_CONTENT if one_content else _VERTEX_PREDICT
    return _ROUTES.get(service, OPENAI)


def _no_chat(request: Request, target: Target) -> Json:
    raise ConfigError(f"{target.vendor} only makes embeddings: call embed, or `reasonix embed`")


#: The wire of a vendor that has embeddings alone.
NO_CHAT = Wire(
    name="embeddings-only", path="/embeddings", build=_no_chat, events=Events, models=None
)


def wants_fewer(error: APIError) -> bool:
    """Tell whether a request was refused for holding too much, rather than for one of its texts."""
    return error.status == 413 or (error.status in (400, 422) and bool(_TOO_MANY(error.body or "")))


def wants_floats(error: APIError) -> bool:
    return error.status in (400, 422) and bool(
        re.search("base64|encoding_format", error.body or "")
    )


def floats(vector: Any) -> array.array[float]:
    """Return a list of numbers, or base64 of little-endian float32, as finite floats."""
    if isinstance(vector, str):
        data = binascii.a2b_base64(vector)
        numbers = array.array("f", data)
        if sys.byteorder == "big":  # pragma: no cover
            numbers.byteswap()
        exponents = data[3::4]  # Looking here is far cheaper than looking at each number.
        suspect = b"\x7f" in exponents or b"\xff" in exponents
    elif isinstance(vector, list):
        numbers, suspect = array.array("d", vector), True
    else:
        raise TypeError("not a vector")
    if suspect and not math.isfinite(sum(numbers)):
        raise ValueError("not a number")
    return numbers


def as_lists(vectors: list[array.array[float]]) -> list[list[float]]:
    """Making lists sets the collector off, which looks at each item: so all are made empty."""
    lists: list[list[float]] = [[] for _ in vectors]
    for each, vector in zip(lists, vectors):
        each += vector.tolist()
    return lists


def _openai_body(ask: Ask, dimensions_field: str = "dimensions") -> Json:
    return present(
        model=ask.model,
        input=ask.texts,
        encoding_format="base64" if ask.packed else None,
        **{dimensions_field: ask.dimensions},
    )


def _mistral_body(ask: Ask) -> Json:
    return _openai_body(ask, "output_dimension")


def _voyage_body(ask: Ask) -> Json:
    return _mistral_body(ask) | present(input_type=ask.purpose, truncation=False)


def _read_openai(answer: Any, headers: Mapping[str, str]) -> Answer:
    items, usage = answer["data"], answer.get("usage") or {}
    # Servers that are written with protobuf leave out an index of 0.
    numbered = any(item.get("index") for item in items)
    places = {(item.get("index") or 0) if numbered else at: item for at, item in enumerate(items)}
    vectors = [places[at]["embedding"] for at in range(len(items))]
    tokens = number(usage.get("prompt_tokens") or usage.get("total_tokens"))
    return Answer(vectors, tokens, cost=reported_cost(usage))


def _ollama_body(ask: Ask) -> Json:
    return present(model=ask.model, input=ask.texts, dimensions=ask.dimensions, truncate=False)


def _read_ollama(answer: Any, headers: Mapping[str, str]) -> Answer:
    return Answer(answer["embeddings"], number(answer.get("prompt_eval_count")))


def _gemini_body(ask: Ask) -> Json:
    model = f"models/{ask.model.removeprefix('models/')}"
    settings = present(taskType=_TASKS[ask.purpose], outputDimensionality=ask.dimensions)
    contents = [{"parts": [{"text": text}]} for text in ask.texts]
    return {"requests": [{"model": model, "content": each, **settings} for each in contents]}


def _read_gemini(answer: Any, headers: Mapping[str, str]) -> Answer:
    embeddings = [answer["embedding"]] if "embedding" in answer else answer["embeddings"]
    tokens = number((answer.get("usageMetadata") or {}).get("promptTokenCount"))
    return Answer([each["values"] for each in embeddings], tokens, bool(answer.get("truncated")))


def _content_body(ask: Ask) -> Json:
    settings = present(
        taskType=_TASKS[ask.purpose], outputDimensionality=ask.dimensions, autoTruncate=False
    )
    return {"content": {"parts": [{"text": ask.texts[0]}]}, "embedContentConfig": settings}


def _predict_body(ask: Ask) -> Json:
    return {
        "instances": [present(content=text, task_type=_TASKS[ask.purpose]) for text in ask.texts],
        "parameters": present(autoTruncate=False, outputDimensionality=ask.dimensions),
    }


def _read_predict(answer: Any, headers: Mapping[str, str]) -> Answer:
    embeddings = [prediction["embeddings"] for prediction in answer["predictions"]]
    statistics = [each.get("statistics") or {} for each in embeddings]
    return Answer(
        [each["values"] for each in embeddings],
        sum(number(each.get("token_count")) for each in statistics),
        any(each.get("truncated") for each in statistics),
    )


def _titan_body(ask: Ask) -> Json:
    normalize = True if "text-v2" in ask.model else None  # Version 1 refuses the field.
    return present(inputText=ask.texts[0], dimensions=ask.dimensions, normalize=normalize)


def _read_titan(answer: Any, headers: Mapping[str, str]) -> Answer:
    return Answer([answer["embedding"]], number(answer.get("inputTextTokenCount")))


def _cohere_body(ask: Ask) -> Json:
    return present(
        texts=ask.texts,
        input_type=f"search_{ask.purpose or 'document'}",
        output_dimension=ask.dimensions,
        truncate="NONE",
    )


def _read_cohere(answer: Any, headers: Mapping[str, str]) -> Answer:
    vectors = answer["embeddings"]
    count = headers.get("x-amzn-bedrock-input-token-count", "")
    tokens = number(int(count)) if count.isdecimal() else 0
    return Answer(vectors["float"] if isinstance(vectors, dict) else vectors, tokens)


OPENAI = Route("/embeddings", _openai_body, _read_openai, 2048, 300_000)
#: Its path is beside /v1. On OpenAI's route, Ollama cuts long texts in silence.
OLLAMA = Route("/api/embed", _ollama_body, _read_ollama, 256, 100_000)
_LOCAL = attrs.evolve(OPENAI, inputs=256, tokens=100_000)
_TITAN = Route("/model/{model}/invoke", _titan_body, _read_titan, 1)
_COHERE = Route("/model/{model}/invoke", _cohere_body, _read_cohere, 96, 2_000_000)
_VERTEX_PREDICT = Route("/models/{model}:predict", _predict_body, _read_predict, 250, 20_000)
_VERTEX_CONTENT = Route("/models/{model}:embedContent", _content_body, _read_gemini, 1)
_ROUTES = {
    "gemini": Route("/models/{model}:batchEmbedContents", _gemini_body, _read_gemini, 100),
    "mistral": Route("/embeddings", _mistral_body, _read_openai, 256, 64_000),
    "voyage": Route("/embeddings", _voyage_body, _read_openai, 1000, 120_000),
    "alibaba": attrs.evolve(OPENAI, inputs=10),
    "ollama": OLLAMA,
    "llamacpp": _LOCAL,
    "lmstudio": _LOCAL,
    "vllm": _LOCAL,
}
