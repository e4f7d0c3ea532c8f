import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from table_files import read_table_from_text

from longwise import limits
from longwise.errors import DataError, LimitError, LongwiseError
from longwise.tables import read_table

PLAIN_CSV = "id,site,weight\n01,Zürich,70.5\n1,São Paulo,\n2,Zürich,81.25\n"
SEMICOLON_CSV = PLAIN_CSV.replace(",", ";").replace(".", ",")
FILE_VARIANTS = {
    "clean": PLAIN_CSV,
    "semicolons": SEMICOLON_CSV,
    "tabs": SEMICOLON_CSV.replace(";", "\t"),
    "bars": PLAIN_CSV.replace(",", "|"),
    "separator line": "sep=;\n" + SEMICOLON_CSV,
    "byte-order mark": PLAIN_CSV.replace("id", '"id"').encode("utf-8-sig"),
    "utf-16": PLAIN_CSV.encode("utf-16"),
    "cp1252": PLAIN_CSV.encode("cp1252"),
    "crlf": PLAIN_CSV.replace("\n", "\r\n"),
    "cr": PLAIN_CSV.replace("\n", "\r"),
    "title": "Weights, by site\nExported:,2020-01-01,\n\n" + PLAIN_CSV,
    "empty rows": "\n,,\n" + PLAIN_CSV.replace("\n1,", "\n , ,\n\n1,") + ",,\n",
    "empty columns": "".join(f",{line},,\n" for line in PLAIN_CSV.splitlines()),
    "trailing commas": PLAIN_CSV.replace("\n", ",\n").replace("weight,", "weight"),
    "headers": PLAIN_CSV.replace("id,site,weight", " ID ,Site\u00a0, WEIGHT"),
    "padded": PLAIN_CSV.replace(",", " , "),
    "unused malformed columns": PLAIN_CSV.replace("\n", ',"a" b,"1,5"\n'),
    "unused duplicate headers": PLAIN_CSV.replace("\n", ',x,x,"two\nlines"\n'),
    "two characters for an accent": PLAIN_CSV.replace("ü", "u\u0308", 1),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants_parse_to_same_table(tmp_path, variant):
    table = read_table_from_text(tmp_path, FILE_VARIANTS[variant])
    assert list(table.read_ids("id")) == ["01", "1", "2"]
    assert list(table.read_covariate("site")) == ["Zürich", "São Paulo", "Zürich"]
    np.testing.assert_array_equal(table.read_numbers("weight"), [70.5, np.nan, 81.25])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("cell", ["½", "€5", "°C", "Ö"])
def test_non_ascii_symbol_in_short_file_is_decoded(tmp_path, encoding, cell):
    assert list(read_table_from_text(tmp_path, f"id,x\n1,{cell}\n".encode(encoding)).read_ids("x")) == [cell]


def test_row_numbers_match_spreadsheet(tmp_path):
    table = read_table_from_text(tmp_path, 'Title\n\nid,note,Y\n1,"two\nlines",3\n\n2,,2.50\n')
    message = "data.csv, row 6, column 'Y' (read as 'y'), value '2.50': it is wrong."
    assert str(table.make_cell_error(1, "y", "it is wrong.")) == message
    assert "row 3" in table.notes[0]
    assert table.notes[1] == "data.csv: empty rows skipped: 1."


def test_repeated_level_is_not_summary_row(tmp_path):
    assert len(read_table_from_text(tmp_path, "rating,y\nAverage,1\nHigh,2\nAverage,3\n")) == 3


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("", "data.csv is empty"),
        ("a,b\n", "data.csv has headers but no rows"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "row 3: it has 3 cells"),
        ("a,b,c\n1,2,3\n3,4,5,\n6,7,8\n", "row 3: it has 4 cells"),
        ("a,b,c\nr1,1,2,3\nr2,4,5,6\n", "row 2: it has 4 cells"),
        ("a,b,c\n1,2,3\n4,5\n", "row 3.*fill_short_rows"),
        ('a,note\n1,x\n2,"open\n3,y\n', "row 3.*quotation mark"),
        ('a,note\n1,"open\n2,x\n3,"again\n4,y\n', "row 2.*quotation mark"),
        ("a,b\n1,2\n2,3\nTotal,5\n", "row 4.*last_row = 3"),
    ],
)
def test_malformed_layout_is_rejected(tmp_path, text, message_pattern):
    with pytest.raises(DataError, match=message_pattern):
        read_table_from_text(tmp_path, text)


