"""A prompt with ``{column}`` placeholders."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from ...errors import ConfigError, ReasonixError
from .cells import as_text

# Not str.format: a prompt may show JSON, and a name must not reach an attribute.
_BRACES = re.compile(r"\{(\{.*?\})\}|\{([^{}\"'\n]*[^\s{}\"'][^{}\"'\n]*)\}", re.DOTALL)


def fold(name: str) -> str:
    """Return the form in which two names of a column are compared."""
    return " ".join(
        re.sub(r"[_\ufeff-]", " ", unicodedata.normalize("NFKC", name)).casefold().split()
    )


class EmptyRow(ReasonixError):
    """A row with nothing to ask about, such as one of totals or units."""


class Template:
    """With `constant`, it may have no placeholder."""

    def __init__(self, text: str, *, constant: bool = False) -> None:
        self._text = text
        #: The placeholders as they were typed, by their folded names.
        self.names = {fold(name): name for _, name in _BRACES.findall(text) if name}
        if not self.names and not constant:
            raise ConfigError("the prompt needs a placeholder for a column, such as {text}")

    def is_empty(self, values: Mapping[str, Any]) -> bool:
        return not any(as_text(values.get(name)).strip() for name in self.names)

    def fill(self, values: Mapping[str, Any], *, even_empty: bool = False) -> str:
        """Return the text for a row's `values`, which are keyed by folded names."""
        if not even_empty and self.is_empty(values):
            raise EmptyRow("not sent: every cell that the prompt uses is empty")
        return _BRACES.sub(lambda match: match[1] or as_text(values[fold(match[2])]), self._text)
