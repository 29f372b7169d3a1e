"""The trained parameters as the pytree that users' code expects, such as Optax."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from oarlock.proto.shapes import Shape, parameter_shape
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.compiler.vertex import Vertex
from oarlock.topology.functions.kinds import Custom, WholeModelCost
from oarlock.topology.functions.trees import Tree
from oarlock.topology.groups.group import Group
from oarlock.trainer.rules.base import Arrays


@dataclass(frozen=True)
class ParameterTree:
    """A function's own `params`, or for built layers a dict by name, in natural shapes.

    Attributes:
        shapes: Those of the trained parameters, and of the `untrained` ones. None is the pool's.
        untrained: They keep their places, so that a mask fits with or without them. They are None,
            which costs nothing, or with `zeros` are arrays, for a mask that looks at every leaf.
    """

    names: tuple[str, ...]
    untrained: tuple[str, ...]
    shapes: tuple[tuple[str, Shape], ...]
    tree: Tree | None
    zeros: bool = False

    @classmethod
    def of(cls, graph: Graph, names: Sequence[str]) -> "ParameterTree":
        """For the parameters of these names."""
        settled = {*names, *graph.state}
        untrained = [n for n, it in graph.parameters.items() if not (it.is_static or n in settled)]
        models = [each for each in graph.costs.values() if isinstance(each, WholeModelCost)]
        shapes = {name: parameter_shape(graph.parameters[name]) for name in (*names, *untrained)}
        if not models:
            shapes |= {n: it for n, it in _natural_shapes(graph.vertices).items() if n in shapes}
        tree = models[0].code.function.params if models else None
        return cls(tuple(names), tuple(untrained), tuple(shapes.items()), tree)

    def arranged(self, arrays: Arrays) -> Any:
        """The pytree of these trained parameters, or of their gradients."""
        shapes = dict(self.shapes)
        leaves: dict[str, Any] = {
            name: arrays[name].reshape(shapes.get(name, arrays[name].shape)) for name in self.names
        }
        for name in self.untrained:
            leaves[name] = jnp.zeros(shapes[name], jnp.float32) if self.zeros else None
        return leaves if self.tree is None else self.tree.arranged(leaves)

    def named(self, tree: Any, like: Arrays) -> Arrays:
        """The inverse of `arranged`, in the shapes of `like`. None stands for zeros."""
        leaves: Mapping[str, Any] = tree if self.tree is None else self.tree.named(tree)
        return {
            name: jnp.zeros_like(like[name])
            if leaves[name] is None
            else jnp.reshape(leaves[name], like[name].shape)
            for name in self.names
        }


def _natural_shapes(vertices: Mapping[str, Vertex]) -> dict[str, Shape]:
    """The shape in which its first layer uses each parameter, with a vector on one axis."""
    shapes: dict[str, Shape] = {}
    for vertex in vertices.values():
        kind = vertex.kind
        if isinstance(kind, Group):
            own = _natural_shapes(kind.step.vertices)
            # What is left to the group itself is a memory's bias.
            rows = {n: kind.weights[s].shape for s, n in vertex.slots.items() if n not in own}
            own |= {name: it[1:] if it[:1] == (1,) else it for name, it in rows.items()}
        elif isinstance(kind, Custom):
            given = kind.code.function.params.leaf_shapes
            own = {name: given[slot] for slot, name in vertex.slots.items() if slot in given}
        else:
            # A matrix may have one row too, but unlike a bias or a scale it starts at random.
            weights = {name: kind.weights[slot] for slot, name in vertex.slots.items()}
            own = {
                name: it.shape[1:] if it.shape[:1] == (1,) and not it.std else it.shape
                for name, it in weights.items()
            }
        shapes = own | shapes
    return shapes
