"""Layers between a sequence and one row: pooling, first and last step, and expand."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from oarlock.backend.device import is_exporting
from oarlock.base.checks import one_of, whole_number
from oarlock.base.errors import choices
from oarlock.proto import LayerConfig
from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer, finish, one_layer, spec_of, start
from oarlock.topology.compiler.values import Spec, Steps, Value
from oarlock.topology.inputs.ragged import Level, Levels, along, poisoned, whole_samples
from oarlock.topology.kinds.base import BIAS, LayerKind, Run, Weight, layer_kind

__all__ = ["expand", "first_seq", "last_seq", "pooling"]

_STRATEGIES = {"avg": "average", "sum": "sum", "sqrt": "squarerootn"}
_LEVELS = ("non-seq", "seq")


def _reduction(
    type: str, input: Layer, name: str | None, agg_level: str, stride: int, layer_attr: Extra | None
) -> tuple[LayerConfig, list[Layer]]:
    inputs = [one_layer(input)]
    conf = start(type, name, inputs, layer_attr=layer_attr)
    conf.trans_type = one_of("agg_level", agg_level, _LEVELS)
    if stride != -1:
        conf.seq_pool_stride = whole_number("stride", stride, most=2**31 - 1)
    return conf, inputs


def pooling(
    input: Layer,
    pooling_type: str = "max",
    name: str | None = None,
    *,
    agg_level: str = "non-seq",
    stride: int = -1,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """One row for each sequence: the "max", "avg" or "sum" of its steps, or for "sqrt" their sum
    divided by the root of their number. An empty sequence gives zeros.

    With `agg_level="seq"`, each sub-sequence of a nested input gives one step of a sequence. With a
    `stride`, each window of that many steps does.
    """
    one_of("pooling_type", pooling_type, ("max", *_STRATEGIES))
    type = "max" if pooling_type == "max" else "average"
    conf, inputs = _reduction(type, input, name, agg_level, stride, layer_attr)
    if type == "average":
        conf.average_strategy = _STRATEGIES[pooling_type]
    return finish(conf, inputs, "seq_pooling", bias_attr=False if bias_attr is None else bias_attr)


def last_seq(
    input: Layer,
    name: str | None = None,
    *,
    agg_level: str = "non-seq",
    stride: int = -1,
    layer_attr: Extra | None = None,
) -> Layer:
    """Each sequence's last step. An empty sequence is refused. Options are as in `pooling`."""
    return finish(*_reduction("seqlastins", input, name, agg_level, stride, layer_attr), "last_seq")


def first_seq(
    input: Layer,
    name: str | None = None,
    *,
    agg_level: str = "non-seq",
    stride: int = -1,
    layer_attr: Extra | None = None,
) -> Layer:
    """Each sequence's first step. With a `stride`, the short window is the first."""
    conf, inputs = _reduction("seqlastins", input, name, agg_level, stride, layer_attr)
    conf.select_first = True
    return finish(conf, inputs, "first_seq")


