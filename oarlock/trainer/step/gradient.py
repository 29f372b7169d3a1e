"""What one objective does with a batch: descend its gradient, or only measure its cost."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp

from oarlock.backend.patterns.sweep import as_sweep
from oarlock.topology.compiler.lookups import TableRows
from oarlock.trainer.rules.base import Arrays, Cost, Hyper, UpdateFn
from oarlock.trainer.rules.norms import norm
from oarlock.trainer.step.loss import Loss
from oarlock.trainer.step.sparse import Tables, gathered, with_unused_rows_restored
from oarlock.trainer.step.state import Batch, Proposal, RowPatch, Statistics, Table, TrainState


@dataclass(frozen=True)
class Stage(ABC):
    """One objective's part of a step, as a pure function.

    Attributes:
        update: Its rule's, if the weights are updated at this step.
        reports_norms: Whether an update reports the norm of each gradient.
    """

    loss: Loss
    tables: Tables = field(compare=False)
    update: UpdateFn | None
    reports_norms: bool

    @abstractmethod
    def __call__(self, state: TrainState, frozen: Arrays, batch: Batch, hyper: Hyper) -> Proposal:
        """The state after it. `frozen` has the weights that no objective changes."""

    def _with_norms(self, statistics: Statistics, gradients: Arrays) -> Statistics:
        norms = {name: norm(each) for name, each in gradients.items() if self.reports_norms}
        return statistics._replace(norms=norms)


@dataclass(frozen=True)
class GradientStep(Stage):
    """Forward, backward and update. With no update, it reports the cost and changes nothing."""

    def __call__(self, state: TrainState, frozen: Arrays, batch: Batch, hyper: Hyper) -> Proposal:
        loss, update, fields = self.loss, self.update, self.loss.fields(batch)
        if update is None:
            effects = loss.effects(loss.forward({}, state, frozen, fields), state)
            return Proposal(state, effects.statistics, {}, {})

        whole = {name: state.params[name] for name in loss.trained}
        whole_slots = state.opt_states[loss.index]
        rows = self.tables.rows_to_compute(update, whole, fields, sums_needed=self.reports_norms)
        params, slots = gathered(whole, rows), gathered(whole_slots, rows)

        def as_weights(params: Arrays) -> dict[str, jax.Array | TableRows]:
            tables = {name: TableRows(params[name], it, whole[name]) for name, it in rows.items()}
            return {**params, **tables}

        (value, effects), found = loss.differentiate(params, state, frozen, batch, as_weights)
        gradients = descent_directions(found)
        cost = Cost(value, loss.function(state, frozen, batch))
        params |= effects.written
        new = update(gradients, slots, params, hyper, cost)
        used = self.tables.used_rows(fields, rows)
        new_params, new_slots = with_unused_rows_restored(used, (params, slots), new)

        def rest(name: str, table: Table) -> Table:
            zeros = jax.tree.map(jnp.zeros_like, whole)
            given = whole_slots | {name: table[1]}, whole | {name: table[0]}
            moved = update.for_zero_gradients()(zeros, *given, hyper, Cost(value, None))
            return moved[0][name], moved[1][name]

        def rest_of(name: str) -> Callable[[Table], Table]:
            plain = partial(rest, name)
            return as_sweep(plain, (whole[name], whole_slots[name])) or plain

        patches = {
            name: RowPatch(
                picked,
                (params[name], slots[name]),
                (new_params[name], new_slots[name]),
                rest_of(name) if self.tables.moves_unused_rows(name, update) else None,
            )
            for name, picked in rows.items()
        }
        if rows:
            new_params = new_params | {name: whole[name] for name in rows}
            new_slots = new_slots | {name: whole_slots[name] for name in rows}
        state = state._replace(params=state.params | new_params, buffers=effects.buffers)
        statistics = self._with_norms(effects.statistics, gradients)
        return Proposal(state.with_opt_state(loss.index, new_slots), statistics, patches, gradients)


def descent_directions(gradients: Arrays) -> Arrays:
    """For a complex parameter, JAX gives the conjugate of the direction in which a cost rises."""
    return {name: jnp.conj(it) if jnp.iscomplexobj(it) else it for name, it in gradients.items()}
