"""Renders a report's content as a Word document: the methods and results, then the rest as a supplement.

All text is written as runs, so no text from a model or its data is interpreted as markup or as a field.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import docx
from docx.enum.style import WD_STYLE_TYPE
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.shared import Mm, Pt, RGBColor
from docx.text.paragraph import Paragraph
from PIL import Image

from longwise.report.canvas import PanelFigure, export_figure
from longwise.report.content import (
    FURTHER_SECTION,
    MAIN_SECTION,
    ReportBlock,
    ReportChart,
    ReportContent,
    ReportTable,
)
from longwise.report.page import format_truncation_note
from longwise.report.word_tables import (
    TABLE_FONT_SIZE,
    TABLE_TEXT_STYLE,
    TEXT_WIDTH,
    add_table,
    append_element,
    replace_invalid_characters,
    split_to_page_width,
)

_DPI = 300
_MAX_FIGURE_HEIGHT = 580.0  # In points. It leaves room on the page for a heading and the caption.
_PAGE_WIDTH, _PAGE_HEIGHT = Mm(210), Mm(297)
_FONT, _BLACK, _RED = "Arial", RGBColor(0, 0, 0), RGBColor(0xA4, 0x16, 0x1A)
_PAPER_SECTIONS = (MAIN_SECTION, FURTHER_SECTION)
# The font size, and the space before and after a paragraph, in points.
_STYLES = {
    "Normal": (10, 0, 6),
    "Title": (18, 0, 12),
    "Heading 1": (14, 18, 6),
    "Heading 2": (11, 12, 4),
    "Caption": (9.5, 10, 4),
    "Note": (8.5, 4, 12),
    "Formula": (9, 0, 8),
    "Alert": (10, 0, 6),
    TABLE_TEXT_STYLE: (TABLE_FONT_SIZE, 1.5, 1.5),
}


class FigureImage(NamedTuple):
    png: bytes
    width: float  # On the page, in points.


def render_figure_image(panel_figure: PanelFigure) -> FigureImage:
    """Rasterise `panel_figure`, with its panels in the number of columns that gives the largest text on the page."""
    source = Image.open(BytesIO(export_figure(panel_figure.figure, "png", _DPI)))
    pixels_per_point = _DPI / 72
    crops = {
        name: source.crop(tuple(round(pixels_per_point * edge) for edge in (x, y, x + width, y + height)))  # type: ignore[arg-type]
        for name, (x, y, width, height) in panel_figure.boxes.items()
    }
    legend = crops.pop("legend", None)
    top = legend.height if legend else 0
    width, height = (max(crop.size[axis] for crop in crops.values()) for axis in (0, 1))

    def get_size(column_count: int) -> tuple[int, int]:
        return width * column_count, top + height * math.ceil(len(crops) / column_count)

    def get_scale(column_count: int) -> float:
        size = get_size(column_count)
        return min(TEXT_WIDTH / size[0], _MAX_FIGURE_HEIGHT / size[1], 1 / pixels_per_point)

    # Two columns at nearly full size are preferred to one.
    column_count = max(
        range(1, len(crops) + 1), key=lambda count: (min(get_scale(count) * pixels_per_point, 0.9), count)
    )
    image = Image.new("RGB", get_size(column_count), "white")
    if legend:
        image.paste(legend, mask=legend)
    for index, crop in enumerate(crops.values()):
        image.paste(crop, (index % column_count * width, top + index // column_count * height), mask=crop)
    png = BytesIO()
    image.save(png, "png", dpi=(_DPI, _DPI))
    return FigureImage(png.getvalue(), image.width * get_scale(column_count))


def write_document(content: ReportContent, images: Mapping[str, FigureImage], path: Path) -> None:
    """Write `content` to `path`. `images` has each chart that could be drawn, by name."""
    writer = _DocumentWriter(images)
    writer.add_front_matter(content)
    writer.add_paragraph("Methods", "Heading 1")
    writer.add_paragraph(content.methods)
    for title in sorted(content.sections, key=lambda title: title not in _PAPER_SECTIONS):
        writer.add_section(title, content.sections[title])
    writer.document.save(str(path))


class _DocumentWriter:
    def __init__(self, images: Mapping[str, FigureImage]) -> None:
        self.document, self._images = docx.Document(), images
        self._counts: Counter[str] = Counter()
        self._number_prefix = ""
        section = self.document.sections[0]
        section.page_width, section.page_height = _PAGE_WIDTH, _PAGE_HEIGHT
        section.left_margin = section.right_margin = Pt((_PAGE_WIDTH.pt - TEXT_WIDTH) / 2)
        footer = section.footer.paragraphs[0]
        footer.alignment = WD_ALIGN_PARAGRAPH.CENTER
        _add_field(footer, "PAGE", "1")
        self._define_styles()

    def _define_styles(self) -> None:
        styles = self.document.styles
        for name, (font_size, space_before, space_after) in _STYLES.items():
            style = styles[name] if name in styles else styles.add_style(name, WD_STYLE_TYPE.PARAGRAPH)
            style.element.get_or_add_rPr()._remove_rFonts()  # A theme font would override `font.name`.
            font, layout = style.font, style.paragraph_format
            font.name, font.size, font.color.rgb = _FONT, Pt(font_size), _BLACK
            layout.space_before, layout.space_after, layout.line_spacing = (
                Pt(space_before),
                Pt(space_after),
                1.0,
            )
        styles["Formula"].font.name = "Courier New"
        styles["Alert"].font.color.rgb, styles["Alert"].font.bold = _RED, True
        styles["Caption"].paragraph_format.keep_with_next = True

    def add_paragraph(self, text: str, style: str = "Normal") -> Paragraph:
        return self.document.add_paragraph(replace_invalid_characters(text), style)

    def add_front_matter(self, content: ReportContent) -> None:
        title = replace_invalid_characters(f"Bayesian analysis of {content.title}")
        properties = self.document.core_properties
        properties.title, properties.author, properties.comments = title[:255], "", ""
        properties.created = properties.modified = datetime.now(UTC)
        alerts = [content.NOT_CONVERGED] * (not content.converged) + [content.CONFIDENTIAL] * content.subjects
        header = self.document.sections[0].header.paragraphs[0]
        header.text, header.style = "\n".join(alerts), self.document.styles["Alert"]
        self.add_paragraph(title, "Title")
        self.add_paragraph(content.verdict, "Normal" if content.converged else "Alert")
        for message in [content.MISFIT] * bool(content.misfits) + [content.INCOMPLETE] * content.incomplete:
            self.add_paragraph(message, "Alert")
        for message in (*content.misfits, *content.separation):
            self.add_paragraph(message)

    def add_section(self, title: str, blocks: Sequence[ReportBlock]) -> None:
        is_supplement = title not in _PAPER_SECTIONS
        heading = self.add_paragraph(f"Supplement: {title}" if is_supplement else title, "Heading 1")
        if is_supplement and not self._number_prefix:
            self._number_prefix, heading.paragraph_format.page_break_before = "S", True
        for block in blocks:
            self._add_block(block, title)

    def _add_block(self, block: ReportBlock, section_title: str) -> None:
        has_text = bool(block.paragraphs or block.formulas or block.items)
        if block.title and (has_text or not (block.tables or block.charts)):
            self.add_paragraph(block.title, "Heading 2")
        for paragraph in block.paragraphs:
            self.add_paragraph(paragraph)
        for sentence, formula in block.formulas:
            self.add_paragraph(sentence).paragraph_format.keep_with_next = True
            self.add_paragraph(formula, "Formula")
        for item in block.items:
            self.add_paragraph(item, "List Bullet")
        for table in block.tables:
            self._add_table(table, block.title or section_title, block.caption)
        if block.caption and not (block.tables or block.charts):
            self.add_paragraph(block.caption)
        for chart in block.charts:
            self._add_chart(chart, "" if block.tables else block.caption)

    def _add_caption(self, kind: str, title: str) -> str:
        """Add a caption whose number is a field, so that Word can renumber and cite it. Return its label."""
        sequence = f"{kind}{self._number_prefix}"
        self._counts[sequence] += 1
        prefix = f"{kind} {self._number_prefix}"
        paragraph = self.add_paragraph(prefix, "Caption")
        _add_field(paragraph, f"SEQ {sequence} \\* ARABIC", str(self._counts[sequence]))
        paragraph.add_run(replace_invalid_characters(f". {title}"))
        return f"{prefix}{self._counts[sequence]}"

    def _add_table(self, table: ReportTable, title: str, caption: str) -> None:
        label = self._add_caption("Table", title)
        for index, part in enumerate(split_to_page_width(table)):
            if index:
                self.add_paragraph("", TABLE_TEXT_STYLE)  # Ends the run of rows that are kept on one page.
                self.add_paragraph(f"{label} (continued)", "Caption")
            add_table(self.document, part, table.text_column_count)
        self.add_paragraph(f"{caption} {format_truncation_note(table)}".strip(), "Note")

    def _add_chart(self, chart: ReportChart, caption: str) -> None:
        if chart.name not in self._images:
            self.add_paragraph(ReportContent.FIGURE_FAILED, "Note")
            return
        image = self._images[chart.name]
        self._add_caption("Figure", chart.title)
        paragraph = self.document.add_paragraph()
        paragraph.paragraph_format.keep_with_next = True
        picture = paragraph.add_run().add_picture(BytesIO(image.png), width=Pt(image.width))
        picture._inline.docPr.set("descr", replace_invalid_characters(chart.title))
        self.add_paragraph(f"{caption} {chart.caption}".strip(), "Note")


def _add_field(paragraph: Paragraph, instruction: str, text: str) -> None:
    """Append the field `instruction`, whose current value is `text`."""
    append_element(paragraph.add_run()._r, "fldChar", fldCharType="begin")
    append_element(paragraph.add_run()._r, "instrText").text = instruction
    append_element(paragraph.add_run()._r, "fldChar", fldCharType="separate")
    paragraph.add_run(text)
    append_element(paragraph.add_run()._r, "fldChar", fldCharType="end")
