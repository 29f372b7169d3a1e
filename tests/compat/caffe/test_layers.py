"""Layers and options that real Caffe's results do not cover, against plain NumPy."""

import itertools
import math

import numpy as np
import pytest

from oarlock import parameters
from oarlock.base.errors import ConfigError
from oarlock.compat import caffe
from tests.compat.caffe.nets import assert_close, dense, drawn, inputs, layer, net_of

X = drawn(2, 3, 4, 2)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + 1e-9)


def response_norm(x):
    squares = np.pad(x * x, [(0, 0), (1, 1), (0, 0), (0, 0)])
    return x * (2 + 0.5 / 3 * sum(squares[:, at : at + 3] for at in range(3))) ** -0.75


FLAT = X.reshape(2, 1, -1)
WITHOUT_BLOBS = [
    ("Threshold", "threshold_param { threshold: 0.3 }", X > 0.3),
    ("Clip", "clip_param { min: -0.5 max: 1 }", X.clip(-0.5, 1)),
    ("Swish", "swish_param { beta: 2 }", X * sigmoid(2 * X)),
    ("Power", "power_param { power: 2 scale: 0 shift: 3 }", np.full(X.shape, 9)),
    ("Power", "power_param { power: 0 }", np.ones(X.shape)),
    ("Power", "power_param { power: 3 }", X**3),
    ("Softmax", "softmax_param { axis: 0 }", softmax(X, 0)),
    ("Flatten", "flatten_param { axis: 0 end_axis: 1 }", X.reshape(6, 4, 2)),
    ("Reshape", "reshape_param { shape { dim: [-1, 16] } }", X.reshape(3, 16)),
    ("Reshape", "reshape_param { shape { dim: 1 } num_axes: 0 }", X[None]),
    ("Tile", "tile_param { axis: 2 tiles: 2 }", np.tile(X, (1, 1, 2, 1))),
    ("Tile", "tile_param { axis: 0 tiles: 2 }", np.tile(X, (2, 1, 1, 1))),
    ("Reduction", "reduction_param { operation: SUMSQ coeff: 2 }", 2 * (X**2).sum()),
    ("Reduction", "reduction_param { operation: ASUM axis: 1 }", abs(X).sum((1, 2, 3))),
    ("Reduction", "reduction_param { operation: MEAN axis: -2 }", X.mean((2, 3))),
    ("ArgMax", "argmax_param { axis: 1 }", X.argmax(1, keepdims=True)),
    ("ArgMax", "argmax_param { axis: 0 out_max_val: true }", X.max(0, keepdims=True)),
    (
        "ArgMax",
        "argmax_param { top_k: 2 out_max_val: true }",
        np.hstack([np.argsort(-FLAT), -np.sort(-FLAT)])[:, :, :2, None],
    ),
    ("MVN", "", standardized(X, (2, 3))),
    ("MVN", "mvn_param { across_channels: true }", standardized(X, (1, 2, 3))),
    ("LRN", "lrn_param { local_size: 3 alpha: 0.5 k: 2 }", response_norm(X)),
    ("Dropout", "", X),
]


def test_layers_without_blobs():
    parts = [layer(kind, "x", f"y{at}", own) for at, (kind, own, _) in enumerate(WITHOUT_BLOBS)]
    outputs = net_of(inputs(x=X.shape), *parts).forward(x=X)
    for at, (kind, own, expected) in enumerate(WITHOUT_BLOBS):
        assert_close(outputs[f"y{at}"], np.float64(expected), f"{kind} {own}")


def test_mvn_gives_four_axes():
    net = net_of(inputs(x=(2, 3)), layer("MVN", "x", "y"))
    assert net.blobs["y"].shape == (2, 3, 1, 1)


def pooled(x, method, kernel, stride, pad, rounded):
    """The value of each window, and where its maximum is."""
    axes = list(zip(x.shape[2:], kernel, stride, pad, strict=True))
    counts = [rounded((n + 2 * p - k) / s) + 1 for n, k, s, p in axes]
    if any(pad):
        counts = [c - ((c - 1) * s >= n + p) for c, (n, _, s, p) in zip(counts, axes, strict=True)]
    y, where = np.zeros((2, *x.shape[:2], *counts))
    for i, j in np.ndindex(*counts):
        spans = [
            range(at * s - p, min(at * s - p + k, n + p))
            for at, (n, k, s, p) in zip((i, j), axes, strict=True)
        ]
        real = [
            (a, b)
            for a, b in itertools.product(*spans)
            if 0 <= a < axes[0][0] and 0 <= b < axes[1][0]
        ]
        if not real:
            y[..., i, j], where[..., i, j] = (
                np.finfo(np.float32).min if method == "MAX" else np.nan,
                -1,
            )
            continue
        values = np.stack([x[..., a, b] for a, b in real])
        y[..., i, j] = (
            values.max(0) if method == "MAX" else values.sum(0) / math.prod(map(len, spans))
        )
        where[..., i, j] = np.array([a * x.shape[3] + b for a, b in real])[values.argmax(0)]
    return y, where


