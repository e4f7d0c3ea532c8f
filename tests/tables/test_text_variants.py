"""Compressed and space-delimited text, and R's row names."""

import bz2
import gzip
import io
import lzma
import zipfile
from compression import zstd

import pytest
from table_files import read_column_from_cells, read_table_from_text

from longwise import DataError, LimitError, limits

CONTENT = b"id,y\n1,2.5\n2,3.5\n"


def build_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstd.compress,
    "zip": lambda content: build_zip({"study/data.csv": content, "__MACOSX/study/._data.csv": b"\0"}),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_file_is_read_within_decompressed_size_limit(tmp_path, monkeypatch, suffix):
    compress, name = COMPRESSORS[suffix], f"data.csv.{suffix}"
    assert read_table_from_text(tmp_path, compress(CONTENT), name).read_covariate("y").tolist() == [2.5, 3.5]
    with pytest.raises(DataError, match="cannot be decompressed"):
        read_table_from_text(tmp_path, compress(CONTENT)[:-6], name)
    monkeypatch.setattr(limits, "MAX_TABLE_FILE_BYTES", 2_000)
    with pytest.raises(LimitError, match="bytes when decompressed"):
        read_table_from_text(tmp_path, compress(CONTENT * 200), name)


def test_sheet_selects_zip_member(tmp_path):
    content = build_zip({"a.csv": CONTENT, "b.csv": b"id,y\n1,7\n", "c.xlsx": b""})
    with pytest.raises(DataError, match="several files"):
        read_table_from_text(tmp_path, content, "data.zip")
    assert read_table_from_text(tmp_path, content, "data.zip", sheet="b.csv").read_covariate(
        "y"
    ).tolist() == [7]
    with pytest.raises(DataError, match="Extract it first"):
        read_table_from_text(tmp_path, content, "data.zip", sheet="c.xlsx")


def test_nested_compression_is_rejected(tmp_path):
    with pytest.raises(DataError, match="compressed twice"):
        read_table_from_text(tmp_path, gzip.compress(gzip.compress(CONTENT)), "data.rds")


@pytest.mark.parametrize(
    "text",
    [
        "id x y\n7 a 2.5\n8 b 3.5\n",
        "  id   x    y  \r\n   7   a  2.5 \r\n   8   b  3.5\r\n",
        "  id x   y\n1  7 a 2.5\n3  8 b 3.5\n",
        '"id" "x" "y"\n7 "a b" 2.5\n8 "c" 3.5\n',
        '"id" "x" "y"\n"1" 7 "a, b" 2.5\n"2" 8 "c, d" 3.5\n',
        '"id" "x" "y"\n"first" 7 "say \\"a b\\"" 2,5\n"second" 8 "c" 3,5\n',
        '"id" "x" "y"\n"1" 7  2.5\n"2" 8  3.5\n',
        '"id","x","y"\n"1",7,"a",2.5\n"2",8,"b",3.5\n',
        '"","id","x","y"\n"1",7,"a",2.5\n"2",8,"b",3.5\n',
        "id\tx\ty\n1\t7\ta\t2.5\n5\t8\tb\t3.5\n",
        "id\tx\ty\n7\ta\t2.5\t\n8\tb\t3.5\t\n",
        "My study\nid,visit time,y\n7,2020-01-01 10:00,2.5\n8,2020-01-01 11:00,3.5\n",
    ],
)
def test_cells_stay_under_their_headers(tmp_path, text):
    table = read_table_from_text(tmp_path, text, "data.txt")
    assert [table.read_covariate(name).tolist() for name in ("id", "y")] == [[7, 8], [2.5, 3.5]]


@pytest.mark.parametrize(
    "text",
    [
        "id,y\n1,2,5\n2,3,5\n",
        '"id" "time" "y"\n"a" 2020-01-01 10:00:00 2\n"b" 2020-01-01 11:00:00 3\n',
        "id arm y\n1 low dose 2\n1 low dose 3\n",
        "id arm y\n1 low dose 2\n2 low dose 3\n3 high dose 3\n",
        "id arm y\n1 a 2\n2 3\n3 b 4\n",
    ],
)
def test_extra_or_absent_cell_is_rejected(tmp_path, text):
    with pytest.raises(DataError, match=r"row \d"):
        read_table_from_text(tmp_path, text, "data.txt")


@pytest.mark.parametrize("template", ["${}", "{} kg"])
def test_small_sample_of_measurements_with_units_is_not_a_factor(tmp_path, template):
    cells = [template.format(70.5 + index) for index in range(8)]
    with pytest.raises(DataError, match="number with a unit"):
        read_column_from_cells(tmp_path, cells).read_covariate("x")
    assert (
        read_column_from_cells(tmp_path, cells[:3]).read_covariate("x").cat.categories.tolist() == cells[:3]
    )
