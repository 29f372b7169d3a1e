"""Python layers, and Caffe's own that run on the host."""

import sys

import h5py
import numpy as np
import pytest

from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.cli import main
from oarlock.compat import caffe
from tests.compat.caffe.nets import (
    assert_close,
    dense,
    drawn,
    inputs,
    layer,
    net_of,
    solver_message,
    weights_of,
)

X, TARGET = drawn(4, 3), drawn(4, 3, seed=1)
MODULE = """
import numpy as np

import caffe


class Feed(caffe.Layer):
    '''Batches that grow by a row each time.'''

    def setup(self, bottom, top):
        assert (str(self.phase), self.param_str_) in (("TRAIN", "1.5"), ("TEST", "1.5"))
        self.rows = 1

    def reshape(self, bottom, top):
        top[0].reshape(self.rows, 3)

    def forward(self, bottom, top):
        top[0].data[...] = self.phase + float(self.param_str)
        self.rows += 1


class Gain(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(bottom[0].channels)
        self.gain = self.blobs[0].data
        self.gain[...] = 2

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.gain

    def backward(self, top, propagate_down, bottom):
        self.asked = propagate_down
        self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum(0)
        bottom[0].diff[...] = top[0].diff * self.gain


class Distance(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        self.error = (bottom[0].data - bottom[1].data) / bottom[0].num
        top[0].data[0] = (self.error**2).sum() * bottom[0].num / 2

    def backward(self, top, propagate_down, bottom):
        assert propagate_down == [True, False]
        bottom[0].diff[...] = top[0].diff * self.error


class Positive(caffe.Layer):
    '''Its top's shape is known only in forward.'''

    def setup(self, bottom, top):
        top[0].reshape(1, 3)

    def forward(self, bottom, top):
        rows = bottom[0].data[bottom[0].data[:, 0] > 0]
        top[0].reshape(*rows.shape)
        top[0].data[...] = rows


class Broken(caffe.Layer):
    def setup(self, bottom, top):
        raise ZeroDivisionError
"""


