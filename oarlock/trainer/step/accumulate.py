"""Gathering the gradients of several batches for one update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oarlock.topology.compiler.compiled import Outcome
from oarlock.topology.kinds.base import CostKind
from oarlock.trainer.metrics import Numbers
from oarlock.trainer.rules.base import Arrays, Program, reads_objective
from oarlock.trainer.step.gradient import Proposal, Results, Step
from oarlock.trainer.step.guard import flagged


class Sums(NamedTuple):
    """What a window's batches add up to.

    Attributes:
        gradients, totals, normalisers: Those of each group of costs that share a normaliser.
        used: For each table with `sparse_update`, by position, which rows were read.
    """

    gradients: list[Arrays]
    totals: jax.Array
    normalisers: jax.Array
    used: dict[int, jax.Array]


class Gathered(NamedTuple):
    """A window with one more batch in it. The other fields are as in a step's Results."""

    sums: Sums
    layer_state: Arrays
    halted: jax.Array
    report: Numbers
    finite: jax.Array


@dataclass
class Window:
    """The batches since the last update.

    Attributes:
        size: How many make an update.
        sums: They mean nothing while `batches` is 0.
        updates: How many updates have been made.
    """

    size: int
    sums: Sums
    batches: int = 0
    updates: int = 0


class Accumulator:
    """The training step in two halves: `gather` for each batch, and `apply` for each window.

    Attributes:
        gather: `f(changed, frozen, batch, step, sums, is_first, halted)`. It changes nothing.
        gradients, commit: `apply` before and after an update that runs on the host.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        costs = step.graph.costs
        by_sample = [name for name, kind in costs.items() if type(kind).total is CostKind.total]
        groups = [by_sample, *([name] for name in costs if name not in by_sample)]
        self._groups = list(filter(None, groups)) if step.settings.mean else [list(costs)]
        self._apply: dict[Program, Callable[..., Results]] = {}
        self.gather = step.placement.jit(self._gather, batch=2)
        self.gradients = step.placement.jit(self._gradients)
        self.commit = step.placement.jit(self._commit)

    def empty(self, values: Arrays) -> Sums:
        """Sums of the right shapes, for these trainable parameters."""
        gradients = [[jnp.zeros_like(each) for each in values] for _ in self._groups]
        zeros = jnp.zeros(len(gradients))
        return Sums(gradients, zeros, zeros, self._step.tables.no_rows_used())

    def nothing_more(self, sums: Sums, layer_state: Arrays, halted: Any) -> Gathered:
        """The window as it is, to end it with no batch."""
        step = self._step
        report: Numbers = jnp.zeros(step.reporter.width + 1), []
        copies = [jnp.copy(each) for each in layer_state]
        return Gathered(sums, copies, halted, report, jnp.ones(1 + len(step.changed), bool))

    def apply(self, program: Program) -> Callable[..., Results]:
        """`f(changed, state, gathered, numbers, arrays)`, guarded like `Step.single`."""
        if program not in self._apply:
            update = partial(self._update, program)
            self._apply[program] = self._step.placement.jit(update, updates=True)
        return self._apply[program]

    def _gather(
        self,
        changed: Arrays,
        frozen: Arrays,
        batch: Sequence[Any],
        number: jax.Array,
        sums: Sums,
        is_first: jax.Array,
        halted: jax.Array,
    ) -> Gathered:
        step, old_state = self._step, changed[len(self._step.trained) :]

        def totals(values: Arrays) -> tuple[Arrays, tuple[Any, ...]]:
            outcome = step.forward([*values, *old_state], frozen, batch, number)
            normalisers = [outcome.costs[group[0]][1] for group in self._groups]
            others = step.layer_state(outcome, changed), step.reporter.pack(outcome)
            found = [self._total(outcome, group) for group in self._groups]
            return found, (jnp.array(normalisers, jnp.float32), *others)

        found, backward, (normalisers, layer_state, report) = jax.vjp(
            totals, changed[: len(step.trained)], has_aux=True
        )
        seeds = jnp.eye(len(found), dtype=jnp.float32)
        added = Sums(
            [backward(list(seed))[0] for seed in seeds],
            jnp.stack(found),
            normalisers,
            step.tables.used_rows(batch, {}),
        )
        sums = jax.tree.map(lambda old, new: jnp.where(is_first, new, old + new), sums, added)
        by_parameter: list[Any] = [sum(each) for each in zip(*sums.gradients, strict=True)]
        finite = step.finite(report[0], [*by_parameter, *layer_state], [])
        halted |= ~finite.all()
        kept = [jnp.where(halted, *pair) for pair in zip(old_state, layer_state, strict=True)]
        return Gathered(sums, kept, halted, (flagged(report[0], halted), report[1]), finite)

    def _total(self, outcome: Outcome, group: Sequence[str]) -> Any:
        costs = self._step.graph.costs
        return sum(costs[name].conf.coeff * outcome.costs[name][0] for name in group)

    def _gradients(self, changed: Arrays, gathered: Gathered) -> tuple[Arrays, Numbers]:
        step, sums = self._step, gathered.sums
        divisors = self._divisors(sums)
        gradients: list[Any] = [
            sum(part / divisors[at] for at, part in enumerate(parts))
            for parts in zip(*sums.gradients, strict=True)
        ]
        report = gathered.report[0][:-1], gathered.report[1]
        return step.prepared(changed[: len(step.trained)], gradients, report)

    def _divisors(self, sums: Sums) -> jax.Array:
        return sums.normalisers if self._step.settings.mean else jnp.ones(1)

    def _update(
        self,
        program: Program,
        changed: Arrays,
        state: Any,
        gathered: Gathered,
        numbers: jax.Array,
        arrays: Any,
    ) -> Results:
        gradients, report = self._gradients(changed, gathered)
        if reads_objective(program):
            arrays = (gathered.sums.totals / self._divisors(gathered.sums)).sum(), None
        new = program(changed[: len(gradients)], gradients, state, numbers, arrays)
        return self._commit((changed, state), new, report, gathered)

    def _commit(
        self, old: tuple[Arrays, Any], new: tuple[Arrays, Any], report: Numbers, gathered: Gathered
    ) -> Results:
        proposed = [*new[0], *gathered.layer_state], new[1]
        changed, state, halted, report, finite = self._step.guarded(
            gathered.sums.used, old, Proposal(old, proposed, report, {}), gathered.halted
        )
        earlier = jnp.pad(
            gathered.finite, (0, len(finite) - len(gathered.finite)), constant_values=True
        )
        return changed, state, halted, report, finite & earlier
