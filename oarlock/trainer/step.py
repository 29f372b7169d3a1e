"""The one training step: forward, backward and update, jitted together with donated buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.base.errors import ConfigError
from oarlock.proto import ParameterConfig
from oarlock.topology.compiler import objective, run_layers
from oarlock.topology.tables import TableRows
from oarlock.trainer.model import Model
from oarlock.trainer.reports import Numbers
from oarlock.trainer.sparse_rows import Rows, Tables, gathered, scattered
from oarlock.trainer.update import Arrays, Program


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
        gradients: The step up to the update, for one that runs on the host.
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
        for config in self._configs:
            if config.update_hooks:
                raise ConfigError(
                    f"Parameter {config.name!r} has update_hooks, which oarlock does not run. "
                    "Remove them to train it."
                )

    def single(self, program: Program) -> Callable[..., tuple[Arrays, Any, Numbers]]:
        """`f(changed, state, frozen, batch, step, numbers, arrays) -> (changed, state, report)`."""
        if (jitted := self._single.get(program)) is None:
            jitted = jax.jit(partial(self._train_step, program), donate_argnums=(0, 1))
            self._single[program] = jitted
        return jitted

    def looped(self, program: Program) -> Callable[..., tuple[Arrays, Any, jax.Array]]:
        """The same step `count` times, which comes first among the arguments.

        Batch, numbers and report have a row for each step. The weights and the state are copied
        once, and then updated in place.
        """
        if (jitted := self._looped.get(program)) is None:
            jitted = self._looped[program] = jax.jit(partial(self._train_steps, program))
        return jitted

    def finish(
        self, batch: Sequence[Any], old: tuple[Arrays, Any], new: tuple[Arrays, Any], rows: Rows
    ) -> tuple[Arrays, Any]:
        """The values and state after a batch, from those before it and what the update gave.

        It scales each change by its parameter's rate multiplier, and puts `rows` back.
        """
        values = new[0]
        if not self._update_reads_config:
            triples = zip(self._configs, gathered(old[0], rows), values, strict=True)
            values = [
                after if (scale := config.learning_rate) == 1 else before + scale * (after - before)
                for config, before, after in triples
            ]
        whole = scattered(old[0], values, rows), scattered(old[1], new[1], rows)
        return self._tables.restore_unused_rows(batch, old, whole, rows)

    def _train_steps(
        self,
        program: Program,
        count: jax.Array,
        changed: Arrays,
        state: Any,
        frozen: Arrays,
        batches: Sequence[jax.Array],
        first: jax.Array,
        numbers: jax.Array,
        arrays: Any,
    ) -> tuple[Arrays, Any, jax.Array]:
        def body(at: jax.Array, carried: Any) -> tuple[Arrays, Any, jax.Array]:
            changed, state, reports = carried
            batch, step = [each[at] for each in batches], first + at.astype(first.dtype)
            changed, state, report = self._train_step(
                program, changed, state, frozen, batch, step, numbers[at], arrays
            )
            return changed, state, reports.at[at].set(report[0])

        reports = jnp.zeros((len(numbers), self._reporter.width), jnp.float32)
        changed, state, reports = jax.lax.fori_loop(0, count, body, (changed, state, reports))
        return changed, state, reports

    def _train_step(
        self,
        program: Program,
        changed: Arrays,
        state: Any,
        frozen: Arrays,
        batch: Sequence[Any],
        step: jax.Array,
        numbers: jax.Array,
        arrays: Any,
    ) -> tuple[Arrays, Any, Numbers]:
        whole = changed[: len(self.trained)]
        rows = self._tables.rows_to_compute(program, whole, batch)
        gradients, layer_state, report = self._gradients(changed, frozen, batch, step, rows)
        new = program(gathered(whole, rows), gradients, gathered(state, rows), numbers, arrays)
        values, state = self.finish(batch, (whole, state), new, rows)
        return [*values, *layer_state], state, report

    def _gradients(
        self, changed: Arrays, frozen: Arrays, arrays: Sequence[Any], step: jax.Array, rows: Rows
    ) -> tuple[Arrays, Arrays, Numbers]:
        """The gradient of a table that has `rows` is that of those rows."""
        graph, settings = self.graph, self._settings
        params = dict(zip((*self.changed, *self.frozen), (*changed, *frozen), strict=True))
        batch = dict(zip(graph.inputs, arrays, strict=True))
        key = jax.random.fold_in(jax.random.key(settings.seed), step)

        def minimised(values: Arrays) -> tuple[jax.Array, tuple[Arrays, Numbers]]:
            merged: dict[str, Any] = {**params, **dict(zip(self.trained, values, strict=True))}
            for at, numbers in rows.items():
                merged[self.trained[at]] = TableRows(values[at], numbers, len(changed[at]))
            outcome = run_layers(graph, graph.vertices, merged, batch, training=True, key=key)
            layer_state = [outcome.state.get(name, params[name]) for name in graph.state]
            report = self._reporter.pack(outcome)
            return objective(graph, outcome, mean=settings.mean), (layer_state, report)

        values = gathered(changed[: len(self.trained)], rows)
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
