"""The layers on arrays of any number of axes, and Caffe's costs."""

import numpy as np

from oarlock.topology import layer
from tests.topology.catalogue.case import SAMPLES, Case, dense, integer

LABELS = np.array([[0, 2], [1, -1], [2, 2]])


def shaped(name, *shape):
    return layer.reshape(dense(name, int(np.prod(shape))), shape)


def x_of(v, *shape):
    return v["x"].reshape(SAMPLES, *shape)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def adjoint_convolution(v):
    """Two groups of one channel and two filters; stride 2, dilation 2 and padding 1."""
    x, y = x_of(v, 2, 3), np.zeros((SAMPLES, 4, 7))
    for channel, out, at, tap in np.ndindex(2, 2, 3, 2):
        y[:, 2 * channel + out, 2 * at + 2 * tap] += x[:, channel, at] * v["w0"][channel, out, tap]
    return y[:, :, 1:-1] + v["wbias"][:, :, None]


def winners(v):
    """Windows of 2 x 2 over 3 x 2 pixels, with stride 2 and one row of padding above."""
    x = x_of(v, 3, 2)
    return np.stack([x[:, 0].argmax(1), 2 + x[:, 1:].reshape(SAMPLES, 4).argmax(1)], 1)


def lstm(v):
    h, c, steps = v["h"], v["c"], []
    for x, on in zip(x_of(v, 2, 2), v["on"][:, :, None], strict=True):
        i, f, o, g = np.split(x @ v["w0"].T + v["wbias"] + (on * h) @ v["w1"].T, 4, axis=1)
        c = on * sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        steps.append(h)
    return np.stack(steps)


def normalized(x, mean, variance):
    return (x - mean) / np.sqrt(variance + 1e-5)


def pixel_cross_entropy(v):
    p = np.take_along_axis(softmax(x_of(v, 3, 2), 1), LABELS[:, None].clip(0), 1)[:, 0]
    return (-np.log(p) * (LABELS >= 0)).sum(1, keepdims=True) * SAMPLES / 5


def contrastive(v):
    squared = ((v["x"] - v["y"]) ** 2).sum(1, keepdims=True)
    return np.where(v["same"][:, None], squared, np.maximum(9 - squared, 0)) / 2


