"""Lays out figures as grids of equal panels, using measured text widths.

Matplotlib's layout engines would render each figure several times. Each panel stays within its bounding box,
so that the page can split a figure and wrap its panels to the screen width.
"""

import math
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

# The Okabe-Ito palette is distinguishable with colour vision deficiency, and the markers are in greyscale.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS = "os^DvPX*"
TEXT_COLOUR, GREY = "#1d2733", "#6b7683"
MAX_PANELS = 12
# Lengths are in points.
FONT_SIZE, LINE_HEIGHT, PANEL_WIDTH, WIDE_PANEL_WIDTH, RIGHT_MARGIN = 8.5, 11.0, 244.0, 340.0, 16.0
_TITLE_SIZE, _BOLD_WIDTH_FACTOR = 9.0, 1.16
_FONT = "DejaVu Sans"
_FALLBACK_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans CJK SC",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
)
_NO_METADATA: dict[str, dict[str, None]] = {
    "svg": dict.fromkeys(("Creator", "Date", "Format", "Type")),
    "pdf": dict.fromkeys(("Creator", "Producer", "CreationDate")),
    "png": {"Software": None},
}
_IS_STYLE_ACTIVE = ContextVar("is_style_active", default=False)
FORMATS = tuple(_NO_METADATA)
BoundingBox = tuple[float, float, float, float]  # (left, top, width, height)


@dataclass(frozen=True, eq=False)
class PanelFigure:
    figure: Figure
    axes: list[Axes]
    boxes: dict[str, BoundingBox]  # The bounding box of the legend and of each panel, by gid.


