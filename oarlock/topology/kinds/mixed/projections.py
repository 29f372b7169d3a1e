"""The projections that work row by row, and the dot_mul operator."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.base.checks import describe, number, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.proto.model_config_pb2 import OperatorConfig, SliceConfig
from oarlock.proto.shapes import Shape
from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Layer, one_layer
from oarlock.topology.compiler.lookups import look_up, times
from oarlock.topology.compiler.values import Value
from oarlock.topology.kinds.base import Weight
from oarlock.topology.kinds.dense.formulas import expect_one_size
from oarlock.topology.kinds.mixed.terms import (
    Operator,
    Projection,
    Term,
    projection_term,
    term_kind,
)

__all__ = [
    "dotmul_operator",
    "dotmul_projection",
    "full_matrix_projection",
    "identity_projection",
    "scaling_projection",
    "slice_projection",
    "table_projection",
    "trans_full_matrix_projection",
]


def full_matrix_projection(
    input: Layer, size: int | None = None, param_attr: Param | None = None
) -> Term:
    """`x @ w`. The size defaults to the mixed layer's."""
    return projection_term("fc", one_layer(input), size, param_attr)


@term_kind("fc")
class FullMatrix(Projection):
    """x @ w, with w of shape [in, out]."""

    def setup(self) -> Shape:
        width, size = self.width(sparse=True), self.stated_size()
        sparse = self.layer.inputs[self.index].sparse
        self.declare(Weight((width, size), std=width**-0.5), by_rows=sparse)
        return (size,)

    def apply(self, x: Value, w: Any) -> jax.Array:
        return times(x.data, w)


def trans_full_matrix_projection(
    input: Layer, size: int | None = None, param_attr: Param | None = None
) -> Term:
    """`x @ w.T`, so that an output layer can share an embedding's table."""
    return projection_term("trans_fc", one_layer(input), size, param_attr)


@term_kind("trans_fc")
class TransposedMatrix(Projection):
    """x @ w.T, with w of shape [out, in]."""

    def setup(self) -> Shape:
        width, size = self.width(sparse=True), self.stated_size()
        self.declare(Weight((size, width), std=width**-0.5))
        return (size,)

    def apply(self, x: Value, w: Any) -> jax.Array:
        return times(x.data, w.T)


def table_projection(
    input: Layer, size: int | None = None, param_attr: Param | None = None
) -> Term:
    """Each integer's row of a [classes, size] table."""
    return projection_term("table", one_layer(input), size, param_attr)


@term_kind("table")
class TableLookup(Projection):
    """Row `id` of w."""

    def setup(self) -> Shape:
        classes, size = self.layer.id_input(self.index), self.stated_size()
        if classes != (height := self.conf.input_size):
            raise self.error(
                f"has {height} rows, but is given integer_value({classes}). Declare that input "
                f"with {height} classes."
            )
        self.declare(Weight((height, size), std=size**-0.5), by_rows=True)
        return (size,)

    def apply(self, x: Value, w: Any) -> jax.Array:
        return look_up(w, x.data.reshape(-1))


def identity_projection(input: Layer, offset: int | None = None, size: int | None = None) -> Term:
    """`x` itself.

    With an `offset`, a wider input gives `size` columns from that one on, and any other is added
    into the result from that column on. The size defaults to the mixed layer's, or else to the rest
    of the input.
    """
    if offset is None:
        return projection_term("identity", one_layer(input), size or input.size)
    offset = whole_number("offset", offset, 0, 2**31 - 1)
    return projection_term("identity_offset", one_layer(input), size, offset=offset)


@term_kind("identity")
class Identity(Projection):
    """x."""

    def setup(self) -> Shape:
        return (self.width(),)

    def apply(self, x: Value, w: Any) -> jax.Array:
        return x.rows


@term_kind("identity_offset")
class IdentityOffset(Projection):
    """The narrower of input and result stands at `offset` in the wider."""

    def setup(self) -> Shape:
        width, offset = self.width(), self.conf.offset
        size = self.conf.output_size or max(width - offset, 1)
        if offset + min(width, size) > max(width, size):
            raise self.error(
                f"cannot fit {min(width, size)} column(s) into {max(width, size)} from offset "
                f"{offset} on. Change the offset or the size."
            )
        return (size,)

    def apply(self, x: Value, w: Any) -> jax.Array:
        offset, width, size = self.conf.offset, self.conf.input_size, self.shape[0]
        if width > size:
            return x.rows[:, offset : offset + size]
        return jnp.pad(x.rows, [(0, 0), (offset, size - offset - width)])


def slice_projection(input: Layer, slices: Sequence[tuple[int, int]]) -> Term:
    """The columns from `start` up to `end` of each `(start, end)` pair, side by side."""
    width = one_layer(input).size
    pairs = slices if isinstance(slices, list | tuple) else ()
    if not pairs or not all(isinstance(each, list | tuple) and len(each) == 2 for each in pairs):
        raise ArgumentError(f"slices must be a list of (start, end) pairs, got {describe(slices)}.")
    confs = []
    for first, last in pairs:
        start = whole_number("A slice's start", first, 0, width - 1)
        end = whole_number("A slice's end", last, start + 1, width)
        confs.append(SliceConfig(start=start, end=end))
    size = sum(each.end - each.start for each in confs)
    return projection_term("slice", input, size, slices=confs)


@term_kind("slice")
class Slices(Projection):
    """Ranges of columns, side by side."""

    def setup(self) -> Shape:
        width = self.width()
        self.ranges = [(each.start, each.end) for each in self.conf.slices]
        if not self.ranges or not all(start <= end <= width for start, end in self.ranges):
            raise self.error(f"needs slices within its {width} columns, but has {self.ranges}.")
        return (sum(end - start for start, end in self.ranges),)

    def apply(self, x: Value, w: Any) -> jax.Array:
        return jnp.concatenate([x.rows[:, start:end] for start, end in self.ranges], axis=1)


def dotmul_projection(input: Layer, param_attr: Param | None = None) -> Term:
    """`x * w`, with one weight for each column. They start at 1."""
    return projection_term("dot_mul", one_layer(input), input.size, param_attr)


@term_kind("dot_mul")
class ColumnScales(Projection):
    """x * w, with w of shape [1, size]."""

    def setup(self) -> Shape:
        self.declare(Weight((1, self.width()), mean=1))
        return (self.width(),)

    def apply(self, x: Value, w: Any) -> jax.Array:
        return jnp.multiply(x.rows, w)


def scaling_projection(input: Layer, param_attr: Param | None = None) -> Term:
    """`x * w`, with one weight in all. It starts at 1."""
    return projection_term("scaling", one_layer(input), input.size, param_attr)


@term_kind("scaling")
class OneScale(ColumnScales):
    """x * w, with w of shape [1, 1]."""

    def setup(self) -> Shape:
        self.declare(Weight((1, 1), mean=1))
        return (self.width(),)


def dotmul_operator(a: Layer, b: Layer, scale: float = 1) -> Term:
    """`scale * a * b`, element by element."""
    inputs = [one_layer(a, "a"), one_layer(b, "b")]
    conf = OperatorConfig(type="dot_mul", output_size=a.size, dotmul_scale=number("scale", scale))
    return Term(conf, inputs)


@term_kind("dot_mul")
class Product(Operator):
    """dotmul_scale * a * b."""

    def setup(self, first: int, second: int) -> Shape:
        self.layer.real_input(second)
        size = self.layer.real_input(first).size
        expect_one_size(self.layer, first, second)
        return (size,)

    def apply(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return self.conf.dotmul_scale * a * b
