"""Layers on arrays of any number of axes, of which Caffe nets are made."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from oarlock.compat.onnx.builder import Refusal, Site, Tensor, translates
from oarlock.compat.onnx.images import by_batch_statistics
from oarlock.topology.kinds.base import BIAS, LayerKind


def changes_rows(kind: LayerKind) -> bool:
    """Whether a layer's output may have another number of rows than its input."""
    if kind.conf.type == "reshape":
        return kind.output.size != kind.inputs[0].size
    along_an_axis = kind.conf.type in ("slice_axis", "concat_axis", "reduce_axes")
    return along_an_axis and getattr(kind, "axis", None) == 0


def _names(site: Site) -> list[str]:
    return [each.name for each in site.inputs]


@translates("reshape")
def _reshape(site: Site) -> Tensor:
    if changes_rows(site.kind):
        return site.result(site.op("Reshape", *_names(site), [-1, *site.shape]))
    return site.inputs[0]


@translates("slice_axis")
def _slice(site: Site) -> Tensor:
    (x,), settings = _names(site), site.kind.settings
    if site.kind.axis:
        return site.result(site.op("Slice", x, [settings.start], [settings.stop], [site.kind.axis]))
    # Going by way of a Reshape makes a batch that the parts do not divide an error.
    parts = site.op("Reshape", x, [settings.parts, -1, *site.shape])
    taken = site.op("Slice", parts, [settings.start], [settings.stop], [0])
    return site.result(site.op("Reshape", taken, [-1, *site.shape]))


@translates("concat_axis")
def _concat(site: Site) -> Tensor:
    return site.result(site.op("Concat", *_names(site), axis=site.kind.axis))


@translates("pad_axis")
def _pad(site: Site) -> Tensor:
    settings, pads = site.kind.settings, np.zeros((2, 1 + len(site.shape)), np.int64)
    pads[:, site.kind.axis] = settings.padding
    return site.result(site.op("Pad", *_names(site), pads.reshape(-1), settings.arguments[0]))


@translates("reduce_axes")
def _reduce(site: Site) -> Tensor:
    (x,), axes = _names(site), list(range(site.kind.axis, 1 + len(site.inputs[0].shape)))
    if site.kind.settings.function == "sum":
        y = site.op("ReduceSum", x, axes, keepdims=0)
    else:
        y = site.op("ReduceMean", x, axes=axes, keepdims=0)
    return site.result(y if site.kind.axis else site.op("Reshape", y, [1]))


@translates("softmax_axis")
def _softmax(site: Site) -> Tensor:
    return site.result(site.op("Softmax", site.input(), axis=site.kind.axis))


@translates("top_k")
def _top_k(site: Site) -> Tensor:
    axis = site.kind.axis
    last = site.inputs[0].shape[axis - 1] - 1
    # Of equal values, TopK puts the earlier first, and this layer the later.
    backwards = site.op("Gather", *_names(site), np.arange(last, -1, -1), axis=axis)
    values, places = site.outputs(2, "TopK", backwards, [site.kind.settings.k], axis=axis)
    if site.kind.gives_values:
        return site.result(site.op("Identity", values))
    return site.result(site.cast(site.op("Sub", last, places), "FLOAT"))


_FUNCTIONS: dict[str, Callable[..., str]] = {
    "leaky_relu": lambda site, x, slope: site.op("LeakyRelu", x, alpha=slope),
    "elu": lambda site, x, alpha: site.op("Elu", x, alpha=alpha),
    "swish": lambda site, x, beta: site.op("Mul", x, site.op("Sigmoid", site.op("Mul", x, beta))),
    "power": lambda site, x, exponent: site.op("Pow", x, exponent),
    "threshold": lambda site, x, threshold: site.cast(site.op("Greater", x, threshold), "FLOAT"),
    "clamp": lambda site, x, low, high: site.op("Clip", x, low, high),
    "stop_gradient": lambda site, x: x,
}


@translates("pointwise")
def _pointwise(site: Site) -> Tensor:
    if (function := site.kind.settings.function) not in _FUNCTIONS:
        raise Refusal(f"applies {function} in test mode")
    return site.result(_FUNCTIONS[function](site, site.input(), *site.kind.arguments))


@translates("combine")
def _combine(site: Site) -> Tensor:
    type = {"product": "Mul", "max": "Max"}[site.kind.settings.function]
    return site.result(reduce(lambda a, b: site.op(type, a, b), _names(site)))


@translates("scale_axes", "bias_axes")
def _along_axes(site: Site) -> Tensor:
    spread = site.kind.spread
    operand = site.weight("w0", spread) if site.has("w0") else site.input(1, spread)
    y = site.op("Mul" if site.kind.scales else "Add", site.input(), operand)
    return site.result(site.biased(y, spread))


@translates("inner_product")
def _inner_product(site: Site) -> Tensor:
    settings, (*kept, size) = site.kind.settings, site.shape
    x = site.op("Reshape", *_names(site), [-1, site.kind.width]) if kept else site.rows()
    bias = [site.weight(BIAS, (size,))] if site.has(BIAS) else []
    y = site.op("Gemm", x, site.weight("w0"), *bias, transB=int(not settings.transposed))
    return site.result(site.op("Reshape", y, [-1, *site.shape]) if kept else y)


@translates("embed_array")
def _embed(site: Site) -> Tensor:
    rows = site.look_up("w0", site.cast(site.inputs[0].name, "INT64"))
    return site.result(site.biased(rows, site.shape[-1:]))


@translates("conv_nd")
def _convolution(site: Site) -> Tensor:
    settings = site.kind.settings
    if not settings.window:
        raise Refusal("has no axis to move along")
    y = site.op(
        "ConvTranspose" if settings.transposed else "Conv",
        *_names(site),
        site.weight("w0"),
        *([site.weight(BIAS, site.shape[:1])] if site.has(BIAS) else []),
        kernel_shape=list(settings.window),
        strides=list(settings.stride),
        dilations=list(settings.dilation),
        pads=list(settings.padding) * 2,
        group=settings.groups,
    )
    return site.result(y)


@translates("summed_batch_norm")
def _batch_norm(site: Site) -> Tensor:
    shape = site.shape or (1,)
    x, channels = site.input(0, shape), math.prod(shape[:1])
    (count,) = site.values("count")
    moments = (site.values(slot) * (count and 1 / count) for slot in ("means", "variances"))
    if site.kind.tests_on_the_batch:
        return Tensor(by_batch_statistics(site, x, shape, *moments), shape)
    plain = np.ones(channels), np.zeros(channels)
    y = site.op("BatchNormalization", x, *plain, *moments, epsilon=site.conf.epsilon)
    return Tensor(y, shape)
