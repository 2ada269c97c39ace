"""A batch's input file, as people save it: CSV, TSV, JSON Lines or plain lines.

The file is read once to check it, before any request is paid for, and again for its rows.
"""

from __future__ import annotations

import contextlib
import csv
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ...errors import ConfigError
from ...formats import jsontext, textfile
from .template import fold

MAX_CELL = 16 * 2**20
HEADER_WITHIN = 50

JSON_LINES = (".jsonl", ".ndjson", ".json")
DELIMITED = (".csv", ".tsv", ".tab")

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # A delimiter that no text holds, so that a lone column may hold any other.
_NOT_TEXT = {b"PK\x03\x04": "a workbook or archive", b"\xd0\xcf\x11\xe0": "a workbook"}
_NOT_TEXT |= {b"%PDF-": "a PDF", b"\x1f\x8b": "compressed"}

#: A row's values by the index of their column. Only JSON Lines leaves some out.
Row = dict[int, Any]


class _Header(NamedTuple):
    cells: list[str]
    position: int
    delimiter: str
    padded: bool


class Table:
    """`wanted` are the columns that must be there, by their folded names."""

    def __init__(self, path: str, wanted: Mapping[str, str]) -> None:
        self.path = path
        self.encoding = _encoding(path)
        self.columns: list[str] = []
        csv.field_size_limit(MAX_CELL)
        suffix = os.path.splitext(path)[1].lower()
        self.is_json = suffix in JSON_LINES or (suffix not in DELIMITED and self._looks_like_json())
        self._header = None if self.is_json else self._find_header(wanted, suffix in DELIMITED)
        if not self.is_json:
            self.columns = (
                [cell.strip() for cell in self._header.cells] if self._header else ["text"]
            )
        self.size = 0
        used: set[int] = set()
        for row in self:
            self.size += 1
            used.update(index for index, value in row.items() if value != "")
        if not self.size:
            raise ConfigError(f"{path} has no rows")
        #: The columns to keep: spreadsheets add nameless, empty ones.
        self.kept = [i for i, name in enumerate(self.columns) if name or i in used]
        self._wanted = {name: self._locate(name, typed) for name, typed in wanted.items()}

    @property
    def delimiter(self) -> str | None:
        return self._header.delimiter if self._header else None

    @property
    def skipped(self) -> int:
        """How many rows stand above the header."""
        return self._header.position if self._header else 0

    def values(self, row: Row) -> dict[str, Any]:
        """Return the wanted values of a row, by folded name."""
        return {
            name: next((row[index] for index in indexes if index in row), None)
            for name, indexes in self._wanted.items()
        }

    def __iter__(self) -> Iterator[Row]:
        with self._open() as file:
            if self.is_json:
                yield from self._json_rows(file)
            elif self._header:
                yield from self._delimited_rows(file, self._header)
            else:
                yield from ({0: line.strip()} for line in file if line.strip())

    @contextlib.contextmanager
    def _open(self) -> Iterator[Iterator[str]]:
        try:
            with open(self.path, encoding=self.encoding) as file:
                yield textfile.unfenced(file)
        except UnicodeError:
            raise ConfigError(
                f"{self.path} is not valid {self.encoding}. Save it as UTF-8."
            ) from None

    def _looks_like_json(self) -> bool:
        with self._open() as file:
            return (
                jsontext.parse_object(next((line for line in file if line.strip()), "")) is not None
            )

    def _find_header(self, wanted: Mapping[str, str], must: bool) -> _Header | None:
        """Return the first row that names the wanted columns, split the way that gives most."""
        found: list[_Header] = []
        likely: list[tuple[int, list[str]]] = [(0, [])]
        for delimiter, padded in itertools.product(_DELIMITERS, (False, True)):
            rows = self._first_rows(delimiter, padded)
            likely += rows[:3]
            fitting = [wanted.keys() <= set(map(fold, cells)) for _, cells in rows]
            if any(fitting):
                # The next row too, because a title may happen to be the name of a column.
                first = fitting.index(True)
                candidates = itertools.compress(rows[first : first + 2], fitting[first:])
                position, cells = max(candidates, key=lambda row: _filled(row[1]) > 1)
                spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                # Right below a row that is as full, it is data that happens to hold the names.
                if _filled(dict(rows).get(position - 1, [])) < max(2, _filled(cells)):
                    found.append(_Header(cells, position, delimiter, padded or spaced))
        best = min(found, key=lambda h: (-len(h.cells), h.position), default=None)
        if (
            wanted.keys() == {"text"}
            and not must
            and (not best or best.position or len(best.cells) < 2 or best.delimiter != "\t")
        ):
            return None
        if best is None:
            widest = max(likely, key=lambda row: (len(row[1]), -row[0]))[1]
            absent = [typed for name, typed in wanted.items() if name not in map(fold, widest)]
            names = ", ".join(f"{{{name}}}" for name in absent)
            plain = "" if must else " A file of plain lines has only {text}."
            raise ConfigError(
                f"{self.path} has no header with a column for {names}. "
                f"It seems to have: {', '.join(widest)[:300] or 'nothing'}.{plain}"
            )
        return best if len(best.cells) > 1 else best._replace(delimiter=_ONE_COLUMN)

    def _first_rows(self, delimiter: str, padded: bool) -> list[tuple[int, list[str]]]:
        """Return the rows among which the header must be, with their positions."""
        rows: list[tuple[int, list[str]]] = []
        with self._open() as file, contextlib.suppress(csv.Error):
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=padded)
            rows += enumerate(itertools.islice(reader, HEADER_WITHIN))
        return [(position, cells) for position, cells in rows if "".join(cells).strip()]

    def _delimited_rows(self, lines: Iterable[str], header: _Header) -> Iterator[Row]:
        rows = csv.reader(
            lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True
        )
        width, start = len(header.cells), 1
        try:
            for position, cells in enumerate(rows):
                if position > header.position and any(cell.strip() for cell in cells):
                    if any(cell.strip() for cell in cells[width:]):
                        raise csv.Error(f"{len(cells)} cells under a header of {width}")
                    if header.delimiter == "\t" and any("\n" in c and "\t" in c for c in cells):
                        raise csv.Error("a quote opens a cell that takes in the next rows")
                    yield dict(enumerate([*cells, *[""] * width][:width]))
                start = rows.line_num + 1
        except csv.Error as error:
            raise ConfigError(
                f"{self.path}, line {start}: {error}. "
                'Put a cell that holds a separator or a quote in quotes, and double its own (").'
            ) from None

    def _json_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        places = {name: index for index, name in enumerate(self.columns)}
        for value in self._json_values(lines):
            record = value if isinstance(value, dict) else {"text": value}
            for name in record:
                if places.setdefault(name, len(places)) == len(self.columns):
                    self.columns.append(name)
            yield {places[name]: item for name, item in record.items()}

    def _json_values(self, lines: Iterator[str]) -> Iterator[Any]:
        for number, line in enumerate(lines, 1):
            text = line.lstrip("\ufeff").strip().removesuffix(",")
            try:
                if text.startswith("["):  # One array of all the rows, which has to fit in memory.
                    yield from jsontext.parse(line + "".join(lines))
                elif text and not text.startswith(("#", "//")):
                    yield jsontext.parse(text)
            except ValueError as error:
                raise ConfigError(
                    f"{self.path}, line {number + getattr(error, 'lineno', 1) - 1}: "
                    f"{getattr(error, 'msg', error)}. JSON Lines has one whole object on each line."
                ) from None

    def _locate(self, name: str, typed: str) -> list[int]:
        alike = [i for i, column in enumerate(self.columns) if fold(column) == name]
        exact = [i for i in alike if self.columns[i] == typed]
        if not alike:
            raise ConfigError(
                f"{self.path} has no column for {{{typed}}}. "
                f"It has: {', '.join(self.columns)[:300]}."
            )
        if self.is_json:  # Its rows may spell a key in different ways.
            return exact + alike
        if len(exact or alike) > 1:
            raise ConfigError(f"{self.path} has more than one column for {{{typed}}}. Rename one.")
        return exact or alike


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _encoding(path: str) -> str:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"{path} is not a regular file")
    try:
        with open(path, "rb") as file:
            start = file.read(8)
            file.seek(0)
            encoding = textfile.encoding_of(file)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    for mark, kind in _NOT_TEXT.items():
        if start.startswith(mark):
            raise ConfigError(f"{path} is {kind}, not text. Save it as CSV.")
    return encoding
