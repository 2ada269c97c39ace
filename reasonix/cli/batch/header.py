"""Finding the row that names a table's columns, below any title."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ...errors import ConfigError
from .template import fold

HEADER_WITHIN = 50


class Line(NamedTuple):
    """One of a table's first rows. `position` counts from 0, blank rows included."""

    position: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def names(self, wanted: Iterable[str]) -> bool:
        return set(wanted) <= set(map(fold, self.cells))


def header_among(lines: list[Line], wanted: Iterable[str]) -> Line | None:
    """Return the first of `lines`, none of them blank, that has all the `wanted` names."""
    index = next((index for index, line in enumerate(lines) if line.names(wanted)), None)
    if index is None:
        return None
    if index + 1 < len(lines) and _is_title(lines[index], lines[index + 1], wanted):
        index += 1
    if index > 0 and _is_data(lines[index], lines[index - 1]):
        return None
    return lines[index]


def _is_title(line: Line, below: Line, wanted: Iterable[str]) -> bool:
    """A title may happen to be the name of a column."""
    return line.filled == 1 and below.filled > 1 and below.names(wanted)


def _is_data(line: Line, above: Line) -> bool:
    """Right below a row that is as full, it is data that happens to hold the names."""
    return above.position == line.position - 1 and above.filled >= max(2, line.filled)


def no_header(
    source: str, guesses: Iterable[Line], wanted: Mapping[str, str], advice: str = ""
) -> ConfigError:
    """Return the error that shows the widest of `guesses`, and what it lacks."""
    widest = max(guesses, key=lambda line: (len(line.cells), -line.position), default=Line(0, []))
    absent = [typed for name, typed in wanted.items() if not widest.names([name])]
    names = ", ".join(f"{{{name}}}" for name in absent)
    return ConfigError(
        f"{source} has no header with a column for {names}. "
        f"It seems to have: {', '.join(widest.cells)[:300] or 'nothing'}.{advice}"
    )
