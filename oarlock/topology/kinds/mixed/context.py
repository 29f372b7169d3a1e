"""The context projection: each step of a sequence beside its neighbours."""

from typing import Any

import jax
import jax.numpy as jnp

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.proto.shapes import Shape
from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Layer, one_layer
from oarlock.topology.compiler.values import Value
from oarlock.topology.inputs.ragged import whole_samples
from oarlock.topology.kinds.base import Weight
from oarlock.topology.kinds.mixed.terms import Projection, Term, projection_term, term_kind

__all__ = ["context_projection"]


def context_projection(
    input: Layer,
    context_len: int,
    context_start: int | None = None,
    padding_attr: Param | bool | None = False,
) -> Term:
    """For each step t, the `context_len` steps from `t + context_start` on, side by side.

    The start defaults to `-(context_len // 2)`. Steps outside the sequence are zeros, or with a
    `padding_attr` (True will do) trained rows that start at zero.
    """
    length = whole_number("context_len", context_len, most=2**31 - 1)
    start = -(length // 2) if context_start is None else context_start
    start = whole_number("context_start", start, -(2**31), 2**31 - 1)
    if not isinstance(padding_attr, Param | bool | None):
        raise ArgumentError(
            f"padding_attr must be True, False or an attr.Param, got {describe(padding_attr)}."
        )
    reaches_out = (start, length) != (0, 1)
    return projection_term(
        "context",
        one_layer(input),
        input.size * length,
        None if isinstance(padding_attr, bool) else padding_attr,
        context_start=start,
        context_length=length,
        trainable_padding=bool(padding_attr) and reaches_out,
    )


@term_kind("context")
class Context(Projection):
    """Block j of step t is step t + context_start + j of the same sample.

    The weight holds the steps before the sequence, and then those after it. As in Paddle, the
    sub-sequences of a nested sample count as one sequence.
    """

    rowwise = False

    def setup(self) -> Shape:
        width, start, length = self.width(), self.conf.context_start, self.conf.context_length
        self.layer.sequence_input(self.index)
        if length < 1:
            raise self.error(f"needs a context_length of at least 1, but has {length}.")
        self.shifts = range(start, start + length)
        self.before, self.after = max(0, -start), max(0, start + length - 1)
        if self.conf.trainable_padding and self.before + self.after:
            self.declare(Weight((self.before + self.after, width)))
        return (width * length,)

    def apply(self, x: Value, w: Any) -> jax.Array:
        level = whole_samples(x.levels)
        step, length = level.positions[:, None], level.spread(level.lengths)[:, None]
        # Neighbours in time are neighbours in memory, so a slice does the work of a gather.
        padded = jnp.pad(x.rows, [(self.before, self.after), (0, 0)])
        blocks = []
        for shift in self.shifts:
            at, first = step + shift, self.before + shift
            outside = 0 if w is None else self._padding(w, jnp.where(at < 0, at, at - length))
            inside = (at >= 0) & (at < length)
            blocks.append(jnp.where(inside, padded[first : first + level.capacity], outside))
        return jnp.concatenate(blocks, axis=1)

    def _padding(self, w: jax.Array, beyond: jax.Array) -> jax.Array:
        """Row `before + beyond` of `w`, as a product, whose gradient needs no scatter."""
        picks = self.before + beyond == jnp.arange(len(w))[None]
        return jnp.matmul(picks.astype(w.dtype), w, precision="highest")
