"""What a notebook shows of a topology, a History and the progress bar."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from oarlock import parameters, topology
from oarlock.topology import data_type, layer
from oarlock.trainer import SGDTrainer, handlers, optimizer

ROOT = Path(__file__).resolve().parents[1]
MARKUP = '<script>alert("$x$ & y")</script>'


def cells_of(html):
    page = ElementTree.fromstring(html)
    return [["".join(cell.itertext()) for cell in row] for row in page.iter("tr")]


def history_of(tmp_path, *rows):
    keys = ("event", "step", "pass_id", "cost")
    lines = [json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows]
    (tmp_path / "log.jsonl").write_text("".join(lines), encoding="utf-8")
    return handlers.History.load(tmp_path / "log.jsonl")


def test_a_config_shows_its_layers_with_names_as_text():
    config = topology.parse_network(
        layer.fc(layer.data("x", data_type.dense_vector(3)), 2, name=MARKUP)
    )
    assert cells_of(config._repr_html_())[1:] == [
        ["x", "data", "3", "", ""],
        [MARKUP, "fc", "2", "8", "x"],
    ]
    assert 'type: "fc"' in str(config)


def test_a_topology_with_code_shows_its_layers():
    model = topology.from_function(
        lambda params, batch: batch["x"] @ params["w"],
        {"w": np.ones(3, np.float32)},
        {"x": data_type.dense_vector(3)},
    )
    assert cells_of(model._repr_html_())[1] == ["x", "data", "3", "", ""]
    assert "3 parameters, 3 trainable" in model._repr_html_()


def test_a_history_shows_each_test_beside_the_pass_of_its_step(tmp_path):
    test = f"test/{MARKUP}"
    history = history_of(
        tmp_path,
        ("batch", 1, 0, 9.0),
        (test, 4, 0, 0.75),
        ("pass", 4, 0, 0.5),
        (test, 6, 1, 0.625),
        ("pass", 8, 1, 0.25),
    )
    assert cells_of(history._repr_html_()) == [
        ["pass", "step", "cost", f"test {MARKUP}: cost"],
        ["1", "4", "0.5", "0.75"],
        ["2", "6", "", "0.625"],
        ["2", "8", "0.25", ""],
    ]
    assert str(history).splitlines()[1].split() == ["1", "4", "0.5", "0.75"]


def test_the_test_of_a_second_trainer_is_not_shown_beside_the_first_ones_pass(tmp_path):
    history = history_of(tmp_path, ("pass", 4, 0, 1), ("test", 4, 0, 3), ("pass", 4, 0, 2))
    figures = [row[2:] for row in cells_of(history._repr_html_())[1:]]
    assert figures == [["1", ""], ["2", ""], ["", "3"]]


def test_a_long_history_shows_both_ends(tmp_path):
    history = history_of(tmp_path, *(("batch", step, 0, 1) for step in range(1, 1001)))
    steps = [row[1] for row in cells_of(history._repr_html_())[1:]]
    assert steps == [*"12345", "...", *map(str, range(986, 1000)), "1,000"]
    assert str(history).endswith("Batches, since no pass has ended. 20 of 1,000 rows.")


def test_an_empty_history_shows_a_heading():
    assert cells_of(handlers.History()._repr_html_()) == [["pass", "step"]]


def test_a_narrow_terminal_does_not_cut_off_the_figures_of_a_pass(monkeypatch, capsys):
    monkeypatch.setattr("tqdm.std._screen_shape_wrapper", lambda: lambda file: (20, 20))
    x = layer.data("x", data_type.dense_vector(1))
    model = topology.parse_network(layer.square_error_cost(layer.fc(x, 1), x))
    samples = [([1.0],)] * 4
    trainer = SGDTrainer(optimizer.Momentum(0.1))
    trainer.train(samples, model, parameters.create(model), 1, samples, progress=True)
    assert "| test cost" in capsys.readouterr().err


CELLS = [
    """
from oarlock import parameters, topology
from oarlock.topology import data_type, layer
from oarlock.trainer import EndIteration, SGDTrainer, handlers, optimizer

x = layer.data("x", data_type.dense_vector(1))
model = topology.parse_network(layer.square_error_cost(layer.fc(x, 1, name="line"), x))
model
""",
    """
def say(event):
    if isinstance(event, EndIteration):
        print("step", event.step)

history, samples = handlers.History(), [([1.0],)] * 4
tests = {"a long name " * 8: samples}
trainer = SGDTrainer(optimizer.Momentum(0.1))
trainer.train(samples, model, parameters.create(model), 2, tests, [history, say]);
""",
    "history",
]


@pytest.mark.slow
def test_a_real_kernel_shows_tables_and_one_line_for_each_pass(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    client = nbclient.NotebookClient(notebook, timeout=300, kernel_name="python3")
    client.execute(cwd=str(tmp_path), env={**os.environ, "PYTHONPATH": str(ROOT)})
    model, training, history = (cell.outputs for cell in notebook.cells)

    assert cells_of(model[-1].data["text/html"])[2][0] == "line"
    assert model[-1].data["text/plain"].endswith("2 parameters, 2 trainable")
    assert [row[0] for row in cells_of(history[0].data["text/html"])] == ["pass", "1", "2"]

    assert {each.name for each in training} == {"stdout"}
    text = "".join(each.text for each in training)
    lines = [line.split("\r")[-1] for line in text.split("\n")]
    assert [line[:8] for line in lines] == ["step 1", "pass 1/2", "step 2", "pass 2/2", ""]
    assert f"{'a long name ' * 8}: cost" in lines[1]
