"""A writer for each format of data file that the benchmarks read, by file name."""

import csv
import zipfile
from collections.abc import Callable
from compression import zstd
from xml.sax.saxutils import escape

import pandas as pd
import pyreadstat
import rdata

_ODS_MEDIA_TYPE = "application/vnd.oasis.opendocument.spreadsheet"
_ODS_NAMESPACES = " ".join(
    f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
    for name in ("manifest", "office", "table", "text")
)


def _format_ods_cell(value: object) -> str:
    is_text = isinstance(value, str)
    attributes = (
        'office:value-type="string"' if is_text else f'office:value-type="float" office:value="{value}"'
    )
    return f"<table:table-cell {attributes}><text:p>{escape(str(value))}</text:p></table:table-cell>"


def _write_ods(table: pd.DataFrame, path: str) -> None:
    rows = "".join(
        f"<table:table-row>{''.join(map(_format_ods_cell, row))}</table:table-row>"
        for row in [table.columns, *table.itertuples(index=False)]
    )
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("mimetype", _ODS_MEDIA_TYPE, zipfile.ZIP_STORED)
        archive.writestr("META-INF/manifest.xml", f"<manifest:manifest {_ODS_NAMESPACES}/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {_ODS_NAMESPACES}><office:body><office:spreadsheet>"
            f'<table:table table:name="data">{rows}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )


def _write_csv(table: pd.DataFrame, path: str) -> None:
    table.to_csv(path, index=False)  # pandas infers the compression from the suffix


def _write_zstd_csv(table: pd.DataFrame, path: str) -> None:
    with zstd.open(path, "wt", encoding="utf-8", newline="") as file:
        table.to_csv(file, index=False)


def _write_r_table(table: pd.DataFrame, path: str) -> None:
    """Write `table` as R's `write.table` does."""
    table.rename(index=str).to_csv(path, sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC)


def _convert_text_to_objects(table: pd.DataFrame) -> pd.DataFrame:
    """Convert Arrow-backed strings, which rdata cannot write."""
    return table.astype(dict.fromkeys(table.select_dtypes("str"), object))


WRITERS: dict[str, Callable[[pd.DataFrame, str], object]] = {
    "data.csv": _write_csv,
    "utf-16-decimal-comma.csv": lambda table, path: table.to_csv(
        path, index=False, sep=";", decimal=",", encoding="utf-16"
    ),
    "spaces-row-names.txt": _write_r_table,
    "data.csv.gz": _write_csv,
    "data.csv.zst": _write_zstd_csv,
    "data.xlsx": lambda table, path: table.to_excel(path, index=False),
    "data.ods": _write_ods,
    "data.sav": pyreadstat.write_sav,
    "data.dta": pyreadstat.write_dta,
    "data.xpt": pyreadstat.write_xport,
    "data.parquet": lambda table, path: table.to_parquet(path),
    "data.rds": lambda table, path: rdata.write_rds(path, _convert_text_to_objects(table)),
    "data.RData": lambda table, path: rdata.write_rda(path, {"visits": _convert_text_to_objects(table)}),
}