def test_layout_keys_override_detection(tmp_path):
    text = "p q r\na b c\n1 2 3\n4 5\nTotal 7 3\n"
    table = read_table_from_text(
        tmp_path, text, header_row=2, last_row=4, delimiter=" ", fill_short_rows=True
    )
    np.testing.assert_array_equal(table.read_numbers("c"), [3, np.nan])


def test_single_column_with_decimal_commas_requires_delimiter(tmp_path):
    assert list(read_table_from_text(tmp_path, "y\n1,5\n2,5\n3\n", delimiter=";").read_numbers("y")) == [
        1.5,
        2.5,
        3,
    ]
    with pytest.raises(DataError, match="`delimiter`"):
        read_table_from_text(tmp_path, "y\n1,5\n2,5\n3\n")


def test_duplicate_headers_require_columns_key(tmp_path):
    text = "age,Age \n1,2\n"
    with pytest.raises(DataError, match=r"column 1.*column 2.*columns = "):
        read_table_from_text(tmp_path, text).read_numbers("age")
    for header in (2, "Age "):
        assert read_table_from_text(tmp_path, text, columns={"age": header}).read_numbers("age") == [2]


def test_misspelt_column_or_file_name_gets_suggestion(tmp_path):
    with pytest.raises(DataError, match=r"data\.csv has no column 'wieght'\. Did you mean 'weight'"):
        read_table_from_text(tmp_path, PLAIN_CSV).read_numbers("wieght")
    with pytest.raises(DataError, match=r"Did you mean 'data\.csv'"):
        read_table(tmp_path / "dta.csv")


@pytest.mark.parametrize("limit", ["MAX_TABLE_ROWS", "MAX_TABLE_CELLS", "MAX_TABLE_FILE_BYTES"])
def test_table_over_size_limit_is_rejected(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(LimitError, match=r"data\.csv is too large"):
        read_table_from_text(tmp_path, PLAIN_CSV)


def test_reading_csv_imports_no_other_reader(tmp_path):
    read_table_from_text(tmp_path, PLAIN_CSV)
    code = "import sys, longwise.tables as t; t.read_table('data.csv').read_numbers('weight'); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert not {"python_calamine", "pyreadstat", "narwhals", "xarray"} & set(module_names)


TOKENS = [*',,,;\t"\n\n\n\r .-/\0é', "a", "b", "1", "234", "NA", "yes", "3/4/20", "1e999", "31 Feb 2020"]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["", "a,b\n", "a\n", "a;b\n"]), st.lists(st.sampled_from(TOKENS), max_size=25))
def test_arbitrary_text_parses_or_raises_longwise_error(tmp_path_factory, header, tokens):
    for method in ("read_outcome", "read_ids", "read_covariate"):
        try:
            table = read_table_from_text(
                tmp_path_factory.getbasetemp(), header + "".join(tokens), missing=[1234]
            )
            values = getattr(table, method)("a")
        except LongwiseError:
            continue
        assert len(values) == len(table) > 0


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text", [PLAIN_CSV, SEMICOLON_CSV, FILE_VARIANTS["tabs"], FILE_VARIANTS["crlf"], PLAIN_CSV.strip()]
)
@pytest.mark.parametrize("character_set", ["ascii", "latin-1"])
def test_utf_16_without_byte_order_mark_error_names_encoding(tmp_path, encoding, text, character_set):
    content = text.encode(character_set, "ignore").decode(character_set).encode(encoding)
    with pytest.raises(DataError, match=r"encoding.*byte-order mark"):
        read_table_from_text(tmp_path, content).read_numbers("weight")
