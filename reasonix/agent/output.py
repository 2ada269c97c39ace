"""An answer as the type that the caller asked for."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Mapping
from typing import Any

from ..codec import Mismatch, structure
from ..codec.annotations import Field
from ..codec.converter import MAX_PROBLEMS
from ..codec.schema import describe, describe_fields
from ..codec.validation import problems
from ..errors import ConfigError
from ..formats import jsontext
from ..wires.decoder import WRONG_SHAPE

_FENCE = re.compile(r"```[\w-]*")


class Output:
    """`wanted` is a type, or a JSON Schema as a dict."""

    def __init__(self, wanted: Any) -> None:
        self._wanted = wanted
        self._wrapped = False
        if isinstance(wanted, Mapping):
            self.schema = dict(wanted)
            return
        self.schema = describe(wanted, "output")
        if self.schema.get("type") != "object":  # Vendors enforce only an object.
            self._wrapped = True
            self.schema = describe_fields([Field("value", wanted, True)], {}, "output")

    def parse(self, text: str) -> Any:
        """Return the value in an answer, or raise `Mismatch`."""
        if self._wanted is str and not re.match(r'\s*(```\w*\s*)?\{\s*"value"', text):
            return text
        try:
            value = _json_in(text)
        except ValueError as error:
            raise Mismatch(("", f"is not valid JSON ({error})")) from None
        if isinstance(self._wanted, Mapping):
            return self._checked(value)
        if self._wrapped and isinstance(value, dict) and value.keys() == {"value"}:
            value = value["value"]
        return structure(value, self._wanted)

    def _checked(self, value: Any) -> Any:
        try:
            found = list(itertools.islice(problems(value, self.schema, self.schema), MAX_PROBLEMS))
        except (re.error, *WRONG_SHAPE) as error:
            raise ConfigError(f"the output's JSON Schema is not valid: {error!r}") from None
        if found:
            raise Mismatch(*found)
        return value


def _json_in(text: str) -> Any:
    """Return the JSON that is the whole text, or else in its first fence that holds some."""
    try:
        return jsontext.parse(text)
    except ValueError:
        fences = list(itertools.islice(_FENCE.finditer(text), 8))
        for opening, closing in itertools.combinations(fences, 2):
            with contextlib.suppress(ValueError):
                return jsontext.parse(text[opening.end() : closing.start()])
        raise
