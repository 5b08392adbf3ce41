"""The manual's links, its tables of contents and its generated pages. `tools/doc_commands.py` runs its examples."""

import re
from pathlib import Path

import pytest

from tools.record_interface import load_stored_models
from tools.write_reference import REFERENCE, command_line_page, python_page

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
DOCS = sorted(ROOT.glob("docs/**/*.md"))
OUT_OF_DATE = "Run `python -m tools.write_reference`."


def read(path):
    return path.read_text(encoding="utf-8")


def prose(page):
    """A page without its code blocks, in which # starts a comment and brackets make no link."""
    return re.sub(r"^```.*?^```", "", read(page), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, *DOCS], ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"(?<!\\)\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_and_the_site_list_every_page():
    names = [page.relative_to(ROOT / "docs").as_posix() for page in DOCS]
    assert [name for name in names if f"(docs/{name})" not in read(README)] == []
    assert [name for name in names if f" {name}\n" not in read(ROOT / "mkdocs.yml")] == []


def test_the_command_line_reference_is_current():
    assert read(REFERENCE / "cli.md") == command_line_page(), OUT_OF_DATE


def test_the_python_reference_is_current():
    assert read(REFERENCE / "python.md") == python_page(load_stored_models()), OUT_OF_DATE