CASES = [
    Case(
        "reshape across rows",
        lambda: layer.reshape(dense("x", 4), (2, 1), "out", regroup=True),
        lambda v: v["x"].reshape(6, 2, 1),
    ),
    Case(
        "slice_axis",
        lambda: layer.slice_axis(
            layer.slice_axis(shaped("x", 2, 3), 1, 3, axis=0, parts=3), 0, 2, "out", axis=-1
        ),
        lambda v: x_of(v, 2, 3)[1:, :, :2],
    ),
    Case(
        "concat_axis",
        lambda: layer.concat_axis([shaped("x", 2, 2), shaped("y", 2, 1)], "out", axis=2),
        lambda v: np.concatenate([x_of(v, 2, 2), v["y"][:, :, None]], 2),
    ),
    Case(
        "pad_axis",
        lambda: layer.pad_axis(dense("x", 2), 1, 2, "out", value=7),
        lambda v: np.pad(v["x"], [(0, 0), (1, 2)], constant_values=7),
    ),
    Case(
        "reduce_axes",
        lambda: layer.reduce_axes(shaped("x", 2, 2, 2), "mean", "out", axis=2),
        lambda v: x_of(v, 2, 4).mean(2),
    ),
    Case(
        "softmax_axis",
        lambda: layer.softmax_axis(shaped("x", 3, 2), "out"),
        lambda v: softmax(x_of(v, 3, 2), 1),
    ),
    Case(
        "top_k",
        lambda: layer.top_k(shaped("x", 3, 2), 2, "values", "out"),
        lambda v: -np.sort(-x_of(v, 3, 2), 1)[:, :2],
    ),
    Case(
        "pointwise",
        lambda: layer.pointwise(
            layer.pointwise(dense("x", 4), "swish", 1.5), "clamp", -0.1, 0.8, name="out"
        ),
        lambda v: (v["x"] * sigmoid(1.5 * v["x"])).clip(-0.1, 0.8),
    ),
    Case(
        "combine",
        lambda: layer.combine([dense(name, 2) for name in "xyz"], "max", "out"),
        lambda v: np.max([v["x"], v["y"], v["z"]], 0),
    ),
    Case(
        "scale_axes",
        lambda: layer.scale_axes(shaped("x", 2, 3), name="out", bias_attr=True),
        lambda v: x_of(v, 2, 3) * v["w0"][:, :, None] + v["wbias"][:, :, None],
    ),
    Case(
        "bias_axes",
        lambda: layer.bias_axes(shaped("x", 2, 3), dense("y", 3), "out", axis=2),
        lambda v: x_of(v, 2, 3) + v["y"][:, None],
    ),
    Case(
        "inner_product",
        lambda: layer.inner_product(shaped("x", 2, 3), 4, name="out", axis=2),
        lambda v: x_of(v, 2, 3) @ v["w0"].T + v["wbias"],
    ),
    Case(
        "embed_array",
        lambda: layer.embed_array(dense("x", 2), 3, 2, "out"),
        lambda v: v["w0"][v["x"].astype(int)],
        values={"x": LABELS.clip(0) + 0.5},
    ),
    Case(
        "conv_nd",
        lambda: layer.conv_nd(
            shaped("x", 2, 3),
            2,
            4,
            name="out",
            stride=2,
            padding=1,
            dilation=2,
            groups=2,
            transposed=True,
        ),
        adjoint_convolution,
    ),
    Case(
        "pool_argmax",
        lambda: layer.pool_argmax(shaped("x", 1, 3, 2), 2, (2, 1), "out", stride=2, padding=(1, 0)),
        lambda v: winners(v).reshape(SAMPLES, 1, 2, 1).astype(float),
        constant=True,
    ),
    Case(
        "summed_batch_norm",
        lambda: layer.summed_batch_norm(dense("x", 2), "out"),
        lambda v: normalized(
            v["x"], *(v[s][:, :, 0] / v["count"][0] for s in ("means", "variances"))
        ),
        in_training=lambda v: normalized(v["x"], v["x"].mean(0), v["x"].var(0)),
        values={"variances": lambda drawn: abs(drawn) + 1, "count": [[[2]]]},
    ),
    Case(
        "stream_lstm",
        lambda: layer.stream_lstm(shaped("x", 2, 2), dense("on", 2), 2, "out"),
        lambda v: lstm({**v, "on": v["on"].round()}),
        values={"on": [[1, 0], [1, 1], [0, 1]]},
    ),
    Case(
        "accuracy",
        lambda: layer.accuracy(shaped("x", 3, 2), dense("y", 2), name="out", ignore_label=-1),
        lambda v: (x_of(v, 3, 2).argmax(1) == LABELS).sum(1, keepdims=True) * SAMPLES / 5,
        values={"y": LABELS},
        constant=True,
    ),
    Case(
        "softmax_cost",
        lambda: layer.softmax_cost(shaped("x", 3, 2), dense("y", 2), "out", ignore_label=-1),
        pixel_cross_entropy,
        values={"y": LABELS},
    ),
    Case(
        "sigmoid_cost",
        lambda: layer.sigmoid_cost(dense("x", 1), integer("y", 2), "out"),
        lambda v: -np.log(sigmoid(np.where(v["y"][:, None], v["x"], -v["x"]))),
    ),
    Case(
        "hinge_cost",
        lambda: layer.hinge_cost(dense("x", 3), integer("y", 3), "out", norm="l2"),
        lambda v: ((1 - (2 * np.eye(3)[v["y"]] - 1) * v["x"]).clip(0) ** 2).sum(1, keepdims=True),
    ),
    Case(
        "euclidean_cost",
        lambda: layer.euclidean_cost(shaped("x", 2, 2), dense("y", 4), "out"),
        lambda v: ((v["x"] - v["y"]) ** 2).sum(1, keepdims=True) / 2,
    ),
    Case(
        "contrastive_cost",
        lambda: layer.contrastive_cost(
            dense("x", 2), dense("y", 2), integer("same", 2), "out", margin=9, legacy=True
        ),
        contrastive,
        values={"same": [0, 1, 0]},
    ),
    Case(
        "batch_sum_cost",
        lambda: layer.batch_sum_cost(dense("x", 2), "out"),
        lambda v: v["x"].sum(1, keepdims=True) * SAMPLES,
    ),
]
