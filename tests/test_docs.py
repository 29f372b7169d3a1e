"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)[^\n]*\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def text_of(page):
    return page.read_text(encoding="utf-8")


def program_of(text):
    """The Python blocks, each on its own lines of the page, so that tracebacks point there."""
    program = ""
    for block in FENCED.finditer(text):
        if block[1] == "python":
            program += "\n" * (text.count("\n", 0, block.start(2)) - program.count("\n")) + block[2]
    return program


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def links_of(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", FENCED.sub("", text_of(page))))
    for target in targets:
        if "://" not in target and not target.startswith("api/"):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", FENCED.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_blocks_keep_their_order_and_lines():
    text = "# A\n```python\na = 1\n```\n```text\nno\n```\n```python\nb = a\n```\n"
    assert program_of(text) == "\n\na = 1\n\n\n\n\n\nb = a\n"


@pytest.mark.slow
@each_of([page for page in PAGES if "```python" in text_of(page)])
def test_the_examples_run(page, tmp_path):
    """In a process of its own, since a page may register a layer kind."""
    text = text_of(page)
    blocks = [block for block in FENCED.finditer(text) if block[1] == "python"]
    assert len(blocks) == text.count("```python"), "A block is indented, or is not closed."
    script, empty = tmp_path / f"{page.stem}_page.py", tmp_path / "empty"
    script.write_text(program_of(text), encoding="utf-8")
    empty.mkdir()
    done = subprocess.run(
        [sys.executable, "-W", "error", script],
        cwd=empty,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr


@each_of(PAGES)
def test_links_lead_somewhere(page):
    broken = [
        (path, anchor)
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {path for path, _ in links_of(README)}
    assert set(PAGES) - {README} - listed == set()