@pytest.fixture(autouse=True)
def _module(in_a_folder, tmp_path, monkeypatch):
    (tmp_path / "own_layers.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("own_layers", None)


def python(kind, bottoms, top, more="", module="own_layers"):
    settings = f'python_param {{ module: "{module}" layer: "{kind}" param_str: "1.5" }}'
    return layer("Python", bottoms, top, f"{settings} {more}")


def test_python_layers_train_as_the_built_in_ones_do():
    def solver_with(gain, loss):
        net = inputs(x=X.shape, t=X.shape) + dense("x", "h", 3) + gain + dense("g", "y", 3) + loss
        solver = caffe.Solver(solver_message(net, "momentum: 0.9 weight_decay: 0.1 base_lr: 0.02"))
        solver.net.blobs["x"].data, solver.net.blobs["t"].data = X, TARGET
        return solver

    rate, weight = "param { lr_mult: 2 }", "loss_weight: 0.5"
    built = solver_with(
        layer("Scale", "h", "g", f"{rate} scale_param {{ filler {{ value: 2 }} }}"),
        layer("EuclideanLoss", "y t", "loss", weight),
    )
    own = solver_with(python("Gain", "h", "g", rate), python("Distance", "y t", "loss", weight))
    built.net.save("start.caffemodel")
    own.net.copy_from("start.caffemodel")
    own.snapshot()
    for solver in (built, own):
        solver.step(3)
    assert own.one_step()["loss"] == pytest.approx(built.one_step()["loss"], rel=1e-4)
    for key, expected in weights_of(built.net).items():
        assert_close(weights_of(own.net)[key], expected, key)
    assert own.net.layer_dict["g"].asked == [True]
    own.restore("solver_iter_0.solverstate")
    assert own.net.layer_dict["g"].gain.tolist() == [2, 2, 2]


def test_the_compiled_layers_follow_the_shapes_that_python_layers_give():
    net = net_of(python("Feed", "", "x"), dense("x", "y", 2))
    w = weights_of(net)
    for rows in (1, 2):
        assert_close(net.forward()["y"], np.full((rows, 3), 2.5) @ w["y/0"].T + w["y/1"])
    net = net_of(inputs(x=X.shape), python("Positive", "x", "kept"), layer("TanH", "kept", "y"))
    assert_close(net.forward(x=X)["y"], np.tanh(X[X[:, 0] > 0]))
    with pytest.raises(
        ConfigError, match=r"hold values, but has the bottom 'kept' of shape \(0, 3"
    ):
        net.forward(x=-abs(X))
    with pytest.raises(ConfigError, match="'kept' .Python. runs in NumPy"):
        net.topology  # noqa: B018


def test_a_module_is_imported_only_to_run_the_net(tmp_path, capsys):
    text = python("Feed", "", "x") + dense("x", "y", 2)
    (tmp_path / "net.prototxt").write_text(text)
    net = net_of(text, input_shapes={"x": (1, 3)})
    net.save("net.caffemodel")
    assert main(["inspect", "net.prototxt"]) == 0
    assert main(["export", "net.prototxt", "net.onnx", "--weights", "net.caffemodel"]) != 0
    caffe.draw.draw_net(net._machine.net.message, "LR", "raw")
    assert "own_layers" not in sys.modules
    assert main(["time", "net.prototxt", "-iterations", "1"]) == 0
    assert "Average Forward pass" in capsys.readouterr().out
    assert "own_layers" in sys.modules and "caffe" not in sys.modules


def test_mistakes_with_python_layers():
    x = inputs(x=X.shape)
    with pytest.raises(ZeroDivisionError):
        net_of(x, python("Broken", "x", "y"))
    with pytest.raises(ConfigError, match="module 'absent', which Python cannot find"):
        net_of(x, python("Gain", "x", "y", module="absent"))
    with pytest.raises(ConfigError, match="own_layers.np is none"):
        net_of(x, python("np", "x", "y"))
    with pytest.raises(ConfigError, match="Positive, which has no method backward"):
        net_of("force_backward: true ", x, python("Positive", "x", "y")).backward()
    message = solver_message(x + python("Gain", "x", "y", "loss_weight: 1"))
    with pytest.raises(ArgumentError, match="work on one device"):
        caffe.Solver(message, devices="all").step(1)


def test_filter_and_parameter():
    net = net_of(
        inputs(keep=(4, 1)),
        layer("Parameter", "", "p", "parameter_param { shape { dim: [4, 3] } }"),
        layer("Filter", "p keep", "kept"),
        layer("Reduction", "kept", "loss", "reduction_param { operation: SUMSQ } loss_weight: 1"),
    )
    net.params["p"][0].data = X
    keep = np.float32([[0], [1], [0], [-2]])
    assert_close(net.forward(["kept"], keep=keep)["kept"], X[[1, 3]])
    net.backward()
    assert_close(net.params["p"][0].diff, 2 * X * (keep != 0))


def test_hdf5_output_keeps_every_batch():
    writer = layer("HDF5Output", "x label", "", 'hdf5_output_param { file_name: "out.h5" }')
    net_of(inputs(x=(2, 3), label=(2,)), writer).forward_all(x=X, label=np.arange(4))
    with h5py.File("out.h5") as file:
        assert_close(file["data"][()], X.reshape(4, 3, 1, 1))
        assert file["label"][()].ravel().tolist() == [0, 1, 2, 3]


def test_detections_are_suppressed_sorted_and_counted():
    settings = (
        "num_classes: 3 confidence_threshold: 0.2 keep_top_k: 3 nms_param { nms_threshold: 0.5 }"
    )
    net = net_of(
        inputs(loc=(2, 12), conf=(2, 9), priors=(1, 2, 12)),
        layer(
            "DetectionOutput", "loc conf priors", "y", f"detection_output_param {{ {settings} }}"
        ),
    )
    assert net.forward()["y"].tolist() == [[[[0] + [-1] * 6, [1] + [-1] * 6]]]
    a, near_a, b = [0, 0, 0.5, 0.5], [0, 0, 0.5, 0.4], [0.5, 0.5, 1, 1]
    net.blobs["priors"].data[0, 0] = [*a, *near_a, *b]
    net.blobs["conf"].data[1] = [0.9, 0.5, 0.3, 0.9, 0.6, 0.1, 0.9, 0.7, 0.25]
    expected = [[1, 1, 0.7, *b], [1, 1, 0.6, *near_a], [1, 2, 0.3, *a]]
    assert_close(net.forward()["y"], [[expected]])
