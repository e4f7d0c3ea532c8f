"""Renders the HTML page: splits wide tables and multi-panel figures, and fills the autoescaping template."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from longwise.report.canvas import BoundingBox
from longwise.report.content import ReportContent, ReportTable

MAX_COLUMNS_PER_TABLE, _MAX_COLUMNS = 8, 32
_ESTIMATE_WITH_INTERVAL = re.compile(r"(\S+) (\(.*\)\*?)")
_SVG_ID_REFERENCE = re.compile(r"^(url\()?#")


class TableLine(NamedTuple):
    depth: int
    label: str
    cells: list[tuple[str, ...]]  # Empty in a heading. An estimate and its interval are separate strings.


class TablePart(NamedTuple):
    """A subset of a table's columns that fits the page width."""

    index_header: str
    columns: list[str]
    rows: list[TableLine]


class SvgPanel(NamedTuple):
    name: str
    box: BoundingBox
    markup: Markup


def split_table(table: ReportTable, max_columns: int = MAX_COLUMNS_PER_TABLE) -> Iterator[TablePart]:
    """Truncate `table`, and split it into tables of at most `max_columns` columns."""
    wide = table.wide.iloc[: table.max_rows, :_MAX_COLUMNS]
    column_count = math.ceil(wide.shape[1] / math.ceil(wide.shape[1] / max_columns))
    for start in range(0, wide.shape[1], column_count):
        section = wide.iloc[:, start : start + column_count]
        if column_count < wide.shape[1]:
            section = section[(section != "").any(axis=1)]
        yield TablePart(
            wide.index.names[-1] or "",
            list(map(str, section.columns)),
            list(_build_rows(section, table.text_column_count)),
        )


def format_truncation_note(table: ReportTable) -> str:
    """Return a sentence on the rows and columns that `split_table` omits, or "" if there are none."""
    limits = zip(table.wide.shape, (table.max_rows, _MAX_COLUMNS), ("rows", "columns"), strict=True)
    truncations = [
        f"the first {max_count:,} of {count:,} {noun}"
        for count, max_count, noun in limits
        if count > max_count
    ]
    return f"These are {' and '.join(truncations)}; the CSV file has all." * bool(truncations)


def _build_rows(wide: pd.DataFrame, text_column_count: int) -> Iterator[TableLine]:
    """Yield the rows of `wide`, with a heading row wherever an outer index level changes."""
    previous_labels: list[str] = []
    for key, cells in zip(wide.index, wide.to_numpy(str).tolist(), strict=True):
        *headings, label = key if isinstance(key, tuple) else (key,)
        headings = list(filter(None, headings))
        if headings and not label:
            label = headings.pop()
        for depth, heading in enumerate(headings):
            if headings[: depth + 1] != previous_labels[: depth + 1]:
                yield TableLine(depth, heading, [])
        # A data row can be the heading of later rows, as a mean is for its count of missing values.
        previous_labels = [*headings, label]
        texts, numbers = cells[:text_column_count], cells[text_column_count:]
        number_cells = [
            match.groups() if (match := _ESTIMATE_WITH_INTERVAL.fullmatch(number)) else (number,)
            for number in numbers
        ]
        yield TableLine(len(headings), label, [*zip(texts), *number_cells])


def split_svg(svg: bytes, boxes: dict[str, BoundingBox], figure_name: str) -> list[SvgPanel]:
    """Split `svg` into one SVG group for each entry of `boxes`, so that the page can wrap the panels.

    Element ids are prefixed with `figure_name`, which makes them unique within the page.
    """
    root = ElementTree.fromstring(svg)
    groups = {element.get("id"): element for element in root.iter() if element.get("id") in boxes}
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {key.rpartition("}")[2]: value for key, value in element.attrib.items()}
        if (element_id := element.attrib.pop("id", None)) and element.tag != "g":
            element.set("id", f"{figure_name}-{element_id}")
        for key in {"href", "clip-path"} & element.attrib.keys():
            element.set(key, _SVG_ID_REFERENCE.sub(rf"\g<0>{figure_name}-", element.attrib[key]))
        element.tail = None
    next(iter(groups.values())).extend(
        definitions for definitions in root.findall("defs") if definitions.find("clipPath") is not None
    )
    return [
        SvgPanel(key, box, Markup(ElementTree.tostring(groups[key], "unicode"))) for key, box in boxes.items()
    ]


def render_page(content: ReportContent, svg_panels: dict[str, list[SvgPanel]]) -> str:
    environment = Environment(
        loader=PackageLoader("longwise.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        split_table=split_table,
        format_truncation_note=format_truncation_note,
        svg_panels=svg_panels,
        content=content,
        **vars(content),
    )
