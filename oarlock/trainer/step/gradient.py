"""The one training step: forward, backward and update, jitted together with donated buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.base.errors import ConfigError
from oarlock.proto import ParameterConfig
from oarlock.topology.compiler.compiled import Outcome, objective, run_layers
from oarlock.topology.compiler.freezing import with_frozen
from oarlock.topology.compiler.lookups import TableRows
from oarlock.trainer.devices.one import Placement
from oarlock.trainer.metrics import Numbers
from oarlock.trainer.rules.base import Arrays, Program, ignores_state, reads_objective
from oarlock.trainer.runtime.model import Model
from oarlock.trainer.step.guard import (
    all_finite,
    finite_flags,
    flagged,
    in_turn_unless_halted,
    kept,
    nowhere_if_halted,
    without_untouched,
)
from oarlock.trainer.step.sparse import Rows, Tables, Used, gathered, scattered

Results = tuple[Arrays, Any, jax.Array, Numbers, jax.Array]
"""The changed parameters, the update's state, whether training is halted, the report, and flags:
whether the cost, each changed parameter and each array of the state came out finite."""

Minimised = Callable[[Arrays], tuple[jax.Array, tuple[Arrays, Numbers]]]
"""From the trainable parameters to what training minimises, the layers' state and the report."""

Whole = dict[int, tuple[jax.Array, Arrays]]
"""Some tables, by position, each with its update's state."""

T = TypeVar("T")

# This pass gives products to a library that shares out even tiny ones among threads. XLA ignores
# the name of a pass that it does not have.
_FOR_SMALL_STEPS = {"xla_disable_hlo_passes": "dot-library-rewriter"}


class Proposal(NamedTuple):
    """An update that is not yet known to be finite.

    Attributes:
        old, new: The changed parameters and the state. Of a table with `rows`, those rows alone.
        move_rest: The update with no gradient, of those tables whose other rows need it.
    """

    old: tuple[Arrays, Any]
    new: tuple[Arrays, Any]
    report: Numbers
    rows: Rows
    move_rest: Callable[[Whole], Whole] = lambda tables: {}


@dataclass(frozen=True)
class Settings:
    """The trainer's arguments that the compiled step depends on."""

    mean: bool
    clip_norm: float | None
    seed: int
    precision: str = "float32"
    freeze: tuple[str, ...] = ()
    gradient_norms: bool = False


