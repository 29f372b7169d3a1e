"""data, fc, addto and concat."""

import numpy as np

from oarlock.topology import attr, layer
from tests.topology.catalogue.case import Case, dense, image, integer


def product(x, w):
    y = np.zeros((len(x), w.shape[1]))
    for n, j in np.ndindex(y.shape):
        y[n, j] = sum(x[n, i] * w[i, j] for i in range(len(w)))
    return y


def side_by_side(*inputs):
    return np.array([[value for x in inputs for value in x[n]] for n in range(len(inputs[0]))])


def twice_with_one_matrix():
    tied = {"param_attr": attr.Param("tied"), "bias_attr": False}
    return layer.fc(layer.fc(dense("x", 3), 3, "tanh", **tied), 3, name="out", **tied)


CASES = [
    Case("data-image", lambda: image("out", 2, 3, 4), lambda v: v["out"].reshape(-1, 2, 3, 4)),
    Case("data-integer", lambda: integer("out", 7), lambda v: v["out"]),
    Case(
        "fc",
        lambda: layer.fc(dense("x", 4), 5, name="out"),
        lambda v: product(v["x"], v["w0"]) + v["wbias"],
    ),
    Case(
        "fc-vector-and-image-without-bias",
        lambda: layer.fc([dense("x", 4), image("z", 2, 2, 3)], 2, "tanh", "out", bias_attr=False),
        lambda v: np.tanh(product(v["x"], v["w0"]) + product(v["z"], v["w1"])),
    ),
    Case(
        "fc-shared-matrix",
        twice_with_one_matrix,
        lambda v: product(np.tanh(product(v["x"], v["tied"])), v["tied"]),
    ),
    Case(
        "addto-with-bias",
        lambda: layer.addto([dense(name, 4) for name in "abc"], "tanh", "out", bias_attr=True),
        lambda v: np.tanh(v["a"] + v["b"] + v["c"] + v["wbias"]),
    ),
    Case(
        "addto-vector-and-image",
        lambda: layer.addto([dense("a", 12), image("b", 2, 2, 3)], name="out"),
        lambda v: (v["a"] + v["b"]).reshape(-1, 2, 2, 3),
    ),
    Case(
        "concat-vectors",
        lambda: layer.concat([dense("a", 2), dense("b", 3)], "tanh", "out"),
        lambda v: np.tanh(side_by_side(v["a"], v["b"])),
    ),
    Case(
        "concat-channels",
        lambda: layer.concat([image("a", 1, 2, 3), image("b", 2, 2, 3)], name="out"),
        lambda v: side_by_side(v["a"], v["b"]).reshape(-1, 3, 2, 3),
    ),
    Case(
        "concat-unlike-images",
        lambda: layer.concat([image("a", 1, 3, 2), image("b", 1, 2, 3)], name="out"),
        lambda v: side_by_side(v["a"], v["b"]),
    ),
]
