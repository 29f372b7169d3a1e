"""Forward and backward passes over a run of a net's layers, on the one compiler."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oarlock.compat.caffe.translation import Stage, Translation
from oarlock.topology.compiler.running import Context, Outcome, run_vertices
from oarlock.topology.compiler.values import Value

Arrays = Mapping[str, Any]


class Inputs(NamedTuple):
    """All that a pass depends on: parameters, the values that it reads, and its random numbers."""

    parameters: Arrays
    known: Arrays
    seed: Any
    number: Any


class Span:
    """Consecutive layers. Values have Caffe's shapes, and go by the names of the topology's layers.

    Attributes:
        known: The blob of each value that comes from a data layer or from an earlier layer.
        first, last: For each blob that it reads or writes, the value that it has first and last.
        ends: The values that none of its layers reads.
        forward: `f(inputs, wanted)` gives the values named, the loss and the layers' new state.
        backward: `f(inputs, seeds)` gives the gradients of parameters and of values, for the sum of
            some values times their `seeds`.
    """

    def __init__(self, translation: Translation, start: int, stop: int, training: bool) -> None:
        self.translation, self._training = translation, training
        self.stages = translation.stages[start:stop]
        self.known: dict[str, str] = {}
        self.first: dict[str, str] = {}
        self.last: dict[str, str] = {}
        self.ends: dict[str, str] = {}
        for stage in self.stages:
            for blob, value in zip(stage.message.bottom, stage.reads, strict=True):
                if blob not in self.first:
                    self.known[value], self.first[blob] = blob, value
                self.ends.pop(value, None)
            for blob, value in zip(stage.message.top, stage.writes, strict=False):
                if not stage.layers:
                    self.known[value] = blob
                self.first.setdefault(blob, value)
                self.last[blob], self.ends[value] = value, blob
        vertices = translation.graph.vertices
        layers = [name for stage in self.stages for name in stage.layers]
        used = (name for each in layers for name in vertices[each].slots.values())
        self.parameters = list(dict.fromkeys(used))
        written = (value for stage in self.stages for value in stage.writes)
        self.weights = {
            each: translation.weights[each] for each in written if each in translation.weights
        }
        self.forward = jax.jit(self._forward, static_argnums=1)
        self.backward = jax.jit(self._backward)

    def values(self, inputs: Inputs, probes: Arrays | None = None) -> tuple[Arrays, Arrays]:
        """All values and the new state. `probes` are added to values, to find their gradients."""
        key = jax.random.fold_in(jax.random.key(inputs.seed), inputs.number)
        arrays, state = dict(inputs.parameters), {}
        values = dict(inputs.known)
        if probes is not None:
            values = {name: each + probes.get(name, 0) for name, each in values.items()}
        # All layers at once leave the compiler free to choose the layouts between them.
        for stages in [self.stages] if probes is None else [[each] for each in self.stages]:
            outcome = self._run(stages, values, Context(arrays, self._training, 1, key))
            for name in (name for stage in stages if stage.layers for name in stage.writes):
                found = outcome.values[name].result().reshape(self.translation.shapes[name])
                values[name] = found if probes is None else found + probes.get(name, 0)
            arrays.update(outcome.state)
            state.update(outcome.state)
        return values, state

    def _run(self, stages: list[Stage], values: Arrays, context: Context) -> Outcome:
        vertices = self.translation.graph.vertices
        read = {name for stage in stages for name in stage.reads} & values.keys()
        known = {name: Value(jnp.atleast_1d(values[name])) for name in sorted(read)}
        layers = {name: vertices[name] for stage in stages for name in stage.layers}
        return run_vertices(layers, known, context)

    def _forward(self, inputs: Inputs, wanted: tuple[str, ...]) -> tuple[Arrays, Any, Arrays]:
        values, state = self.values(inputs)
        loss = sum(weight * values[name].sum() for name, weight in self.weights.items())
        return {name: values[name] for name in wanted}, loss, state

    def _backward(self, inputs: Inputs, seeds: Arrays) -> tuple[Arrays, Arrays]:
        translation = self.translation
        trained = [name for name in self.parameters if name in translation.graph.trainable]
        probes = {
            name: jnp.zeros(translation.shapes[name], jnp.float32)
            for name in self.first.values()
            if name not in translation.without_gradient
        }
        gradients: tuple[Arrays, Arrays] = jax.grad(partial(self._seeded, inputs, seeds), (0, 1))(
            {name: inputs.parameters[name] for name in trained}, probes
        )
        return gradients

    def _seeded(self, inputs: Inputs, seeds: Arrays, trained: Arrays, probes: Arrays) -> Any:
        values, _ = self.values(
            inputs._replace(parameters={**inputs.parameters, **trained}), probes
        )
        return sum(((values[name] * seed).sum() for name, seed in seeds.items()), jnp.float32(0))