class _Reduction(LayerKind):
    """Makes one row of each sample, each sub-sequence or each window of steps."""

    rowwise = False

    def setup(self) -> Spec:
        self.expect_inputs(1)
        conf, spec = self.conf, self.sequence_input(0)
        self.real_input(0)
        if conf.trans_type not in _LEVELS:
            raise self.error(
                f"has trans_type {conf.trans_type!r}. {choices(conf.trans_type, _LEVELS)}"
            )
        steps: tuple[Steps, ...] = ()
        if conf.trans_type == "seq":
            steps = self.sequence_input(0, depth=2).steps[:1]
        if conf.seq_pool_stride > 0:
            self.sequence_input(0, depth=1)
            steps = (Steps(),)
        if conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, spec.size))
        return Spec(spec.shape, steps=steps)

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        groups, levels = self._groups(inputs[0].levels)
        y = self.reduce(inputs[0], groups)
        if BIAS in weights:
            y += weights[BIAS]
        return Value(y.reshape(len(y), *self.output.shape), levels=levels)

    @abstractmethod
    def reduce(self, x: Value, groups: Level) -> jax.Array:
        """One row for each group."""

    def _groups(self, levels: Levels) -> tuple[Level, Levels]:
        """Which rows go together, and the levels of the result."""
        stride = self.conf.seq_pool_stride
        if self.conf.trans_type == "seq":
            return levels[1], levels[:1]
        if stride <= 0:
            return whole_samples(levels), ()
        (level,) = levels
        capacity = jax.core.min_dim(level.capacity, level.capacity // stride + len(level.lengths))
        windows = Level(-(-level.lengths // stride), capacity, -(-level.longest // stride))
        before = windows.positions
        if self.conf.select_first:
            before = windows.spread(windows.lengths) - 1 - before
        sizes = jnp.minimum(windows.spread(level.lengths) - before * stride, stride)
        return Level(jnp.where(windows.valid, sizes, 0), level.capacity, stride), (windows,)


@layer_kind("max")
class SequenceMax(_Reduction):
    """Each column's maximum, whose gradient goes to the first tie.

    With `output_max_index`, the number of the winning row, counted over the batch as in Paddle.
    """

    def setup(self) -> Spec:
        if self.conf.output_max_index and (self.conf.active_type or self.conf.bias_parameter_name):
            raise self.error("gives row numbers, so it can have no activation and no bias.")
        return super().setup()

    def reduce(self, x: Value, groups: Level) -> jax.Array:
        rows = x.rows
        if is_exporting() and not self.conf.output_max_index:
            return jnp.where(along(groups.lengths > 0, rows), groups.max(rows), 0)
        wins = (rows == groups.spread(groups.max(rows))) | jnp.isnan(rows)
        numbers = jnp.where(wins, -jnp.arange(len(rows))[:, None], -len(rows))
        filled = along(groups.lengths > 0, rows)
        winners = jnp.where(filled, -groups.max(numbers), 0)
        if self.conf.output_max_index:
            return jnp.where(filled, winners, -1).astype(jnp.float32)
        # A masked sum, since XLA is slow at the gradient of picking single elements.
        first = jnp.arange(len(rows))[:, None] == groups.spread(winners)
        return groups.sum(jnp.where(first | jnp.isnan(rows), rows, 0))


@layer_kind("average")
class SequenceAverage(_Reduction):
    """The sum of the steps, divided by their number, by 1, or by the root of their number."""

    def setup(self) -> Spec:
        self.strategy = self.conf.average_strategy or "average"
        if self.strategy not in (known := _STRATEGIES.values()):
            raise self.error(
                f"has average_strategy {self.strategy!r}. {choices(self.strategy, known)}"
            )
        return super().setup()

    def reduce(self, x: Value, groups: Level) -> jax.Array:
        total = groups.sum(x.rows) if x.sums is None else x.sums
        count = jnp.maximum(groups.lengths, 1).astype(total.dtype)[:, None]
        if self.strategy == "sum":
            return total
        return total / (count if self.strategy == "average" else jnp.sqrt(count))


@layer_kind("seqlastins")
class SequenceEnd(_Reduction):
    """The last step, or with `select_first` the first."""

    def setup(self) -> Spec:
        spec = super().setup()
        if self.conf.seq_pool_stride <= 0:
            self.refuse_empty(0, level=len(spec.steps))
        return spec

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        y = super().forward(weights, inputs, run)
        empty = self._groups(inputs[0].levels)[0].lengths == 0
        return replace(y, data=poisoned(y.data, ~(empty & y.valid)))

    def reduce(self, x: Value, groups: Level) -> jax.Array:
        offset = 0 if self.conf.select_first else groups.lengths - 1
        return jnp.take(x.rows, groups.starts + offset, axis=0, mode="clip")


def expand(
    input: Layer,
    expand_as: Layer,
    name: str | None = None,
    *,
    bias_attr: Param | bool | None = None,
) -> Layer:
    """Repeat each sample's row of `input` for every step of that sample in `expand_as`.

    If `input` is a sequence and `expand_as` nested, each step is repeated over one sub-sequence.
    """
    inputs = [one_layer(input), one_layer(expand_as, "expand_as")]
    conf = start("expand", name, inputs)
    conf.trans_type = "seq" if spec_of(input).steps else "non-seq"
    return finish(conf, inputs, "expand_layer", bias_attr=False if bias_attr is None else bias_attr)


@layer_kind("expand")
class Expand(LayerKind):
    """Inputs are the rows to repeat, and the pattern."""

    rowwise = False
    applies_activation = False

    def setup(self) -> Spec:
        self.expect_inputs(2)
        spec, pattern = self.real_input(0), self.sequence_input(1)
        if self.conf.trans_type == "seq":
            self.sequence_input(0, depth=1)
            self.sequence_input(1, depth=2)
            self.pair_steps(1, 0)
        else:
            self.sequence_input(0, depth=0)
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, spec.size))
        return Spec(spec.shape, steps=pattern.steps)

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        x, pattern = inputs
        groups = pattern.levels[1] if x.levels else whole_samples(pattern.levels)
        y = x.rows + weights[BIAS] if BIAS in weights else x.rows
        return Value(groups.spread(y).reshape(-1, *self.output.shape), levels=pattern.levels)
