import contextlib
import datetime
import io
import re
import sys
import zipfile

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from reasonix import ConfigError
from reasonix.cli.tables import workbook
from reasonix.cli.tables.cells import Cell, as_exact, as_json, as_shown
from reasonix.cli.tables.table import Table

openpyxl = pytest.importorskip("openpyxl")

SHEET = "xl/worksheets/sheet1.xml"
CLEAN = [["id", "Review text"], [1, "café"], [2, "two\nlines"]]
STYLES, BOOK = "xl/styles.xml", "xl/workbook.xml"
DAY = datetime.datetime(2026, 3, 1)


def saved(*sheets, edit=lambda book: None):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"Tab {number}") if number else book.active
        for row in rows:
            sheet.append(row)
    edit(book)
    book.save(file)
    return file.getvalue()


def rewritten(data, old, new, part=SHEET):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as given, zipfile.ZipFile(file, "w", 8) as made:
        assert old in given.read(part)
        for name in given.namelist():
            made.writestr(name, given.read(name).replace(old, new if name == part else old))
    return file.getvalue()


def table_of(folder, data, **options):
    (folder / "in.xlsx").write_bytes(data)
    return Table(str(folder / "in.xlsx"), {"id": "id", "review text": "review_text"}, **options)


@pytest.fixture
def read(tmp_path):
    def run(data, **options):
        table = table_of(tmp_path, data, **options)
        return [tuple(map(as_shown, table.values(row).values())) for row in table]

    return run


def hide_first(book):
    book.worksheets[0].sheet_state, book.active = "hidden", 1


def paint(book):
    book.active["Z90"].number_format = "0.00"


@pytest.mark.parametrize(
    "make",
    [
        lambda: saved(CLEAN),
        lambda: saved([["Reviews"], [], *CLEAN], edit=lambda b: b.active.merge_cells("A1:B1")),
        lambda: saved([[], *([None, *row] for row in CLEAN)]),
        lambda: saved([[" ID", "REVIEW\nTEXT "], CLEAN[1], [], [" "], [*CLEAN[2], "a side note"]]),
        lambda: saved([["Read me first"]], CLEAN),
        lambda: saved([CLEAN[0], [9, "old"]], CLEAN, edit=hide_first),
        lambda: saved(CLEAN, edit=paint),
        lambda: rewritten(saved(CLEAN), b'ref="A1:B3"', b'ref="A1"'),
        lambda: rewritten(saved(CLEAN), b"<v>2</v>", b"<f>A2+1</f><v>2.0</v>"),
        lambda: saved([*CLEAN[:2], [2, "two_x000D_\nlines"]]),
    ],
    ids=range(10),
)
def test_a_workbook_reads_the_same_however_it_was_saved(read, make):
    assert read(make()) == [("1", "café"), ("2", "two\nlines")]


def test_a_merged_cell_is_in_each_of_its_rows(read):
    rows = [CLEAN[0], [1, "a"], [None, "b"], [None, "c"]]
    data = saved(rows, edit=lambda book: book.active.merge_cells("A2:A3"))
    assert read(data) == [("1", "a"), ("1", "b"), ("", "c")]


def test_a_sheet_is_chosen_by_name_or_number(read, tmp_path, capsys):
    data = saved(CLEAN, [CLEAN[0], [7, "x"]])
    assert read(data, sheet="tab 1") == read(data, sheet="2") == [("7", "x")]
    table_of(tmp_path, data).describe()
    assert "reading the sheet Sheet;" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="It has: Sheet, Tab 1"):
        read(data, sheet="May")


def test_a_formula_without_a_value_is_refused_only_where_the_prompt_needs_it(read, tmp_path):
    with pytest.raises(ConfigError, match="B2: its formula was never calculated"):
        read(saved([CLEAN[0], [1, "=A2"]]))
    (row,) = table_of(tmp_path, saved([[*CLEAN[0], "twice"], [1, "a", "=A2*2"]]))
    assert row[2] == "=A2*2"


