"""An answer as the type that the caller asked for."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from ..codec import Mismatch, structure
from ..codec.annotations import Field
from ..codec.converter import checked, with_repair
from ..codec.schema import describe, describe_fields
from ..codec.schema_released import released_fields, released_schema
from ..codec.validation import Validator, same
from ..errors import OutputError
from ..formats import jsontext
from ..messages import Message
from ..results import CUT_SHORT, Reply
from ..wires.state import answer_of

_FENCE = re.compile(r"```[\w-]*")
_WRAPPED = re.compile(r'\s*(```\w*\s*)?\{\s*"value"')
_END_OF_THOUGHT = "</think>"


class Parsed(NamedTuple):
    value: Any
    #: The JSON data that it was made of.
    data: Any


class Output:
    """`wanted` is a type, or a JSON Schema as a dict."""

    def __init__(self, wanted: Any) -> None:
        self._wanted = wanted
        self._validator = None
        is_class = isinstance(wanted, type) and not get_args(wanted)
        self.name: str | None = wanted.__name__ if is_class else None
        #: Whether it is asked for as ``{"value": ...}``, since vendors enforce only an object.
        self.wrapped = False
        if isinstance(wanted, Mapping):
            self._validator = Validator(wanted, "the output's JSON Schema")
            self.schema = self._bare_schema = self._validator.schema
            return
        self.schema = self._bare_schema = describe(wanted, "output")
        if self.schema.get("type") != "object":
            self.wrapped = True
            self.schema = describe_fields([Field("value", wanted, True)], {}, "output")

    def released_schema(self) -> dict[str, Any] | None:
        """Return the schema as reasonix 0.1 wrote it, if that was another."""
        if self._validator is not None:
            return None
        if self.wrapped:
            return released_fields([Field("value", self._wanted, True)], {})
        return released_schema(self._wanted)

    def read(self, answer: Sequence[Message]) -> Parsed:
        """Return the value in the pieces of an answer, or raise `Mismatch`."""
        texts = [answer_of(piece) for piece in answer]
        # Before a pause a model may have begun its answer, or only said what it will do next.
        for start in range(len(texts) - 1):
            with contextlib.suppress(Mismatch):
                return self._parse("".join(texts[start:]))
        return self._parse(texts[-1])

    def parse(self, text: str) -> Any:
        """Return the value in a text, or raise `Mismatch`."""
        return self._parse(text).value

    def _parse(self, text: str) -> Parsed:
        if self._wanted is str and not any(map(_WRAPPED.match, (text, *_after_thought(text)))):
            return Parsed(text, text)
        try:
            data = _json_in(text)
        except ValueError as error:
            raise Mismatch(("", f"is not valid JSON ({error})")) from None
        if self.wrapped and isinstance(data, dict) and data.keys() == {"value"}:
            data = data["value"]
        return with_repair(self._convert, data, self._bare_schema)

    def _convert(self, data: Any) -> Parsed:
        if self._validator is not None:
            return Parsed(checked(data, self._validator), data)
        return Parsed(structure(data, self._wanted), data)


def refuse_cut_off(reply: Reply) -> None:
    if reply.finish_reason in CUT_SHORT:
        advice = " Raise max_tokens." if reply.finish_reason == "length" else ""
        raise OutputError(
            f"the answer was cut off ({reply.finish_reason}).{advice}", text=reply.text
        )


def _json_in(text: str) -> Any:
    """Return the JSON that is the whole text, or else that which it holds in one known way."""
    try:
        return jsontext.parse(text)
    except ValueError:
        for candidates in _candidates(text):
            found = list(_parsed(candidates))
            if not all(same(found[0], other) for other in found[1:]):
                raise ValueError("it has several fences of JSON, and must have one") from None
            if found:
                return found[0]
        raise


def _parsed(texts: Iterable[str]) -> Iterator[Any]:
    for text in texts:
        with contextlib.suppress(ValueError):
            yield jsontext.parse(text)


def _candidates(text: str) -> Iterator[Iterable[str]]:
    for rest in _after_thought(text):
        yield [rest]
        yield _fenced(rest)
    # A fence that ends before the reasoning does holds a draft, never the answer.
    yield _fenced(text, ending_after=text.find(_END_OF_THOUGHT))


def _after_thought(text: str) -> list[str]:
    """Some chat templates open the reasoning themselves, so only its closing tag is in the text."""
    return text.split(_END_OF_THOUGHT, 1)[1:]


def _fenced(text: str, ending_after: int = -1) -> Iterator[str]:
    fences = list(itertools.islice(_FENCE.finditer(text), 8))
    for opening, closing in itertools.combinations(fences, 2):
        if closing.start() > ending_after:
            yield text[opening.end() : closing.start()]
