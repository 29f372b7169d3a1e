"""An MkDocs hook: the tutorial as a notebook to download."""

import json
import re
from pathlib import Path

TUTORIAL = Path(__file__).parents[1] / "tutorial.md"
OUTPUTS = re.compile(r'^```text title="Output"\n.*?^```$|^!\[[^\n]*$', re.MULTILINE | re.DOTALL)
CODE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def notebook_of(text):
    """The page's prose and code as cells. Its links are dropped, since they are relative."""
    cells = []
    for at, part in enumerate(CODE.split(OUTPUTS.sub("", text))):
        if at % 2:
            cell = {"cell_type": "code", "source": part, "execution_count": None, "outputs": []}
        else:
            cell = {"cell_type": "markdown", "source": re.sub(r"\[([^]]+)\]\(\S+?\)", r"\1", part)}
        if source := cell["source"].strip():
            cells.append({**cell, "source": source, "id": f"cell-{at}", "metadata": {}})
    metadata = {"kernelspec": KERNEL}
    return json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5})


def on_files(files, config):
    from mkdocs.structure.files import File

    notebook = notebook_of(TUTORIAL.read_text(encoding="utf-8"))
    files.append(File.generated(config, "tutorial.ipynb", content=notebook))


def on_page_markdown(markdown, page, config, files):
    if page.file.src_uri != TUTORIAL.name:
        return markdown
    return markdown.replace(
        "\n\n", "\n\n[Download as a notebook](tutorial.ipynb){ download }\n\n", 1
    )
