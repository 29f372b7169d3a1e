"""A linear-chain conditional random field: its cost, and its best path."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.base.checks import number, whole_number
from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Layer, finish, one_layer, start
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.inputs.ragged import Level, poisoned, whole_samples
from oarlock.topology.kinds.base import CostKind, LayerKind, Run, Weight, layer_kind
from oarlock.topology.kinds.costs.labels import (
    label_complaint,
    nan_unless_in_range,
    pick,
    weight_complaint,
)
from oarlock.topology.kinds.sequence.recurrence import Mix, State, schedule, walk

__all__ = ["crf", "crf_decoding"]


def crf(
    input: Layer,
    label: Layer,
    size: int | None = None,
    weight: Layer | None = None,
    param_attr: Param | None = None,
    name: str | None = None,
    *,
    coeff: float = 1.0,
) -> Layer:
    """Minus the log-probability of each sequence of labels, given each step's raw scores.

    The parameter is [classes + 2, classes]: start scores, end scores, and `transitions[from, to]`.
    `weight` has one number a sample. An empty sequence costs 0.
    """
    inputs = [one_layer(input), one_layer(label, "label")]
    if weight is not None:
        inputs.append(one_layer(weight, "weight"))
    conf = start("crf", name, inputs)
    conf.size = input.size if size is None else whole_number("size", size, most=2**31 - 1)
    conf.coeff = number("coeff", coeff)
    if conf.coeff != 1:
        conf.coeff_scales_value = True
    cost = finish(conf, inputs, "crf_layer", {"w0": param_attr})
    before_dropout(input)._crf_costs.append(cost)
    return cost


def before_dropout(scores: Layer) -> Layer:
    """The layer whose values `scores` has in test mode."""
    while scores._prefix == "dropout":
        (scores,) = scores._inputs
    return scores


def crf_decoding(
    input: Layer,
    size: int | None = None,
    label: Layer | None = None,
    param_attr: Param | None = None,
    name: str | None = None,
) -> Layer:
    """The best sequence of labels, under the transitions that the `crf` of the same scores trains.

    To pair it with a `crf` of other scores, or in a program that builds no `crf`, give both the
    same `attr.Param(name=...)`. With `attr.Param(is_static=True)` it has transitions of its own.

    With a `label`, it gives 1 for each wrong step and 0 for each other, and evaluators that need
    ids still get the path.

    Example:
        model = parse_network(layer.crf(scores, tags), layer.crf_decoding(scores, name="path"))
    """
    inputs = [one_layer(input), *([] if label is None else [one_layer(label, "label")])]
    conf = start("crf_decoding", name, inputs)
    conf.size = input.size if size is None else whole_number("size", size, most=2**31 - 1)
    return finish(conf, inputs, "crf_decoding_layer", {"w0": param_attr})


def _declare_chain(kind: LayerKind) -> int:
    """Check the scores and any labels, declare the parameter, and return the number of classes."""
    scores = kind.sequence_input(0)
    if len(kind.inputs) > 1:
        if complaint := label_complaint(scores, kind.inputs[1], dense=False):
            raise kind.error(complaint)
        kind.id_input(1)
        kind.sequence_input(1, depth=len(scores.steps))
        kind.pair_steps(0, 1)
    classes = kind.real_input(0).size
    if kind.conf.size not in (0, classes):
        raise kind.error(
            f"has size {kind.conf.size}, but its {kind.input_name(0)} has {classes} scores a step. "
            "Both must be the number of classes."
        )
    kind.weights["w0"] = Weight((classes + 2, classes), std=0.01)
    return classes


def _with_ends(scores: jax.Array, table: jax.Array, level: Level) -> jax.Array:
    """`scores`, plus the start scores at each first step and the end scores at each last."""
    first = (level.positions == 0)[:, None]
    last = (level.positions == level.spread(level.lengths) - 1)[:, None]
    return scores + jnp.where(first, table[:1], 0) + jnp.where(last, table[1:2], 0)


def _sum_step(x: jax.Array, state: State, mix: Mix, transitions: Any) -> State:
    """The log-shares of the paths that end in each class, and the growth of their log-sum.

    Shares stay small, so a long sequence loses no precision.
    """
    shares, _, begun = state
    arriving = jax.nn.logsumexp(shares[:, :, None] + transitions[None], axis=1)
    totals = x + jnp.where(begun > 0, arriving, 0)
    growth = jax.nn.logsumexp(totals, axis=1, keepdims=True)
    return totals - growth, growth, jnp.ones_like(begun)


@layer_kind("crf")
class Crf(CostKind):
    """The log-sum of all paths' scores, less the label's. A nested sample is one chain."""

    rowwise = False

    def setup(self) -> Spec:
        self.expect_inputs(2, 3)
        self.classes = _declare_chain(self)
        if len(self.inputs) == 3:
            if complaint := weight_complaint(self.inputs[2:]):
                raise self.error(complaint)
            self.sequence_input(2, depth=0)
        return Spec((1,))

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        level, labels = whole_samples(inputs[0].levels), inputs[1].data.reshape(-1)
        scores, transitions = _with_ends(inputs[0].rows, weights["w0"], level), weights["w0"][2:]
        _, growth, _ = walk(
            _sum_step, (self.classes, 1, 1), schedule(level), scores, (), transitions
        )
        # `pick` makes the cost NaN for a label out of range.
        moves = jnp.take(transitions, jnp.roll(labels, 1), axis=0, mode="clip")
        own = pick(scores + jnp.where((level.positions > 0)[:, None], moves, 0), labels)
        costs = level.sum(growth - own)
        return costs * inputs[2].rows if len(inputs) == 3 else costs


def _best_step(x: jax.Array, state: State, mix: Mix, transitions: Any) -> State:
    """How far the best path to each class lags the best of all, and the class that it came from."""
    lags, _, begun = state
    moves = lags[:, :, None] + transitions[None]
    totals = x + jnp.where(begun > 0, moves.max(axis=1), 0)
    sources = moves.argmax(axis=1).astype(x.dtype)
    return totals - totals.max(axis=1, keepdims=True), sources, jnp.ones_like(begun)


def _back_step(x: jax.Array, state: State, mix: Mix, small: Any) -> State:
    """This step's class and the one before. `x` has the sources, and then the leading class."""
    _, before, begun = state
    chosen = jnp.where(begun > 0, before, x[:, -1:])
    return chosen, jnp.take_along_axis(x, chosen, axis=1), jnp.ones_like(begun)


