"""Equal weights give equal bytes."""

import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from oarlock import parameters, topology
from oarlock.compat import caffe
from oarlock.parameters import ParameterPool
from oarlock.topology import data_type
from oarlock.trainer import SGDTrainer, optimizer

W = np.arange(6, dtype=np.float32).reshape(2, 3)
NAMES = [
    "safetensors",
    "npz",
    "tar",
    "tar.gz",
    "paddle",
    "caffemodel",
    "pb",
    "tensors.pb",
    "bin",
    "d/",
]


def content(folder):
    files = filter(Path.is_file, sorted(folder.rglob("*")))
    return tuple((each.name, each.read_bytes()) for each in files)


@pytest.mark.parametrize("ending", NAMES)
def test_neither_the_time_nor_the_layout_in_memory_shows_in_a_file(ending, tmp_path, monkeypatch):
    found, now = set(), time.time()
    for at, array in enumerate([W, np.asfortranarray(W), W.repeat(2, 1)[:, ::2]] * 5):
        monkeypatch.setattr(time, "time", lambda at=at: now + 1000 * at)
        ParameterPool({"fc/0": array} if ending == "caffemodel" else {"w": array, "b": W[0]}).save(
            f"{tmp_path}/{at}/w.{ending}"
        )
        found.add(content(tmp_path / str(at)))
    assert len(found) == 1


@pytest.mark.slow
def test_the_time_does_not_show_in_a_caffe_nets_hdf5_file(tmp_path):
    """HDF5 asks the system for the time, in seconds, so that has to pass."""
    (tmp_path / "net.prototxt").write_text(
        """input: "x" input_shape { dim: [1, 3] }
        layer { name: "f" type: "InnerProduct" bottom: "x" top: "f"
                inner_product_param { num_output: 2 weight_filler { value: 1 } } }"""
    )
    for name in ("a.h5", "b.h5"):
        caffe.Net(tmp_path / "net.prototxt", caffe.TEST).save_hdf5(tmp_path / name)
        time.sleep(1.1)
    assert (tmp_path / "a.h5").read_bytes() == (tmp_path / "b.h5").read_bytes()


def test_odd_names_and_dtypes_are_saved_alike_and_still_open(tmp_path):
    arrays = {
        'é"\\\n\x01\x7f\u2028😀': W,
        "z": W.astype(np.complex64),
        "a": W.astype(ml_dtypes.float8_e4m3fn),
    }
    path, found = tmp_path / "w.safetensors", set()
    for _ in range(20):
        ParameterPool(arrays).save(path)
        found.add(path.read_bytes())
    assert len(found) == 1
    assert load_file(path).keys() == arrays.keys()
    loaded = parameters.load(path)
    assert list(loaded) == list(arrays)
    for name, array in arrays.items():
        assert loaded[name].dtype == array.dtype
        np.testing.assert_array_equal(loaded[name], array)


def test_equal_runs_leave_equal_weights_in_their_checkpoints(tmp_path):
    start = {"w": np.ones(2, np.float32), "z": np.ones(2, np.complex64)}
    model = topology.from_function(
        lambda p, b: b["x"] * (p["w"].sum() + abs(p["z"]).sum()), start, {"x": data_type.array(())}
    )
    trainer, found = SGDTrainer(optimizer.Momentum(0.1)), set()
    for at in range(10):
        trainer.train([1.0], model, parameters.create(model), checkpoint=tmp_path / str(at))
        (file,) = tmp_path.glob(f"{at}/*/weights.safetensors")
        found.add(file.read_bytes())
    assert len(found) == 1
    assert parameters.load(tmp_path / "0")["z"].dtype == np.complex64
