"""What a turn, a run and a batch row end with."""

from __future__ import annotations

import decimal
import functools
from decimal import Decimal
from typing import Generic, Optional, TypeVar

import attrs

from .attachments import Image
from .errors import likeness
from .messages import InvalidToolCall, Message, ToolCall, parts_of
from .pickles import with_later_fields

T_co = TypeVar("T_co", covariant=True)

#: Money is summed in this context: an application may have lowered the precision of its own.
EXACT = decimal.Context(prec=60)
#: The finish reasons of a turn that is whole, but stopped before the model had said all.
CUT_SHORT = ("length", "content_filter")


@with_later_fields
@attrs.frozen
class Usage:
    """Token counts, with the same meaning for every vendor. Add them with ``+``.

    ``input_tokens`` includes ``cached_tokens`` and ``cache_write_tokens``; ``output_tokens``
    includes ``reasoning_tokens``. ``cost`` is in US dollars, or ``None`` if it is unknown, which
    makes a sum's unknown too. ``estimated`` says that some counts are not the server's. Neither
    is part of ``==``.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: Optional[Decimal] = attrs.field(default=None, eq=False, kw_only=True)
    estimated: bool = attrs.field(default=False, eq=False, kw_only=True)

    def __add__(self, other: Usage) -> Usage:
        if not isinstance(other, Usage):
            return NotImplemented
        costs = [part.cost for part in (self, other) if part.cost is not None or any(counts(part))]
        known = [cost for cost in costs if cost is not None]
        return Usage(
            *(a + b for a, b in zip(counts(self), counts(other))),
            cost=functools.reduce(EXACT.add, known) if known and known == costs else None,
            estimated=self.estimated or other.estimated,
        )


def counts(usage: Usage) -> tuple[int, int, int, int, int]:
    """Return the token counts, in the order that `Usage` takes them."""
    return (
        usage.input_tokens,
        usage.output_tokens,
        usage.cached_tokens,
        usage.cache_write_tokens,
        usage.reasoning_tokens,
    )


@attrs.frozen
class Citation:
    """A source of ``reply.text[start:end]``. A field that the vendor did not give is ``None``."""

    url: Optional[str] = None
    title: Optional[str] = None
    quote: Optional[str] = None
    start: Optional[int] = None
    end: Optional[int] = None


@attrs.frozen
class Logprob:
    """A token of the answer and its log probability. ``top`` has those of its alternatives."""

    token: str
    logprob: float
    top: dict[str, float] = attrs.Factory(dict)


@with_later_fields
@attrs.frozen
class Reply:
    """One turn of the model.

    ``finish_reason`` is ``"stop"``, ``"length"``, ``"tool_calls"``, ``"content_filter"`` or
    ``"other"``; on a partial reply it is ``None``. ``usage`` is ``None`` if the server sent none.
    ``provider`` names the one that served, which in a `Pool` is a member; it is not part of ``==``.
    """

    message: Message
    finish_reason: Optional[str] = None
    usage: Optional[Usage] = None
    model: Optional[str] = None
    request_id: Optional[str] = None
    provider: Optional[str] = attrs.field(default=None, eq=False, kw_only=True)
    citations: tuple[Citation, ...] = attrs.field(default=(), kw_only=True)
    logprobs: tuple[Logprob, ...] = attrs.field(default=(), kw_only=True)

    @property
    def text(self) -> str:
        """The answer."""
        return self.message.text

    @property
    def reasoning(self) -> str:
        """The reasoning that the model showed."""
        return self.message.reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls that are whole."""
        return self.message.tool_calls

    @property
    def invalid_tool_calls(self) -> tuple[InvalidToolCall, ...]:
        """The calls whose arguments are cut or broken."""
        return self.message.invalid_tool_calls

    @property
    def images(self) -> tuple[Image, ...]:
        """The images that the model made."""
        return tuple(part for part in parts_of(self.message) if isinstance(part, Image))


@attrs.frozen
class Embeddings:
    """One vector for each text, in order. ``usage`` is estimated if the server sent none."""

    vectors: list[list[float]] = attrs.field(repr=lambda vectors: f"<{len(vectors)} vectors>")
    usage: Usage = Usage()
    model: Optional[str] = None


def _history(messages: tuple[Message, ...] | list[Message]) -> tuple[Message, ...]:
    return tuple(messages)


@attrs.frozen
class Result(Generic[T_co]):
    """The end of an agent's run.

    ``text`` is the last answer, and ``output`` is that answer as the type asked for, else ``None``.
    ``messages`` is the whole history. ``usage`` sums all attempts, failed ones too, and
    ``usage_by_model`` splits it by `Provider.name`.
    """

    text: str
    output: T_co
    messages: tuple[Message, ...] = attrs.field(default=(), converter=_history)
    finish_reason: Optional[str] = None
    usage: Usage = Usage()
    usage_by_model: dict[str, Usage] = attrs.Factory(dict)


@attrs.frozen
class Outcome(Generic[T_co]):
    """One row of `run_many`: a ``result`` or an ``error``. ``resumed`` rows are the journal's."""

    index: int
    result: Optional[Result[T_co]] = None
    error: Optional[Exception] = attrs.field(default=None, eq=likeness)
    resumed: bool = False
