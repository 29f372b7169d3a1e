"""Small data files and models for the tests of train, infer and export."""

import csv
import io
import re
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from shlex import split

import numpy as np

from oarlock import topology
from oarlock.cli import main
from oarlock.topology import data_type, layer

# In sorted order, and the first is a formula to a spreadsheet.
CLASSES = ["=square", "tall", "wide"]
START = "train model.pbtxt --data train.csv --test test.csv --label shape --drop id"


def boxes(count, seed):
    """Widths in metres and heights in millimetres, and the number of each box's class."""
    sizes = np.random.default_rng(seed).uniform(1, 3, (count, 2)).round(2)
    excess = sizes[:, 0] - sizes[:, 1]
    return sizes * [1, 1000], np.where(abs(excess) < 0.3, 0, np.where(excess < 0, 1, 2))


def write_boxes(path, count, seed, columns=("id", "width", "height", "shape")):
    lines = [",".join(columns)]
    for at, ((width, height), label) in enumerate(zip(*boxes(count, seed), strict=True)):
        cells = {"id": f"{at:03}", "width": width, "height": round(height), "shape": CLASSES[label]}
        lines.append(",".join(str(cells[name]) for name in columns))
    Path(path).write_text("\n".join(lines) + "\n")


def classifier(x=None, classes=3):
    x = x or layer.data("x", data_type.dense_vector(2))
    output = layer.fc(x, classes, "softmax", "output")
    label = layer.data("label", data_type.integer_value(classes))
    return topology.parse_network(layer.classification_cost(output, label, name="cost"))


def write_project():
    topology.save(classifier(), "model.pbtxt")
    write_boxes("train.csv", 64, 0)
    write_boxes("test.csv", 16, 1, ("shape", "height", "width"))


def softmax_of(x, pool):
    scores = np.exp(np.float64(x) @ pool["_output.w0"] + pool["_output.wbias"])
    return scores / scores.sum(axis=1, keepdims=True)


def _run(line):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as error:
        return main(split(line)), out.getvalue(), error.getvalue()


def oarlock(line):
    """What a command prints, which must succeed."""
    status, out, error = _run(line)
    assert (status, re.sub("oarlock: note: .*\n", "", error)) == (0, "")
    return out


def refusal(line):
    """The one line of a command that must fail, and change no file."""
    before = everything()
    status, out, error = _run(line)
    assert (status, out) == (1, "")
    assert re.fullmatch(r"oarlock: [^\n]+\n", error)
    assert everything() == before
    return error


def everything(folder="."):
    return {each: each.is_file() and each.read_bytes() for each in Path(folder).rglob("*")}


def table(text):
    """The header, and the other rows as an array of text."""
    header, *rows = csv.reader(io.StringIO(text))
    return header, np.array(rows)
