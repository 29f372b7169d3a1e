"""Results of real Caffe."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from oarlock.compat import caffe
from tests.compat.caffe.nets import assert_close, weights_of
from tests.conftest import SHARED

# These take the longest to compile.
SLOW = (
    "batchnorm_scale_test",
    "conv_rectangular",
    "deconv_group_dilation",
    "euclidean_loss",
    "flatten_reshape",
    "mini_inception",
    "mini_residual",
    "pool_ave_divisor",
    "sgd_batchnorm",
    "sgd_clip_iter_size",
    "sgd_frozen",
    "sgd_l1",
    "sgd_multifixed",
    "sgd_multipliers",
    "shared_weights_two_losses",
    "softmax_loss_edges",
    "softmax_loss_normalization",
    "v1_layers",
)


def cases(folder):
    names = sorted(each.name for each in (SHARED / "reference/caffe" / folder).glob("*"))
    marked = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in names]
    return pytest.mark.parametrize("name", marked or ["absent"])


@pytest.fixture
def case(shared, tmp_path, monkeypatch):
    """Work in a copy of a case, and give its description and its arrays by kind."""

    def enter(path):
        folder = shutil.copytree(
            shared(f"reference/caffe/{path}"), tmp_path / "case", copy_function=shutil.copyfile
        )
        for each in (folder, *folder.glob("*/")):
            each.chmod(0o755)
        monkeypatch.chdir(folder)
        arrays = {}
        with np.load("arrays.npz") as stored:
            for key, array in stored.items():
                kind, _, name = key.partition("/")
                arrays.setdefault(kind, {})[name] = array
        return json.loads((folder / "case.json").read_text()), arrays

    return enter


def assert_weights(net, expected):
    found = weights_of(net)
    for key, array in expected.items():
        assert_close(found[key], array, key)


@cases("net")
def test_net(case, name):
    about, arrays = case(f"net/{name}")
    net = caffe.Net("net.prototxt", about["phase"], weights="weights.caffemodel")
    assert set(net.inputs) == arrays["input"].keys()
    outputs = net.forward(**arrays["input"])
    assert [each for each in outputs if "_split_" not in each] == sorted(arrays["output"])
    for blob, expected in {**arrays["output"], **arrays.get("blob", {})}.items():
        assert_close(outputs.get(blob, net.blobs[blob].data), expected, blob)
    assert_weights(net, arrays.get("final", {}))
    if "loss" in arrays:
        total = sum(w * net.blobs[blob].data.sum() for blob, w in net.blob_loss_weights.items())
        assert_close(total, arrays["loss"][""])
        net.backward()
    for key, expected in arrays.get("grad", {}).items():
        layer, _, at = key.rpartition("/")
        assert_close(net.params[layer][int(at)].diff, expected, key)


def assert_run(solver, arrays, start=0):
    for blob, values in arrays["input"].items():
        solver.net.blobs[blob].data[...] = values
    batches = []
    solver.step(len(arrays["loss"][""]) - start, batches.append)
    batches = [each for each in batches if hasattr(each, "learning_rate")]
    size = solver.param.iter_size
    assert_close(
        np.reshape([b.cost for b in batches], (-1, size)).mean(1), arrays["loss"][""][start:]
    )
    np.testing.assert_allclose(
        [b.learning_rate for b in batches[::size]], arrays["lr"][""][start:], 1e-5
    )
    assert_weights(solver.net, arrays["final"])


@cases("solver")
def test_solver(case, name):
    _, arrays = case(f"solver/{name}")
    solver = caffe.get_solver("solver.prototxt")
    solver.net.copy_from("weights.caffemodel")
    assert_run(solver, arrays)


def test_resuming_from_caffes_snapshot_and_writing_the_same(case):
    about, arrays = case("solver/resume_adam")
    solver = caffe.AdamSolver("solver.prototxt")
    solver.restore(about["resume"]["state"])
    assert solver.iter == about["resume"]["iter"]
    solver.param.snapshot_prefix = "ours/snap"
    solver.snapshot()
    ours, theirs = (
        caffe.caffe_pb2.SolverState.FromString(Path(folder, "snap_iter_6.solverstate").read_bytes())
        for folder in ("ours", ".")
    )
    assert (ours.iter, ours.current_step) == (theirs.iter, theirs.current_step)
    assert [each.shape for each in ours.history] == [each.shape for each in theirs.history]
    # The others belong to BatchNorm and to a frozen bias, and never reach a weight.
    for at in (0, 4, 5, 6, 8, 12, 13, 14):
        assert ours.history[at] == theirs.history[at]
    assert_run(solver, arrays, start=6)


def test_data_layers(case):
    about, arrays = case("data")
    net = caffe.Net("net.prototxt", caffe.TEST)
    found = {
        f"{at}/{blob}": values
        for at in range(about["batches"])
        for blob, values in net.forward().items()
    }
    assert found.keys() == arrays["batch"].keys()
    for key, expected in arrays["batch"].items():
        assert_close(found[key], expected, key)


def test_a_whole_run_and_its_log(case, capsys):
    _, arrays = case("data")
    solver = caffe.Solver("solver.prototxt")
    solver.net.copy_from("weights.caffemodel")
    solver.solve()
    assert_weights(solver.net, arrays["final"])
    log = re.sub(r"\(\S+ iter/s, \S+s/", "(<rate> iter/s, <seconds>s/", capsys.readouterr().out)
    expected, number = Path("train_log.txt").read_text(), re.compile(r"\d+\.\d+")
    assert number.sub("#", log) == number.sub("#", expected)
    assert_close(*(np.array(number.findall(each), float) for each in (log, expected)))
    assert len(list(Path().glob("snap_iter_*"))) == 6
