"""The manual's programs run and print what it shows, and its links lead somewhere."""

import os
import re
import runpy
import string
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
GUIDES = [page for page in PAGES if page.parent.name == "guides" and page.stem != "index"]
FENCED = re.compile(
    r'^```(?P<kind>\w*)(?: title="(?P<title>.*?)")?\n(?P<body>.*?)^```$', re.MULTILINE | re.DOTALL
)
DECIMAL = re.compile(r"-?\d+\.\d+")
ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "PYTHONWARNINGS": "error",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "HF_HUB_OFFLINE": "1",
}


def text_of(page):
    return page.read_text(encoding="utf-8")


def program_of(text):
    """The Python blocks, each on its own lines of the page, so that tracebacks point there."""
    program = ""
    for block in FENCED.finditer(text):
        if block["kind"] == "python":
            gap = text.count("\n", 0, block.start("body")) - program.count("\n")
            program += "\n" * gap + block["body"]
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


def outputs_of(page):
    return [b for b in FENCED.finditer(text_of(page)) if (b["title"] or "").startswith("Output")]


def agree(shown, printed):
    """Whether the texts are the same, but for spaces and the last digits of decimals.

    Those depend on the processor and on JAX's version. They may differ by 2%, or by 1 in the last
    place that is shown.
    """
    if DECIMAL.sub("#", shown).split() != DECIMAL.sub("#", printed).split():
        return False
    return all(
        float(b) == pytest.approx(float(a), rel=0.02, abs=1.5 * 0.1 ** len(a.partition(".")[2]))
        for a, b in zip(DECIMAL.findall(shown), DECIMAL.findall(printed), strict=True)
    )


def printed_by(command, folder):
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def follow(guide, folder):
    """Do as a reader would: save each block that has a file's name, and run each `sh` block."""
    for block in FENCED.finditer(text_of(guide)):
        if "." in (block["title"] or ""):
            (folder / block["title"]).write_text(block["body"], encoding="utf-8")
        elif block["kind"] == "sh":
            yield printed_by(["bash", "-ec", block["body"]], folder)


def save_a_tiny_encoder(folder):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    transformers.BertTokenizer({w: at for at, w in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(folder)


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("step 45:  loss 0.32\n", True),
        ("step 45: loss 0.33", False),
        ("step 46: loss 0.31", False),
        ("step 45: loss nan", False),
        ("step 45: loss 0.31\nmore", False),
    ],
)
def test_outputs_agree_only_up_to_rounding(printed, expected):
    assert agree("step 45: loss 0.31", printed) == expected


@pytest.mark.slow
@each_of([p for p in PAGES if "```python" in text_of(p) and p not in [TUTORIAL, *GUIDES]])
def test_the_examples_run(page, tmp_path):
    """In a process of its own, since a page may register a layer kind."""
    text = text_of(page)
    blocks = [block for block in FENCED.finditer(text) if block["kind"] == "python"]
    assert len(blocks) == text.count("```python"), "A block is indented, or is not closed."
    script, empty = tmp_path / f"{page.stem}_page.py", tmp_path / "empty"
    script.write_text(program_of(text), encoding="utf-8")
    empty.mkdir()
    printed = printed_by([sys.executable, script], empty)
    if shown := outputs_of(page):
        assert agree("".join(block["body"] for block in shown), printed), printed


@pytest.mark.slow
@each_of(GUIDES)
def test_a_guide_prints_what_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.setenv("OARLOCK_COMPILE_CACHE", str(tmp_path / "compiled"))
    if page.stem == "fine-tune":
        # A folder of the model's name stands in for the hub. Its random weights know no English.
        save_a_tiny_encoder(tmp_path / "sentence-transformers" / "all-MiniLM-L6-v2")
    for block, printed in zip(outputs_of(page), follow(page, tmp_path), strict=True):
        shown = block["body"]
        if page.stem == "fine-tune":
            shown, printed = (re.sub("positive|negative", "", each) for each in (shown, printed))
            assert (tmp_path / "tuned" / "model.safetensors").exists()
        if page.stem == "table":
            # Rounding can move a residual into the histogram's next bar.
            shown, printed = (re.sub(r"\d+ +#+", "", each) for each in (shown, printed))
        if page.stem == "preemption":
            # A save may be under way at the kill, and the checksum depends on the processor.
            resumed, unbroken = re.findall(r"steps (\d+) to 225, checksum (\d+)", printed)
            assert int(resumed[0]) > 80 and unbroken == ("1", resumed[1])
            shown, printed = (re.sub(r"\d+", "", each) for each in (shown, printed))
        assert agree(shown, printed), printed
    for picture in re.findall(r"!\[.*\]\((.+)\)", text_of(page)):
        assert (tmp_path / picture).exists()


def cell_outputs(folder):
    """What each cell of the tutorial's notebook prints, if anything, besides progress bars."""
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook_of = runpy.run_path(str(ROOT / "docs" / "hooks" / "notebook.py"))["notebook_of"]
    notebook = nbformat.reads(notebook_of(text_of(TUTORIAL)), as_version=4)
    nbformat.validate(notebook)
    client = nbclient.NotebookClient(notebook, timeout=300)
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(folder / "kernel")
    private = {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder / "ipython")}
    client.execute(cwd=folder, env=os.environ | private, cleanup_kc=True)
    cells = [cell.get("outputs", []) for cell in notebook.cells]
    texts = ["".join(out.text for out in cell if out.get("name") == "stdout") for cell in cells]
    bars = re.compile(r"pass \d+/\d+[^\r\n]*\n?| *\r")
    return [kept for text in texts if (kept := bars.sub("", text)).strip()]


@pytest.mark.slow
def test_the_tutorial_runs_as_a_notebook(tmp_path_factory):
    # A short name, since the kernel's sockets are in it.
    folder = tmp_path_factory.mktemp("nb")
    for block, printed in zip(outputs_of(TUTORIAL), cell_outputs(folder), strict=True):
        assert agree(block["body"], printed), printed
    assert (folder / "tutorial-curves.png").exists()


@each_of(PAGES)
def test_links_lead_somewhere(page):
    broken = [
        (path, anchor)
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    indexes = [README, ROOT / "docs" / "reference.md", ROOT / "docs" / "guides" / "index.md"]
    listed = {path for index in indexes for path, _ in links_of(index)}
    assert set(PAGES) - {README} - listed == set()
