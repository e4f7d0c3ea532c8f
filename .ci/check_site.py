"""Fail if the navigation and docs/ differ, or if a built page loads a resource from another host."""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXTERNAL_RESOURCE = re.compile(
    r"""<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)=["']?((?:https?:)?//[^"' >]+)"""
)


def list_errors() -> list[str]:
    sections = tomllib.loads((ROOT / "zensical.toml").read_text(encoding="utf-8"))["project"]["nav"]
    listed_pages = {page for section in sections for pages in section.values() for page in pages}
    pages = {path.relative_to(ROOT / "docs").as_posix() for path in (ROOT / "docs").rglob("*.md")}
    return [
        *(f"docs/{page} is absent from `nav` in zensical.toml." for page in sorted(pages - listed_pages)),
        *(
            f"`nav` in zensical.toml lists {page}, which does not exist."
            for page in sorted(listed_pages - pages)
        ),
        *(
            f"{path} loads the external resource {url}."
            for path in sorted((ROOT / "site").rglob("*.html"))
            for url in EXTERNAL_RESOURCE.findall(path.read_text(encoding="utf-8"))
        ),
    ]


if __name__ == "__main__":
    sys.exit("\n".join(list_errors()) or None)
