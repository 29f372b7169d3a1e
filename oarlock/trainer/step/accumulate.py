"""Summing the gradients of several batches for one update."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.topology.compiler.compiled import mean_of
from oarlock.trainer.rules.base import Arrays, Cost, Hyper
from oarlock.trainer.step.gradient import Stage, descent_directions
from oarlock.trainer.step.loss import Effects, Loss
from oarlock.trainer.step.own_gradient import OwnGradientLoss
from oarlock.trainer.step.sparse import Tables, with_unused_rows_restored
from oarlock.trainer.step.state import Batch, Proposal, Statistics, TrainState, Window


def cost_groups(loss: Loss) -> list[tuple[str, ...]]:
    """The costs that share a normaliser. Each group takes a backward pass of its own."""
    if not loss.mean:
        return [loss.costs]
    kinds = loss.graph.costs
    by_sample = tuple(name for name in loss.costs if not kinds[name].has_own_normaliser)
    own: list[tuple[str, ...]] = [(name,) for name in loss.costs if name not in by_sample]
    return [by_sample, *own] if by_sample else own


def empty_window(loss: Loss, tables: Tables, params: Arrays) -> Window:
    """The sums of no batch."""
    gradients = [jax.tree.map(jnp.zeros_like, params) for _ in cost_groups(loss)]
    count = len(gradients)
    return Window(gradients, jnp.zeros(count), jnp.zeros(count), tables.no_rows_used())


@dataclass(frozen=True)
class AccumulatingStep(Stage):
    """Adds the batch to the window, unless it is empty. With an update, it then uses the window up.

    These are three programs and not the branches of one, since a branch copies on the CPU.
    """

    def __call__(self, state: TrainState, frozen: Arrays, batch: Batch, hyper: Hyper) -> Proposal:
        statistics = Statistics(dict.fromkeys(self.loss.costs, (0.0, 0.0)), {}, {})
        window = state.window
        assert window is not None
        if batch:
            added, effects = self._sums(state, frozen, batch)
            window = jax.tree.map(lambda old, new: (old + new).astype(old.dtype), window, added)
            params, statistics = state.params | effects.written, effects.statistics
            state = state._replace(params=params, buffers=effects.buffers, window=window)
        divisors = window.normalisers if self.loss.mean else jnp.ones(1)
        gradients = {
            name: jnp.asarray(
                sum(mean_of(it[name], divisors[at]) for at, it in enumerate(window.gradients)),
                value.dtype,
            )
            for name, value in state.params.items()
        }
        if self.update is None:
            return Proposal(state, statistics, {}, gradients)

        old, cost = (state.params, state.opt_states[0]), mean_of(window.totals, divisors).sum()
        new = self.update(gradients, old[1], old[0], hyper, Cost(cost, None))
        params, slots = with_unused_rows_restored(window.used, old, new)
        window = jax.tree.map(jnp.zeros_like, window)
        state = state._replace(params=params, opt_states=(slots,), window=window)
        return Proposal(state, self._with_norms(statistics, gradients), {}, gradients)

    def _sums(self, state: TrainState, frozen: Arrays, batch: Batch) -> tuple[Window, Effects]:
        loss, groups, fields = self.loss, cost_groups(self.loss), self.loss.fields(batch)

        def totals(params: Arrays) -> tuple[jax.Array, Effects]:
            outcome = loss.forward(params, state, frozen, fields)
            found = [loss.total(outcome, group, mean=False) for group in groups]
            return jnp.stack(found), loss.effects(outcome, state)

        gradients: list[Any]
        if isinstance(loss, OwnGradientLoss):
            (cost, effects), means = loss.differentiate(state.params, state, frozen, batch)
            weight = effects.statistics.costs[groups[0][0]][1]
            found, gradients = weight * cost[None], [jax.tree.map(lambda it: weight * it, means)]
        else:
            function = loss.rewritten(totals, state, frozen)
            found, backward, effects = jax.vjp(function, state.params, has_aux=True)
            gradients = [backward(seed)[0] for seed in jnp.eye(len(groups), dtype=found.dtype)]
        normalisers = jnp.array([effects.statistics.costs[group[0]][1] for group in groups], float)
        used = self.tables.used_rows(fields, {})
        return Window(list(map(descent_directions, gradients)), found, normalisers, used), effects
