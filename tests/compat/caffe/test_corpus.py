"""Caffe's own example files, and the example that trains one of them."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from oarlock.compat import caffe
from oarlock.compat.caffe.definitions import definition_of
from oarlock.compat.caffe.settings import check_settings, settings_of, train_net
from oarlock.compat.caffe.settings import test_nets as nets_for_tests
from tests.compat.caffe.nets import drawn
from tests.conftest import SHARED
from tests.test_examples import stripes, write_idx

CORPUS = SHARED / "corpus/caffe"
FILES = sorted(each.relative_to(CORPUS) for each in CORPUS.rglob("*.prototxt"))
IMAGES = {"mnist": (1, 1, 28, 28), "cifar10": (1, 3, 32, 32)}


def each_of(files):
    marked = [
        pytest.param(file, marks=[pytest.mark.slow] * ("lenet" not in file.name), id=str(file))
        for file in files
    ]
    return pytest.mark.parametrize("file", marked)


@pytest.fixture(autouse=True)
def _in_the_corpus(shared, monkeypatch):
    monkeypatch.chdir(shared("corpus/caffe"))


def built(definition, file, phase, **options):
    shapes = {"data": IMAGES.get(file.parent.name, (1, 3, 227, 227))}
    return caffe.Net(definition, phase, input_shapes=shapes, seed=0, **options)


def assert_runs(net):
    outputs = net.forward(data=drawn(*net.blobs["data"].shape))
    assert outputs and all(np.isfinite(each).all() for each in outputs.values())
    if "prob" in outputs:
        assert outputs["prob"].sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("file", [each for each in FILES if "solver" in each.name], ids=str)
def test_a_solver_is_read_and_its_nets_are_built(file):
    settings = settings_of(file)
    check_settings(settings)
    if "auto" in file.name and "lenet" in file.name:
        with pytest.raises(FileNotFoundError, match="lenet_auto_train.prototxt"):
            train_net(settings)
        return
    for definition in (train_net(settings), *nets_for_tests(settings)):
        net = built(definition, file, definition.message.state.phase)
        assert any(net.blob_loss_weights.values())
    if settings.message.HasField("net_param"):
        assert_runs(net)


@each_of([each for each in FILES if "solver" not in each.name])
def test_a_net_runs_forward(file):
    assert_runs(built(definition_of(file), file, caffe.TRAIN))


@pytest.mark.slow
@pytest.mark.optimized
def test_the_lenet_example(tmp_path, monkeypatch, capsys):
    for prefix, count in (("train", 128), ("t10k", 100)):
        images, labels = stripes(count, seed=count)
        write_idx(tmp_path / f"{prefix}-images-idx3-ubyte", images)
        write_idx(tmp_path / f"{prefix}-labels-idx1-ubyte", labels)
    options = [CORPUS, "--data", tmp_path, "--folder", tmp_path / "run", "--iterations", 20]
    monkeypatch.setattr("sys.argv", ["caffe_lenet.py", *map(str, options)])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/caffe_lenet.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("test accuracy: 100.00%\n")
