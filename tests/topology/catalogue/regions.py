"""The layers that rearrange arrays, those of detectors, and Caffe's costs on probabilities."""

import math

import numpy as np

from oarlock.topology import layer
from tests.topology.catalogue.arrays import LABELS, shaped, softmax, x_of
from tests.topology.catalogue.case import SAMPLES, Case, dense

PLACES = np.array([[0, 3, 5, 1], [4, 2, 0, 5], [1, 2, 3, 4]])
REGIONS = np.array([[2, 0, 0, 6, 4], [0, 1, 1, 3, 9], [1, -4, -2, 2, 2.9]])
MATRIX = np.array([[1, 0.5, 0], [0, 2, 0], [0.25, 0.25, 1]])


def linear(v):
    x = x_of(v, 2, 3)
    rows = np.apply_along_axis(lambda a: np.interp([0, 0.5, 1], [0, 1], a), 1, x)
    return np.apply_along_axis(lambda a: np.interp([0, 2 / 3, 4 / 3, 2], [0, 1, 2], a), 2, rows)


def columns(v):
    """Two channels of 4 values; a window of 2 with dilation 2, stride 2 and padding 1."""
    x, y = np.pad(x_of(v, 2, 4), [(0, 0), (0, 0), (1, 1)]), np.zeros((SAMPLES, 4, 2))
    for channel, tap, at in np.ndindex(2, 2, 2):
        y[:, 2 * channel + tap, at] = x[:, channel, 2 * at + 2 * tap]
    return y


def windows(v):
    """Of 2 values each, over 5."""
    return np.pad(v["x"], [(0, 0), (0, 1)]).reshape(SAMPLES, 1, 3, 2)


DRAWN_FROM = np.float32(np.arange(1, 16).reshape(3, 5) / 4)


def drawn_places(output):
    chosen = windows({"x": DRAWN_FROM}) == output[..., None]
    assert chosen.any(-1).all() and chosen[..., :2, 0].any() and chosen[..., 1].any()
    return {"chosen": chosen}


def unpooled(v):
    y = np.zeros((SAMPLES, 6))
    np.put_along_axis(y, PLACES, v["x"], 1)
    return y.reshape(SAMPLES, 1, 2, 3)


def priors(v):
    boxes = [
        [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        for y in (0.25, 0.75)
        for x in (1 / 6, 0.5, 5 / 6)
        for width, height in [(0.2, 0.2), (0.5, 0.1)]
    ]
    return np.array([[np.clip(boxes, 0, 1).ravel(), [0.1, 0.1, 0.2, 0.2] * 12]])


def region_maxima(v):
    x, y = x_of(v, 2, 3, 4), np.zeros((3, 2, 2, 2))
    for at, (image, *edges) in enumerate(REGIONS):
        left, top, right, bottom = (int(each / 2 + math.copysign(0.5, each)) for each in edges)
        height, width = (bottom - top + 1) / 2, (right - left + 1) / 2
        for row, column in np.ndindex(2, 2):
            rows = range(top + math.floor(row * height), top + math.ceil((row + 1) * height))
            across = range(
                left + math.floor(column * width), left + math.ceil((column + 1) * width)
            )
            inside = [
                x[int(image), :, i, j] for i in rows for j in across if 0 <= i < 3 and 0 <= j < 4
            ]
            y[at, :, row, column] = np.max(inside, axis=0) if inside else 0
    return y


def rnn(v):
    h, steps = v["h"], []
    for x, on in zip(x_of(v, 2, 2), v["on"].round()[:, :, None], strict=True):
        steps.append(h := np.tanh(x @ v["w0"].T + v["wbias"] + (on * h) @ v["w1"].T))
    return np.stack(steps)


def infogain(v):
    terms = -np.einsum("npc,ncp->np", MATRIX[LABELS], np.log(softmax(x_of(v, 3, 2), 1)))
    return (terms * (LABELS >= 0)).sum(1, keepdims=True) * SAMPLES / 5


CASES = [
    Case(
        "transpose_axes",
        lambda: layer.transpose_axes(shaped("x", 2, 3, 1), (0, 2, 3, 1), "out"),
        lambda v: np.einsum("nabc->nbca", x_of(v, 2, 3, 1)),
    ),
    Case(
        "take_rows",
        lambda: layer.take_rows(dense("x", 2), dense("at", 1), "out"),
        lambda v: v["x"][[2, 0, 2]],
        values={"at": [[2], [0], [2]]},
        mixes_samples=True,
    ),
    Case(
        "interpolate",
        lambda: layer.interpolate(shaped("x", 1, 2, 3), (3, 4), name="out"),
        lambda v: linear(v)[:, None],
    ),
    Case(
        "interpolate to the nearest",
        lambda: layer.interpolate(shaped("x", 1, 2, 3), (4, 9), "nearest", "out"),
        lambda v: x_of(v, 1, 2, 3).repeat(2, 2).repeat(3, 3),
    ),
    Case(
        "im2col",
        lambda: layer.im2col(shaped("x", 2, 4), 2, "out", stride=2, padding=1, dilation=2),
        columns,
    ),
    Case(
        "stochastic_pool",
        lambda: layer.stochastic_pool(shaped("x", 1, 5), 2, "out", stride=2),
        lambda v: (windows(v) ** 2).sum(-1) / windows(v).sum(-1),
        in_training=lambda v: (windows(v) * v["chosen"]).sum(-1),
        values={"x": DRAWN_FROM},
        observe=drawn_places,
    ),
    Case(
        "unpool",
        lambda: layer.unpool(shaped("x", 1, 2, 2), shaped("at", 1, 2, 2), (2, 3), "out"),
        unpooled,
        values={"at": PLACES},
    ),
    Case(
        "prior_boxes",
        lambda: layer.prior_boxes(shaped("x", 1, 2, 3), [(0.2, 0.2), (0.5, 0.1)], "out", clip=True),
        priors,
        constant=True,
        mixes_samples=True,
    ),
    Case(
        "roi_max_pool",
        lambda: layer.roi_max_pool(shaped("x", 2, 3, 4), dense("at", 5), (2, 2), "out", scale=0.5),
        region_maxima,
        values={"at": REGIONS},
        mixes_samples=True,
    ),
    Case(
        "stream_rnn",
        lambda: layer.stream_rnn(shaped("x", 2, 2), dense("on", 2), 2, "out"),
        rnn,
        values={"on": [[1, 0], [1, 1], [0, 1]]},
        mixes_samples=True,
    ),
    Case(
        "infogain_cost",
        lambda: layer.infogain_cost(
            shaped("x", 3, 2), dense("y", 2), MATRIX, "out", ignore_label=-1
        ),
        infogain,
        values={"y": LABELS},
        mixes_samples=True,
    ),
    Case(
        "log_loss_cost",
        lambda: layer.log_loss_cost(dense("x", 3), dense("y", 1), "out"),
        lambda v: -np.log(v["x"][[0, 1, 2], [2, 0, 1]])[:, None],
        values={"x": lambda x: 0.1 + abs(x), "y": [[2], [0], [1]]},
    ),
]
