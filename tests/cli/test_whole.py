"""A user's own topology gets its filling, scaling and vocabularies as layers."""

import json
import marshal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from oarlock import ConfigError, auto, infer, parameters, topology
from oarlock.topology import layer, parse_network
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.inputs.column_fields import Cells
from oarlock.topology.inputs.factory import field_for
from tests.cli.boxes import classifier, oarlock, softmax_of, table
from tests.compat.onnx.runtime import session_of
from tests.topology.catalogue.case import dense, integer

# Seconds within one minute, which float32 rounds to one or two values.
X = np.random.default_rng(0).uniform(0, 60, (16, 2)).round(1) + np.array([1_700_000_000, 0])
LABELS = (X[:, 0] > X[:, 0].mean()).astype(int)
TRAIN = "train model.pbtxt --data data --learning-rate 0.5 --passes"
FILES = {
    "csv": ["time,size,label", *(f"{a},{b},{y}" for (a, b), y in zip(X, LABELS, strict=True))],
    "jsonl": [json.dumps({"x": list(x), "label": int(y)}) for x, y in zip(X, LABELS, strict=True)],
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    topology.save(classifier(classes=2), "model.pbtxt")


def in_python(rows, output=None):
    return infer(topology.load("run/model.pbtxt"), parameters.load("run"), rows, output)


@pytest.mark.parametrize("form", ["csv", pytest.param("jsonl", marks=pytest.mark.slow)])
def test_a_column_with_a_large_offset_reaches_training_and_every_prediction(form):
    Path("data").write_text("\n".join(FILES[form]) + "\n")
    oarlock(f"{TRAIN} 2")
    oarlock(f"{TRAIN} 3")
    wanted = softmax_of((X - X.mean(0)) / X.std(0), parameters.load("run/weights.safetensors"))

    assert (wanted.argmax(1) == LABELS).mean() > 0.8
    found = table(oarlock("infer run --data data"))[1][:, -2:].astype(float)
    assert "input x: batch x 2, float64" in oarlock("export run model.onnx")
    exported = session_of("model.onnx").run(None, {"x": X})[0]
    for each in (found, exported, in_python(X), in_python(X.tolist())):
        np.testing.assert_allclose(each, wanted, atol=1e-5)
    with pytest.raises(ConfigError, match="trained with 'x' standardized"):
        infer(classifier(classes=2), parameters.load("run"), X)


def test_a_large_target_empty_cells_a_constant_and_an_unseen_category():
    out = layer.fc([dense("x", 2), layer.embedding(integer("sex", 3), 1, "e")], 1, name="out")
    topology.save(parse_network(layer.square_error_cost(out, dense("y", 1))), "model.pbtxt")
    rows = [f"{n},0.1,{['f', 'm', ''][n % 3]},{200_000 + 1000 * n}" for n in range(63)]
    Path("data").write_text("\n".join(["n,c,sex,y", *rows, ",,,", ",0.1,f,231000"]))
    oarlock(f"{TRAIN} 60 --learning-rate 0.1")

    Path("new").write_text("SEX,N,C\nm,50,0.1\nx,,0.1\n")
    header, found = table(oarlock("infer run --data new"))
    assert header == ["prediction", "out"]
    assert float(found[0, 0]) == pytest.approx(250_000, rel=0.01)
    rows = [{"sex": "m", "n": 50, "c": 0.1}, {"sex": "x", "n": None, "c": 0.1}]
    values = in_python(rows, ["out", "x/standardized", "e"])
    np.testing.assert_allclose(values["out"][:, 0], found[:, 1].astype(float), 1e-6)
    np.testing.assert_allclose(
        values["x/standardized"], [[19 / np.arange(63).std(), 0], [0, 0]], 1e-6
    )
    assert values["e"][1] == 0 != values["e"][0]
    oarlock("export run model.onnx")
    fed = {"x": np.float32([[50, 0.1], [np.nan, 0.1]]), "sex": np.array(["m", "x"], object)}
    np.testing.assert_allclose(session_of("model.onnx").run(None, fed)[0], values["out"], 1e-6)
    assert oarlock("infer model.pbtxt --weights run --data new") == oarlock("infer run --data new")


def test_an_autoencoder_gives_its_input_back_in_its_units():
    x = dense("x", 2)
    model = parse_network(layer.square_error_cost(layer.fc(x, 2, name="out"), x))
    values = np.random.default_rng(0).normal([5000, -3], [900, 0.1], (64, 2))
    np.savetxt("data", values, delimiter=",", header="a,b", comments="")
    trained = auto.train("data", topology=model, learning_rate=0.1, passes=60, verbose=False)
    np.testing.assert_allclose(trained.predict("data"), values, rtol=0.01)


@pytest.mark.parametrize(("act", "flags"), [("sigmoid", ""), (None, "--no-standardize")])
def test_a_target_is_left_alone_where_scaling_is_wrong_or_unwanted(act, flags):
    out = layer.fc(dense("x", 2), 1, act, name="out")
    topology.save(parse_network(layer.square_error_cost(out, dense("label", 1))), "model.pbtxt")
    Path("data").write_text("\n".join(FILES["csv"]))
    oarlock(f"{TRAIN} 1 --learning-rate 1e-9 {flags}")
    scaled = [it.name for it in topology.load("run").layers if "standardize" in it.type]
    assert scaled == ["x/standardized"] * (not flags)


def test_a_ready_batch_can_go_to_another_process_row_by_row():
    Path("data").write_text("\n".join(FILES["csv"]))
    oarlock(f"{TRAIN} 1")
    field = field_for(Graph(topology.load("run")).inputs["x"])
    batch = field.take_all(Cells([pa.array(each) for each in X.T]))
    np.testing.assert_allclose(batch, X - X.mean(axis=0), atol=1e-5)
    assert np.array_equal(field.stack(marshal.loads(marshal.dumps(field.unstack(batch)))), batch)
