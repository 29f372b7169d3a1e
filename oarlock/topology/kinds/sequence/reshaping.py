"""Layers that lay the same values out in other rows: trans, resize, seq_concat and seq_reshape."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from oarlock.base.checks import whole_number
from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer, finish, one_layer, start
from oarlock.topology.compiler.values import Spec, Steps, Value
from oarlock.topology.inputs.ragged import Level, poisoned
from oarlock.topology.kinds.base import LayerKind, Run, layer_kind
from oarlock.topology.kinds.dense.formulas import biased, expect_one_size, plain_layer, with_bias

__all__ = ["resize", "seq_concat", "seq_reshape", "trans"]


def trans(input: Layer, name: str | None = None) -> Layer:
    """The batch's [samples, size] matrix transposed. Only another `trans` can read that."""
    return plain_layer("trans", name, {"input": input})


@layer_kind("trans")
class Transpose(LayerKind):
    """Moves the axis of samples from first to last, or back."""

    rowwise = False
    applies_activation = False
    needs_batch_first = False

    def setup(self) -> Spec:
        self.expect_inputs(1)
        spec = self.real_input(0)
        if spec.steps or (spec.batch_axis and len(spec.shape) > 1):
            raise self.error(
                f"transposes a matrix with one row or column a sample, which its "
                f"{self.input_name(0)} is not. If that is a sequence, pool it first."
            )
        return Spec((spec.size,), batch_axis=1 - spec.batch_axis)

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        return jnp.transpose(inputs[0].data if self.inputs[0].batch_axis else inputs[0].rows)


def resize(input: Layer, size: int, name: str | None = None) -> Layer:
    """Each sample's values, cut into rows of `size`.

    Several rows are a sequence, which a second `resize` can join again.
    """
    size = whole_number("size", size, most=2**31 - 1)
    return plain_layer("resize", name, {"input": input}, "resize", size=size)


@dataclass(frozen=True, eq=False)
class _FixedSteps(Steps):
    """Every sample has `count` steps."""

    count: int = 1


@layer_kind("resize")
class Resize(LayerKind):
    """Paddle's reshape of the batch's matrix, wherever no row would straddle two samples."""

    rowwise = False
    applies_activation = False

    def setup(self) -> Spec:
        self.expect_inputs(1)
        spec, size = self.real_input(0), self.conf.size
        match spec.steps:
            case ():
                self.rows_in = 1
            case (_FixedSteps(count=count),):
                self.rows_in = count
            case _:
                raise self.error(
                    f"needs samples of one size, but its {self.input_name(0)} is a sequence. Use "
                    "layer.seq_reshape."
                )
        values = spec.size * self.rows_in
        if size < 1 or values % size:
            raise self.error(
                f"has size {size}, which must divide the {values} values of a sample, or a row "
                "would mix samples."
            )
        self.rows_out = values // size
        return Spec((size,), steps=(_FixedSteps(count=self.rows_out),) * (self.rows_out > 1))

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        (x,) = inputs
        samples = len(x.levels[0].lengths if x.levels else x.data)
        y = x.rows[: samples * self.rows_in].reshape(-1, self.conf.size)
        level = Level(jnp.full(samples, self.rows_out, jnp.int32), len(y), self.rows_out)
        return Value(y, levels=(level,) * len(self.output.steps))


def seq_concat(
    a: Layer,
    b: Layer,
    act: str | None = None,
    name: str | None = None,
    *,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """Each sample's steps of `a`, and then its steps of `b`. It has a bias only if given one."""
    inputs = [one_layer(a, "a"), one_layer(b, "b")]
    conf = start("seqconcat", name, inputs, act, layer_attr)
    return finish(conf, inputs, "seqconcat", bias_attr=False if bias_attr is None else bias_attr)


@layer_kind("seqconcat")
class SequenceConcat(LayerKind):
    """Two sequences joined in time."""

    rowwise = False

    def setup(self) -> Spec:
        self.expect_inputs(2)
        for at in range(2):
            self.real_input(at)
            self.sequence_input(at, depth=1)
        expect_one_size(self, 0, 1)
        return with_bias(self, Spec(self.inputs[0].shape, steps=(Steps(),)))

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        (a,), (b,) = (x.levels for x in inputs)
        level = Level(a.lengths + b.lengths, a.capacity + b.capacity, a.longest + b.longest)
        step, of_a = level.positions, level.spread(a.lengths)
        in_b = a.capacity + level.spread(b.starts) + step - of_a
        at = jnp.where(step < of_a, level.spread(a.starts) + step, in_b)
        y = jnp.take(jnp.concatenate([x.rows for x in inputs]), at, axis=0, mode="clip")
        return Value(biased(self, y, weights), levels=(level,))


def seq_reshape(
    input: Layer,
    reshape_size: int,
    act: str | None = None,
    name: str | None = None,
    *,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """Each sequence's values, cut into steps of `reshape_size`. It has a bias only if given one.

    A sequence whose values do not fill a whole number of steps gives NaN.
    """
    inputs = [one_layer(input)]
    conf = start("seqreshape", name, inputs, act, layer_attr)
    conf.size = whole_number("reshape_size", reshape_size, most=2**31 - 1)
    return finish(conf, inputs, "seqreshape", bias_attr=False if bias_attr is None else bias_attr)


@layer_kind("seqreshape")
class SequenceReshape(LayerKind):
    """The same values in the same order, in steps of another size."""

    rowwise = False

    def setup(self) -> Spec:
        self.expect_inputs(1)
        self.real_input(0)
        self.sequence_input(0, depth=1)
        if self.conf.size < 1:
            raise self.error("needs a size of at least 1.")
        return with_bias(self, Spec((self.conf.size,), steps=(Steps(),)))

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        (x,) = inputs
        (given,) = x.levels
        # Counted in pieces that never straddle a step, a step has `old` before and `new` after.
        piece = math.gcd(self.inputs[0].size, self.conf.size)
        old, new = self.inputs[0].size // piece, self.conf.size // piece
        # Rounding up leaves a sequence that does not fit a step in which to show its NaN.
        capacity = (given.capacity * old + len(given.lengths) * (new - 1)) // new
        level = Level(-(-given.lengths * old // new), capacity, -(-given.longest * old // new))
        first = level.spread(given.starts) * old + level.positions * new
        at = first[:, None] + jnp.arange(new)[None]
        y = jnp.take(x.rows.reshape(-1, piece), at, axis=0, mode="clip")
        y = poisoned(y, level.spread(given.lengths * old % new == 0))
        return Value(biased(self, y, weights), levels=(level,))