@layer_kind("crf_decoding")
class CrfDecoding(LayerKind):
    """The Viterbi path, which is also the extra output "ids". The lowest class wins a tie."""

    rowwise = False
    applies_activation = False

    def setup(self) -> Spec:
        self.expect_inputs(1, 2)
        self.classes = _declare_chain(self)
        self.extras["ids"] = ids = Spec((), classes=self.classes, steps=self.inputs[0].steps)
        return ids if len(self.inputs) == 1 else Spec((1,), steps=ids.steps)

    def accepts_size(self, size: int) -> bool:
        """Paddle records the number of classes even where the output is one mark a step."""
        return size in (0, self.classes)

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        levels, level = inputs[0].levels, whole_samples(inputs[0].levels)
        rows, table = jax.lax.stop_gradient((inputs[0].rows, weights["w0"]))
        scores = _with_ends(rows, table, level).astype(jnp.float32)
        widths = (self.classes, self.classes, 1)
        lags, sources, _ = walk(_best_step, widths, schedule(level), scores, (), table[2:])
        choices = jnp.column_stack([sources, lags.argmax(axis=1)]).astype(jnp.int32)
        path, _, _ = walk(_back_step, (1, 1, 1), schedule(level, reverse=True), choices)
        faults = level.sum(jnp.isnan(lags).any(axis=1).astype(jnp.int32))
        fine = (level.spread(faults) == 0) & ~jnp.isnan(table).any()
        ids = level.repadded(poisoned(path[:, 0], fine))
        if len(inputs) == 1:
            return Value(ids, extras={"ids": ids}, levels=levels)
        labels = inputs[1].data.reshape(-1)
        wrong = (ids != labels)[:, None] * nan_unless_in_range(labels, self.classes)
        return Value(poisoned(wrong, fine), extras={"ids": ids}, levels=levels)
