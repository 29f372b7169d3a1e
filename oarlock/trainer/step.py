"""The one training step: forward, backward and update, jitted together with donated buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.base.errors import ConfigError
from oarlock.proto import ParameterConfig
from oarlock.topology.compiler import Outcome, objective, run_layers
from oarlock.topology.tables import TableRows
from oarlock.trainer.model import Model
from oarlock.trainer.reports import Numbers
from oarlock.trainer.sparse_rows import Rows, Tables, gathered, scattered
from oarlock.trainer.update import Arrays, Program

Results = tuple[Arrays, Any, jax.Array, Numbers, jax.Array]
"""The changed parameters, the update's state, whether training is halted, the report, and flags:
whether the cost, each changed parameter and each array of the state came out finite."""


@dataclass(frozen=True)
class Settings:
    """The trainer's arguments that the compiled step depends on."""

    mean: bool
    clip_norm: float | None
    seed: int


class Step:
    """The compiled functions for one model, shared by all the pools that it is trained with.

    Attributes:
        trained, changed, frozen: The names of the trainable parameters; of those and then the
            layers' state; and of all others. Arrays are passed in these orders.
        gradients, commit: The step before and after an update that runs on the host.
    """

    def __init__(self, model: Model, settings: Settings, update_reads_config: bool) -> None:
        self.graph = graph = model.graph
        self.trained = graph.trainable
        self.changed = (*graph.trainable, *graph.state)
        changed = set(self.changed)
        self.frozen = tuple(name for name in graph.parameters if name not in changed)
        self._reporter = model.reporter
        self._settings = settings
        self._configs = [graph.parameters[name] for name in self.trained]
        self._update_reads_config = update_reads_config
        self._tables = Tables(graph, update_reads_config)
        self._single: dict[Program, Callable[..., Any]] = {}
        self._looped: dict[Program, Callable[..., Any]] = {}
        self.gradients = jax.jit(partial(self._gradients, rows={}))
        self.commit = jax.jit(partial(self._commit, rows={}))
        for config in self._configs:
            if config.update_hooks:
                raise ConfigError(
                    f"Parameter {config.name!r} has update_hooks, which oarlock does not run. "
                    "Remove them to train it."
                )

    def single(self, program: Program) -> Callable[..., Results]:
        """`f(changed, state, halted, frozen, batch, step, numbers, arrays)`.

        It changes nothing if it is halted, or if its results are not finite, which halts it.
        """
        if (jitted := self._single.get(program)) is None:
            jitted = jax.jit(partial(self._single_step, program), donate_argnums=(0, 1))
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
        key = jax.random.fold_in(jax.random.key(self._settings.seed), step)
        return run_layers(graph, graph.vertices, params, fields, training=True, key=key)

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
            new = self._adjusted(batch, _parts((changed, state), rows), new, rows)
            return (
                scattered(changed, new[0], rows),
                scattered(state, new[1], rows),
                sums.at[at].set(report[0]),
            )

        sums = jnp.zeros((len(numbers), self._reporter.width), jnp.float32)
        changed, state, sums = jax.lax.fori_loop(0, count, body, (changed, state, sums))
        finite = self._finite(sums, changed, state)
        halted |= ~finite.all()
        return changed, state, halted, (_flagged(sums, halted), []), finite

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
        rows = self._tables.rows_to_compute(program, whole, batch)
        gradients, layer_state, report = self._gradients(changed, frozen, batch, step, rows)
        values, state = program(
            gathered(whole, rows), gradients, gathered(state, rows), numbers, arrays
        )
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
        parts = _parts(old, rows)
        changed, state = self._adjusted(batch, parts, new, rows)
        finite = self._finite(report[0], changed, state)
        halted |= ~finite.all()
        changed, state = _unless(halted, parts[0], changed), _unless(halted, parts[1], state)
        whole = scattered(old[0], changed, rows), scattered(old[1], state, rows)
        return *whole, halted, (_flagged(report[0], halted), report[1]), finite

    def _adjusted(
        self, batch: Sequence[Any], old: tuple[Arrays, Any], new: tuple[Arrays, Any], rows: Rows
    ) -> tuple[Arrays, Any]:
        """Scale each change by its parameter's rate multiplier, and undo it in unused rows."""
        values = list(new[0])
        for at, config in enumerate(() if self._update_reads_config else self._configs):
            if config.learning_rate != 1:
                values[at] = old[0][at] + config.learning_rate * (values[at] - old[0][at])
        return self._tables.restore_unused_rows(batch, old, (values, new[1]), rows)

    def _finite(self, sums: jax.Array, changed: Arrays, state: Any) -> jax.Array:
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

    def _gradients(
        self, changed: Arrays, frozen: Arrays, batch: Sequence[Any], step: jax.Array, rows: Rows
    ) -> tuple[Arrays, Arrays, Numbers]:
        """The gradient of a table that has `rows` is that of those rows."""
        graph, settings, count = self.graph, self._settings, len(self.trained)

        def minimised(values: Arrays) -> tuple[jax.Array, tuple[Arrays, Numbers]]:
            weights: list[Any] = [*values, *changed[count:]]
            for at, numbers in rows.items():
                weights[at] = TableRows(values[at], numbers, len(changed[at]))
            outcome = self.forward(weights, frozen, batch, step)
            kept = zip(graph.state, changed[count:], strict=True)
            layer_state = [outcome.state.get(name, old) for name, old in kept]
            report = self._reporter.pack(outcome)
            return objective(graph, outcome, mean=settings.mean), (layer_state, report)

        values = gathered(changed[:count], rows)
        gradients, (layer_state, report) = jax.grad(minimised, has_aux=True)(values)
        if settings.clip_norm is not None and gradients:
            gradients = _clip_by_norm(gradients, settings.clip_norm)
        gradients = [
            self._adjust(*each) for each in zip(self._configs, values, gradients, strict=True)
        ]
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


def _flagged(sums: jax.Array, halted: jax.Array) -> jax.Array:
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
