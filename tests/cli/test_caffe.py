"""`oarlock train`, `test` and `time` on Caffe's files."""

import re
import signal
from pathlib import Path

import numpy as np
import pytest

from oarlock import cli, parameters
from oarlock.compat.caffe.data.sources import DummySource
from tests.compat.caffe.nets import dense, layer

SHAPES = "shape { dim: [4, 3] } shape { dim: [4, 2] } data_filler { value: 0.5 }"
NET = (
    layer("DummyData", "", "x target", f"dummy_data_param {{ {SHAPES} }}")
    + dense("x", "y", 2)
    + layer("EuclideanLoss", "y target", "loss")
    + layer("Reduction", "y", "sum", 'include { stage: "more" min_level: 1 }')
)
SOLVER = 'net: "net.prototxt" base_lr: 0.1 momentum: 0.5 lr_policy: "fixed" max_iter: 4 snapshot: 2'


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(NET)
    Path("solver.prototxt").write_text(SOLVER)

    def run(words, status=0):
        assert cli.main(words.split()) == status
        return "".join(capsys.readouterr())

    return run


def test_training_resuming_and_scoring(run):
    assert run("train solver.prototxt").endswith("_iter_4.solverstate\nOptimization Done.\n")
    trained = dict(parameters.load("solver_iter_4.caffemodel"))
    Path("solver_iter_4.caffemodel").unlink()
    log = run("train --solver=solver.prototxt -snapshot solver_iter_2.solverstate -gpu 0")
    assert "runs on the CPU" in log and "_iter_2" not in log
    np.testing.assert_equal(dict(parameters.load("solver_iter_4.caffemodel")), trained)

    y = 0.5 * trained["y/0"].sum(1) + trained["y/1"]
    flags = "-weights=solver_iter_4.caffemodel -iterations 2 --stage more -level 1"
    lines = run(f"test -model net.prototxt {flags}").splitlines()
    assert [line.partition(" =")[0] for line in lines[1:3]] == ["Batch 0, loss", "Batch 0, sum"]
    assert float(lines[-3].removeprefix("Loss: ")) == pytest.approx(
        ((y - 0.5) ** 2).sum() / 2, 1e-4
    )
    assert float(lines[-1].removeprefix("sum = ")) == pytest.approx(4 * y.sum(), 1e-4)

    Path("solver.prototxt").write_text(SOLVER.replace("0.1", "0") + ' snapshot_prefix: "tuned"')
    run("train -solver solver.prototxt --weights solver_iter_4.caffemodel")
    np.testing.assert_equal(dict(parameters.load("tuned_iter_4.caffemodel")), trained)


def test_signals_snapshot_and_stop(run, monkeypatch):
    Path("solver.prototxt").write_text(SOLVER.replace("4 snapshot: 2", "9"))
    sent = iter([None, signal.SIGHUP, None, signal.SIGINT])

    def read(self):
        if number := next(sent, None):
            signal.raise_signal(number)
        return {}

    monkeypatch.setattr(DummySource, "read", read)
    log = run("train solver.prototxt", status=130)
    assert re.findall(r"iter_(\d+).solverstate", log) == ["1", "3"]
    assert log.endswith("Optimization stopped early.\n")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_timing(run):
    log = run("time --model net.prototxt -iterations=2 -phase TEST")
    assert re.findall(r"(\w+)\tbackward: \S+ ms", log) == ["x", "y", "loss"]
    assert float(re.search(r"Average Forward-Backward: (\S+) ms", log)[1]) > 0


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("train solver.prototxt -weights a -snapshot b", "not both"),
        ("train -solver absent.prototxt", "absent.prototxt"),
        ("test net.prototxt", "Give the weights"),
        ("time", "Give one model file"),
        ("time net.prototxt -iterations 0", "at least 1"),
        ("time net.prototxt -gpu first", "-gpu takes numbers"),
    ],
)
def test_mistakes_are_one_line(run, words, complaint):
    (line,) = run(words, status=1).splitlines()
    assert complaint in line
