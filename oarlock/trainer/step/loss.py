"""One objective's forward and backward pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from oarlock.backend.patterns import with_kernels
from oarlock.topology.compiler.compiled import Outcome, mean_of, run_layers
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer.metrics import metric_statistics
from oarlock.trainer.rules.base import Arrays
from oarlock.trainer.step.remat import Blocks, rematerialised
from oarlock.trainer.step.state import Batch, Statistics, TrainState

T = TypeVar("T")


class Effects(NamedTuple):
    """What a forward pass gives besides the cost.

    Attributes:
        written: What the model itself assigned to trained parameters, as `nnx.WeightNorm` does.
    """

    buffers: Arrays
    written: Arrays
    statistics: Statistics


Differentiated = tuple[tuple[jax.Array, Effects], Arrays]
"""As `jax.value_and_grad` gives it with `has_aux`."""


@dataclass(frozen=True)
class Loss:
    """The part of a model that one objective minimises. Equal ones, of one model, trace alike.

    Attributes:
        index: The objective's position.
        costs, metrics: The names of the cost layers that it sums, and of the evaluators it reports.
        others: Layers that no cost needs, which it runs for their statistics.
        trained: The parameters that it has gradients for.
        frozen: The parameters that the trainer has frozen.
        mean: Whether each cost is divided by its normaliser.
        blocks: Those whose activations are computed again in the backward pass.
    """

    graph: Graph = field(compare=False)
    index: int
    costs: tuple[str, ...]
    metrics: tuple[str, ...]
    others: tuple[str, ...]
    trained: tuple[str, ...]
    frozen: frozenset[str]
    mean: bool
    precision: str
    blocks: Blocks

    @property
    def is_shareable(self) -> bool:
        """Whether another trainer may reuse its compile."""
        return True

    def key(self, state: TrainState) -> jax.Array:
        """The random key of this objective, for the next step."""
        key = jax.random.fold_in(jax.random.key(state.seed), state.step + 1)
        return jax.random.fold_in(key, self.index) if self.index else key

    def fields(self, batch: Batch) -> dict[str, Any]:
        """The batch by data layer."""
        return dict(zip(self.graph.inputs, batch, strict=True))

    def forward(
        self,
        params: Mapping[str, Any],
        state: TrainState,
        frozen: Arrays,
        fields: Mapping[str, Any],
        key: jax.Array | None = None,
    ) -> Outcome:
        """Its layers in training mode. `params` stand in for those of `state`."""
        graph = self.graph
        read = [name for each in self.metrics for name in graph.metrics[each].conf.input_layers]
        return run_layers(
            graph,
            graph.needed_for([*graph.inputs, *self.costs, *read, *self.others]),
            {**frozen, **state.buffers, **state.params, **params},
            fields,
            training=True,
            key=self.key(state) if key is None else key,
            dtype=jnp.dtype(self.precision),
            step=jnp.int32(state.step + 1),
        )

    def total(self, outcome: Outcome, costs: tuple[str, ...], *, mean: bool) -> jax.Array:
        """The sum of some costs, each times its `coeff`."""
        first, *rest = (
            self.graph.costs[name].conf.coeff * (mean_of(total, normaliser) if mean else total)
            for name, (total, normaliser) in outcome.costs.items()
            if name in costs
        )
        return sum(rest, first)

    def effects(self, outcome: Outcome, state: TrainState) -> Effects:
        """What is kept of a forward pass."""
        buffers = {name: outcome.state.get(name, old) for name, old in state.buffers.items()}
        written = {
            name: each.astype(state.params[name].dtype)
            for name, each in outcome.written.items()
            if name in self.trained
        }
        costs = {name: outcome.costs[name] for name in self.costs}
        metrics = metric_statistics(self.graph, self.metrics, outcome)
        return Effects(buffers, written, Statistics(costs, metrics, {}))

    def differentiate(
        self,
        params: Arrays,
        state: TrainState,
        frozen: Arrays,
        batch: Batch,
        as_weights: Callable[[Arrays], Mapping[str, Any]] = dict,
    ) -> Differentiated:
        """The cost and its gradients at `params`, which the layers read through `as_weights`."""

        def cost(params: Arrays) -> tuple[jax.Array, Effects]:
            outcome = self.forward(as_weights(params), state, frozen, self.fields(batch))
            return self.total(outcome, self.costs, mean=self.mean), self.effects(outcome, state)

        return jax.value_and_grad(self.rewritten(cost, state, frozen), has_aux=True)(params)

    def rewritten(
        self, function: Callable[[Arrays], T], state: TrainState, frozen: Arrays
    ) -> Callable[[Arrays], T]:
        """A `function` of the trained parameters that runs layers, with kernels and `blocks`."""
        others = {**frozen, **state.buffers, **state.params}

        def by_kernels(params: Arrays) -> T:
            return with_kernels(lambda: function(params), (params, others))

        return partial(rematerialised, self.blocks, by_kernels, others=others)

    def function(
        self, state: TrainState, frozen: Arrays, batch: Batch
    ) -> Callable[[Arrays], jax.Array]:
        """The batch's cost as a function of the trained parameters."""

        def cost(params: Arrays) -> jax.Array:
            outcome = self.forward(params, state, frozen, self.fields(batch))
            return self.total(outcome, self.costs, mean=self.mean)

        return self.rewritten(cost, state, frozen)
