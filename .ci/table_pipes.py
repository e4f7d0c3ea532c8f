"""A Markdown extension that unescapes `\\|` in the code spans of table cells, as GitHub does."""

from xml.etree.ElementTree import Element

from markdown import Extension, Markdown
from markdown.treeprocessors import Treeprocessor

_PRIORITY = 15  # after the inline patterns, which create the code spans


class PipeUnescaper(Treeprocessor):
    def run(self, root: Element) -> None:
        for code in root.iterfind(".//table//code"):
            code.text = (code.text or "").replace("\\|", "|")


class TablePipes(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        md.treeprocessors.register(PipeUnescaper(md), "table_pipes", _PRIORITY)


makeExtension = TablePipes
