"""--standardize on a column whose offset is far larger than its spread."""

import json
from pathlib import Path

import numpy as np
import pytest

from oarlock import parameters, topology
from tests.cli.boxes import classifier, oarlock, softmax_of, table
from tests.compat.onnx.runtime import session_of

# Seconds within one minute, which float32 rounds to one or two values.
X = np.random.default_rng(0).uniform(0, 60, (16, 2)).round(1) + np.array([1_700_000_000, 0])
LABELS = (X[:, 0] > X[:, 0].mean()).astype(int)
TRAIN = "train model.pbtxt --data data --out run --standardize --learning-rate 0.5 --passes"
FILES = {
    "csv": ["time,size,label", *(f"{a},{b},{y}" for (a, b), y in zip(X, LABELS, strict=True))],
    "jsonl": [json.dumps({"x": list(x), "label": int(y)}) for x, y in zip(X, LABELS, strict=True)],
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    topology.save(classifier(classes=2), "model.pbtxt")


def chances():
    return table(oarlock("infer run --data data"))[1][:, -2:].astype(float)


@pytest.mark.parametrize("form", ["csv", pytest.param("jsonl", marks=pytest.mark.slow)])
def test_the_column_reaches_training_prediction_and_the_exported_file(form):
    Path("data").write_text("\n".join(FILES[form]) + "\n")
    oarlock(f"{TRAIN} 2")
    oarlock(f"{TRAIN} 3")
    wanted = softmax_of((X - X.mean(0)) / X.std(0), parameters.load("run/weights.safetensors"))

    assert (wanted.argmax(1) == LABELS).mean() > 0.8
    np.testing.assert_allclose(chances(), wanted, atol=1e-5)
    assert "input x: batch x 2, float64" in oarlock("export run model.onnx")
    np.testing.assert_allclose(session_of("model.onnx").run(None, {"x": X})[0], wanted, atol=1e-5)


def test_a_record_without_a_dtype_goes_on_standardizing_in_float32():
    Path("data").write_text("\n".join(FILES["csv"]) + "\n")
    oarlock(f"{TRAIN} 1")
    record = json.loads(Path("run/run.json").read_text())
    for feed in record["feeds"].values():
        del feed["dtype"]
    Path("run/run.json").write_text(json.dumps(record))

    mean, scale = (np.float32(record["feeds"]["x"][name]) for name in ("mean", "scale"))
    wanted = softmax_of((np.float32(X) - mean) / scale, parameters.load("run/weights.safetensors"))
    np.testing.assert_allclose(chances(), wanted, atol=1e-5)
