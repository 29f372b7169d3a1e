"""Convolution and transposed convolution."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import jax

from oarlock.base.checks import whole_number
from oarlock.base.errors import ArgumentError
from oarlock.proto.shapes import Shape
from oarlock.topology.attr import Extra, Param
from oarlock.topology.kind import BIAS, LayerKind, Run, Weight, layer_kind
from oarlock.topology.kinds.images import (
    Extent,
    Image,
    Pair,
    height_and_width,
    image_for_builder,
    image_input,
    window_count,
    y_and_x,
)
from oarlock.topology.node import Layer, finish, one_layer, start
from oarlock.topology.values import Spec, Value

__all__ = ["img_conv"]


def img_conv(
    input: Layer,
    filter_size: Extent,
    num_filters: int,
    name: str | None = None,
    *,
    act: str | None = None,
    stride: Extent = 1,
    padding: Extent | Literal["same"] = 0,
    dilation: Extent = 1,
    groups: int = 1,
    trans: bool = False,
    num_channels: int | None = None,
    filter_size_y: int | None = None,
    stride_y: int | None = None,
    padding_y: int | None = None,
    dilation_y: int | None = None,
    shared_biases: bool = True,
    param_attr: Param | None = None,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """A two-dimensional convolution, or with `trans` a transposed one.

    A size is one number for both axes, or a (width, height) pair; an argument that ends in `_y`
    gives the height. `padding="same"` is half of an odd filter, which keeps the size at stride 1.
    Weights are [num_filters, channels / groups, height, width], or with `trans`
    [channels, num_filters / groups, height, width].
    """
    inputs = [one_layer(input)]
    conf = start("exconvt" if trans else "exconv", name, inputs, act, layer_attr)
    conf.num_filters = whole_number("num_filters", num_filters, most=2**31 - 1)
    conf.shared_biases = bool(shared_biases)
    conv = conf.inputs[0].conv_conf
    conv.channels, height, width = image_for_builder(conf, input, num_channels)
    conv.groups = whole_number("groups", groups, most=2**31 - 1)
    conv.filter_channels = (num_filters if trans else conv.channels) // groups
    conv.caffe_mode = True
    window = height_and_width("filter_size", filter_size, filter_size_y)
    strides = height_and_width("stride", stride, stride_y)
    dilations = height_and_width("dilation", dilation, dilation_y)
    if padding == "same":
        spans = _spans(window, dilations)
        if padding_y is not None or not all(span % 2 for span in spans):
            raise ArgumentError('padding="same" needs an odd filter_size, and no padding_y.')
        pads = (spans[0] // 2, spans[1] // 2)
    else:
        pads = height_and_width("padding", padding, padding_y, least=0)
    conv.filter_size_y, conv.filter_size = window
    conv.stride_y, conv.stride = strides
    conv.dilation_y, conv.dilation = dilations
    conv.padding_y, conv.padding = pads

    # Paddle records a transposed convolution as the convolution whose gradient it is.
    conv.img_size_y, conv.img_size = conv.output_y, conv.output_x = height, width
    layer = finish(conf, inputs, "conv", {"w0": param_attr}, bias_attr)
    if trans:
        conv.img_size_y, conv.img_size = layer.shape[1:]
    else:
        conv.output_y, conv.output_x = layer.shape[1:]
    return layer


@dataclass(frozen=True)
class _Geometry:
    image: Image
    window: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    ceil: bool

    def axes(self) -> list[tuple[int, int, int, int]]:
        """For height and width: the image's length, the dilated window, stride and padding."""
        spans = _spans(self.window, self.dilation)
        return list(zip(self.image[1:], spans, self.stride, self.padding, strict=True))


def _spans(window: Pair, dilation: Pair) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]