@pytest.mark.parametrize(
    "value, format, text",
    [
        (3.0, "General", "3"),
        (0.1 + 0.2, "General", "0.3"),
        (4006381333931, "0", "4006381333931"),
        (2.5, "0", "3"),
        (-1234.5, "#,##0.00", "-1,234.50"),
        (0.256, "0.0%", "25.6%"),
        (1.5, "0.0#", "1.5"),
        (501, "00000", "00501"),
        (5551234, "000\\-0000", "555-1234"),
        (9.9, "#,##0.00\\ [$€-407]", "9.90 €"),
        (-5, '"$"#,##0_);[Red]\\("$"#,##0\\)', "($5)"),
        (-5, "0.00;[Red]0.00", "-5.00"),
        (-5, '"$"#,##0_);[Red]"$"#,##0', "-$5"),
        (-5, "0;[Red]\\-0", "-5"),
        (1_500_000, '0.0,,"M"', "1.5M"),
        (19.99, "$.00", "$19.99"),
        (0.5, ".00", "0.50"),
        (0.125, ".0%", "12.5%"),
        (5, "0,000", "0,005"),
        (0, "+0;-0;0", "0"),
        (0, '0" up";0" down";"even"', "0"),
        (-5, "0;;", "-5"),
        (1500, "0,.0", "1500"),
        (12.5, "0.0.0", "12.5"),
        (0.5, "0%%", "0.5"),
        (1234567.5, r"[>=100000]##\,##\,##0;##,##0", "1234567.5"),
        (5, "0;[<0]0.00", "5"),
        (12.25, "[DBNum1]0", "12.25"),
        (12.25, 'General" kg"', "12.25"),
        (1.3125, "# ?/16", "1.3125"),
        (12.5, "0 0.0", "12.5"),
        (0.75, "# ?/?", "0.75"),
        (1200.0, "0.00E+00", "1200"),
        (float("inf"), "0", "inf"),
        (True, "General", "TRUE"),
        (DAY, "m/d/yy h:mm", "2026-03-01"),
        (DAY.replace(hour=9), "mm-dd-yy", "2026-03-01"),
        (DAY.replace(hour=9), "m/d/yy h:mm", "2026-03-01 09:00"),
        (DAY.date(), "General", "2026-03-01"),
        (datetime.time(9, 5, 7), "h:mm:ss", "09:05:07"),
        (datetime.time(0, 1, 2, 500_000), "mm:ss.0", "00:01:02.500"),
        (datetime.timedelta(hours=26), "[h]:mm:ss", "26:00:00"),
    ],
)
def test_a_cell_reads_as_a_person_sees_it(value, format, text):
    assert as_shown(Cell(value, format)) == text


@pytest.mark.parametrize(
    "value, format, text",
    [
        (0.0042, "0.00", "0.0042"),
        (1 / 3, "General", "0.3333333333333333"),
        (3.0, "0.00", "3"),
        (0.256, "0%", "0.256"),
        (1_534_567, '0.0,,"M"', "1534567"),
        (-5, "0;(0)", "-5"),
        (501, "00000", "00501"),
        (501.5, "00000", "501.5"),
        (12345678, "000-00-0000", "012-34-5678"),
        (float("inf"), "0", "inf"),
        (True, "General", "TRUE"),
        (DAY, "m/d/yy h:mm", "2026-03-01"),
        (DAY.replace(hour=9, second=7), "mm-dd-yy", "2026-03-01 09:00:07"),
        (DAY.replace(microsecond=250_000), "h:mm", "2026-03-01 00:00:00.250"),
        (datetime.time(9, 5, 7), "h:mm", "09:05:07"),
        (-datetime.timedelta(hours=26, seconds=1.5), "[h]:mm", "-26:00:01.500"),
    ],
)
def test_a_cell_that_passes_through_keeps_all_of_its_value(value, format, text):
    assert as_exact(Cell(value, format)) == text
    is_number = isinstance(value, (int, float)) and text != "inf"
    assert as_json(Cell(value, format)) == (value if is_number else text)


@given(st.floats(0.01, 1e9), st.text("0#?,.$ ", max_size=8))
def test_a_format_without_a_scale_never_changes_a_number_by_more_than_rounding(value, format):
    assume(not re.search(",([^0#?]|$)", format))  # That comma stands for thousands.
    assert abs(float(re.sub("[$, ]", "", as_shown(Cell(value, format)))) - value) <= 0.5


def formatted(value, format):
    def edit(book):
        book.active["B2"].number_format = format

    return saved([CLEAN[0], [1, value]], edit=edit)


@pytest.mark.parametrize(
    "value, format, text",
    [
        (46082.5, "yyyy-mm-dd hh:mm", "2026-03-01 12:00"),
        (1.5, "[h]:mm", "36:00:00"),
        (19.99, "0.00 USD", "19.99"),
        (3, '0" days"', "3 days"),
        (10**9, "yyyy-mm-dd", "1000000000"),
        (-3, "yyyy-mm-dd", "-3"),
    ],
)
def test_only_a_dates_format_makes_a_date_of_a_number(read, value, format, text):
    assert read(formatted(value, format)) == [("1", text)]


