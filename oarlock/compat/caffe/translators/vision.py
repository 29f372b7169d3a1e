"""Convolution, pooling and the normalizations that learn nothing."""

import math
from typing import Any

import numpy as np

from oarlock.compat.caffe.translators.neurons import affine
from oarlock.compat.caffe.translators.shapes import cut, joined
from oarlock.compat.caffe.translators.site import Site, Tensor, translates
from oarlock.proto.caffe_pb2 import LayerParameter, LRNParameter, PoolingParameter
from oarlock.proto.shapes import Shape
from oarlock.topology import Layer, layer
from oarlock.topology.kinds.base import BIAS
from oarlock.topology.kinds.image.geometry import Pair, window_count

_LOWEST = float(np.finfo(np.float32).min)
# Two forks' names for a convolution with a group for each channel.
_DEPTHWISE = ("ConvolutionDepthwise", "DepthwiseConvolution")
# Far below any eps. It keeps the derivative of a square root finite where all values are equal.
_LEAST_VARIANCE = 1e-30


def _per_axis(site: Site, given: Any, name: str, count: int, default: int) -> Shape:
    """A setting for each spatial axis, from its own field or from its `_h` and `_w` ones."""
    fields = {field.name: value for field, value in given.ListFields()}
    stem, value = name.removesuffix("_size"), fields.get(name, default)
    if f"{stem}_h" in fields or f"{stem}_w" in fields:
        if name in fields or count != 2:
            raise site.error(f"takes {stem}_h and {stem}_w only for two axes, and with no {name}.")
        value = [fields.get(f"{stem}_{axis}", 0) for axis in "hw"]
    values = (value,) if isinstance(value, int) else tuple(value)
    if len(values) not in (1, count):
        raise site.error(f"has {len(values)} {name} for {count} axes. Give one, or one for each.")
    if name != "pad" and count and min(values) < 1:
        raise site.error(f"needs a {name} of at least 1 for each axis.")
    return values * count if len(values) == 1 else values


def _width_first(pair: Shape) -> Pair:
    return pair[1], pair[0]


def _window_settings(site: Site, count: int) -> tuple[Shape, ...]:
    """The kernel, the stride, the padding and the dilation, for so many axes."""
    given = site.message.convolution_param
    defaults = {"kernel_size": 0, "stride": 1, "pad": 0, "dilation": 1}
    return tuple(_per_axis(site, given, name, count, each) for name, each in defaults.items())


@translates("Im2col")
def _im2col(site: Site) -> Tensor:
    x, axis = site.only_bottom(), site.axis(site.message.convolution_param.axis)
    window, stride, padding, dilation = _window_settings(site, len(x.shape) - axis - 1)
    images = x.reshaped(math.prod(x.shape[:axis]), *x.shape[axis:])
    node = layer.im2col(images.node, window, stride=stride, padding=padding, dilation=dilation)
    return images.then(node).reshaped(*x.shape[:axis], *node.shape)


