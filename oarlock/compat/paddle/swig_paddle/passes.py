"""One pass over one batch, by the one compiler."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock.backend.patterns import with_kernels
from oarlock.compat.paddle.swig_paddle.arguments import Slot
from oarlock.compat.paddle.swig_paddle.inputs import Batch
from oarlock.compat.paddle.swig_paddle.outputs import results, slot_for
from oarlock.topology.compiler.compiled import objective, run_layers
from oarlock.topology.compiler.running import Context, run_vertices
from oarlock.topology.compiler.values import Value
from oarlock.topology.inputs.ragged import Packed, SparseRows
from oarlock.trainer.runtime.model import Model


class Computed(NamedTuple):
    """What a pass gave, still on the device. `state` has batch norm's next statistics."""

    results: list[tuple[Any, Any]]
    report: Any
    state: dict[str, jax.Array]


@dataclass
class Pass:
    """A forward pass, with copies of all that it needs to be run later or again.

    `seed` and `step` pick the random numbers as they do in the training step.
    """

    batch: Batch
    weights: Mapping[str, NDArray[np.float32]]
    training: bool
    seed: int
    step: int
    _computed: Computed | None = None

    def forward(self) -> Computed:
        """The model's outputs."""
        if self._computed is None:
            self._computed = self._run(self.batch.model.graph.outputs, backward=False)
        return self._computed

    def gradients(self) -> dict[str, jax.Array]:
        """Those of the summed costs."""
        gradients, computed = self._run(self.batch.model.graph.outputs, backward=True)
        self._computed = self._computed or computed
        return dict(gradients)

    def gradient_by(self, name: str) -> NDArray[Any]:
        """That of the summed costs by a layer's rows."""
        numbers = np.uint32(self.seed), np.uint32(self.step)
        function = _compiled_gradient(self.batch.model, name)
        return np.asarray(function(dict(self.weights), self.batch.fed.arrays, *numbers))

    def slots(self, names: tuple[str, ...] | None = None) -> list[Slot]:
        """The values of these layers, by default of the model's outputs."""
        if names is not None:
            self.batch.model.graph.needed_for(names)
        computed = self.forward() if names is None else self._run(names, backward=False)
        return [slot_for(*each) for each in computed.results]

    def rows_read(self, table: str) -> NDArray[Any] | None:
        """The rows of a parameter that the batch picked, or None if it is read whole."""
        graph = self.batch.model.graph
        pickers = graph.tables().get(table)
        if not pickers:
            return None
        fields = dict(zip(graph.inputs, self.batch.fed.arrays, strict=True))
        return np.concatenate([_ids(fields[name]) for name in pickers])

    def _run(self, names: tuple[str, ...], *, backward: bool) -> Any:
        function = _compiled(self.batch.model, names, self.training, backward)
        numbers = np.uint32(self.seed), np.uint32(self.step)
        return function(dict(self.weights), self.batch.fed.arrays, *numbers)


def _ids(field: Any) -> NDArray[Any]:
    data = field.data if isinstance(field, Packed) else field
    if isinstance(data, SparseRows):
        return np.asarray(data.columns[data.columns < data.width])
    return np.asarray(data[: field.levels[-1].lengths.sum()] if data is not field else data)


@lru_cache(maxsize=64)
def _compiled(
    model: Model, names: tuple[str, ...], training: bool, backward: bool
) -> Callable[..., Any]:
    graph = model.graph

    def run(weights: dict[str, Any], arrays: list[Any], seed: jax.Array, step: jax.Array) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), step)
        fields = dict(zip(graph.inputs, arrays, strict=True))

        def cost(trained: dict[str, Any]) -> tuple[Any, Computed]:
            merged = {**weights, **trained}
            outcome = run_layers(graph, graph.vertices, merged, fields, training=training, key=key)
            report = model.reporter().report(outcome) if graph.metrics else None
            found = [results(graph, outcome, name) for name in names]
            total = objective(graph, outcome, mean=False) if backward else None
            return total, Computed(found, report, outcome.state)

        def rewritten(trained: dict[str, Any]) -> tuple[Any, Computed]:
            return with_kernels(lambda: cost(trained), weights)

        if not backward:
            return rewritten({})[1]
        return jax.grad(rewritten, has_aux=True)({name: weights[name] for name in graph.trainable})

    return jax.jit(run)


@lru_cache(maxsize=16)
def _compiled_gradient(model: Model, name: str) -> Callable[..., Any]:
    graph = model.graph

    def run(weights: dict[str, Any], arrays: list[Any], seed: jax.Array, step: jax.Array) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), step)
        fields = dict(zip(graph.inputs, arrays, strict=True))
        values = run_layers(graph, graph.vertices, weights, fields, training=True, key=key).values
        own, count = values[name], len(next(iter(fields.values())))

        def cost(rows: jax.Array) -> jax.Array:
            data = rows if isinstance(own.data, SparseRows) else rows.reshape(own.data.shape)
            known = {name: Value(data, extras=own.extras, levels=own.levels)}
            context = Context(weights, True, count, key)
            outcome = run_vertices(graph.vertices, known, context, fields)
            return objective(graph, outcome, mean=False)

        return jax.grad(cost)(own.rows)

    return jax.jit(run)
