"""Convolution over any number of axes, and where the maximum of each window lies."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer, finish, one_layer, start
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.array.base import ArrayKind, array_layer, with_settings
from oarlock.topology.kinds.base import BIAS, Run, Weight, layer_kind
from oarlock.topology.kinds.image.geometry import window_count

__all__ = ["conv_nd", "pool_argmax"]

Weights = Mapping[str, jax.Array]
Sizes = int | Sequence[int]


def for_each_axis(input: Layer, **given: Sizes) -> dict[str, Sequence[int]]:
    """Each setting with one entry for each axis after the channels."""
    count = len(one_layer(input).shape) - 1
    return {
        name: sizes if isinstance(sizes, Sequence) else [sizes] * count
        for name, sizes in given.items()
    }


class Windows(ArrayKind):
    """Its input's rows are channels, and then the axes that windows move along."""

    def extent(self, **least: int) -> tuple[int, ...]:
        """The lengths of those axes. Each named setting needs an entry of `least` for each."""
        self.expect_inputs(1)
        shape = self.real_input(0).shape
        if not shape:
            raise self.error(f"needs an axis of channels, which its {self.input_name(0)} lacks.")
        for name, bound in least.items():
            sizes = list(getattr(self.settings, name))
            if len(sizes) != len(shape) - 1 or min(sizes, default=bound) < bound:
                raise self.error(
                    f"needs a {name} of at least {bound} for each axis after the channels of "
                    f"{shape}, but has {sizes}."
                )
        return shape[1:]


def conv_nd(
    input: Layer,
    window: Sizes,
    size: int,
    *,
    name: str | None = None,
    act: str | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    transposed: bool = False,
    param_attr: Param | None = None,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """`img_conv` with `size` filters, for rows of channels and any number of further axes.

    A setting is one number for all those axes, or one for each in their order. The weight is
    [size, channels / groups, *window], or with `transposed` [channels, size / groups, *window].
    """
    sizes = for_each_axis(input, window=window, stride=stride, padding=padding, dilation=dilation)
    conf = start("conv_nd", name, [input], act, layer_attr)
    with_settings(conf, size=size, groups=groups, transposed=transposed, **sizes)
    return finish(conf, [input], "conv_nd", {"w0": param_attr}, bias_attr)


@layer_kind("conv_nd")
class ConvND(Windows):
    """Cross-correlation with zero padding, or its adjoint."""

    applies_activation = True

    def setup(self) -> Spec:
        extent, s = self.extent(window=1, stride=1, padding=0, dilation=1), self.settings
        channels = self.inputs[0].shape[0]
        self.positive(size=s.size, groups=s.groups)
        if channels % s.groups or s.size % s.groups:
            raise self.error(
                f"has {s.groups} groups, which must divide both its {channels} input channels and "
                f"its {s.size} filters."
            )
        self.spans = [(size - 1) * gap + 1 for size, gap in zip(s.window, s.dilation, strict=True)]
        lengths = [
            (length - 1) * stride + span - 2 * pad
            if s.transposed
            else window_count(length, span, stride, pad, ceil=False)
            for length, span, stride, pad in zip(
                extent, self.spans, s.stride, s.padding, strict=True
            )
        ]
        if min(lengths, default=1) < 1:
            raise self.error(
                f"has no output for axes of lengths {extent}. Change its window or its padding."
            )
        first, second = (channels, s.size) if s.transposed else (s.size, channels)
        std = math.sqrt(2 * s.groups / (channels * math.prod(s.window)))
        self.weights["w0"] = Weight((first, second // s.groups, *s.window), std=std)
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, s.size))
        return Spec((s.size, *lengths))

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        s, w = self.settings, weights["w0"]
        ones, pads = (1,) * len(s.window), list(s.padding)
        stride, spacing = tuple(s.stride), ones
        if s.transposed:
            by_group = w.reshape(s.groups, -1, *w.shape[1:]).swapaxes(1, 2)
            w = jnp.flip(by_group.reshape(s.size, -1, *s.window), tuple(range(2, w.ndim)))
            pads = [span - 1 - pad for span, pad in zip(self.spans, pads, strict=True)]
            stride, spacing = spacing, stride
        convolve = partial(
            jax.lax.conv_general_dilated,
            window_strides=stride,
            padding=[(pad, pad) for pad in pads],
            lhs_dilation=spacing,
            rhs_dilation=tuple(s.dilation),
            feature_group_count=s.groups,
        )
        y = run.product(convolve, inputs[0].data, w)
        return y + weights[BIAS].reshape(1, s.size, *ones) if BIAS in weights else y


def pool_argmax(
    input: Layer,
    window: Sizes,
    shape: Sequence[int],
    name: str | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
) -> Layer:
    """For each window of each channel, the flat position of its first maximum, as a real number.

    `shape` counts the windows along each axis after the channels. Settings are as in `conv_nd`.
    """
    sizes = for_each_axis(input, window=window, stride=stride, padding=padding)
    return array_layer("pool_argmax", name, input, shape=shape, **sizes)


@layer_kind("pool_argmax")
class PoolArgmax(Windows):
    """A window's places beyond the edge repeat the nearest real one, which changes no winner."""

    def setup(self) -> Spec:
        extent, s = self.extent(window=1, stride=1, padding=0, shape=1), self.settings
        # A row for each window, with the flat positions in it.
        self.places = np.zeros((1, 1), np.int32)
        for length, count, window, stride, pad in zip(
            extent, s.shape, s.window, s.stride, s.padding, strict=True
        ):
            along = (np.arange(count)[:, None] * stride - pad + np.arange(window)).clip(
                0, length - 1
            )
            joined = self.places[:, None, :, None] * length + along[None, :, None, :]
            self.places = joined.reshape(len(self.places) * count, -1).astype(np.int32)
        return Spec((self.inputs[0].shape[0], *s.shape))

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        x = inputs[0].data
        winners = x.reshape(*x.shape[:2], -1)[:, :, self.places].argmax(axis=-1)
        found = jnp.asarray(self.places)[np.arange(len(self.places))[None, None], winners]
        return found.astype(x.dtype).reshape(len(x), *self.output.shape)