@translates("Convolution", "Deconvolution", *_DEPTHWISE)
def _convolution(site: Site) -> list[Tensor]:
    site.expect((1, math.inf), len(site.bottoms))
    site.require(len({each.shape for each in site.bottoms}) == 1, "bottoms of one shape")
    given, shape = site.message.convolution_param, site.bottoms[0].shape
    axis, size = site.axis(given.axis), site.positive("num_output", given.num_output)
    transposed, groups = site.message.type == "Deconvolution", site.positive("group", given.group)
    if site.message.type in _DEPTHWISE and not given.HasField("group"):
        groups = shape[axis]
    window, stride, padding, dilation = _window_settings(site, len(shape) - axis - 1)
    sizes: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    settings: dict[str, Any] = {"groups": groups, "bias_attr": given.bias_term}

    def filtered(x: Layer) -> Layer:
        if len(window) != 2:
            return layer.conv_nd(x, window, size, transposed=transposed, **sizes, **settings)
        pairs: dict[str, Any] = {name: _width_first(each) for name, each in sizes.items()}
        return layer.img_conv(x, _width_first(window), size, trans=transposed, **pairs, **settings)

    images = [each.reshaped(math.prod(shape[:axis]), *shape[axis:]) for each in site.bottoms]
    nodes = [filtered(each.node) for each in images]
    first, second = (shape[axis], size) if transposed else (size, shape[axis])
    site.learn(nodes, "w0", (first, second // groups, *window), given.weight_filler)
    if given.bias_term:
        site.learn(nodes, BIAS, (size,), given.bias_filler)
    return [images[0].then(node).reshaped(*shape[:axis], *node.shape) for node in nodes]


def first_image(site: Site) -> Tensor:
    """The first bottom, which must be a batch of images."""
    site.require(len(site.bottoms[0].shape) == 4, "four axes: number, channels, height and width")
    return site.bottoms[0]


@translates("Pooling")
def _pooling(site: Site) -> list[Tensor]:
    given = site.message.pooling_param
    averages = given.pool == PoolingParameter.AVE
    site.expect(1, (1, 2 if given.pool == PoolingParameter.MAX else 1))
    x = first_image(site)
    window, stride, padding = _pooling_settings(site, x.shape[2:])
    if averages and window == x.shape[2:] and not any(padding):
        return [x.then(layer.reduce_axes(x.node, "mean", axis=2)).reshaped(*x.shape[:2], 1, 1)]

    ceil, counts, overhangs = given.round_mode == PoolingParameter.CEIL, [], False
    for length, size, step, pad in zip(x.shape[2:], window, stride, padding, strict=True):
        count = window_count(length, size, step, pad, ceil=ceil)
        count -= any(padding) and (count - 1) * step >= length + pad
        overhangs |= (count - 1) * step + size > length + 2 * pad
        counts.append(count)
    site.require(min(counts) > 0, f"room for a window of {window}")

    if given.pool == PoolingParameter.STOCHASTIC:
        if any(padding):
            raise site.error("has the pool STOCHASTIC, which takes no pad.")
        return [_fitted(x.then(layer.stochastic_pool(x.node, window, stride=stride)), counts, 0)]
    node, pads = x.node, padding
    if averages and overhangs and any(padding):
        # An average counts the padding and not what hangs over it, so the padding becomes pixels.
        for axis, pad in enumerate(padding, 2):
            node = layer.pad_axis(node, pad, pad, axis=axis)
        pads = (0, 0)
    node = layer.img_pool(
        node,
        _width_first(window),
        _width_first(stride),
        "avg" if averages else "max",
        padding=_width_first(pads),
        ceil_mode=ceil,
        exclude_mode=not any(pads),
    )
    tops = [_fitted(x.then(node), counts, math.nan if averages else _LOWEST)]
    if len(site.message.top) == 2:
        places = layer.pool_argmax(x.node, window, node.shape[1:], stride=stride, padding=padding)
        tops.append(_fitted(x.then(places), counts, -1))
    return tops


@translates("SPP")
def _spatial_pyramid(site: Site) -> Tensor:
    site.expect(1)
    x, given, levels = first_image(site), site.message.spp_param, list[Tensor]()
    for level in range(site.positive("pyramid_height", given.pyramid_height)):
        message = LayerParameter(name=site.message.name, type="SPP", bottom=site.message.bottom)
        message.top.extend(site.message.top)
        settings: dict[str, Any] = {"pool": given.pool}
        for axis, length in zip("hw", x.shape[2:], strict=True):
            size = -(-length // 2**level)
            pad = (size * 2**level - length + 1) // 2
            site.require(pad < size, f"room for {2**level} bins on each axis")
            settings |= {f"kernel_{axis}": size, f"stride_{axis}": size, f"pad_{axis}": pad}
        message.pooling_param.CopyFrom(PoolingParameter(**settings))
        levels += _pooling(Site(site.net, message, [x]))
    if len(levels) == 1:
        return levels[0]
    return joined([each.reshaped(x.shape[0], each.size // x.shape[0]) for each in levels], 1)


def _pooling_settings(site: Site, extent: Shape) -> tuple[Shape, Shape, Shape]:
    given: Any = site.message.pooling_param
    stride, padding = _per_axis(site, given, "stride", 2, 1), _per_axis(site, given, "pad", 2, 0)
    if given.global_pooling:
        sized = any(map(given.HasField, ("kernel_size", "kernel_h", "kernel_w")))
        if sized or stride != (1, 1) or any(padding):
            raise site.error("has global_pooling, which takes no kernel, pad or stride.")
        return extent, stride, padding
    window = _per_axis(site, given, "kernel_size", 2, 0)
    if padding[0] >= window[0] or padding[1] >= window[1]:
        raise site.error(f"has the pad {padding}, which must be less than its kernel {window}.")
    return window, stride, padding


def _fitted(y: Tensor, counts: list[int], empty: float) -> Tensor:
    """With Caffe's numbers of windows. Its last may lie beyond the edge, and then is `empty`."""
    for axis, count in enumerate(counts, 2):
        if (more := count - y.shape[axis]) > 0:
            y = y.then(layer.pad_axis(y.node, 0, more, axis=axis, value=empty))
        y = cut(y, axis, 0, count)
    return y


@translates("LRN")
def _response_norm(site: Site) -> Tensor:
    site.expect(1)
    x, given = first_image(site), site.message.lrn_param
    size, across = given.local_size, given.norm_region == LRNParameter.ACROSS_CHANNELS
    if size % 2 == 0:
        raise site.error(f"has local_size {size}, which must be odd.")
    if across and given.k == 1 and given.alpha >= 0:
        return x.then(layer.img_cmrnorm(x.node, size, given.alpha, given.beta))
    count, channels, height, width = x.shape
    planes = x.reshaped(count, 1, channels, height * width) if across else x
    window = (1 if across else size, size)
    padding = (window[0] // 2, size // 2)
    squares = layer.addto(planes.node, "square")
    means = layer.img_pool(squares, window, 1, "avg", padding=padding, exclude_mode=False)
    base = affine(means, given.alpha, given.k if across else 1)
    factor = layer.pointwise(base, "power", -given.beta)
    return planes.then(layer.combine([planes.node, factor], "product")).reshaped(*x.shape)


@translates("MVN")
def _mean_variance_norm(site: Site) -> Tensor:
    x, given = site.only_bottom(), site.message.mvn_param
    rows = math.prod(x.shape[: 1 if given.across_channels else 2])
    groups = x.reshaped(rows, x.size // rows)
    node = layer.bias_axes(groups.node, affine(layer.reduce_axes(groups.node, "mean"), -1))
    if given.normalize_variance:
        variance = layer.reduce_axes(layer.addto(node, "square"), "mean")
        deviation = layer.addto(affine(variance, 1, _LEAST_VARIANCE), "sqrt")
        node = layer.scale_axes(node, layer.addto(affine(deviation, 1, given.eps), "reciprocal"))
    return groups.then(node).reshaped(*x.shape, *[1] * (4 - len(x.shape)))