@pytest.mark.parametrize("method", ["MAX", "AVE"])
def test_pooling_of_random_geometry(method):
    random, x = np.random.default_rng(3), drawn(1, 2, 6, 5).round()
    geometries = [((1, 2), (2, 2), (0, 0), math.ceil), ((3, 2), (2, 3), (1, 0), math.ceil)]
    for rounded in (math.ceil, math.ceil, math.ceil, math.floor):
        kernel = random.integers(2, 4, 2)
        geometries.append((kernel, random.integers(1, 4, 2), random.integers(kernel), rounded))
    parts = []
    for at, (*sizes, rounded) in enumerate(geometries):
        pairs = zip(("kernel", "stride", "pad"), sizes, strict=True)
        own = " ".join(f"{name}_h: {h} {name}_w: {w}" for name, (h, w) in pairs)
        own = f"pooling_param {{ pool: {method} {own} round_mode: {rounded.__name__.upper()} }}"
        parts.append(layer("Pooling", "x", f"y{at} at{at}" if method == "MAX" else f"y{at}", own))
    outputs = net_of(inputs(x=x.shape), *parts).forward(x=x)
    for at, geometry in enumerate(geometries):
        y, where = pooled(x, method, *geometry)
        np.testing.assert_allclose(outputs[f"y{at}"], y, 1e-6, 1e-6, err_msg=str(geometry))
        if method == "MAX":
            np.testing.assert_array_equal(outputs[f"at{at}"], where)


def convolution(bottoms, tops, own, type="Convolution"):
    fillers = 'weight_filler { type: "gaussian" } bias_filler { type: "gaussian" }'
    return layer(type, bottoms, tops, f"convolution_param {{ num_output: 2 {own} {fillers} }}")


def correlated(x, blobs, stride=1):
    w, b = (blob.data for blob in blobs)
    spatial = tuple(range(2, x.ndim))
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], spatial)
    y = np.tensordot(windows, w, ([1, *range(x.ndim, windows.ndim)], range(1, w.ndim))) + b
    return np.moveaxis(y, -1, 1)[(..., *[slice(None, None, stride)] * len(spatial))]


def test_convolution_over_one_and_three_axes_and_of_several_bottoms():
    a, b, cube = drawn(2, 3, 5), drawn(2, 3, 5, seed=1), drawn(1, 2, 3, 4, 3)
    net = net_of(
        inputs(a=a.shape, b=b.shape, cube=cube.shape),
        convolution("a b", "ya yb", "kernel_size: 2 stride: 2"),
        convolution("cube", "solid", "kernel_size: [2, 3, 1]"),
        convolution("cube", "later", "kernel_size: 2 axis: 2"),
    )
    found = net.forward(a=a, b=b, cube=cube)
    assert_close(found["ya"], correlated(a, net.params["ya"], 2))
    assert_close(found["yb"], correlated(b, net.params["ya"], 2))
    assert_close(found["solid"], correlated(cube, net.params["solid"]))
    assert_close(found["later"], correlated(cube[0], net.params["later"])[None])


def test_blobs_that_cover_axis_0():
    x, row = drawn(2, 3), drawn(3)
    gaussian = 'filler { type: "gaussian" }'
    net = net_of(
        inputs(x=x.shape, row=row.shape),
        layer(
            "Scale",
            "x",
            "scaled",
            f"scale_param {{ axis: 0 bias_term: true {gaussian} bias_{gaussian} }}",
        ),
        layer("Bias", "x row", "shifted"),
        layer(
            "InnerProduct",
            "x",
            "all",
            f"inner_product_param {{ num_output: 4 axis: 0 weight_{gaussian} }}",
        ),
    )
    found, (scale, bias) = net.forward(x=x, row=row), net.params["scaled"]
    assert_close(found["scaled"], x * scale.data[:, None] + bias.data[:, None])
    assert_close(found["shifted"], x + row)
    assert_close(found["all"], net.params["all"][0].data @ x.ravel())


