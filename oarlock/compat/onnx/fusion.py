"""Putting back together what JAX takes apart and runtimes have one kernel for.

A pattern is an operation's type and then its inputs. An input is a pattern, a number that a
constant must equal, or a name that stands for any value, the same wherever it appears.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oarlock.compat.onnx.builder import FLOAT32, Builder, Tensor, is_static

Found = dict[str, Any]
Fusion = Callable[..., Tensor | None]

_FUSIONS: dict[str, list[tuple[Any, Fusion]]] = {}


def fused(b: Builder, y: Tensor) -> Tensor:
    """`y`, or an equal value from fewer nodes."""
    for pattern, fusion in _FUSIONS.get(y.node.type, ()) if y.node and y.dtype == FLOAT32 else ():
        for found in _matches(pattern, y, {}):
            if (made := fusion(b, **found)) and made.shape in (None, y.shape):
                made.shape = y.shape
                return made
    return y


def _matches(pattern: Any, x: Tensor | None, found: Found) -> Iterator[Found]:
    """A type such as "ReduceMax:top" also gives that node's output a name."""
    if isinstance(pattern, str):
        if found.get(pattern, x) is x:
            yield {**found, pattern: x}
    elif not isinstance(pattern, tuple):
        if x and _number(x) == float(np.float32(pattern)):
            yield found
    elif x and (node := x.stands_for or x.node):
        type, _, name = pattern[0].partition(":")
        inputs = list(node.inputs)
        if type == node.type and len(inputs) == len(pattern) - 1:
            for order in (
                [inputs, inputs[::-1]] if type in ("Add", "Mul", "Max", "Min") else [inputs]
            ):
                ways = [{**found, name: x} if name else found]
                for part, each in zip(pattern[1:], order, strict=True):
                    ways = [more for way in ways for more in _matches(part, each, way)]
                yield from ways


def _number(x: Tensor) -> float | None:
    while x.node and x.node.type == "Reshape":
        x = x.node.inputs[0] or x
    return float(x.value.item()) if x.value is not None and x.value.size == 1 else None


def _attributes(x: Tensor) -> dict[str, Any]:
    return node.attributes if (node := x.stands_for or x.node) else {}


def _fuses(*patterns: Any) -> Callable[[Fusion], Fusion]:
    def register(fusion: Fusion) -> Fusion:
        for pattern in patterns:
            _FUSIONS.setdefault(pattern[0].partition(":")[0], []).append((pattern, fusion))
        return fusion

    return register


def _kept_axis(x: Tensor, reduced: Tensor, kept: Tensor) -> int | None:
    """The one axis of `x` that was reduced, if `kept` has the result with that axis put back."""
    assert reduced.node
    is_sum = reduced.node.type == "ReduceSum"
    axes: Any = reduced.node.inputs[1].value if is_sum else _attributes(reduced)["axes"]  # type: ignore[union-attr]
    shape = tuple(1 if at in axes else n for at, n in enumerate(x.shape))
    return int(axes[0]) if len(axes) == 1 and kept.shape == shape else None


@_fuses(("Max", "x", 0))
def _relu(b: Builder, x: Tensor) -> Tensor:
    return b.op("Relu", x, shape=x.shape)


@_fuses(("Max", "x", -math.inf), ("Mul", "x", 1), ("Div", "x", 1), ("Add", "x", 0), ("Sub", "x", 0))
def _nothing(b: Builder, x: Tensor) -> Tensor | None:
    return None if x.shape is None else x


@_fuses(("Min", ("Max", "x", "low"), "high"), ("Min", ("Relu", "x"), "high"))
def _clip(b: Builder, x: Tensor, high: Tensor, low: Tensor | None = None) -> Tensor | None:
    bounds = [_number(low) if low else 0.0, _number(high)]
    return None if None in bounds else b.op("Clip", x, *bounds, shape=x.shape)


