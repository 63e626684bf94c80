"""The manual's links lead somewhere, and the files and make targets that it names exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_what_a_page_points_to_exists(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    files = re.findall(r"`((?:\w+/)+\w+\.py)`", prose(page))
    broken += [name for name in files if not any((ROOT / top / name).exists() for top in ("", "pdproxy"))]
    makefiles = [ROOT / "Makefile", *ROOT.glob("*/*.mk"), *ROOT.glob("tests/*/*.mk")]
    targets = re.findall(r"^([\w-]+):", "\n".join(map(Path.read_text, makefiles)), re.MULTILINE)
    broken += [name for name in re.findall(r"`make (\w[\w-]*)", prose(page)) if name not in targets]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {file for file, _ in links(PAGES[0])} == set()


def test_the_pages_that_code_and_examples_name_exist():
    folders = [ROOT / name for name in ("pdproxy", "sim", "bench", "config")]
    files = [file for top in folders for kind in ("py", "lua", "yaml") for file in top.rglob(f"*.{kind}")]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert {page for page in named if not (ROOT / page).exists()} == set()
