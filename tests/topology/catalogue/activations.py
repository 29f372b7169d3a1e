"""Activations, as our builders make them and with Paddle's clips."""

import math

import numpy as np

from oarlock.topology import layer
from tests.topology.catalogue.case import Case, as_paddle, dense, image


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def softmax(x, floor=-math.inf):
    y = np.zeros(x.shape)
    for n, row in enumerate(x):
        powers = [math.exp(max(each - max(row), floor)) for each in row]
        y[n] = [each / sum(powers) for each in powers]
    return y


def each(function, x):
    return np.array([[function(value) for value in row] for row in x], float)


ANYWHERE = {
    "linear": lambda x: x,
    "relu": lambda x: max(x, 0),
    "sigmoid": sigmoid,
    "tanh": math.tanh,
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "silu": lambda x: x * sigmoid(x),
    "elu": lambda x: x if x > 0 else math.exp(x) - 1,
    "leaky_relu": lambda x: x if x > 0 else 0.01 * x,
    "stanh": lambda x: 1.7159 * math.tanh(2 * x / 3),
    "softrelu": lambda x: math.log1p(math.exp(x)),
    "softsign": lambda x: x / (1 + abs(x)),
    "abs": abs,
    "square": lambda x: x * x,
    "exponential": math.exp,
}
POSITIVE = {"log": math.log, "sqrt": math.sqrt, "reciprocal": lambda x: 1 / x}


def case(name, act, reference, x, **more):
    def build():
        return layer.addto(dense("x", len(x[0])), act, "out")

    return Case(name, build, lambda v: reference(v["x"]), values={"x": x}, **more)


def pointwise(name, act, function, x, slope=None, **more):
    if slope:
        more["gradients"] = lambda v, cotangent, _: {"x": cotangent * each(slope, v["x"])}
    return case(name, act, lambda x: each(function, x), [x], **more)


def clipped_sigmoid(x):
    return sigmoid(min(max(x, -40), 13))


def clipped_softrelu(x):
    return math.log1p(math.exp(min(max(x, -40), 40)))


def clipped_softmax_gradients(v, cotangent, training):
    y = softmax(v["x"], floor=-64)
    return {"x": np.array([p * (g - sum(p * g)) for p, g in zip(y, cotangent, strict=True)])}


def brelu(x):
    return min(max(x, 0), 24)


CASES = [
    *(pointwise(act, act, f, [-9, -2.5, -0.3, 0.01, 1.2, 7]) for act, f in ANYWHERE.items()),
    *(pointwise(act, act, f, [0.02, 0.7, 1, 30]) for act, f in POSITIVE.items()),
    pointwise("brelu", "brelu", brelu, [-3, 0.5, 23.5, 24.5, 100]),
    pointwise("brelu-corners", "brelu", brelu, [0, 1, 24], lambda x: 0 < x < 24),
    pointwise("relu-corner", "relu", ANYWHERE["relu"], [0, 1], lambda x: x > 0),
    pointwise("abs-corner", "abs", abs, [-1, 0, 1], lambda x: int(x > 0) - int(x < 0)),
    case("softmax", "softmax", softmax, [[1, -2, 0.5], [1000, 1001, 999]]),
    Case(
        "softmax-spans-a-whole-image",
        lambda: layer.addto(image("x", 2, 2, 3), "softmax", "out"),
        lambda v: softmax(v["x"]).reshape(-1, 2, 2, 3),
    ),
    pointwise("sigmoid-unclipped", "sigmoid", sigmoid, [-60, -41], absolute=0),
    pointwise("softrelu-unclipped", "softrelu", ANYWHERE["softrelu"], [-60, 70], absolute=0),
    pointwise(
        "paddle-sigmoid",
        "sigmoid",
        clipped_sigmoid,
        [-60, -41, -39, 0.5],
        lambda x: clipped_sigmoid(x) * (1 - clipped_sigmoid(x)),
        edit=as_paddle,
        absolute=0,
    ),
    pointwise(
        "paddle-softrelu",
        "softrelu",
        clipped_softrelu,
        [-60, -39, 0.5, 39, 70],
        lambda x: -math.expm1(-clipped_softrelu(x)),
        edit=as_paddle,
        absolute=0,
    ),
    case(
        "paddle-softmax",
        "softmax",
        lambda x: softmax(x, floor=-64),
        [[100, 99.5, 40, 30, -500]],
        gradients=clipped_softmax_gradients,
        edit=as_paddle,
        absolute=0,
    ),
]