class Step:
    """The compiled functions for one model, shared by all the pools that it is trained with.

    Attributes:
        trained, changed, frozen: The names of the trainable parameters; of those and then the
            layers' state; and of all others. Arrays are passed in these orders.
        placement: The devices. Whatever it may run on them is compiled by its `jit`.
        gradients, commit: The step before and after an update that runs on the host.
    """

    def __init__(
        self, model: Model, settings: Settings, update_reads_config: bool, placement: Placement
    ) -> None:
        self.placement = placement
        self.graph = graph = with_frozen(model.graph, settings.freeze)
        self.trained = graph.trainable
        self.changed = (*graph.trainable, *graph.state)
        changed = set(self.changed)
        self.frozen = tuple(name for name in graph.parameters if name not in changed)
        self.reporter = model.reporter
        self.settings = settings
        self._configs = [graph.parameters[name] for name in self.trained]
        self._update_reads_config = update_reads_config
        self.tables = Tables(graph, update_reads_config, on_one_device=placement.is_one_device)
        self._single: dict[Program, Callable[..., Any]] = {}
        self._looped: dict[Program, Callable[..., Any]] = {}
        self.gradients = placement.jit(self._gradients, batch=2)
        self.commit = placement.jit(self._commit, batch=0)
        self._model = model
        self._parts: dict[object, Any] = {}
        self._variants = {settings.gradient_norms: self}
        for config in self._configs:
            if config.update_hooks:
                raise ConfigError(
                    f"Parameter {config.name!r} has update_hooks, which oarlock does not run. "
                    "Remove them to train it."
                )

    def with_norms(self, wanted: bool) -> "Step":
        """The same step, with or without each gradient's norm in its report."""
        if wanted not in self._variants:
            settings = replace(self.settings, gradient_norms=wanted)
            other = Step(self._model, settings, self._update_reads_config, self.placement)
            self._variants[wanted], other._variants = other, self._variants
        return self._variants[wanted]

    def part(self, make: Callable[["Step"], T]) -> T:
        """`make(self)`, kept so that its functions are compiled once."""
        if make not in self._parts:
            self._parts[make] = make(self)
        made: T = self._parts[make]
        return made

    def single(self, program: Program) -> Callable[..., Results]:
        """`f(changed, state, halted, frozen, batch, step, numbers, arrays)`.

        It changes nothing if it is halted, or if its results are not finite, which halts it.
        """
        if (jitted := self._single.get(program)) is None:
            jitted = self.placement.jit(partial(self._single_step, program), batch=4, updates=True)
            if ignores_state(program) and self.placement.is_one_device:
                jitted = partial(_around_state, jitted)
            self._single[program] = jitted
        return jitted

    def looped(self, program: Program) -> Callable[..., Results]:
        """The same step `count` times, which comes first among the arguments.

        Batch, numbers and report have a row for each step. The weights and the state are copied
        once, then updated in place, and checked only at the end, with one flag for all.
        """
        if (jitted := self._looped.get(program)) is None:
            jitted = jax.jit(partial(self._train_steps, program), compiler_options=_FOR_SMALL_STEPS)
            self._looped[program] = jitted
        return jitted

    def forward(
        self, changed: Sequence[Any], frozen: Arrays, batch: Sequence[Any], step: jax.Array
    ) -> Outcome:
        """All layers in training mode, with the random numbers of this step."""
        graph = self.graph
        params = dict(zip((*self.changed, *self.frozen), (*changed, *frozen), strict=True))
        fields = dict(zip(graph.inputs, batch, strict=True))
        key = jax.random.fold_in(jax.random.key(self.settings.seed), step)
        dtype = jnp.dtype(self.settings.precision)
        return run_layers(
            graph,
            graph.vertices,
            params,
            fields,
            training=True,
            key=key,
            dtype=dtype,
            step=jnp.int32(step),
        )

    def layer_state(self, outcome: Outcome, changed: Arrays) -> Arrays:
        """The layers' state after a forward pass."""
        kept = zip(self.graph.state, changed[len(self.trained) :], strict=True)
        return [outcome.state.get(name, old) for name, old in kept]

    def prepared(
        self, values: Arrays, gradients: Arrays, report: Numbers
    ) -> tuple[Arrays, Numbers]:
        """The gradients as the update gets them, and the report with their norms if it has any."""
        if self.settings.gradient_norms:
            norms = jnp.array([jnp.linalg.norm(each.ravel()) for each in gradients], jnp.float32)
            report = jnp.concatenate([report[0], norms]), report[1]
        if self.settings.clip_norm is not None and gradients:
            gradients = _clip_by_norm(gradients, self.settings.clip_norm)
        triples = zip(self._configs, values, gradients, strict=True)
        return [self._adjust(*each) for each in triples], report

    def _train_steps(
        self,
        program: Program,
        count: jax.Array,
        changed: Arrays,
        state: Any,
        halted: jax.Array,
        frozen: Arrays,
        batches: Sequence[jax.Array],
        first: jax.Array,
        numbers: jax.Array,
        arrays: Any,
    ) -> Results:
        def body(at: jax.Array, carried: Any) -> tuple[Arrays, Any, jax.Array]:
            changed, state, sums = carried
            batch, step = [each[at] for each in batches], first + jnp.asarray(at, first.dtype)
            proposal = self._propose(
                program, changed, state, frozen, batch, step, numbers[at], arrays
            )
            assert not self.tables.with_moving_rest(program, proposal.rows)
            old, rows = proposal.old, proposal.rows
            new = self._adjusted(self.tables.used_rows(batch, rows), old, proposal.new)
            return (
                scattered(changed, old[0], new[0], rows),
                scattered(state, old[1], new[1], rows),
                sums.at[at].set(proposal.report[0]),
            )

        width = self.reporter.width + self.settings.gradient_norms * len(self.trained)
        sums = jnp.zeros((len(numbers), width), jnp.float32)
        changed, state, sums = jax.lax.fori_loop(0, count, body, (changed, state, sums))
        finite = self.finite(sums, changed, state).all()
        halted |= ~finite
        return changed, state, halted, (flagged(sums, halted), []), finite

    def _single_step(
        self,
        program: Program,
        changed: Arrays,
        state: Any,
        halted: jax.Array,
        frozen: Arrays,
        batch: Sequence[Any],
        *inputs: Any,
    ) -> Results:
        proposal = self._propose(program, changed, state, frozen, batch, *inputs)
        used = self.tables.used_rows(batch, proposal.rows)
        return self.guarded(used, (changed, state), proposal, halted)

    def _propose(
        self,
        program: Program,
        changed: Arrays,
        state: Any,
        frozen: Arrays,
        batch: Sequence[Any],
        step: jax.Array,
        numbers: jax.Array,
        arrays: Any,
    ) -> Proposal:
        """Forward, backward and update."""
        whole, settings = changed[: len(self.trained)], self.settings
        sums_needed = settings.clip_norm is not None or settings.gradient_norms
        rows = self.tables.rows_to_compute(program, whole, batch, sums_needed=sums_needed)
        old = gathered(changed, rows), gathered(state, rows)
        values = old[0][: len(whole)]
        minimised = self._minimised(changed, frozen, batch, step, rows)
        (cost, (layer_state, report)), found = jax.value_and_grad(minimised, has_aux=True)(values)
        gradients, report = self.prepared(values, found, report)
        if reads_objective(program):
            arrays = cost, lambda others: minimised(others)[0]
        values, new_state = program(values, gradients, old[1], numbers, arrays)
        proposal = Proposal(old, ([*values, *layer_state], new_state), report, rows)
        if moving := self.tables.with_moving_rest(program, rows):

            def rest(tables: Whole) -> Whole:
                before, slots = _with_tables((whole, state), tables)
                zeros = [jnp.zeros_like(each) for each in before]
                after, slots = program(before, zeros, slots, numbers, arrays)
                after = self._multiplied(before, after)
                return {at: (after[at], slots[at]) for at in moving}

            proposal = proposal._replace(move_rest=rest)
        return proposal

    def _commit(
        self,
        batch: Sequence[Any],
        old: tuple[Arrays, Any],
        new: tuple[Arrays, Any],
        report: Numbers,
        halted: jax.Array,
    ) -> Results:
        used = self.tables.used_rows(batch, {})
        return self.guarded(used, old, Proposal(old, new, report, {}), halted)

    def guarded(
        self, used: Used, whole: tuple[Arrays, Any], proposal: Proposal, halted: jax.Array
    ) -> Results:
        """The proposed parameters and state if all is finite, and otherwise the old ones."""
        old, (sums, matrices), rows = proposal.old, proposal.report, proposal.rows
        new = self._adjusted(used, old, proposal.new)
        changed, state = map(without_untouched, old, new)
        finite = finite_flags(self._costs(sums), changed, state, rows)
        tables = {at: (whole[0][at], whole[1][at]) for at in rows}
        # A dry run keeps no array, so that the real one can work in place.
        for at, arrays in proposal.move_rest(tables).items():
            finite &= all_finite(arrays) | (np.arange(len(finite)) != 1 + at)
        halted |= ~finite.all()
        changed, state = (kept(halted, old[at], new[at]) for at in (0, 1))
        if rows and jax.default_backend() == "cpu":
            # With the rows put in by a loop, XLA computes them once and copies no table.
            def moved(part: int, own: dict[int, Any]) -> dict[int, Any]:
                current = {
                    at: (own[at], slots) if part == 0 else (value, own[at])
                    for at, (value, slots) in tables.items()
                }
                result = _with_tables(whole, current | proposal.move_rest(current))[part]
                result = scattered(result, old[part], new[part], rows)
                return {at: result[at] for at in own}

            stages = [(partial(moved, n), {at: tables[at][n] for at in rows}) for n in (0, 1)]
            values, slots = in_turn_unless_halted(halted, stages)
            changed, state = _with_tables(
                (changed, state), {at: (values[at], slots[at]) for at in rows}
            )
        elif rows:
            places = nowhere_if_halted(halted, rows)
            parts = _with_tables((changed, state), {at: (new[0][at], new[1][at]) for at in rows})
            changed, state = (scattered(whole[at], old[at], parts[at], places) for at in (0, 1))
        return changed, state, halted, (flagged(sums, halted), matrices), finite

    def _adjusted(
        self, used: Used, old: tuple[Arrays, Any], new: tuple[Arrays, Any]
    ) -> tuple[Arrays, Any]:
        multiplied = self._multiplied(old[0], new[0]), new[1]
        return self.tables.restore_unused_rows(used, old, multiplied)

    def _multiplied(self, old: Arrays, new: Arrays) -> Arrays:
        """Scale each change by its parameter's rate multiplier."""
        values = list(new)
        for at, config in enumerate(() if self._update_reads_config else self._configs):
            if config.learning_rate != 1:
                values[at] = old[at] + config.learning_rate * (values[at] - old[at])
        return values

    def finite(self, sums: jax.Array, changed: Arrays, state: Any) -> jax.Array:
        """The flags of Results."""
        return finite_flags(self._costs(sums), changed, state, {})

    def _costs(self, sums: jax.Array) -> jax.Array:
        return sums[..., : 2 * len(self.graph.costs)]

    def _minimised(
        self, changed: Arrays, frozen: Arrays, batch: Sequence[Any], step: jax.Array, rows: Rows
    ) -> Minimised:
        """Of a table that has `rows`, the function takes those rows alone."""

        def minimised(values: Arrays) -> tuple[jax.Array, tuple[Arrays, Numbers]]:
            weights: list[Any] = [*values, *changed[len(values) :]]
            for at, picked in rows.items():
                weights[at] = TableRows(values[at], picked, changed[at])
            outcome = self.forward(weights, frozen, batch, step)
            others = self.layer_state(outcome, changed), self.reporter.pack(outcome)
            return objective(self.graph, outcome, mean=self.settings.mean), others

        return minimised

    def _gradients(
        self, changed: Arrays, frozen: Arrays, batch: Sequence[Any], step: jax.Array
    ) -> tuple[Arrays, Arrays, Numbers]:
        values = changed[: len(self.trained)]
        minimised = self._minimised(changed, frozen, batch, step, {})
        gradients, (layer_state, report) = jax.grad(minimised, has_aux=True)(values)
        gradients, report = self.prepared(values, gradients, report)
        return gradients, layer_state, report

    def _adjust(self, config: ParameterConfig, value: jax.Array, gradient: jax.Array) -> jax.Array:
        if (threshold := config.gradient_clipping_threshold) > 0:
            gradient = jnp.clip(gradient, -threshold, threshold)
        if config.decay_rate and not self._update_reads_config:
            gradient += config.decay_rate * value
        if config.decay_rate_l1 and not self._update_reads_config:
            gradient += config.decay_rate_l1 * jnp.sign(value)
        return gradient


def _around_state(step: Callable[..., Results], changed: Arrays, state: Any, *rest: Any) -> Results:
    changed, _, halted, report, finite = step(changed, [[] for _ in state], *rest)
    return changed, state, halted, report, finite


def _with_tables(whole: tuple[Arrays, Any], tables: Whole) -> tuple[Arrays, Any]:
    values, state = list(whole[0]), list(whole[1])
    for at, table in tables.items():
        values[at], state[at] = table
    return values, state


def _clip_by_norm(gradients: Arrays, limit: float) -> Arrays:
    """Scale all gradients together, so that their joint norm is at most `limit`."""

    def norm(scale: float) -> jax.Array:
        return jnp.sqrt(sum(jnp.square(scale * each).sum() for each in gradients))

    # Squares overflow long before gradients do, and an infinite norm would silently zero them.
    small, plain = 2.0**-80, norm(1.0)
    factor = jax.lax.cond(
        jnp.isinf(plain),
        lambda: limit / norm(small) * small,
        lambda: limit / jnp.maximum(plain, limit),
    )
    return [factor * each for each in gradients]
