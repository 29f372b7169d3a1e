"""Caffe's rarer layers and those of its forks, against NumPy. `test_opencv` has more."""

import numpy as np
import pytest

from oarlock.base.errors import ConfigError
from oarlock.compat import caffe
from tests.compat.caffe.nets import assert_close, drawn, inputs, layer, net_of

X = drawn(2, 2, 4, 4)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def run(*layers, **given):
    net = net_of(inputs(**{name: each.shape for name, each in given.items()}), *layers)
    return net, net.forward(**given)


def test_layers_that_rearrange():
    _, found = run(
        layer("SPP", "x", "pyramid", "spp_param { pyramid_height: 2 pool: AVE }"),
        layer("Im2col", "x", "columns", "convolution_param { kernel_size: 2 stride: 2 }"),
        layer("BatchReindex", "x at", "rows"),
        layer("Permute", "x", "turned", "permute_param { order: [2, 0] }"),
        layer("Upsample", "x", "larger", "upsample_param { scale: 2 }"),
        layer("Pooling", "x", "best places", "pooling_param { kernel_size: 2 stride: 2 }"),
        layer("Upsample", "best places", "unpooled"),
        layer(
            "Pooling", "x", "floor", "pooling_param { kernel_size: 3 stride: 2 ceil_mode: false }"
        ),
        layer("Dropout", "x", "scaled", "dropout_param { dropout_ratio: 0.25 scale_train: false }"),
        x=X,
        at=np.float32([1, 1, 0]),
    )
    blocks = X.reshape(2, 2, 2, 2, 2, 2)
    expected = {
        "pyramid": np.hstack([X.mean((2, 3)), blocks.mean((3, 5)).reshape(2, 8)]),
        "columns": blocks.transpose(0, 1, 3, 5, 2, 4).reshape(2, 8, 2, 2),
        "rows": X[[1, 1, 0]],
        "turned": X.transpose(2, 0, 1, 3),
        "larger": X.repeat(2, 2).repeat(2, 3),
        "unpooled": (blocks * (blocks == blocks.max((3, 5), keepdims=True))).reshape(X.shape),
        "floor": X[:, :, :3, :3].max((2, 3), keepdims=True),
        "scaled": 0.75 * X,
    }
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert_close(found[name], values, name)


def test_stochastic_pooling_draws_in_proportion():
    pool = layer("Pooling", "x", "y", "pooling_param { pool: STOCHASTIC kernel_size: 2 }")
    x = np.tile(np.float32([[0, 1], [3, 0]]), (4000, 1, 1, 1))
    y = net_of(inputs(x=x.shape), pool, phase=caffe.TRAIN).forward(x=x)["y"]
    assert set(y.ravel()) == {1, 3} and (y == 3).mean() == pytest.approx(0.75, abs=0.03)


def test_rnn_with_a_static_input_and_an_exposed_state():
    fillers = 'weight_filler { type: "gaussian" } bias_filler { type: "gaussian" }'
    settings = f"recurrent_param {{ num_output: 2 expose_hidden: true {fillers} }}"
    x, on, fixed, h = (
        drawn(3, 2, 4),
        np.float32([[1, 0], [1, 1], [0, 1]]),
        drawn(2, 5),
        drawn(1, 2, 2),
    )
    net, found = run(layer("RNN", "x on fixed h", "y last", settings), x=x, on=on, fixed=fixed, h=h)
    of_x, bias, of_fixed, of_h, out, out_bias = (blob.data for blob in net.params["y"])
    for step in range(3):
        h = np.tanh(x[step] @ of_x.T + bias + fixed @ of_fixed.T + (on[step, :, None] * h) @ of_h.T)
        assert_close(found["y"][step], np.tanh(h[0] @ out.T + out_bias))
    assert_close(found["last"], h)


def test_lstm_unit():
    c, gates, on = drawn(1, 2, 3), drawn(1, 2, 12), np.float32([[0, 1]])
    _, found = run(layer("LSTMUnit", "c gates on", "next h"), c=c, gates=gates, on=on)
    i, f, o, g = np.split(gates, 4, axis=2)
    assert_close(found["next"], on[..., None] * sigmoid(f) * c + sigmoid(i) * np.tanh(g))
    assert_close(found["h"], sigmoid(o) * np.tanh(found["next"]))


def test_infogain_and_multinomial_losses(tmp_path):
    x, label, matrix = drawn(4, 3), np.float32([2, 0, 1, 2]), abs(drawn(3, 3))
    path = tmp_path / "matrix.binaryproto"
    path.write_bytes(caffe.io.array_to_blobproto(matrix[None, None]).SerializeToString())
    net, found = run(
        "force_backward: true ",
        layer("InfogainLoss", "x label matrix", "fed p"),
        layer("InfogainLoss", "x label", "stored", f'infogain_loss_param {{ source: "{path}" }}'),
        layer("MultinomialLogisticLoss", "p label", "plain"),
        x=x,
        label=label,
        matrix=matrix,
    )
    p, rows = np.exp(x) / np.exp(x).sum(1, keepdims=True), matrix[label.astype(int)]
    is_label = label[:, None] == np.arange(3)
    assert_close([found["fed"], found["stored"]], [-(rows * np.log(p)).sum() / 4] * 2)
    assert_close(found["plain"], -np.log(p[is_label]).mean())
    assert_close(net.backward()["x"], (2 * (p * rows.sum(1)[:, None] - rows) + p - is_label) / 4)


FAULTS = {
    "names its axes once each": layer("Permute", "x", "y", "permute_param { order: [1, 1] }"),
    "channels for 3 groups": layer(
        "ShuffleChannel", "x", "y", "shuffle_channel_param { group: 3 }"
    ),
    "one factor for each channel": layer("Axpy", "x x x", "y"),
    "needs a min_size": layer("PriorBox", "x x", "y"),
    "a larger max_size": layer(
        "PriorBox", "x x", "y", "prior_box_param { min_size: 2 max_size: 1 }"
    ),
    "regions of five numbers": layer("ROIPooling", "x x", "y"),
    "needs a height": layer("Interp", "x", "y"),
    "room for 8 bins": layer("SPP", "x", "y", "spp_param { pyramid_height: 99 }"),
    "needs its matrix": layer("InfogainLoss", "x x", "y"),
    "disagree": layer("Pooling", "x", "y", "pooling_param { ceil_mode: true round_mode: FLOOR }"),
    "4 offsets and 2 scores": layer(
        "DetectionOutput", "x x x", "y", "detection_output_param { num_classes: 2 }"
    ),
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_a_faulty_layer_is_refused_by_name(complaint):
    with pytest.raises(ConfigError, match=f"layer 'y' .*{complaint}"):
        net_of(inputs(x=X.shape), FAULTS[complaint])