@_fuses(
    *(("Where", (t, "x", 0), "x", ("Mul", "x", "slope")) for t in ("Greater", "GreaterOrEqual"))
)
def _leaky_relu(b: Builder, x: Tensor, slope: Tensor) -> Tensor | None:
    if (alpha := _number(slope)) is not None:
        return b.op("LeakyRelu", x, alpha=alpha, shape=x.shape)
    return b.op("PRelu", x, slope, shape=x.shape) if slope.is_fixed else None


_BELOW_ZERO = ("Expm1", ("Where", "above", 0, "x"))


@_fuses(
    ("Where", ("Greater:above", "x", 0), "x", _BELOW_ZERO),
    ("Where", ("Greater:above", "x", 0), "x", ("Mul", "scale", _BELOW_ZERO)),
)
def _elu(b: Builder, x: Tensor, above: Tensor, scale: Tensor | None = None) -> Tensor | None:
    alpha = _number(scale) if scale else 1.0
    return None if alpha is None else b.op("Elu", x, alpha=alpha, shape=x.shape)


_SOFTPLUS = ("Add", ("Relu", "x"), ("Log1p", ("Exp", ("Neg", ("Abs", "x")))))


@_fuses(("Where", ("Not", ("Equal", "x", "x")), "x", _SOFTPLUS))
def _softplus(b: Builder, x: Tensor) -> Tensor:
    return b.op("Softplus", x, shape=x.shape)


@_fuses(
    (
        "Div",
        ("Exp:e", ("Sub", "x", ("Reshape:kept_top", ("ReduceMax:top", "x"), "s"))),
        ("Reshape:kept_sum", ("ReduceSum:total", "e", "axes"), "t"),
    )
)
def _softmax(b: Builder, x: Tensor, **of: Tensor) -> Tensor | None:
    axis = _kept_axis(x, of["top"], of["kept_top"])
    if axis is None or axis != _kept_axis(x, of["total"], of["kept_sum"]):
        return None
    return b.op("Softmax", x, axis=axis, shape=x.shape)


@_fuses(
    ("Mul", ("Mul", "x", 0.5), ("Sub", 1, ("Erf", ("Mul", ("Neg", "x"), 0.5**0.5)))),
    ("Mul", ("Mul", "x", 0.5), ("Add", 1, ("Erf", ("Mul", "x", 0.5**0.5)))),
)
def _gelu(b: Builder, x: Tensor) -> Tensor:
    """Opset 17 has none, but runtimes know it in this form."""
    shares = b.op("Add", b.op("Erf", b.op("Div", x, 2**0.5)), 1)
    return b.op("Mul", b.op("Mul", x, shares), 0.5, shape=x.shape)


@_fuses(("Div", ("Reshape:kept", ("ReduceSum:total", "x", "axes"), "s"), "n"))
def _mean(b: Builder, x: Tensor, n: Tensor, **of: Tensor) -> Tensor | None:
    axis = _kept_axis(x, of["total"], of["kept"])
    if axis is None or not is_static(x.shape[axis]) or _number(n) != x.shape[axis]:
        return None
    return b.op("ReduceMean", x, axes=[axis], shape=of["kept"].shape)


_CENTRED = ("Sub:centred", "x", ("ReduceMean:mean", "x"))
_VARIANCE = ("ReduceMean:variance", ("Mul", "centred", "centred"))


@_fuses(("Mul", _CENTRED, ("Reciprocal", ("Sqrt", ("Add", _VARIANCE, "epsilon")))))
def _layer_norm(b: Builder, x: Tensor, epsilon: Tensor, **of: Tensor) -> Tensor | None:
    last = {"axes": [len(x.shape) - 1]}
    if not (_attributes(of["mean"]) == _attributes(of["variance"]) == last and _number(epsilon)):
        return None
    ones = b.expand(b.constant(1, x.dtype), x.shape[-1:])
    return b.op("LayerNormalization", x, ones, epsilon=_number(epsilon), shape=x.shape)


