"""Layers that pick or repeat the values of a row: repeat, maxout and multiplex."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from oarlock.base.checks import whole_number
from oarlock.proto.shapes import Shape
from oarlock.topology.attr import Extra
from oarlock.topology.builder.node import (
    Layer,
    finish,
    layers,
    one_layer,
    refuse_act_as_name,
    start,
)
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.base import LayerKind, Run, layer_kind
from oarlock.topology.kinds.dense.formulas import Formula, biased, expect_one_size, with_bias
from oarlock.topology.kinds.image.geometry import image_for_builder, image_input, y_and_x

__all__ = ["maxout", "multiplex", "repeat"]


def repeat(
    input: Layer,
    num_repeats: int,
    as_row_vector: bool = True,
    act: str | None = None,
    name: str | None = None,
    *,
    layer_attr: Extra | None = None,
) -> Layer:
    """Each row `num_repeats` times over, or with `as_row_vector=False` each value in turn."""
    inputs = [one_layer(input)]
    conf = start("featmap_expand", name, inputs, act, layer_attr)
    conf.num_filters = whole_number("num_repeats", num_repeats, most=2**31 - 1)
    if not as_row_vector:
        conf.user_arg = "as_col_vec"
    return finish(conf, inputs, "repeat_layer")


@layer_kind("featmap_expand")
class Repeat(Formula):
    """a b a b, or as a column vector a a b b."""

    applies_activation = True

    def shape(self, *specs: Spec) -> Shape:
        if self.conf.num_filters < 1:
            raise self.error("needs num_filters, the number of repeats, of at least 1.")
        return (specs[0].size * self.conf.num_filters,)

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        if self.conf.user_arg == "as_col_vec":
            return jnp.repeat(rows[0], self.conf.num_filters, axis=1)
        return jnp.tile(rows[0], (1, self.conf.num_filters))


def maxout(
    input: Layer, groups: int, num_channels: int | None = None, name: str | None = None
) -> Layer:
    """The maximum of each run of `groups` channels of an image."""
    inputs = [one_layer(input)]
    conf = start("maxout", name, inputs)
    settings = conf.inputs[0].maxout_conf
    settings.groups = whole_number("groups", groups, most=2**31 - 1)
    image = settings.image_conf
    image.channels, image.img_size_y, image.img_size = image_for_builder(conf, input, num_channels)
    return finish(conf, inputs, "maxout_layer")


@layer_kind("maxout")
class MaxOut(Formula):
    """The gradient goes to the first tie."""

    def shape(self, *specs: Spec) -> Shape:
        settings = self.conf.inputs[0].maxout_conf
        image, self.groups = settings.image_conf, settings.groups
        recorded = (image.channels, *y_and_x(image, "img_size_y", "img_size"))
        channels, height, width = image_input(self, 0, recorded)
        if self.groups < 1 or channels % self.groups:
            raise self.error(
                f"has groups of {self.groups}, which must divide its {channels} input channels."
            )
        return (channels // self.groups, height, width)

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        x = rows[0].reshape(len(rows[0]), self.output.shape[0], self.groups, -1)
        wins = x.argmax(axis=2, keepdims=True) == jnp.arange(self.groups).reshape(1, 1, -1, 1)
        return jnp.where(wins, x, 0).sum(axis=2)


def multiplex(
    input: Sequence[Layer],
    name: str | None = None,
    *,
    act: str | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """For `input=[ids, a, b, ...]`, the row of `a` where the id is 0, of `b` where it is 1, ..."""
    refuse_act_as_name(name, act)
    inputs = layers(input)
    conf = start("multiplex", name, inputs, act, layer_attr)
    return finish(conf, inputs, "multiplex_layer")


@layer_kind("multiplex")
class Multiplex(LayerKind):
    """Row n comes from input 1 + id[n]. An id out of range gives NaN."""

    def setup(self) -> Spec:
        self.expect_inputs(2, math.inf)
        classes, count = self.id_input(0), len(self.inputs) - 1
        if classes > count:
            raise self.error(
                f"has {count} input(s) to choose from, but its {self.input_name(0)} is "
                f"integer_value({classes})."
            )
        for at in range(1, len(self.inputs)):
            self.real_input(at)
            expect_one_size(self, 1, at)
        return with_bias(self, Spec(self.inputs[1].shape))

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        ids, *choices = inputs
        y = jnp.full_like(choices[0].rows, jnp.nan)
        for number, choice in enumerate(choices):
            y = jnp.where(ids.rows == number, choice.rows, y)
        return biased(self, y, weights)
