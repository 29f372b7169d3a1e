"""Forward passes over a run of a net's layers, on the one compiler."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oarlock.backend.patterns import with_kernels
from oarlock.compat.caffe.translation import Stage, Translation
from oarlock.topology.compiler.running import Context, run_vertices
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
        last: For each blob that it writes, the value that it has in the end.
        forward: `f(inputs, weights, wanted)` gives the values named, the layers' new state, and the
            loss: the sum of some values times their `weights`.
    """

    def __init__(self, translation: Translation, start: int, stop: int, training: bool) -> None:
        self.translation, self._training = translation, training
        self.start, self.stop, self.stages = start, stop, translation.stages[start:stop]
        self.known: dict[str, str] = {}
        self.last: dict[str, str] = {}
        for stage in self.stages:
            for blob, value in zip(stage.message.bottom, stage.reads, strict=True):
                if blob not in self.last:
                    self.known[value] = blob
            for blob, value in zip(stage.message.top, stage.writes, strict=False):
                if not stage.layers:
                    self.known[value] = blob
                self.last[blob] = value
        self.parameters = parameters_of(translation, self.stages)
        written = (value for stage in self.stages for value in stage.writes)
        self.weights = {
            each: translation.weights[each] for each in written if each in translation.weights
        }
        self.forward = jax.jit(self._forward, static_argnums=2)

    def values(self, inputs: Inputs) -> tuple[Arrays, Arrays]:
        """All values and the new state."""
        context = Context(inputs.parameters, self._training, 1, key_of(inputs.seed, inputs.number))
        return run_stages(self.translation, self.stages, inputs.known, context)

    def _forward(
        self, inputs: Inputs, weights: Arrays, wanted: tuple[str, ...]
    ) -> tuple[Arrays, Arrays, Any]:
        values, state = self.values(inputs)
        loss = sum((values[name] * weight).sum() for name, weight in weights.items())
        return {name: values[name] for name in wanted}, state, loss


def key_of(seed: Any, number: Any) -> jax.Array:
    """The key of a pass, as the training step makes it."""
    return jax.random.fold_in(jax.random.key(seed), number)


def parameters_of(translation: Translation, stages: Sequence[Stage]) -> list[str]:
    """The names of the parameters that some layers use."""
    vertices = (translation.graph.vertices[name] for stage in stages for name in stage.layers)
    return list(dict.fromkeys(name for each in vertices for name in each.slots.values()))


def run_stages(
    translation: Translation, stages: Sequence[Stage], known: Arrays, context: Context
) -> tuple[Arrays, Arrays]:
    """The `known` values and those that some layers make of them, and the layers' new state."""
    shapes, vertices = translation.shapes, translation.graph.vertices
    values = {name: each.reshape(shapes[name]) for name, each in known.items()}
    given = {name: Value(jnp.atleast_1d(each)) for name, each in values.items()}
    layers = {name: vertices[name] for stage in stages for name in stage.layers}
    written = [name for stage in stages if stage.layers for name in stage.writes]

    def run() -> tuple[list[jax.Array], Arrays]:
        outcome = run_vertices(layers, given, context)
        found = [outcome.values[name].result().reshape(shapes[name]) for name in written]
        return found, outcome.state

    arrays, state = with_kernels(run, (known, context.arrays))
    return values | dict(zip(written, arrays, strict=True)), state