def _along(b: Builder, x: Tensor, axis: int, *weights: Tensor) -> list[Tensor] | None:
    """Fixed `weights` as vectors, if they have one value for each position on that axis of `x`."""
    shape = tuple(n if at == axis % len(x.shape) else 1 for at, n in enumerate(x.shape))
    if not all(each.is_fixed and each.shape == shape for each in weights):
        return None
    return [b.reshape(each, [x.shape[axis]]) for each in weights]


@_fuses(("Mul", ("LayerNormalization:y", "x", ("Expand", 1, "s")), "scale"))
def _scaled(b: Builder, x: Tensor, y: Tensor, scale: Tensor, s: Tensor) -> Tensor | None:
    weights = _along(b, x, -1, scale)
    return b.op("LayerNormalization", x, *weights, **_attributes(y)) if weights else None


@_fuses(
    ("Add", ("LayerNormalization:y", "x", "w"), "bias"),
    ("Add", ("Gemm:y", "x", "w"), "bias"),
    ("Add", ("Conv:y", "x", "w"), "bias"),
    ("Add", ("ConvTranspose:y", "x", "w"), "bias"),
)
def _biased(b: Builder, x: Tensor, w: Tensor, y: Tensor, bias: Tensor) -> Tensor | None:
    assert y.node
    weights = y.shape and _along(b, y, 1 if "Conv" in y.node.type else -1, bias)
    return b.op(y.node.type, x, w, *weights, **_attributes(y)) if weights else None


@_fuses(("Mul", ("Sub", "x", "mean"), "scale"))
def _batch_norm(b: Builder, x: Tensor, mean: Tensor, scale: Tensor) -> Tensor | None:
    """`scale` is over the deviation already."""
    if x.is_fixed or len(x.shape) < 2 or not (weights := _along(b, x, 1, scale, mean)):
        return None
    zeros, ones = (b.expand(b.constant(each, x.dtype), x.shape[1:2]) for each in (0, 1))
    return b.op("BatchNormalization", x, weights[0], zeros, weights[1], ones, epsilon=0.0)


_UNSHIFTED = ("BatchNormalization:y", "x", "scale", ("Expand", 0, "s"), "mean", "variance")


@_fuses(("Add", _UNSHIFTED, "bias"))
def _shifted(b: Builder, x: Tensor, bias: Tensor, **of: Tensor) -> Tensor | None:
    if not (weights := _along(b, x, 1, bias)):
        return None
    operands = of["scale"], *weights, of["mean"], of["variance"]
    return b.op("BatchNormalization", x, *operands, **_attributes(of["y"]))


@_fuses(("Reshape", ("BatchNormalization:y", ("Reshape", "x", "s"), "a", "c", "d", "e"), "t"))
def _in_place(b: Builder, x: Tensor, y: Tensor, **of: Tensor) -> Tensor | None:
    """With no reshapes around it, runtimes merge it with a convolution before it."""
    if x.shape is None or x.shape[:2] != y.shape[:2]:
        return None
    return b.op("BatchNormalization", x, *map(of.get, "acde"), **_attributes(y), shape=x.shape)


@_fuses(("Div", ("Mul", ("AveragePool:y", "x"), "size"), "counts"))
def _average(b: Builder, x: Tensor, y: Tensor, size: Tensor, counts: Tensor) -> Tensor | None:
    """A sum of windows, over their size or over their numbers of real pixels."""
    settings, rank = _attributes(y), len(x.shape) - 2
    if counts.value is None or _number(size) != math.prod(settings["kernel_shape"]):
        return None
    if (counts.value == _number(size)).all():
        return y
    if not is_static(*x.shape[2:]):
        return None
    pixels = np.ones((1, 1))
    axes = settings["kernel_shape"], settings["strides"], settings["pads"][:rank]
    for length, count, window, stride, pad in zip(x.shape[2:], y.shape[2:], *axes, strict=True):
        starts = np.arange(count) * stride - pad
        pixels = np.multiply.outer(pixels, (starts + window).clip(max=length) - starts.clip(min=0))
    if not np.array_equal(pixels, counts.value):
        return None
    return b.op("AveragePool", x, **{**settings, "count_include_pad": 0}, shape=y.shape)
