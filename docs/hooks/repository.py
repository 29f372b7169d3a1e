"""An MkDocs hook: the files outside docs/ that the manual links to become pages of the site.

So one relative link works both in a checkout and on the site.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "examples": "examples.md"}
LISTINGS = ["examples/**/*.py", "oarlock/proto/*.proto", "pyproject.toml", "LICENSE", "NOTICE"]
LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[^)#\s]+(?=[)#])")


def listings():
    paths = sorted(path for pattern in LISTINGS for path in ROOT.glob(pattern))
    return {path.relative_to(ROOT).as_posix(): path for path in paths}


def on_files(files, config):
    for name in ("README.md", "CHANGELOG.md"):
        files.append(File.generated(config, PAGES[name], abs_src_path=str(ROOT / name)))
    examples = ["# Examples", "", "| Program | Does |", "|---|---|"]
    for name, path in listings().items():
        code = path.read_text(encoding="utf-8")
        head = "---\nsearch: {exclude: true}\n---\n" if path.suffix != ".py" else ""
        text = f"{head}# {name}\n\n````{path.suffix[1:] or 'text'}\n{code}````\n"
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, f"source/{name}.md", content=text, inclusion=unlisted))
        if name.startswith("examples/"):
            about = code.partition("\n\n")[0].strip('"').replace("\n", " ")
            examples.append(f"| [{name.removeprefix('examples/')}](../{name}) | {about} |")
    files.append(File.generated(config, "examples.md", content="\n".join(examples)))
    for name in listings():
        PAGES[name] = f"source/{name}.md"


def on_page_markdown(markdown, page, config, files):
    uri = page.file.src_uri
    if uri.startswith("source/"):
        return markdown
    folder = posixpath.dirname(uri)
    origin = "" if uri in ("index.md", "changelog.md") else posixpath.join("docs", folder)

    def moved(link):
        target = posixpath.normpath(posixpath.join(origin, link[0]))
        if target in PAGES or target.startswith("docs/"):
            return posixpath.relpath(PAGES.get(target, target.removeprefix("docs/")), folder or ".")
        return link[0]

    # The odd parts are code, where `a[0](x)` is no link.
    parts = re.split(r"(^```.*?^```$|`[^`\n]*`)", markdown, flags=re.MULTILINE | re.DOTALL)
    return "".join(part if at % 2 else LINK.sub(moved, part) for at, part in enumerate(parts))
