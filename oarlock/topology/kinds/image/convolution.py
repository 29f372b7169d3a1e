"""Convolution and transposed convolution."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from oarlock.base.checks import whole_number
from oarlock.base.errors import ArgumentError
from oarlock.proto.model_config_pb2 import ConvConfig
from oarlock.proto.shapes import Shape
from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer, finish, one_layer, refuse_act_as_name, start
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.base import BIAS, LayerKind, Run, Weight, layer_kind
from oarlock.topology.kinds.image.geometry import (
    Extent,
    Pair,
    height_and_width,
    image_for_builder,
    image_input,
    window_count,
    y_and_x,
)

__all__ = ["img_conv"]

# An axis's filter, stride and padding. If the other axis is short, XLA swaps the operands of such a
# transposed convolution, gets their sizes wrong and ends the process. So the padding is done apart.
_ABORTS_XLA = (2, 2, 1)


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
    refuse_act_as_name(name, act)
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


def _spans(window: Pair, dilation: Pair) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]


class Filters:
    """Cross-correlation of one input of `layer` with `count` filters, with zero padding.

    Attributes:
        shape: The result's (channels, height, width).
    """

    input_fields = ("img_size_y", "img_size")

    def __init__(self, layer: LayerKind, index: int, conv: ConvConfig, count: int) -> None:
        recorded = (conv.channels, *y_and_x(conv, *self.input_fields))
        self.layer, self.count, self.groups = layer, count, conv.groups
        self.image = image_input(layer, index, recorded) if conv.channels else recorded
        self.window = y_and_x(conv, "filter_size_y", "filter_size")
        self.stride = y_and_x(conv, "stride_y", "stride")
        self.dilation = y_and_x(conv, "dilation_y", "dilation")
        self.ceil = not conv.caffe_mode
        if min(count, conv.channels, conv.groups, *self.window, *self.stride, *self.dilation) < 1:
            raise layer.error(
                "needs num_filters, and channels, groups, filter sizes, strides and dilations in "
                "its conv_conf, each of at least 1."
            )
        if conv.channels % conv.groups or count % conv.groups:
            raise layer.error(
                f"has {conv.groups} groups, which must divide both its {conv.channels} input "
                f"channels and its {count} filters."
            )
        spans, padding = _spans(self.window, self.dilation), y_and_x(conv, "padding_y", "padding")
        # For height and width: the image's length, the dilated window, stride and padding.
        self.axes = list(zip(self.image[1:], spans, self.stride, padding, strict=True))
        self.shape = (count, *self.extent())
        if min(self.shape) < 1:
            raise layer.error(
                f"has no output: the image is {self.image[1:]}, the filter {self.window}, the "
                f"dilation {self.dilation} and the padding {padding}. Change the filter or "
                "the padding."
            )

    def extent(self) -> Shape:
        """The result's height and width."""
        return tuple(window_count(*axis, ceil=self.ceil) for axis in self.axes)

    def weight(self) -> Weight:
        """The filters' values."""
        shape = (self.count, self.image[0] // self.groups, *self.window)
        return Weight(shape, std=math.sqrt(2 / math.prod(shape[1:])))

    def apply(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """The result for a batch of images, which may be flat."""
        x = x.reshape(len(x), *self.image)
        padding = [
            (pad, max(pad, (count - 1) * stride + span - length - pad))
            for count, (length, span, stride, pad) in zip(self.shape[1:], self.axes, strict=True)
        ]
        if any(axis[1:] == _ABORTS_XLA for axis in self.axes):
            x, padding = jnp.pad(x, [(0, 0), (0, 0), *padding]), [(0, 0), (0, 0)]
        return self._convolved(x, w, window_strides=self.stride, padding=padding)

    def _convolved(self, x: jax.Array, w: jax.Array, **geometry: Any) -> jax.Array:
        return jax.lax.conv_general_dilated(
            x, w, rhs_dilation=self.dilation, feature_group_count=self.groups, **geometry
        )


class TransposedFilters(Filters):
    """The gradient of a convolution with respect to its input."""

    input_fields = ("output_y", "output_x")

    def extent(self) -> Shape:
        if self.ceil:
            raise self.layer.error("is transposed with caffe_mode false, which oarlock cannot run.")
        return tuple(
            (length - 1) * stride + span - 2 * pad for length, span, stride, pad in self.axes
        )

    def weight(self) -> Weight:
        channels, groups = self.image[0], self.groups
        # With a stride, each output sees only a part of the filter.
        taps = max(math.prod(self.window) / math.prod(self.stride), 1)
        shape = (channels, self.count // groups, *self.window)
        return Weight(shape, std=math.sqrt(2 * groups / (channels * taps)))

    def apply(self, x: jax.Array, w: jax.Array) -> jax.Array:
        by_group = w.reshape(self.groups, -1, *w.shape[1:]).swapaxes(1, 2)
        flipped = by_group.reshape(self.count, -1, *self.window)[:, :, ::-1, ::-1]
        x = x.reshape(len(x), *self.image)
        rims = [int(axis[1:] == _ABORTS_XLA) for axis in self.axes]
        padding = [
            (span - 1 - pad + rim,) * 2
            for rim, (_, span, _, pad) in zip(rims, self.axes, strict=True)
        ]
        y = self._convolved(
            x, flipped, window_strides=(1, 1), padding=padding, lhs_dilation=self.stride
        )
        (top, left), (_, height, width) = rims, self.shape
        return y[..., top : top + height, left : left + width]


@layer_kind("exconv", "cudnn_conv")
class Convolution(LayerKind):
    """Each input under its own filters, summed, plus a bias."""

    filtering: ClassVar[type[Filters]] = Filters

    def setup(self) -> Spec:
        self.expect_inputs(1, math.inf)
        self.filters = [
            self.filtering(self, at, entry.conv_conf, self.conf.num_filters)
            for at, entry in enumerate(self.conf.inputs)
        ]
        if len(extents := {each.shape[1:] for each in self.filters}) > 1:
            raise self.error(f"adds the results of its inputs, whose sizes differ: {extents}.")
        shape = self.filters[0].shape
        self.weights.update({f"w{at}": each.weight() for at, each in enumerate(self.filters)})
        if self.conf.bias_parameter_name:
            biases = shape[0] if self.conf.shared_biases else math.prod(shape)
            self.weights[BIAS] = Weight((1, biases))
        return Spec(shape)

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        first, *rest = (
            run.product(each.apply, inputs[at].data, weights[f"w{at}"])
            for at, each in enumerate(self.filters)
        )
        y = sum(rest, first)
        if BIAS in weights:
            channels, *extent = self.output.shape
            y += weights[BIAS].reshape(
                1, channels, *((1, 1) if self.conf.shared_biases else extent)
            )
        return Value(y)


@layer_kind("exconvt", "cudnn_convt")
class TransposedConvolution(Convolution):
    """The same with transposed convolutions."""

    filtering = TransposedFilters
