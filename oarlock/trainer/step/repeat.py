"""Several steps of one program in one compiled loop."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.backend.cpu.loops import small_steps
from oarlock.backend.finite import all_finite
from oarlock.backend.patterns import with_state_in_place
from oarlock.trainer.metrics import HALTED
from oarlock.trainer.rules.base import Arrays, Hyper
from oarlock.trainer.step.guard import checked
from oarlock.trainer.step.program import Program
from oarlock.trainer.step.sparse import patched
from oarlock.trainer.step.state import Batch, Proposal, Statistics, TrainState


def repeat(
    program: Program,
    count: jax.Array,
    state: TrainState,
    frozen: Arrays,
    batches: Batch,
    hypers: Hyper,
) -> tuple[TrainState, jax.Array]:
    """`count` steps. The batches, the numbers and the reports have a row for each.

    The state is copied once, updated in place, and checked only at the end, with one flag for all
    rows. So the caller keeps the state that it gave, to go back to.
    """

    def step(at: jax.Array, state: TrainState) -> tuple[TrainState, jax.Array]:
        batch, hyper = [each[at] for each in batches], Hyper(hypers.numbers[at], hypers.arrays)
        proposal = program.propose(state, frozen, batch, hyper)
        state = program.finish(patched(proposal.state, proposal.patches), batch, hyper)
        # Unlike a weight, a buffer may be overwritten with finite values by the next step.
        bad = ~all_finite(list(state.buffers.values())) if state.buffers else False
        return state, program.pack(proposal, bad | proposal.failed)[0]

    def body(at: jax.Array, carried: Any) -> tuple[TrainState, jax.Array]:
        state, report = with_state_in_place(partial(step, at), carried[0])
        return state, carried[1].at[at].set(report)

    reporter = program.reporter
    reports = jnp.zeros((len(hypers.numbers), reporter.width + len(program.norms) + 2))
    with small_steps():
        state, reports = jax.lax.fori_loop(0, count, body, (state.with_ranges_unknown(), reports))
    arrays = jax.tree.leaves(checked(None, Proposal(state, Statistics({}, {}, {}), {}, {})))
    costs = [reports[:, reporter.columns(name)] for name in program.checked_costs]
    halted = state.halted | ~all_finite([*costs, *arrays]) | reports[:, HALTED].any()
    return state._replace(halted=halted), reports.at[:, HALTED].set(halted)