def lstm_steps(z, cont, recurrent, h, c):
    steps = []
    for given, on in zip(z, cont[:, :, None], strict=True):
        i, f, o, g = np.split(given + on * h @ recurrent.T, 4, axis=1)
        c = on * sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        steps.append(h := sigmoid(o) * np.tanh(c))
    return np.stack(steps), h, c


def test_lstm_carries_its_state_or_exposes_it():
    fed = {"x": drawn(3, 2, 4), "cont": np.ones((3, 2)), "static": drawn(2, 5)}
    fed |= {"h0": drawn(1, 2, 3), "c0": drawn(1, 2, 3, seed=1)}
    own = 'num_output: 3 weight_filler { type: "xavier" } bias_filler { type: "gaussian" }'
    net = net_of(
        inputs(**{name: each.shape for name, each in fed.items()}),
        layer("LSTM", "x cont", "carried", f"recurrent_param {{ {own} }}"),
        layer(
            "LSTM",
            "x cont static h0 c0",
            "y h c",
            f"recurrent_param {{ {own} expose_hidden: true }}",
        ),
    )
    first, second = net.forward(**fed), net.forward()
    wx, b, wh = (blob.data for blob in net.params["carried"])
    both, _, _ = lstm_steps(
        np.tile(fed["x"] @ wx.T + b, (2, 1, 1)), np.ones((6, 2)), wh, 0 * fed["h0"][0], 0
    )
    assert_close(np.concatenate([first["carried"], second["carried"]]), both)
    wx, b, ws, wh = (blob.data for blob in net.params["y"])
    z = fed["x"] @ wx.T + b + fed["static"] @ ws.T
    y, h, c = lstm_steps(z, fed["cont"], wh, fed["h0"][0], fed["c0"][0])
    for name, expected in {"y": y, "h": h[None], "c": c[None]}.items():
        assert_close(second[name], expected, name)


def test_dropout_draws_anew_and_backward_uses_the_same_draw():
    drop = "dropout_param { dropout_ratio: 0.25 }"
    net = net_of(
        "force_backward: true ",
        inputs(x=(40, 50)),
        layer("Dropout", "x", "y", f"{drop} loss_weight: 1"),
        layer("Dropout", "x", "off", "phase: TEST"),
        phase=caffe.TRAIN,
    )
    first, second = net.forward(x=np.ones((40, 50))), net.forward()
    np.testing.assert_allclose(np.unique(first["y"]), [0, 4 / 3])
    assert (first["y"] == 0).mean() == pytest.approx(0.25, abs=0.04)
    assert (first["y"] != second["y"]).any() and (first["off"] == 1).all()
    np.testing.assert_array_equal(net.backward()["x"], second["y"])


def test_a_layers_own_phase_overrides_the_nets():
    net = net_of(
        inputs(x=X.shape),
        layer("Dropout", "x", "dropped", "phase: TRAIN"),
        layer("BatchNorm", "x", "normal", "phase: TRAIN"),
    )
    found = net.forward(x=X)
    assert 0.2 < (found["dropped"] == 0).mean() < 0.8
    assert_close(found["normal"].mean((0, 2, 3)), np.zeros(3))
    assert_close(net.params["normal"][1].data, X.var((0, 2, 3), ddof=1))


def test_accuracy_breaks_ties_and_a_bad_label_gives_no_plausible_number():
    net = net_of(
        inputs(x=(3, 2), label=(3,)),
        layer("Accuracy", "x label", "right"),
        layer("Accuracy", "x label", "of_none", "accuracy_param { ignore_label: 1 }"),
        layer("SoftmaxWithLoss", "x label", "loss"),
    )
    assert net.forward(label=np.ones(3)) == pytest.approx(
        {"right": 1, "of_none": 0, "loss": np.log(2)}
    )
    assert net.forward(label=np.zeros(3))["right"] == 0
    assert np.isnan(list(net.forward(label=np.array([0, 2, 0])).values())).all()


FILLED = {
    'type: "constant" value: 2': (2, 0),
    'type: "uniform" min: 1 max: 4': (2.5, 3 / 12**0.5),
    'type: "gaussian" mean: 1 std: 2': (1, 2),
    'type: "gaussian" sparse: 10': (0, (10 / 40) ** 0.5),
    'type: "xavier"': (0, (1 / 320) ** 0.5),
    'type: "xavier" variance_norm: FAN_OUT': (0, (1 / 640) ** 0.5),
    'type: "msra" variance_norm: AVERAGE': (0, (2 / 480) ** 0.5),
    'type: "positive_unitball"': (1 / 320, 2 / 320 / 12**0.5),
}