def test_a_date_from_a_chinese_or_an_old_mac_excel_is_that_date(read):
    data = formatted(46082, "mm-dd-yy")
    assert read(rewritten(data, b'numFmtId="14"', b'numFmtId="31"', STYLES))[0][1] == "2026-03-01"
    old = re.search(b"<workbookPr ?/>", zipfile.ZipFile(io.BytesIO(data)).read(BOOK))[0]
    mac = rewritten(data, old, b'<workbookPr date1904="1"/>', BOOK)
    assert read(mac)[0][1] == "2030-03-02"


@pytest.mark.parametrize(
    "part, old, new",
    [
        (STYLES, b"</fills>", b"<fill/></fills>"),
        (STYLES, b'<family val="2"', b'<family val="34"'),
        (STYLES, b'<color theme="1"', b'<color rgb="red"'),
        (STYLES, b'xfId="0" builtinId', b'xfId="7" builtinId'),
        (STYLES, b"<xf ", b'<xf xxid="1" '),
        (STYLES, b'<cellStyle name="Normal"', b"<cellStyle"),
        (SHEET, b'<c r="A2"', b'<c r="A2" s="99"'),
        (SHEET, b"<sheetView ", b'<sheetView view="odd" '),
        (SHEET, b"</sheetData>", b'</sheetData><conditionalFormatting sqref="?"/>'),
        ("docProps/core.xml", b"</dcterms:created>", b"?</dcterms:created><odd/>"),
    ],
)
def test_what_holds_no_value_cannot_get_a_workbook_refused(read, part, old, new):
    data = rewritten(formatted(DAY, "mm-dd-yy"), old, new, part)
    assert read(data) == [("1", "2026-03-01")]


def test_a_sheet_whose_header_is_in_doubt_is_not_passed_over_for_another(tmp_path):
    (tmp_path / "in.xlsx").write_bytes(saved([["By", "Ann"], *CLEAN], CLEAN))
    with pytest.raises(ConfigError, match=r"sheet Sheet \(--sheet chooses another\): row 2 has"):
        Table(str(tmp_path / "in.xlsx"), {"id": "id"})


def test_a_header_of_two_rows_is_not_read_as_data(read):
    rows = [["id", "Review text", "Stars"], [None, None, "of 5"], [1, "a", 4]]

    def merge(book):
        book.active.merge_cells("A1:A2")
        book.active.merge_cells("B1:B2")

    assert read(saved(rows, edit=merge)) == [("", ""), ("1", "a")]


@given(st.floats() | st.integers(), st.text('0#?,.%;"\\_*[]$-E/ x', max_size=20))
def test_any_number_format_gives_text(value, format):
    assert isinstance(as_shown(Cell(value, format)), str)


@pytest.mark.parametrize(
    "old, new, said",
    [
        (b"<sheetData>", b"<sheetData>" + b" " * (workbook.SMALL + 1), "inflates past"),
        (b"<worksheet", b'<!DOCTYPE x [<!ENTITY a "a">]><worksheet', "entities"),
        (b'<row r="3"', b'<row r="2000000000"', "over the limit"),
        (b"</sheetData>", b"<", "not a workbook that can be read"),
        (b'<c r="A1"', b'<c r="B1"', "no header"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_is_named(read, monkeypatch, old, new, said):
    monkeypatch.setattr(workbook, "MAX_ROWS", 1000)
    with pytest.raises(ConfigError, match=said):
        read(rewritten(saved(CLEAN), old, new))


def test_without_openpyxl_it_says_what_to_install(read, monkeypatch):
    data = saved(CLEAN)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ConfigError, match=r'"reasonix\[xlsx\]"'):  # cmd has no '...'.
        read(data)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    data = saved(CLEAN)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return tmp_path_factory.mktemp("fuzz"), data, archive.read(SHEET)


@given(st.data())
def test_a_damaged_sheet_gives_rows_or_our_error(sound, data):
    folder, book, sheet = sound
    place = data.draw(st.integers(sheet.index(b"<sheetData>"), len(sheet) - 1))
    damaged = (
        sheet[:place] + data.draw(st.sampled_from([b"", b"9", b"<", b"Z"])) + sheet[place + 1 :]
    )
    with contextlib.suppress(ConfigError):
        assert table_of(folder, rewritten(book, sheet, damaged)).size


def test_merged_and_far_cells_count_towards_the_limit(read, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_CELLS", 100)
    with pytest.raises(ConfigError, match="over the limit of 100 cells"):
        read(saved([[*CLEAN[0], *[None] * 40, "far"], *CLEAN[1:]]))
