"""The one training step: forward, backward and update, jitted together with donated buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from oarlock.base.errors import ConfigError
from oarlock.proto import ParameterConfig
from oarlock.topology.compiler import Outcome, objective, run_layers
from oarlock.topology.tables import TableRows
from oarlock.trainer.devices.one import Placement
from oarlock.trainer.freezing import without_frozen
from oarlock.trainer.model import Model
from oarlock.trainer.reports import Numbers
from oarlock.trainer.sparse_rows import Rows, Tables, Used, gathered, scattered
from oarlock.trainer.update import Arrays, Program, reads_objective

Results = tuple[Arrays, Any, jax.Array, Numbers, jax.Array]
"""The changed parameters, the update's state, whether training is halted, the report, and flags:
whether the cost, each changed parameter and each array of the state came out finite."""

Minimised = Callable[[Arrays], tuple[jax.Array, tuple[Arrays, Numbers]]]
"""From the trainable parameters to what training minimises, the layers' state and the report."""

T = TypeVar("T")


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
        self.graph = graph = without_frozen(model.graph, settings.freeze)
        self.trained = graph.trainable
        self.changed = (*graph.trainable, *graph.state)
        changed = set(self.changed)
        self.frozen = tuple(name for name in graph.parameters if name not in changed)
        self.reporter = model.reporter
        self.settings = settings
        self._configs = [graph.parameters[name] for name in self.trained]
        self._update_reads_config = update_reads_config
        self.tables = Tables(graph, update_reads_config)
        self._single: dict[Program, Callable[..., Any]] = {}
        self._looped: dict[Program, Callable[..., Any]] = {}
        self.gradients = placement.jit(self._gradients, batch=2)
        self.commit = placement.jit(partial(self._commit, rows={}), batch=0)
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
            self._single[program] = jitted
        return jitted

    def looped(self, program: Program) -> Callable[..., Results]:
        """The same step `count` times, which comes first among the arguments.

        Batch, numbers and report have a row for each step. The weights and the state are copied
        once, then updated in place, and checked only at the end.
        """
        if (jitted := self._looped.get(program)) is None:
            jitted = self._looped[program] = jax.jit(partial(self._train_steps, program))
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
        extra: Any = {} if dtype == jnp.float32 else {"dtype": dtype}
        return run_layers(graph, graph.vertices, params, fields, training=True, key=key, **extra)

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
            batch, step = [each[at] for each in batches], first + at.astype(first.dtype)
            new, report, rows = self._propose(
                program, changed, state, frozen, batch, step, numbers[at], arrays
            )
            used = self.tables.used_rows(batch, rows)
            new = self._adjusted(used, _parts((changed, state), rows), new)
            return (
                scattered(changed, new[0], rows),
                scattered(state, new[1], rows),
                sums.at[at].set(report[0]),
            )

        width = self.reporter.width + self.settings.gradient_norms * len(self.trained)
        sums = jnp.zeros((len(numbers), width), jnp.float32)
        changed, state, sums = jax.lax.fori_loop(0, count, body, (changed, state, sums))
        finite = self.finite(sums, changed, state)
        halted |= ~finite.all()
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
        new, report, rows = self._propose(program, changed, state, frozen, batch, *inputs)
        return self._commit(batch, (changed, state), new, report, halted, rows)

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
    ) -> tuple[tuple[Arrays, Any], Numbers, Rows]:
        """Forward, backward and update. Of a table that has rows, it gives those rows alone."""
        whole = changed[: len(self.trained)]
        rows = self.tables.rows_to_compute(program, whole, batch)
        values = gathered(whole, rows)
        minimised = self._minimised(changed, frozen, batch, step, rows)
        (cost, (layer_state, report)), found = jax.value_and_grad(minimised, has_aux=True)(values)
        gradients, report = self.prepared(values, found, report)
        if reads_objective(program):
            arrays = cost, lambda others: minimised(others)[0]
        values, state = program(values, gradients, gathered(state, rows), numbers, arrays)
        return ([*values, *layer_state], state), report, rows

    def _commit(
        self,
        batch: Sequence[Any],
        old: Sequence[Any],
        new: tuple[Arrays, Any],
        report: Numbers,
        halted: jax.Array,
        rows: Rows,
    ) -> Results:
        return self.guarded(self.tables.used_rows(batch, rows), old, new, report, halted, rows)

    def guarded(
        self,
        used: Used,
        old: Sequence[Any],
        new: tuple[Arrays, Any],
        report: Numbers,
        halted: jax.Array,
        rows: Rows,
    ) -> Results:
        """The `new` parameters and state if all is finite, and otherwise the `old` ones."""
        parts = _parts(old, rows)
        changed, state = self._adjusted(used, parts, new)
        finite = self.finite(report[0], changed, state)
        halted |= ~finite.all()
        changed, state = _unless(halted, parts[0], changed), _unless(halted, parts[1], state)
        whole = scattered(old[0], changed, rows), scattered(old[1], state, rows)
        return *whole, halted, (flagged(report[0], halted), report[1]), finite

    def _adjusted(
        self, used: Used, old: tuple[Arrays, Any], new: tuple[Arrays, Any]
    ) -> tuple[Arrays, Any]:
        """Scale each change by its parameter's rate multiplier, and undo it in unused rows."""
        values = list(new[0])
        for at, config in enumerate(() if self._update_reads_config else self._configs):
            if config.learning_rate != 1:
                values[at] = old[0][at] + config.learning_rate * (values[at] - old[0][at])
        return self.tables.restore_unused_rows(used, old, (values, new[1]))

    def finite(self, sums: jax.Array, changed: Arrays, state: Any) -> jax.Array:
        """The flags of Results. It takes isfinite, since XLA's maximum can drop a NaN."""
        costs = sums[..., : 2 * len(self.graph.costs)]
        flags = [jnp.isfinite(each).all() for each in (costs, *changed)]
        for leaf in jax.tree.leaves(state):
            # Optax starts some single numbers, such as a best value so far, at infinity.
            exempt = not jnp.issubdtype(leaf.dtype, jnp.floating) or not (
                leaf.ndim or type(state) is list
            )
            flags.append(jnp.asarray(True) if exempt else jnp.isfinite(leaf).all())
        return jnp.stack(flags)

    def _minimised(
        self, changed: Arrays, frozen: Arrays, batch: Sequence[Any], step: jax.Array, rows: Rows
    ) -> Minimised:
        """Of a table that has `rows`, the function takes those rows alone."""

        def minimised(values: Arrays) -> tuple[jax.Array, tuple[Arrays, Numbers]]:
            weights: list[Any] = [*values, *changed[len(values) :]]
            for at, numbers in rows.items():
                weights[at] = TableRows(values[at], numbers, len(changed[at]))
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


def _parts(whole: Sequence[Any], rows: Rows) -> tuple[Arrays, Any]:
    return gathered(whole[0], rows), gathered(whole[1], rows)


def _unless(halted: jax.Array, old: Any, new: Any) -> Any:
    """An Optax state that has changed its structure has no old values to keep."""
    structures: list[Any] = [jax.tree.structure(each) for each in (old, new)]
    if structures[0] != structures[1]:
        return new
    return jax.tree.map(lambda before, after: jnp.where(halted, before, after), old, new)


def flagged(sums: jax.Array, halted: jax.Array) -> jax.Array:
    """A report's vector, ending with whether training is halted."""
    flag = jnp.broadcast_to(halted.astype(sums.dtype), (*sums.shape[:-1], 1))
    return jnp.concatenate([sums, flag], axis=-1)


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
