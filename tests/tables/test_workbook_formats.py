"""OpenDocument and binary Excel workbooks. LibreOffice saved files/visits.ods."""

import struct
import zipfile
from pathlib import Path

import pytest

from longwise import DataError, LimitError
from longwise.spec.source import FileSource
from longwise.tables import read_table

ODS_PATH = Path(__file__).parent / "files" / "visits.ods"


def test_ods_cells_keep_their_types():
    table = read_table(ODS_PATH)
    assert table.read_covariate("id").tolist() == [1, 1, 2]  # the first two cells are merged
    assert table.read_covariate("doubled").tolist() == [2, 4, 6]
    assert table.read_covariate("share").tolist() == [0.25, 0.25, 0.5]
    assert table.read_covariate("date").dt.day.tolist() == [1, 2, 3]
    column = table.get_column("elapsed")
    assert column.value[column.codes].tolist() == [5_400, 93_600, 0]
    with pytest.raises(DataError, match=r"row 3.*#DIV/0!"):
        table.read_covariate("ratio")


def test_ods_repeated_rows_count_towards_cell_limit(tmp_path):
    with zipfile.ZipFile(ODS_PATH) as source, zipfile.ZipFile(tmp_path / "large.ods", "w") as target:
        for name in source.namelist():
            repeated_row = b'<table:table-row table:number-rows-repeated="900000000" '
            target.writestr(name, source.read(name).replace(b"<table:table-row ", repeated_row, 1))
    with pytest.raises(LimitError, match="row 900,000,000"):
        read_table(tmp_path / "large.ods")


def encode_record(record_type, payload=b""):
    type_bytes = [record_type] if record_type < 128 else [record_type & 127 | 128, record_type >> 7]
    return bytes([*type_bytes, len(payload)]) + payload


def encode_string(text):
    return struct.pack("<I", len(text)) + text.encode("utf-16-le")


def write_xlsb(path, rows, merged_ranges=()):
    """Write `rows`, a mapping of row index to column index to value, in the [MS-XLSB] format."""
    sheet = encode_record(129) + encode_record(148, struct.pack("<4I", 0, 3, 0, 1)) + encode_record(145)
    for row_index, cells in rows.items():
        sheet += encode_record(0, struct.pack("<IIH3xI", row_index, 0, 300, 0))
        for column_index, value in cells.items():
            record_type, content = (
                (6, encode_string(value)) if isinstance(value, str) else (5, struct.pack("<d", value))
            )
            sheet += encode_record(record_type, struct.pack("<II", column_index, 0) + content)
    sheet += encode_record(146) + encode_record(177, struct.pack("<I", len(merged_ranges)))
    sheet += b"".join(encode_record(176, struct.pack("<4I", *bounds)) for bounds in merged_ranges)
    sheet_entry = encode_record(
        156, struct.pack("<II", 0, 1) + encode_string("rId1") + encode_string("Visits")
    )
    relationships = (
        '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships"><Relationship Id="rId1" '
        'Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/{}" Target="{}"/></Relationships>'
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            "[Content_Types].xml",
            '<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types"><Default Extension="bin" '
            'ContentType="application/vnd.ms-excel.sheet.binary.macroEnabled.main"/></Types>',
        )
        archive.writestr("_rels/.rels", relationships.format("officeDocument", "xl/workbook.bin"))
        archive.writestr(
            "xl/_rels/workbook.bin.rels", relationships.format("worksheet", "worksheets/sheet1.bin")
        )
        archive.writestr(
            "xl/workbook.bin",
            encode_record(131) + encode_record(143) + sheet_entry + encode_record(144) + encode_record(132),
        )
        archive.writestr("xl/worksheets/sheet1.bin", sheet + encode_record(178) + encode_record(130))
    return path


def test_xlsb_merged_cell_applies_to_each_row(tmp_path):
    rows = {0: {0: "id", 1: "y"}, 1: {0: 7, 1: 2.5}, 2: {1: 3.5}, 3: {0: 8, 1: 4.5}}
    table = read_table(write_xlsb(tmp_path / "data.xlsb", rows, [(1, 2, 0, 0)]), FileSource(sheet="Visits"))
    assert [table.read_covariate(name).tolist() for name in ("id", "y")] == [[7, 7, 8], [2.5, 3.5, 4.5]]


def test_xlsb_distant_cell_exceeds_cell_limit(tmp_path):
    with pytest.raises(LimitError, match="row 1,000,000 and column 16,000"):
        read_table(write_xlsb(tmp_path / "data.xlsb", {0: {0: "id"}, 999_999: {15_999: 1}}))
