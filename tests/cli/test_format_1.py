"""Run folders that the first release wrote, with the predictions that it gave for them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from oarlock import auto
from tests.cli.boxes import oarlock, refusal, table
from tests.compat.onnx.runtime import session_of

AGAIN = "train run/model.pbtxt --data flats.csv --out run"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    kept = shutil.copytree(Path(__file__).parent / "kept", tmp_path / "kept")
    monkeypatch.chdir(kept / "run-1-resumable")


def numbers(text):
    return table(text)[1][:, -1].astype(float)


def test_a_classifier_still_predicts():
    Path("new.csv").write_text("height,width\n90,20\n30,70\n")
    _, rows = table(oarlock("infer ../run-1 --data new.csv"))
    assert rows[:, 0].tolist() == ["tall", "wide"]
    np.testing.assert_allclose(rows[:, 1].astype(float), [0.9999999, 4.48612e-05], 1e-5)
    Path("new.csv").write_text("height,width\n90,\n")
    assert "or pass --missing NUMBER." in refusal("infer ../run-1 --data new.csv")


def test_a_regression_with_categories_and_empty_cells_still_predicts():
    wanted = numbers(Path("after-2.csv").read_text())
    np.testing.assert_allclose(numbers(oarlock("infer run --data flats.csv")), wanted, 1e-6)
    np.testing.assert_allclose(auto.load("run").predict("flats.csv"), wanted, 1e-6)
    oarlock("export run model.onnx")
    cells = table(Path("flats.csv").read_text())[1]
    x = np.where(cells[:, :2] == "", "nan", cells[:, :2]).astype(np.float32)
    (found,) = session_of("model.onnx").run(None, {"x": x, "city": cells[:, 2].astype(object)})
    np.testing.assert_allclose(found[:, 0], wanted, 1e-5)


def test_it_resumes_as_the_first_release_went_on():
    assert "Resuming the run in run after step 6" in oarlock(f"{AGAIN} --passes 4")
    wanted = numbers(Path("after-4.csv").read_text())
    np.testing.assert_allclose(numbers(oarlock("infer run --data flats.csv")), wanted, 1e-5)
    assert json.loads(Path("run/run.json").read_text())["format"] == 1
    assert "does not hold the samples" in refusal(f"{AGAIN} --passes 5 --skip-footer 1")


def test_a_new_run_starts_where_it_ended():
    flags = "--optimizer sgd --learning-rate 1e-30 --passes 1 --label rent"
    oarlock(f"train run/model.pbtxt --data flats.csv --weights run --out next {flags}")
    wanted = numbers(Path("after-2.csv").read_text())
    np.testing.assert_allclose(numbers(oarlock("infer next --data flats.csv")), wanted, 1e-6)
