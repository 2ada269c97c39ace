"""Reading and writing .xlsx workbooks, with openpyxl.

`openpyxl.load_workbook` checks fonts, fills, views and charts more strictly than Excel does, and
refuses workbooks for them. In its streaming mode it also tells nothing of merged or hidden cells.
So we call its parsers for just the parts that hold values, and read the number formats ourselves.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from ...errors import ConfigError
from .cells import Cell, as_exact, as_shown, format_codes
from .header import HEADER_WITHIN, Line, find_header, fold, no_header

MAX_INFLATED = 256 * 2**20
#: Past SMALL bytes, a workbook may inflate to so many times its size. Real ones stay under 30.
MAX_RATIO, SMALL = 100, 16 * 2**20
MAX_CELLS = 20_000_000
#: Excel's own limits.
MAX_ROWS, MAX_COLUMNS, MAX_TEXT = 1_048_576, 16_384, 32_767

#: The built-in formats of dates and times in East Asian and Thai Excel, which openpyxl lacks.
_LOCAL_DATES = dict.fromkeys([*range(27, 37), *range(50, 59), *range(71, 82)], "yyyy-mm-dd h:mm:ss")
_MERGED = re.compile(rb"""mergeCell ref=["']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})["']""")
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_ESCAPED_CONTROL = re.compile("_x00[01][0-9A-F]_")


def library() -> Any:
    """Import and return openpyxl, or say how to install it."""
    try:
        import openpyxl
    except ImportError:
        raise ConfigError('a workbook needs openpyxl: pip install "reasonix[xlsx]"') from None
    return openpyxl


class _Sheet(NamedTuple):
    title: str
    is_visible: bool
    #: The name of its XML in the archive.
    part: str


class _Uncalculated(str):
    """The text of a formula that has no saved value."""


class Workbook:
    """The rows of `sheet`, or else of the first visible sheet that has the `wanted` columns."""

    def __init__(self, path: str, wanted: Mapping[str, str], sheet: str | None) -> None:
        self._path = path
        self._wanted = wanted
        #: The indexes of hidden columns, and of hidden ones among the rows, once they are read.
        self.hidden_columns: set[int] = set()
        self.hidden_rows: set[int] = set()
        with self._open() as file:
            self._read_index(file)
            candidates = self._candidates(sheet)
            self._sheet, header = self._find_header(file, candidates)
        #: The sheet's title, if a person might have meant another one.
        self.chosen_sheet = self._sheet.title if len(candidates) > 1 else None
        self.skipped = header.position
        #: A cell to the right of the header adds a nameless one, as it is read.
        self.columns = [cell.strip() for cell in header.cells]
        #: The header's numbers and dates, by column, once it is read.
        self.typed_names: dict[int, Cell] = {}

    def rows(self) -> Iterator[dict[int, Any]]:
        """Yield each row below the header that is not blank, by the indexes of its columns."""
        needed = [index for index, name in enumerate(self.columns) if fold(name) in self._wanted]
        header, count = self.skipped + 1, 0
        with self._open() as file:
            for number, values, is_hidden in self._grid(file, self._sheet, header):
                if number == header:
                    self.typed_names = {i: v for i, v in enumerate(values) if isinstance(v, Cell)}
                elif number > header and any(isinstance(v, Cell) or v.strip() for v in values):
                    self.columns += [""] * (len(values) - len(self.columns))
                    row = dict(enumerate(values + [""] * (len(self.columns) - len(values))))
                    self._check_calculated(number, row, needed)
                    if is_hidden:
                        self.hidden_rows.add(count)
                    count += 1
                    yield row

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        """Yield the file. Whatever goes wrong meanwhile becomes a `ConfigError`."""
        try:
            with open(self._path, "rb") as file, warnings.catch_warnings():
                warnings.simplefilter("ignore")  # openpyxl's, of what it passes over.
                yield file
        except ConfigError:
            raise
        except Exception as error:  # noqa: BLE001  (openpyxl raises whatever it stumbles over.)
            raise ConfigError(
                f"{self._path} is not a workbook that can be read ({error!r:.200}). "
                "Save it as CSV, or again as .xlsx."
            ) from None

    def _read_index(self, file: IO[bytes]) -> None:
        """Read the list of sheets, and what they share: texts, formats and the first date."""
        self._check_archive(file)
        reader = library().reader.excel.ExcelReader(file, read_only=True, keep_links=False)
        reader.read_manifest()
        reader.read_strings()
        reader.read_workbook()
        self._strings, self._epoch = reader.shared_strings, reader.wb.epoch
        self._formats = _number_formats(reader)
        self._sheets = [
            _Sheet(sheet.name, sheet.state == "visible", link.target)
            for sheet, link in reader.parser.find_sheets()
            if link.target in reader.valid_files and "chartsheet" not in link.Type
        ]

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

    def _candidates(self, name: str | None) -> list[_Sheet]:
        """Return the sheet that has this title or number, or else all that are visible."""
        sheets = self._sheets
        if name is None:
            return [sheet for sheet in sheets if sheet.is_visible]
        named = [sheet for sheet in sheets if sheet.title == name]
        named += [sheet for sheet in sheets if fold(sheet.title) == fold(name)]
        named += [sheet for number, sheet in enumerate(sheets, 1) if str(number) == name]
        if not named:
            titles = ", ".join(sheet.title for sheet in sheets)[:300]
            raise ConfigError(f"{self._path} has no sheet {name!r}. It has: {titles}.")
        return named[:1]

    def _find_header(self, file: IO[bytes], sheets: Iterable[_Sheet]) -> tuple[_Sheet, Line]:
        readings = []
        for sheet in sheets:
            rows = itertools.islice(self._grid(file, sheet), HEADER_WITHIN)
            lines = [Line(number - 1, list(map(as_shown, values))) for number, values, _ in rows]
            readings.append([line for line in lines if line.filled])
            if header := find_header(readings[-1], self._wanted):
                return sheet, header
            if any(line.has_names(self._wanted) for line in lines):
                # This may be the sheet that was meant, so no later one is taken for it.
                where = f"{self._path}, sheet {sheet.title} (--sheet chooses another)"
                raise no_header(where, readings[-1:], self._wanted)
        raise no_header(self._path, readings, self._wanted)

    def _grid(
        self, file: IO[bytes], sheet: _Sheet, header: int = 0
    ) -> Iterator[tuple[int, list[Any], bool]]:
        """Yield each row's number, its values up to the last, and whether it is hidden.

        A merged cell is in each row that it spans, but none reaches down from the `header` row.
        """
        spanning: dict[int, tuple[int, Any]] = {}  # By column: the last row, and the value.
        widest = total = 0
        with zipfile.ZipFile(file) as archive, archive.open(sheet.part) as xml:
            merged = _merged_cells(archive, sheet.part)
            for number, values, is_hidden in self._parse_rows(xml):
                spanning = {index: span for index, span in spanning.items() if span[0] >= number}
                values.update({index: value for index, (_, value) in spanning.items()})
                for index, last in merged.get(number, ()):
                    spanning[index] = last, values.get(index, "")
                if number == header:
                    spanning = {}
                width = max((index + 1 for index, v in values.items() if v != ""), default=0)
                widest = max(widest, width)  # Each row that is kept is filled up to that.
                total += max(len(values), widest if width else 0)
                if number > MAX_ROWS or total > MAX_CELLS:
                    raise self._too_large(f"is over the limit of {MAX_CELLS:,} cells or of rows")
                yield number, [values.get(index, "") for index in range(width)], is_hidden

    def _parse_rows(self, xml: IO[bytes]) -> Iterator[tuple[int, dict[int, Any], bool]]:
        """Yield rows as `_grid` does, with their values by column, and note the hidden columns."""
        from openpyxl.worksheet._reader import COL_TAG, FORMULA_TAG, ROW_TAG, WorkSheetParser
        from openpyxl.xml.functions import iterparse

        parser, last = WorkSheetParser(None, self._strings, data_only=True), 0
        self.hidden_columns = set()
        for _, element in iterparse(xml):
            if element.tag == COL_TAG and _is_hidden(element, "width"):
                first, end = int(element.get("min")), min(int(element.get("max")), MAX_COLUMNS)
                self.hidden_columns.update(range(max(first, 1) - 1, end))
            elif element.tag == ROW_TAG:
                number, cells = parser.parse_row(element)
                parser.row_dimensions.clear()  # Else it grows with each row.
                values = {}
                for cell, source in zip(cells, element):
                    value = self._value(cell)
                    # A formula whose result is empty text has another type than "n".
                    is_blank = cell["value"] is None and cell["data_type"] == "n"
                    if is_blank and source.find(FORMULA_TAG) is not None:
                        formula = parser.parse_formula(source)
                        value = _Uncalculated(getattr(formula, "text", formula))
                    values[cell["column"] - 1] = value
                yield from ((blank, {}, False) for blank in range(last + 1, number))
                yield number, values, _is_hidden(element, "ht")
                last = number
                element.clear()

    def _value(self, cell: dict[str, Any]) -> str | Cell:
        value = cell["value"]
        if value is None or isinstance(value, str):
            text = _ESCAPED_CONTROL.sub(lambda escape: chr(int(escape[0][2:6], 16)), value or "")
            return text.replace("\r\n", "\n")
        format = self._formats.get(cell["style_id"], "General")
        if cell["data_type"] == "n":
            value = _as_date(value, format, self._epoch)
        return Cell(value, format)

    def _check_calculated(self, number: int, row: dict[int, Any], needed: list[int]) -> None:
        for index in needed:
            if isinstance(row[index], _Uncalculated):
                column = library().utils.get_column_letter(index + 1)
                raise ConfigError(
                    f"{self._path}, cell {column}{number}: its formula was never calculated. "
                    "Open the workbook in a spreadsheet program, and save it."
                )


def _number_formats(reader: Any) -> dict[int, str]:
    """Return the number format of each style that cells can have, by the style's index."""
    from openpyxl.styles.numbers import BUILTIN_FORMATS
    from openpyxl.xml.constants import ARC_STYLE, STYLES_TYPE
    from openpyxl.xml.functions import fromstring

    listed = reader.package.find(STYLES_TYPE)
    part = listed.PartName[1:] if listed else ARC_STYLE
    if part not in reader.valid_files:
        return {}
    styles = fromstring(reader.archive.read(part))
    codes = {str(id): code for id, code in {**_LOCAL_DATES, **BUILTIN_FORMATS}.items()}
    for custom in styles.iterfind("{*}numFmts//{*}numFmt"):
        codes[custom.get("numFmtId")] = custom.get("formatCode")
    formats = {}
    for index, style in enumerate(styles.iterfind("{*}cellXfs/*")):
        # Some programs wrap a style in a choice between their own form and the standard one.
        id = next((each.get("numFmtId") for each in style.iter() if each.get("numFmtId")), "0")
        formats[index] = codes.get(id) or "General"
    return formats


def _as_date(number: float, format: str, epoch: Any) -> Any:
    """Return the date, time or duration that `format` makes of a number, or else the number."""
    codes = re.sub(r"(?<=[s\]])\.0+", "", format_codes(format))
    # With digits of its own, as in 0.00 USD, a format is one for numbers.
    if re.search("[dmhys]", codes) and not re.search("[#0?]|general", codes):
        is_duration = "[" in codes
        if is_duration or number >= 0:
            with contextlib.suppress(OverflowError, ValueError):
                return library().utils.datetime.from_excel(number, epoch, timedelta=is_duration)
    return number


def _is_hidden(element: Any, size: str) -> bool:
    """Tell whether a row or column is hidden, or has 0 for its attribute `size`."""
    return element.get("hidden") in ("1", "true") or element.get(size) in ("0", "0.0")


def _merged_cells(archive: zipfile.ZipFile, part: str) -> dict[int, set[tuple[int, int]]]:
    """Return merged cells' columns and last rows, by first row. A sheet lists them at its end."""
    column_of = library().utils.column_index_from_string
    merged: dict[int, set[tuple[int, int]]] = {}
    text = b""
    with archive.open(part) as xml:
        while block := xml.read(2**20):
            text = text[-64:] + block
            for column, first, last in _MERGED.findall(text):
                span = column_of(column.decode()) - 1, int(last)
                merged.setdefault(int(first), set()).add(span)
    return merged


def write(
    file: IO[bytes],
    rows: Iterable[Sequence[Any]],
    hidden_columns: Collection[int],
    hidden_rows: Collection[int],
) -> None:
    """Write one sheet, whose first row is its header. Indexes count from 0, below the header."""
    openpyxl = library()
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"
    for index in hidden_columns:
        sheet.column_dimensions[openpyxl.utils.get_column_letter(index + 1)].hidden = True
    for number, row in enumerate(rows, 1):
        if number - 2 in hidden_rows:
            sheet.row_dimensions[number].hidden = True
        sheet.append([_filled(openpyxl.cell.WriteOnlyCell(sheet), value) for value in row])
        sheet.row_dimensions.clear()  # The row is written, and memory is to stay flat.
    book.save(file)


def _filled(cell: Any, value: Any) -> Any:
    if isinstance(value, Cell):
        cell.value, cell.number_format = value
    elif isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15):
        cell.value = value
    elif text := _NOT_XML.sub("", as_exact(value)):
        cell.value = text[:MAX_TEXT]
        cell.data_type = "s"  # Else "=1+1" would be a formula, and "#N/A" an error.
    return cell