@cache
def _build_rc_params() -> dict[str, Any]:
    installed_fonts = {font.name for font in fontManager.ttflist}
    return {
        "font.family": [_FONT, *(name for name in _FALLBACK_FONTS if name in installed_fonts), "sans-serif"],
        "font.sans-serif": [_FONT, "Helvetica", "Arial"],
        "font.size": FONT_SIZE,
        "text.parse_math": False,
        **dict.fromkeys(
            ("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), TEXT_COLOUR
        ),
        **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), GREY),
        **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon"), False),
        **dict.fromkeys(("axes.linewidth", "xtick.major.width", "ytick.major.width"), 0.6),
        **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 2.5),
        "axes.formatter.limits": (-3, 5),
        "axes.formatter.offset_threshold": 3,
        "lines.linewidth": 1.3,
        "lines.markersize": 3.5,
        "svg.fonttype": "none",
        "svg.hashsalt": "longwise",
        "pdf.fonttype": 42,
    }


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report's rcParams within the context. The caller's rcParams are neither used nor changed."""
    if _IS_STYLE_ACTIVE.get():  # Validating every rcParam again takes milliseconds.
        yield
        return
    with _IS_STYLE_ACTIVE.set(True), matplotlib.style.context(["default", _build_rc_params()]):
        yield


def export_figure(figure: Figure, file_format: str, dpi: int = 150) -> bytes:
    content = BytesIO()
    with use_report_style(), warnings.catch_warnings():
        if file_format == "svg":  # The viewer renders SVG text with its own fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(content, format=file_format, dpi=dpi, metadata=_NO_METADATA[file_format])
    return content.getvalue()


@cache
def _measure_advance_width(character: str) -> float:
    """Return the advance width of `character` in em. Characters past U+052F, which the font may lack, count as 1."""
    if ord(character) > 0x52F:
        return 1.0
    font = FontProperties(family=_FONT, size=1)
    with warnings.catch_warnings(action="ignore"):
        width_with_character, delimiter_width = (
            text_to_path.get_text_width_height_descent(text, font, False)[0]
            for text in (f"|{character}|", "||")
        )
    return width_with_character - delimiter_width


def measure_text_width(text: str, font_size: float = FONT_SIZE) -> float:
    return font_size * max(sum(map(_measure_advance_width, line)) for line in text.split("\n"))


def wrap_text(text: str, width: float, max_lines: int = 2, font_size: float = FONT_SIZE) -> str:
    """Wrap `text` to `width` points. Beyond `max_lines` its middle is elided, since similar names differ at the end."""
    remaining_text = " ".join(
        "".join(" " if unicodedata.category(character)[0] == "C" else character for character in text).split()
    )
    lines: list[str] = []
    while (fitting_count := _count_fitting_characters(remaining_text, width, font_size)) < len(
        remaining_text
    ):
        if len(lines) == max_lines - 1:
            prefix = (
                remaining_text[: _count_fitting_characters(remaining_text, width / 2, font_size)]
                if max_lines == 1
                else ""
            )
            available_width = width - measure_text_width(f"{prefix}…", font_size)
            suffix_length = _count_fitting_characters(remaining_text[::-1], available_width, font_size)
            remaining_text = f"{prefix}…{remaining_text[-suffix_length:]}"
            break
        break_index = max(remaining_text.rfind(separator, 0, fitting_count) + 1 for separator in " :,_/")
        break_index = (
            fitting_count
            if break_index < fitting_count / 3 or remaining_text[fitting_count] == " "
            else break_index
        )
        lines.append(remaining_text[:break_index].rstrip())
        remaining_text = remaining_text[break_index:].lstrip()
    return "\n".join([*lines, remaining_text])


def _count_fitting_characters(text: str, width: float, font_size: float) -> int:
    for count, character in enumerate(text):
        if (width := width - _measure_advance_width(character) * font_size) < 0:
            return max(count, 1)
    return len(text)


def count_max_lines(texts: Sequence[str]) -> int:
    return max((text.count("\n") + 1 for text in texts if text), default=0)


def get_series_style(series_index: int) -> dict[str, Any]:
    return {"color": COLOURS[series_index % len(COLOURS)], "marker": MARKERS[series_index % len(MARKERS)]}


def create_panels(
    titles: Sequence[str],
    *,
    height: float | Sequence[float] = 112.0,
    left_margin: float = 54.0,
    width: float | None = None,
    legend: Sequence[tuple[str, dict[str, Any]]] = (),
    x_labels: Sequence[str] | str = "",
    y_labels: Sequence[str] | str = "",
) -> PanelFigure:
    """Create empty axes for each of `titles`. `height` is in points, for all axes or for each.

    `legend` pairs labels with Line2D properties.
    """
    panel_count = len(titles)
    heights = np.broadcast_to(np.asarray(height, float), panel_count)
    if width is None:
        width, heights = (WIDE_PANEL_WIDTH, heights * 1.4) if panel_count == 1 else (PANEL_WIDTH, heights)
    column_count = min(panel_count, 2 if panel_count == 4 or width > PANEL_WIDTH else 3)
    titles = [wrap_text(title, width - 12, 3, _TITLE_SIZE * _BOLD_WIDTH_FACTOR) for title in titles]
    x_texts, y_texts = (
        [labels] * panel_count if isinstance(labels, str) else labels for labels in (x_labels, y_labels)
    )
    x_texts = [wrap_text(label, width - left_margin - 4) for label in x_texts]
    top_margin, bottom_margin = (
        16 + LINE_HEIGHT * count_max_lines(titles),
        26 + LINE_HEIGHT * count_max_lines(x_texts),
    )
    legend_labels = [wrap_text(label, width - 44) for label, _ in legend]
    legend_column_count = max(
        min(
            int((width - 8) // (max(map(measure_text_width, legend_labels), default=0) + 32)),
            len(legend_labels),
        ),
        1,
    )
    legend_height = math.ceil(len(legend_labels) / legend_column_count) * (
        LINE_HEIGHT * count_max_lines(legend_labels) + 4
    ) + 6 * bool(legend_labels)
    row_heights = (
        np.maximum.reduceat(heights, range(0, panel_count, column_count)) + top_margin + bottom_margin
    )
    row_tops = (legend_height + np.append(0, row_heights.cumsum())).tolist()
    figure_size = (width * column_count, row_tops[-1])
    panel_figure = PanelFigure(Figure((figure_size[0] / 72, figure_size[1] / 72)), [], {})
    if legend_labels:
        _add_legend(
            panel_figure.figure, legend_labels, [line_style for _, line_style in legend], legend_column_count
        )
        panel_figure.boxes["legend"] = (0, 0, width, legend_height)
    for index, (title, axes_height) in enumerate(zip(titles, heights.tolist(), strict=True)):
        x, y, axes_width = (
            index % column_count * width,
            row_tops[index // column_count],
            width - left_margin - RIGHT_MARGIN,
        )
        rectangle = (
            (x + left_margin) / figure_size[0],
            1 - (y + top_margin + axes_height) / figure_size[1],
            axes_width / figure_size[0],
            axes_height / figure_size[1],
        )
        axes = panel_figure.figure.add_axes(rectangle, gid=f"panel-{index}")
        # Explicit positions skip matplotlib's automatic placement, which is slow.
        axes.set_title(
            title, x=(6 - left_margin) / axes_width, y=1, ha="left", pad=12, size=_TITLE_SIZE, weight="bold"
        )
        axes.set_xlabel(x_texts[index])
        axes.xaxis.set_label_coords(0.5, -20 / axes_height)
        axes.set_ylabel(wrap_text(y_texts[index], axes_height + 20, 1))
        axes.yaxis.set_label_coords((15 - left_margin) / axes_width, 0.5)
        axes.locator_params(nbins=4, steps=[1, 2, 5, 10], min_n_ticks=3)
        panel_figure.axes.append(axes)
        panel_figure.boxes[f"panel-{index}"] = (x, y, width, top_margin + axes_height + bottom_margin)
    return panel_figure


def _add_legend(
    figure: Figure, labels: list[str], line_styles: list[dict[str, Any]], column_count: int
) -> None:
    handles = [Line2D([], [], **line_style) for line_style in line_styles]
    spacing = {"handlelength": 1.6, "handletextpad": 0.5, "columnspacing": 1.2, "borderaxespad": 0.3}
    legend = figure.legend(handles, ["?"] * len(labels), loc="upper left", ncols=column_count, **spacing)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # Figure.legend would drop a label that starts with an underscore.
    legend.set_gid("legend")


def get_axes_width(axes: Axes) -> float:
    """Return the width of `axes` in points."""
    return axes.bbox.width * 72 / axes.figure.dpi
