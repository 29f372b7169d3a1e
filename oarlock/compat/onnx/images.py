"""Convolution, pooling and the normalization of images."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.compat.onnx.builder import Site, Tensor, translates
from oarlock.proto.shapes import Shape
from oarlock.topology.kinds.base import BIAS
from oarlock.topology.kinds.image.convolution import Filters, TransposedFilters
from oarlock.topology.kinds.image.geometry import window_count


def _pads(axes: Any, counts: Shape) -> list[int]:
    """Padding before and after each axis, with which rounding down gives `counts` windows.

    ONNX has a ceil_mode, but its versions and its runtimes disagree on the last window.
    """
    after = [
        pad
        if window_count(length, span, stride, pad, ceil=False) == count
        else max(0, (count - 1) * stride + span - length - pad)
        for (length, span, stride, pad), count in zip(axes, counts, strict=True)
    ]
    return [*(pad for *_, pad in axes), *after]


def convolved(site: Site, index: int, filters: Filters, *bias: str) -> str:
    """An input under its filters."""
    if isinstance(filters, TransposedFilters):
        type, pads = "ConvTranspose", [pad for *_, pad in filters.axes] * 2
    else:
        type, pads = "Conv", _pads(filters.axes, filters.shape[1:])
    return site.op(
        type,
        site.input(index, filters.image),
        site.weight(f"w{index}"),
        *bias,
        kernel_shape=filters.window,
        strides=filters.stride,
        dilations=filters.dilation,
        pads=pads,
        group=filters.groups,
    )


@translates("exconv", "cudnn_conv", "exconvt", "cudnn_convt")
def _convolution(site: Site) -> Tensor:
    shared = site.has(BIAS) and site.conf.shared_biases
    bias = [site.weight(BIAS, site.shape[:1])] if shared else []
    y = site.sum(
        convolved(site, at, filters, *(() if at else bias))
        for at, filters in enumerate(site.kind.filters)
    )
    return site.result(y if shared else site.biased(y, site.shape))


@translates("pool")
def _pool(site: Site) -> Tensor:
    pool, both = site.kind.pool, (site.kind.rows, site.kind.columns)
    axes = [(each.length, each.window, each.stride, each.padding) for each in both]
    windows = {
        "kernel_shape": [each.window for each in both],
        "strides": [each.stride for each in both],
        "pads": _pads(axes, site.shape[1:]),
    }
    x = site.input(0, site.kind.image)
    if "max" in pool.pool_type:
        return site.result(site.op("MaxPool", x, **windows))
    whole = pool.HasField("exclude_mode") and not pool.exclude_mode
    return site.result(site.op("AveragePool", x, count_include_pad=int(whole), **windows))


@translates("maxout")
def _maxout(site: Site) -> Tensor:
    x = site.input(0, (site.shape[0], site.kind.groups, *site.shape[1:]))
    return site.result(site.op("ReduceMax", x, axes=[2], keepdims=0))


@translates("batch_norm", "cudnn_batch_norm")
def _batch_norm(site: Site) -> Tensor:
    conf, channels = site.conf, site.kind.channels
    shape = site.shape
    if shape[0] != channels:
        shape = (channels, math.prod(shape) // channels)
    x = site.input(0, shape)
    if site.kind.tests_on_the_batch and not conf.frozen_statistics:
        each = (channels, *[1] * len(shape[1:]))
        y = by_batch_statistics(site, x, shape, site.values("w1"), site.values("w2"))
        y = site.op("Mul", y, site.weight("w0", each))
        return Tensor(site.biased(y, each), shape)
    scale, mean, variance = (site.weight(slot, (channels,)) for slot in ("w0", "w1", "w2"))
    bias = site.weight(BIAS, (channels,)) if site.has(BIAS) else np.zeros(channels)
    y = site.op("BatchNormalization", x, scale, bias, mean, variance, epsilon=conf.epsilon)
    return Tensor(y, shape)


def by_batch_statistics(
    site: Site, x: str, shape: Shape, moving_mean: NDArray[Any], moving_variance: NDArray[Any]
) -> str:
    """`x` normalized by each channel's statistics in the batch, or a single row by the moving."""

    def averaged(values: str, moving: NDArray[Any]) -> str:
        own = site.op("ReduceMean", values, axes=[0, *range(2, len(shape) + 1)])
        if not site.kind.is_single(1):
            return own
        single = site.op("Equal", site.op("Shape", x, end=1), 1)
        return site.op("Where", single, moving.reshape(shape), own)

    centred = site.op("Sub", x, averaged(x, moving_mean))
    variance = averaged(site.op("Mul", centred, centred), moving_variance)
    return site.op("Div", centred, site.op("Sqrt", site.op("Add", variance, site.conf.epsilon)))


@translates("norm")
def _response_norm(site: Site) -> Tensor:
    norm = site.kind.norm
    return site.result(across_channels(site, norm.size, norm.scale * norm.size, norm.pow, 1.0))


def across_channels(site: Site, size: int, alpha: float, beta: float, bias: float) -> str:
    """`x * (bias + alpha * m) ** -beta`, where m is the mean square of `size` channels."""
    x = site.input()
    if size % 2 and alpha > 0 and beta > 0:
        return site.op("LRN", x, size=size, alpha=alpha, beta=beta, bias=bias)
    # ONNX Runtime refuses an LRN with any other settings.
    sheet = (1, site.shape[0], math.prod(site.shape[1:]))
    means = site.op(
        "AveragePool",
        site.shaped(site.result(site.op("Mul", x, x)), sheet),
        kernel_shape=[size, 1],
        pads=[(size - 1) // 2, 0, size // 2, 0],
        count_include_pad=1,
    )
    base = site.op(
        "Add", site.op("Mul", site.shaped(Tensor(means, sheet), site.shape), alpha), bias
    )
    return site.op("Mul", x, site.op("Pow", base, -beta))
