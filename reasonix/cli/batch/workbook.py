"""Reading and writing .xlsx workbooks, with openpyxl."""

from __future__ import annotations

import contextlib
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from ...errors import ConfigError
from .cells import Cell, as_text
from .header import HEADER_WITHIN, Line, header_among, no_header
from .template import fold

MAX_INFLATED = 256 * 2**20
#: Past SMALL bytes, a workbook may inflate to so many times its size. Real ones stay under 30.
MAX_RATIO, SMALL = 100, 16 * 2**20
MAX_CELLS = 20_000_000
#: Excel's own limits.
MAX_ROWS, MAX_TEXT = 1_048_576, 32_767

_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"')
_FORMULA = re.compile(rb"<(\w{1,9}:)?f[ >]")
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_ESCAPED_CONTROL = re.compile("_x00[01][0-9A-F]_")


def library() -> Any:
    try:
        import openpyxl
    except ImportError:
        raise ConfigError("a workbook needs openpyxl: pip install 'reasonix[xlsx]'") from None
    return openpyxl


class Workbook:
    """The rows of `sheet`, or else of the first visible sheet that has the `wanted` columns."""

    encoding, delimiter, is_json = "utf-8-sig", None, False

    def __init__(self, path: str, wanted: Mapping[str, str], sheet: str | None) -> None:
        self._path = path
        self._wanted = wanted
        with self._open(values=True) as book:
            self.sheet, header = self._find_header(self._candidates(book, sheet))
            #: Whether a person might have meant another sheet.
            self.has_choice = sheet is None and len(self._candidates(book, None)) > 1
        self.skipped = header.position
        #: A cell to the right of the header adds a nameless one, as it is read.
        self.columns = [cell.strip() for cell in header.cells]
        #: The header's numbers and dates, by column, once it is read.
        self.typed_names: dict[int, Cell] = {}

    def rows(self) -> Iterator[dict[int, Any]]:
        with self._open(values=True) as book:
            grid = self._grid(book[self.sheet], check=True)
            names = enumerate(next(itertools.islice(grid, self.skipped, None), []))
            self.typed_names = {index: name for index, name in names if isinstance(name, Cell)}
            for values in grid:
                if any(isinstance(value, Cell) or value.strip() for value in values):
                    self.columns += [""] * (len(values) - len(self.columns))
                    yield dict(enumerate(values + [""] * (len(self.columns) - len(values))))

    @contextlib.contextmanager
    def _open(self, *, values: bool) -> Iterator[Any]:
        try:
            with open(self._path, "rb") as file, warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Of styles and extensions that it passes over.
                self._check_archive(file)
                load = library().load_workbook
                yield load(file, read_only=True, data_only=values, keep_links=False)
        except ConfigError:
            raise
        except Exception as error:  # noqa: BLE001  (openpyxl raises whatever it stumbles over.)
            raise ConfigError(
                f"{self._path} is not a workbook that can be read ({error!r:.200}). "
                "Save it as CSV, or again as .xlsx."
            ) from None

    def _check_archive(self, file: IO[bytes]) -> None:
        limit = min(MAX_INFLATED, max(SMALL, MAX_RATIO * file.seek(0, 2)))
        with zipfile.ZipFile(file) as archive:
            # zipfile reads no further than the size that a part declares.
            if sum(part.file_size for part in archive.infolist()) > limit:
                raise self._too_large(f"inflates past its limit of {limit >> 20} MiB")
            for part in archive.infolist():
                with archive.open(part) as content:
                    start = content.read(4096).replace(b"\0", b"")
                if part.filename.endswith((".xml", ".rels")) and b"<!ENTITY" in start:
                    raise self._too_large("declares XML entities, which can inflate past any limit")

    def _too_large(self, how: str) -> ConfigError:
        return ConfigError(f"{self._path} {how}. Save the sheet as CSV.")

    def _candidates(self, book: Any, name: str | None) -> list[Any]:
        sheets = book.worksheets
        if name is None:
            return [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        named = [sheet for sheet in sheets if sheet.title == name]
        named += [sheet for sheet in sheets if fold(sheet.title) == fold(name)]
        named += [sheet for number, sheet in enumerate(sheets, 1) if str(number) == name]
        if not named:
            titles = ", ".join(sheet.title for sheet in sheets)[:300]
            raise ConfigError(f"{self._path} has no sheet {name!r}. It has: {titles}.")
        return named[:1]

    def _find_header(self, sheets: Iterable[Any]) -> tuple[str, Line]:
        guesses: list[Line] = []
        for sheet in sheets:
            rows = enumerate(itertools.islice(self._grid(sheet, check=False), HEADER_WITHIN))
            lines = [Line(position, list(map(as_text, values))) for position, values in rows]
            lines = [line for line in lines if line.filled]
            if header := header_among(lines, self._wanted):
                return sheet.title, header
            guesses += lines[:3]
        raise no_header(self._path, guesses, self._wanted)

    def _grid(self, sheet: Any, *, check: bool) -> Iterator[list[Any]]:
        """Yield each row's values, up to its last. A merged cell is in each row that it spans."""
        merged, has_formulas = _survey(sheet)
        spanning: dict[int, tuple[int, Any]] = {}
        widest = total = 0
        with contextlib.ExitStack() as stack:
            formulas: Iterator[Sequence[Any]] = itertools.repeat(())
            if check and has_formulas:
                formulas = _cells(stack.enter_context(self._open(values=False))[sheet.title])
            for number, (cells, sources) in enumerate(zip(_cells(sheet), formulas), 1):
                values = {index: _value(cell) for index, cell in enumerate(cells)}
                for index, source in enumerate(sources):
                    if source.data_type == "f" and _is_uncalculated(cells[index]):
                        values[index] = self._formula_text(source, index)
                spanning = {index: span for index, span in spanning.items() if span[0] >= number}
                values.update({index: value for index, (_, value) in spanning.items()})
                for index, last in merged.get(number, ()):
                    spanning[index] = last, values.get(index, "")
                width = max((index + 1 for index, v in values.items() if v != ""), default=0)
                widest = max(widest, width)  # Each row that is kept is filled up to that.
                total += max(len(values), widest if width else 0)
                if number > MAX_ROWS or total > MAX_CELLS:
                    raise self._too_large(f"is over the limit of {MAX_CELLS:,} cells or of rows")
                yield [values.get(index, "") for index in range(width)]

    def _formula_text(self, cell: Any, index: int) -> str:
        is_wanted = index < len(self.columns) and fold(self.columns[index]) in self._wanted
        if is_wanted and cell.row > self.skipped + 1:
            raise ConfigError(
                f"{self._path}, cell {cell.coordinate}: its formula was never calculated. "
                "Open the workbook in a spreadsheet program, and save it."
            )
        return str(getattr(cell.value, "text", cell.value))


def _cells(sheet: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # Many programs write wrong ones.
    yield from sheet.iter_rows()


def _survey(sheet: Any) -> tuple[dict[int, set[tuple[int, int]]], bool]:
    """Return merged cells' columns and last rows, by first row; and whether there are formulas.

    openpyxl tells of merged cells only when it holds the whole sheet in memory.
    """
    column_of = library().utils.column_index_from_string
    merged: dict[int, set[tuple[int, int]]] = {}
    has_formulas, text = False, b""
    with sheet._get_source() as source:
        while block := source.read(2**20):
            text = text[-64:] + block
            has_formulas = has_formulas or _FORMULA.search(text) is not None
            for column, first, last in _MERGED.findall(text):
                merged.setdefault(int(first), set()).add(
                    (column_of(column.decode()) - 1, int(last))
                )
    return merged, has_formulas


def _is_uncalculated(cell: Any) -> bool:
    """A formula whose result is empty text has a type of its own."""
    return cell.value is None and cell.data_type == "n"


def _value(cell: Any) -> str | Cell:
    if cell.value is None:
        return ""
    if not isinstance(cell.value, str):
        return Cell(cell.value, cell.number_format or "General")
    text = _ESCAPED_CONTROL.sub(lambda escape: chr(int(escape[0][2:6], 16)), cell.value)
    return text.replace("\r\n", "\n")


def write(file: IO[bytes], rows: Iterable[Sequence[Any]]) -> None:
    """Write one sheet, whose first row is its header."""
    openpyxl = library()
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"
    for row in rows:
        sheet.append([_written(openpyxl.cell.WriteOnlyCell(sheet), value) for value in row])
    book.save(file)


def _written(cell: Any, value: Any) -> Any:
    if isinstance(value, Cell):
        cell.value, cell.number_format = value
    elif isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15):
        cell.value = value
    elif text := _NOT_XML.sub("", as_text(value)):
        cell.value = text[:MAX_TEXT]
        cell.data_type = "s"  # Else "=1+1" would be a formula, and "#N/A" an error.
    return cell
