"""What follows a layer's own work in test mode: its activation, and Paddle's dropout."""

import math
from collections.abc import Callable

from oarlock.compat.onnx.builder import Site, Tensor

_PLAIN = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "elu": "Elu",
    "leaky_relu": "LeakyRelu",
    "softrelu": "Softplus",
    "softsign": "Softsign",
    "abs": "Abs",
    "exponential": "Exp",
    "log": "Log",
    "sqrt": "Sqrt",
    "reciprocal": "Reciprocal",
}
_PADDLES_BOUNDS = {"sigmoid": (-40.0, 13.0), "softrelu": (-40.0, 40.0)}


def _gelu(site: Site, x: str) -> str:
    shares = site.op("Add", site.op("Erf", site.op("Div", x, math.sqrt(2))), 1.0)
    return site.op("Mul", site.op("Mul", x, shares), 0.5)


def _softmax(site: Site, x: str) -> str:
    flat = (math.prod(site.shape),)
    rows = site.shaped(site.result(x), flat)
    if not site.conf.unclipped_activation:
        rows = site.op("Clip", site.op("Sub", rows, site.op("ReduceMax", rows, axes=[1])), -64.0)
    return site.shaped(Tensor(site.op("Softmax", rows, axis=1), flat), site.shape)


_COMPOSED: dict[str, Callable[[Site, str], str]] = {
    "linear": lambda site, x: x,
    "softmax": _softmax,
    "gelu": _gelu,
    "silu": lambda site, x: site.op("Mul", x, site.op("Sigmoid", x)),
    "stanh": lambda site, x: site.op("Mul", site.op("Tanh", site.op("Mul", x, 2 / 3)), 1.7159),
    "brelu": lambda site, x: site.op("Clip", x, 0.0, 24.0),
    "square": lambda site, x: site.op("Mul", x, x),
}
ACTIVATIONS = {"", *_PLAIN, *_COMPOSED}


def finished(site: Site, x: str) -> str:
    """The layer's output, from what its translation gave."""
    conf = site.conf
    if not site.kind.applies_activation:
        return x
    name = conf.active_type or "linear"
    if name in _PADDLES_BOUNDS and not conf.unclipped_activation:
        x = site.op("Clip", x, *_PADDLES_BOUNDS[name])
    x = site.op(_PLAIN[name], x) if name in _PLAIN else _COMPOSED[name](site, x)
    if conf.drop_rate and not conf.inverted_dropout:
        x = site.op("Mul", x, 1 - conf.drop_rate)
    return x