@layer_kind("exconv", "cudnn_conv")
class Convolution(LayerKind):
    """Cross-correlation with zero padding, summed over the inputs, plus a bias."""

    input_fields = ("img_size_y", "img_size")

    def setup(self) -> Spec:
        self.expect_inputs(1, math.inf)
        filters = self.conf.num_filters
        self.geometries = [self._geometry(at) for at in range(len(self.inputs))]
        extents = {self.extent(geometry) for geometry in self.geometries}
        if len(extents) > 1:
            raise self.error(f"adds the results of its inputs, whose sizes differ: {extents}.")
        shape = (filters, *extents.pop())
        if min(shape) < 1:
            first = self.geometries[0]
            raise self.error(
                f"has no output: the image is {first.image[1:]}, the filter {first.window}, the "
                f"dilation {first.dilation} and the padding {first.padding}. Change the filter or "
                "the padding."
            )
        for at, geometry in enumerate(self.geometries):
            self.weights[f"w{at}"] = self.weight(geometry)
        if self.conf.bias_parameter_name:
            biases = filters if self.conf.shared_biases else math.prod(shape)
            self.weights[BIAS] = Weight((1, biases))
        return Spec(shape)

    def _geometry(self, index: int) -> _Geometry:
        conv = self.conf.inputs[index].conv_conf
        recorded = (conv.channels, *y_and_x(conv, *self.input_fields))
        geometry = _Geometry(
            image=image_input(self, index, recorded) if conv.channels else recorded,
            window=y_and_x(conv, "filter_size_y", "filter_size"),
            stride=y_and_x(conv, "stride_y", "stride"),
            padding=y_and_x(conv, "padding_y", "padding"),
            dilation=y_and_x(conv, "dilation_y", "dilation"),
            groups=conv.groups,
            ceil=not conv.caffe_mode,
        )
        filters = self.conf.num_filters
        counts = (filters, conv.channels, conv.groups)
        if min(*counts, *geometry.window, *geometry.stride, *geometry.dilation) < 1:
            raise self.error(
                "needs num_filters, and channels, groups, filter sizes, strides and dilations in "
                "its conv_conf, each of at least 1."
            )
        if conv.channels % conv.groups or filters % conv.groups:
            raise self.error(
                f"has {conv.groups} groups, which must divide both its {conv.channels} input "
                f"channels and its {filters} filters."
            )
        return geometry

    def extent(self, geometry: _Geometry) -> Shape:
        """The output's height and width."""
        return tuple(window_count(*axis, ceil=geometry.ceil) for axis in geometry.axes())

    def weight(self, geometry: _Geometry) -> Weight:
        """The filters for one input."""
        shape = (self.conf.num_filters, geometry.image[0] // geometry.groups, *geometry.window)
        return Weight(shape, std=math.sqrt(2 / math.prod(shape[1:])))

    def apply(self, x: jax.Array, w: jax.Array, geometry: _Geometry) -> jax.Array:
        """One input's part of the output."""
        padding = [
            (pad, max(pad, (count - 1) * stride + span - length - pad))
            for count, (length, span, stride, pad) in zip(
                self.output.shape[1:], geometry.axes(), strict=True
            )
        ]
        return jax.lax.conv_general_dilated(
            x,
            w,
            geometry.stride,
            padding,
            rhs_dilation=geometry.dilation,
            feature_group_count=geometry.groups,
        )

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        first, *rest = (
            self.apply(x.data.reshape(len(x.data), *geometry.image), weights[f"w{at}"], geometry)
            for at, (x, geometry) in enumerate(zip(inputs, self.geometries, strict=True))
        )
        y = sum(rest, first)
        if BIAS not in weights:
            return y
        extent = (1, 1) if self.conf.shared_biases else y.shape[2:]
        return y + weights[BIAS].reshape(1, y.shape[1], *extent)


@layer_kind("exconvt", "cudnn_convt")
class TransposedConvolution(Convolution):
    """The gradient of a convolution with respect to its input, as a layer."""

    input_fields = ("output_y", "output_x")

    def extent(self, geometry: _Geometry) -> Shape:
        if geometry.ceil:
            raise self.error("is transposed with caffe_mode false, which oarlock cannot run.")
        axes = geometry.axes()
        return tuple((length - 1) * stride + span - 2 * pad for length, span, stride, pad in axes)

    def weight(self, geometry: _Geometry) -> Weight:
        channels, groups = geometry.image[0], geometry.groups
        # With a stride, each output sees only a part of the filter.
        taps = max(math.prod(geometry.window) / math.prod(geometry.stride), 1)
        shape = (channels, self.conf.num_filters // groups, *geometry.window)
        return Weight(shape, std=math.sqrt(2 * groups / (channels * taps)))

    def apply(self, x: jax.Array, w: jax.Array, geometry: _Geometry) -> jax.Array:
        groups = geometry.groups
        by_group = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
        flipped = by_group.reshape(self.conf.num_filters, -1, *geometry.window)[:, :, ::-1, ::-1]
        return jax.lax.conv_general_dilated(
            x,
            flipped,
            (1, 1),
            [(span - 1 - pad,) * 2 for _, span, _, pad in geometry.axes()],
            lhs_dilation=geometry.stride,
            rhs_dilation=geometry.dilation,
            feature_group_count=groups,
        )
