"""Keeping a step's results only if all of them are finite."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oarlock.backend.finite import all_finite, row_sums, tables_finite
from oarlock.backend.patterns import with_updates_in_place
from oarlock.backend.patterns.sweep import Sweep
from oarlock.trainer.metrics import Numbers
from oarlock.trainer.rules.base import Arrays, Hyper
from oarlock.trainer.step.program import Program
from oarlock.trainer.step.sparse import deferred_unless, patched_unless
from oarlock.trainer.step.state import Batch, Proposal, TrainState

# A change that stays finite times this is under half a unit in the last place of float32's largest
# number, so adding any number of them to a finite row leaves it finite.
_HEADROOM = 2.0**26


class Shards(NamedTuple):
    """What a step must know of weights that are sharded.

    Attributes:
        undonated: To update a few rows of such a table would copy it, so the result has `NewRows`.
        are_finite: For a pytree of arrays under the names of their parameters.
    """

    undonated: Container[str]
    are_finite: Callable[[Any], jax.Array]


class Checked(NamedTuple):
    """The arrays that must be finite. A zero stands for one that need not be looked at.

    Attributes:
        rests: For a table whose unused rows move too: zero, or NaN if they would not be finite.
    """

    costs: dict[str, Any]
    gradients: Any
    weights: Arrays
    rests: Arrays
    opt_states: tuple[Any, ...]


def guard(
    program: Program,
    state: TrainState,
    frozen: Arrays,
    batch: Batch,
    hyper: Hyper,
    shards: Shards | None = None,
) -> tuple[TrainState, Numbers]:
    """One step. If it is halted, or its results are not finite, which halts it, nothing changes.

    So its state can be donated, and the host may check the report's flag some steps later.
    """
    step = partial(_guarded, program, state, frozen, batch, hyper, shards)
    return with_updates_in_place(step, state.params)


def _guarded(
    program: Program,
    state: TrainState,
    frozen: Arrays,
    batch: Batch,
    hyper: Hyper,
    shards: Shards | None,
) -> tuple[TrainState, Numbers]:
    proposal = program.propose(state, frozen, batch, hyper)
    found = checked(state, proposal)
    found = found._replace(costs={name: found.costs[name] for name in program.checked_costs})
    if program.skipping:
        found = found._replace(gradients={})
    is_finite = shards.are_finite(found) if shards else jax.jit(all_finite)(jax.tree.leaves(found))
    halted = state.halted | proposal.failed | ~is_finite

    def kept(old: Any, new: Any) -> Any:
        return _merged(old, new, lambda a, b: a if a is b else jnp.where(halted, a, b))

    new = proposal.state.with_ranges_unknown()
    new = new._replace(
        params=kept(state.params, new.params),
        buffers=kept(state.buffers, new.buffers),
        opt_states=tuple(map(kept, state.opt_states, new.opt_states)),
        window=kept(state.window, new.window),
        halted=halted,
    )
    patches = dict(proposal.patches)
    # An average, like momentum, goes over the whole table anyway.
    if shards and not program.averages:
        late = [name for name, it in patches.items() if name in shards.undonated and not it.rest]
        new = deferred_unless(halted, new, {name: patches.pop(name) for name in late})
    new = patched_unless(halted, new, patches)
    return program.finish(new, batch, hyper), program.pack(proposal, halted)


def checked(old: TrainState | None, proposal: Proposal) -> Checked:
    """What has changed since `old`, or with None all. Of a patched table, only its rows count."""
    new = proposal.state
    weights, states = new.params | new.buffers, list(new.opt_states)
    if old is not None:
        weights = _changed(old.params | old.buffers, weights)
        states = list(map(_changed, old.opt_states, states))
    rests = {}
    for name, patch in proposal.patches.items():
        rows, slots = _changed(patch.old, patch.new)
        factor = _HEADROOM if patch.rows.by_use else None
        weights[name] = row_sums(rows, factor) if rows.ndim else rows
        states[0] = states[0] | {name: slots}
        if patch.rest:
            # A dry run keeps no array, so that the real one can work in place.
            rest, table = patch.rest, (new.params[name], new.opt_states[0][name])
            if isinstance(rest, Sweep):
                fine = rest.is_finite(table, new.ranges.get(name))
            else:
                fine = tables_finite(rest(table))
            rests[name] = jnp.where(fine, 0, jnp.nan)
    # Optax starts some single numbers, such as a best value so far, at infinity.
    states = jax.tree.map(lambda leaf: leaf if leaf.ndim else jnp.zeros(()), states)
    gradients = proposal.gradients if new.window else {}
    return Checked(proposal.statistics.costs, gradients, weights, rests, tuple(states))


def _changed(old: Any, new: Any) -> Any:
    return _merged(old, new, lambda before, after: jnp.zeros(()) if after is before else after)


def _merged(old: Any, new: Any, merge: Any) -> Any:
    """An Optax state that has changed its structure has no old values to compare with."""
    structures: list[Any] = [jax.tree.structure(each) for each in (old, new)]
    return jax.tree.map(merge, old, new) if structures[0] == structures[1] else new
