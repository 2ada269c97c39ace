"""An input file as rows under named columns.

All of it is checked and copied before any request is paid for, and the rows come from the copy.
"""

from __future__ import annotations

import argparse
import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ...batch.spool import Spool
from ...errors import ConfigError
from ..terminal import note
from .template import fold
from .text import TextFile
from .workbook import Workbook

_ZIP = b"PK\x03\x04"
_NOT_READ = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password",
    b"%PDF-": "a PDF",
    b"\x1f\x8b": "compressed",
}

#: A row's values by the index of their column. Some may be left out.
Row = dict[int, Any]


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help="a CSV, TSV, .xlsx, JSON Lines or plain text file")
    parser.add_argument("--encoding", metavar="NAME", help="the input's, such as gbk or cp1251")
    parser.add_argument("--sheet", metavar="NAME", help="a workbook's sheet, by name or number")


class Table:
    """`wanted` are the columns that must be there, by their folded names."""

    def __init__(
        self,
        path: str,
        wanted: Mapping[str, str],
        *,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> None:
        self.path = path
        self._digest = _digest(path)
        source = _source(path, wanted, encoding, sheet)
        self.encoding, self.delimiter = source.encoding, source.delimiter
        self.is_json = source.is_json
        #: How many rows stand above the header.
        self.skipped = source.skipped
        #: The sheet that was picked from several.
        self.sheet = source.sheet if isinstance(source, Workbook) and source.has_choice else None
        self._rows: Spool[Row] = Spool()
        used: set[int] = set()
        for row in source.rows():
            self._rows.append(row)
            used.update(index for index, value in row.items() if value != "")
        self.size, self.columns = len(self._rows), source.columns
        #: The names of columns that a workbook has as numbers or dates.
        self.typed_names = source.typed_names if isinstance(source, Workbook) else {}
        if not self.size:
            raise ConfigError(f"{path} has no rows")
        #: The columns to keep: spreadsheets add nameless, empty ones.
        self.kept = [i for i, name in enumerate(self.columns) if name or i in used]
        self._wanted = {name: self._locate(name, typed) for name, typed in wanted.items()}

    def note_guesses(self) -> None:
        """Say where the rows were found, if a person might have meant others."""
        if self.sheet is not None:
            note(f"reading the sheet {self.sheet}; --sheet chooses another")
        if self.skipped:
            note(f"the header is row {self.skipped + 1}; the rows above it are left out")

    def values(self, row: Row) -> dict[str, Any]:
        """Return the wanted values of a row, by folded name."""
        return {
            name: next((row[index] for index in indexes if index in row), None)
            for name, indexes in self._wanted.items()
        }

    def __iter__(self) -> Iterator[Row]:
        yield from self._rows
        self.check_unchanged()

    def check_unchanged(self) -> None:
        if not os.path.isfile(self.path) or _digest(self.path) != self._digest:
            raise ConfigError(
                f"{self.path} changed during the run. Run the command again: "
                "finished rows that are still the same cost nothing."
            )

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


def _digest(path: str) -> bytes:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"{path} is not a regular file")
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    return digest.digest()


def _source(
    path: str, wanted: Mapping[str, str], encoding: str | None, sheet: str | None
) -> TextFile | Workbook:
    with open(path, "rb") as file:
        start = file.read(8)
    for mark, kind in _NOT_READ.items():
        if start.startswith(mark):
            raise ConfigError(f"{path} is {kind}. Save it as CSV, or as a plain .xlsx file.")
    if start.startswith(_ZIP):
        return Workbook(path, wanted, sheet)
    if sheet is not None:
        raise ConfigError(f"--sheet is for a workbook, and {path} is text")
    return TextFile(path, wanted, encoding)