def filled(filler, kernel=4):
    own = (
        f"convolution_param {{ num_output: 40 kernel_size: {kernel} weight_filler {{ {filler} }} }}"
    )
    return net_of(inputs(x=(1, 20, 4, 4)), layer("Convolution", "x", "y", own))


@pytest.mark.parametrize("filler", FILLED)
def test_fillers_have_caffes_distributions(filler):
    net, (mean, deviation) = filled(filler), FILLED[filler]
    for values in (net.params["y"][0].data, parameters.create(net.topology)["y/0"]):
        assert values.mean() == pytest.approx(mean, abs=0.04 * deviation)
        assert values.std() == pytest.approx(deviation, rel=0.04)
    if "unitball" in filler:
        assert_close(net.params["y"][0].data.sum((1, 2, 3)), np.ones(40))
    if "sparse" in filler:
        assert (net.params["y"][0].data != 0).mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("line", [[0.25, 0.75, 0.75, 0.25], [0.5, 1, 0.5]])
def test_the_bilinear_filler(line):
    weights = filled('type: "bilinear"', len(line)).params["y"][0].data
    assert_close(weights[7, 3], np.outer(line, line))


SHARED = 'param { name: "w" lr_mult: %s }'
FAULTS = {
    r"'y' \(Region\) has a type that oarlock does not run": layer("Region", "x", "y"),
    r"Did you mean 'ReLU'": layer("ReLU6", "x", "y"),
    r"reads the blob 'z', which no earlier": layer("ReLU", "z", "y"),
    r"makes the blob 'v', which layer 'v' has made": layer("ReLU", "x", "v", name="again"),
    r"runs in place on 'x', which another": layer("TanH", "x", "y") + layer("ReLU", "x", "x"),
    r"cannot run in place": layer("AbsVal", "x", "x"),
    r"both include and exclude": layer("ReLU", "x", "y", "include {} exclude {}"),
    r"2 loss_weight for 1 top": layer("ReLU", "x", "y", "loss_weight: [1, 1]"),
    r"takes 1 bottom\(s\), but has 2": layer("ReLU", "x v", "y"),
    r"one shape, but has the bottom 'x' of shape \(2, 3, 4, 2\)": layer("Eltwise", "x v", "y"),
    r"axis 4, which its bottom 'x'": layer("Softmax", "x", "y", "softmax_param { axis: 4 }"),
    r"has k 0": layer("ArgMax", "x", "y", "argmax_param { top_k: 0 }"),
    r"16 labels": layer("SoftmaxWithLoss", "x v", "y"),
    r"fill the shape \[5, -1\]": layer(
        "Reshape", "x", "y", "reshape_param { shape { dim: [5, -1] } }"
    ),
    r"2 equal parts": layer("Slice", "x", "y z"),
    r"needs a kernel_size": convolution("x", "y", ""),
    r"with no pad": convolution("x", "y", "kernel_size: 1 pad: 1 pad_h: 1"),
    r"'y' \(Convolution\) cannot take .* no output": convolution("x", "y", "kernel_size: 3"),
    r"2 groups, which must divide": convolution("x", "y", "kernel_size: 1 group: 2"),
    r"STOCHASTIC, which takes no pad": layer(
        "Pooling", "x", "y", "pooling_param { pool: STOCHASTIC kernel_size: 2 pad: 1 }"
    ),
    r"less than its kernel": layer("Pooling", "x", "y", "pooling_param { kernel_size: 2 pad: 2 }"),
    r"unknown filler 'glorot'": dense("x", "y", 2).replace("xavier", "glorot"),
    r"3 param entries, but 2": dense("x", "y", 2, "param {} " * 3),
    r"lr_mult: 0": layer("BatchNorm", "x", "y", "param { lr_mult: 1 }"),
    r"PERMISSIVE": dense("x", "y", 2, SHARED % 1) + dense("x", "z", 3, SHARED % 1),
    r"lr_mult 2, and an earlier": dense("x", "y", 2, SHARED % 1) + dense("x", "z", 2, SHARED % 2),
    r"both `layer` and the older `layers`": "layers { type: RELU }",
    r"1 input\(s\), 0 input_shape and 1 input_dim": 'input: "z" input_dim: 1',
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_a_faulty_net_is_refused_by_name(complaint):
    with pytest.raises(ConfigError, match=complaint):
        net_of(inputs(x=X.shape, v=(2,)), FAULTS[complaint])
