"""A whole step: each objective's stage in turn, and then the moving averages."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oarlock.backend.finite import all_finite
from oarlock.trainer.metrics import Numbers, Reporter
from oarlock.trainer.rules.base import Arrays, Hyper
from oarlock.trainer.step.gradient import Stage
from oarlock.trainer.step.state import Batch, Proposal, Statistics, TrainState


@dataclass(frozen=True)
class Program:
    """It is pure and hashable. `guard` makes one step of it, and `repeat` several.

    Attributes:
        counts: How many of the step's numbers, and how many of its arrays, each stage takes.
        averages: Whether it moves the averages, by a share that is the last number.
        skipping: The objectives whose rules skip a bad update themselves, by position. Their costs
            and gradients need not be finite.
        checks_gradients: Whether the others' gradients must be finite, and not only the results.
    """

    stages: tuple[Stage, ...]
    counts: tuple[tuple[int, int], ...]
    averages: bool
    skipping: frozenset[int]
    checks_gradients: bool
    reporter: Reporter = field(compare=False)

    @property
    def is_shareable(self) -> bool:
        """Whether another trainer may reuse its compile."""
        parts = [part for each in self.stages for part in (each.loss, each.update) if part]
        return all(part.is_shareable for part in parts)

    @property
    def norms(self) -> tuple[str, ...]:
        """The parameters whose gradients' norms it reports, in order."""
        stages = [each for each in self.stages if each.update and each.reports_norms]
        return tuple(dict.fromkeys(name for each in stages for name in each.loss.trained))

    @property
    def checked_costs(self) -> tuple[str, ...]:
        """The costs that must be finite."""
        losses = [each.loss for each in self.stages if each.loss.index not in self.skipping]
        return tuple(name for each in losses for name in each.costs)

    def proposals(
        self, state: TrainState, frozen: Arrays, batch: Batch, hyper: Hyper
    ) -> Iterator[tuple[TrainState, Proposal]]:
        """For each stage, the state that it starts from and what it makes of that."""
        numbers, arrays = hyper
        for stage, (number_count, array_count) in zip(self.stages, self.counts, strict=True):
            own = Hyper(numbers[:number_count], arrays[:array_count])
            proposal = stage(state, frozen, batch, own)
            if stage.loss.index in self.skipping:
                proposal = _with_buffers_kept(state, proposal)
            elif self.checks_gradients:
                proposal = proposal._replace(failed=_has_bad_gradient(proposal))
            yield state, proposal
            state, numbers, arrays = proposal.state, numbers[number_count:], arrays[array_count:]

    def propose(self, state: TrainState, frozen: Arrays, batch: Batch, hyper: Hyper) -> Proposal:
        """The result of all stages. Of what several report, the first one's counts."""
        proposals = [each for _, each in self.proposals(state, frozen, batch, hyper)]
        reported = zip(*(each.statistics for each in reversed(proposals)), strict=True)
        merged = ({name: it for part in parts for name, it in part.items()} for parts in reported)
        return proposals[-1]._replace(
            statistics=Statistics(*merged),
            skipped=reduce(or_, (each.skipped for each in proposals)),
            failed=reduce(or_, (each.failed for each in proposals)),
        )

    def finish(self, state: TrainState, batch: Batch, hyper: Hyper) -> TrainState:
        """Count the batch, and unless training is halted take the weights into the averages."""
        averages, weights = dict(state.averages), state.params | state.buffers
        for name, old in state.averages.items() if self.averages else ():
            moved = old + hyper.numbers[-1] * (weights[name] - old)
            averages[name] = jnp.where(state.halted, old, moved.astype(old.dtype))
        return state._replace(averages=averages, step=state.step + jnp.uint32(bool(batch)))

    def pack(self, proposal: Proposal, halted: Any) -> Numbers:
        """The report as it is sent to the host: the reporter's vector, the norms, and two flags."""
        costs, metrics, norms = proposal.statistics
        more = *(norms[name] for name in self.norms), proposal.skipped, halted
        return self.reporter.pack(costs, metrics, *more)


def _has_bad_gradient(proposal: Proposal) -> Any:
    return ~all_finite(list(proposal.gradients.values()))


def _with_buffers_kept(old: TrainState, proposal: Proposal) -> Proposal:
    """The rule guards its weights against a bad batch, but knows nothing of batch statistics."""
    skipped, new = _has_bad_gradient(proposal), proposal.state
    buffers = jax.tree.map(partial(jnp.where, skipped), old.buffers, new.buffers)
    return proposal._replace(state=new._replace(buffers=buffers), skipped=skipped)


class Plan(NamedTuple):
    """A step to take: the program, with the numbers and arrays of its `Hyper`."""

    program: Program
    numbers: tuple[float, ...]
    arrays: tuple[Any, ...]


def rule_state_after(
    program: Program, state: TrainState, frozen: Arrays, batch: Batch, hyper: Hyper
) -> tuple[Any, Any]:
    """What the last stage's rule makes of its state, and whether the batch is one to skip."""
    proposal = program.propose(state, frozen, batch, hyper)
    costs = [proposal.statistics.costs[name][0] for name in program.checked_costs]
    is_bad = proposal.failed | ~all_finite(costs) if program.checks_gradients else False
    return proposal.state.opt_states[program.stages[-1].loss.index], is_bad


def halted_report(
    program: Program, state: TrainState, frozen: Arrays, batch: Batch, hyper: Hyper
) -> Numbers:
    """The report of a step that is known not to be finite."""
    return program.pack(program.propose(state, frozen, batch, hyper), True)
