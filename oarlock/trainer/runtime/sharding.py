"""What `shard_weights` means for each array of a model's training."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from oarlock.backend.finite import all_finite
from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError
from oarlock.distributed.exchange import spec_of
from oarlock.proto.shapes import Shape, parameter_shape
from oarlock.topology.compiler.freezing import matching
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.functions.parts import dotted

Axes = tuple[tuple[str, ...], ...]
"""For each axis of an array, the axes of the mesh that it is split along."""

Patterns = bool | tuple[tuple[str, Axes], ...]
Specs = bool | tuple[tuple[str, Shape, Axes], ...]
"""For the parameters that a pattern matches: the name, the shape and the axes."""

# Sharding a smaller array saves less than the bookkeeping costs.
_LEAST_TO_SHARD = 256


def checked_patterns(given: object, mesh: Mesh | None) -> Patterns:
    """`shard_weights`, in a form that can be hashed."""
    if isinstance(given, bool):
        return given
    if not isinstance(given, Mapping) or not all(
        isinstance(pattern, str) and isinstance(spec, PartitionSpec)
        for pattern, spec in given.items()
    ):
        raise ArgumentError(
            "shard_weights must be True or False, or a dict from patterns of parameter names to "
            f"PartitionSpecs, such as {{'*.up': P(None, 'model')}}, got {describe(given)}."
        )
    return tuple((pattern, _axes(pattern, spec, mesh)) for pattern, spec in given.items())


def _axes(pattern: str, spec: Any, mesh: Mesh | None) -> Axes:
    axes = tuple(() if it is None else it if isinstance(it, tuple) else (it,) for it in spec)
    used = [name for each in axes for name in each]
    for name in used if mesh is not None else ():
        if name not in mesh.axis_names:  # type: ignore[union-attr]
            raise ArgumentError(
                f"shard_weights splits {pattern!r} along {name!r}, but the mesh has only the axes "
                f"{list(mesh.axis_names)}. Pass devices=jax.make_mesh(sizes, names) with that one."  # type: ignore[union-attr]
            )
        if used.count(name) > 1:
            raise ArgumentError(f"shard_weights splits {pattern!r} along {name!r} twice.")
    return axes


def specs_for(graph: Graph, patterns: Patterns, mesh: Mesh) -> Specs:
    """The first pattern that matches a parameter decides."""
    if isinstance(patterns, bool):
        return patterns
    specs: dict[str, tuple[str, Shape, Axes]] = {}
    for pattern, given in patterns:
        for name in sorted(matching(graph, "shard_weights", [pattern]) - specs.keys()):
            shape = parameter_shape(graph.parameters[name])
            # A bias is stored as one row, and a plain vector is what users think of.
            axes = ((), *given) if len(given) == 1 and shape[:-1] == (1,) else given
            start = f"shard_weights has the pattern {pattern!r}, but parameter {name!r}"
            if len(axes) > len(shape):
                raise ArgumentError(
                    f"{start} has shape {shape}, which is too few axes for a spec of {len(axes)}. "
                    "Narrow the pattern, or give that parameter one of its own before it."
                )
            axes += ((),) * (len(shape) - len(axes))
            for at, (length, names) in enumerate(zip(shape, axes, strict=True)):
                if length % (parts := math.prod(mesh.shape[each] for each in names)):
                    raise ArgumentError(
                        f"{start} has shape {shape}, whose axis {at} does not divide into the "
                        f"{parts} parts of {' and '.join(map(repr, names))}. Make it a multiple "
                        f"of {parts}, or split another axis."
                    )
            specs[name] = name, shape, axes
    return tuple(specs.values())


class WeightSharding:
    """The sharding of each weight, and of whatever is kept for it in the same shape."""

    def __init__(self, mesh: Mesh, specs: Specs) -> None:
        self._mesh, self._shards_all = mesh, specs is True
        self._specs = {} if isinstance(specs, bool) else {it[0]: (it[1], it[2]) for it in specs}
        self.are_whole = not specs
        self._known: dict[tuple[str, Shape], NamedSharding] = {}

    def of_weight(self, name: str, shape: Shape) -> NamedSharding:
        """That of a parameter. Axes of length 1 may have come or gone."""
        if (name, shape) not in self._known:
            axes = self._longest_axis(shape) if self._shards_all else self._as_given(name, shape)
            spec = spec_of(*(each or None for each in axes)) if any(axes) else spec_of()
            self._known[name, shape] = NamedSharding(self._mesh, spec)
        return self._known[name, shape]

    def of_state(self, state: Any) -> Any:
        """For each leaf of a pytree, that of the parameter whose name is in its path."""

        def of_leaf(path: Any, leaf: Any) -> NamedSharding:
            names = (name for name in _spans(dotted(path).split(".")) if name in self._specs)
            return self.of_weight(next(names, ""), jnp.shape(leaf))

        return jax.tree.map_with_path(of_leaf, state)

    def are_finite(self, state: Any) -> jax.Array:
        """In a program. Each device checks its shards, where XLA would all-reduce each array."""

        def faults(shards: Any) -> Any:
            own = jnp.float32(~all_finite(jax.tree.leaves(shards)))
            return jax.lax.psum(own, self._mesh.axis_names)  # type: ignore[no-untyped-call]

        specs = jax.tree.map(lambda each: each.spec, self.of_state(state))
        count = jax.shard_map(
            faults, mesh=self._mesh, in_specs=(specs,), out_specs=spec_of(), check_vma=False
        )
        return jnp.equal(count(state), 0)

    def sharded_size(self, state: Any) -> int:
        """The number of values in those leaves of a pytree that are not whole on every device."""
        pairs = zip(*map(jax.tree.leaves, (state, self.of_state(state))), strict=True)
        return sum(each.size for each, sharding in pairs if not sharding.is_fully_replicated)

    def _as_given(self, name: str, shape: Shape) -> Axes:
        declared, axes = self._specs.get(name, ((), ()))
        long = [(length, it) for length, it in zip(declared, axes, strict=True) if length != 1]
        if [length for length, _ in long] != [length for length in shape if length != 1]:
            return ()
        return tuple(() if length == 1 else long.pop(0)[1] for length in shape)

    def _longest_axis(self, shape: Shape) -> Axes:
        """Along all of the mesh if some axis divides, and otherwise along a part of it."""
        sizes = self._mesh.shape
        for names in (tuple(sizes), *((each,) for each in sorted(sizes, key=lambda n: -sizes[n]))):
            parts = math.prod(sizes[each] for each in names)
            dividing = [at for at, length in enumerate(shape) if length % parts == 0]
            if parts > 1 and dividing and math.prod(shape) >= _LEAST_TO_SHARD:
                return (*[()] * max(dividing, key=shape.__getitem__), names)
        return ()


def _spans(words: Sequence[str]) -> Iterator[str]:
    """The longest first."""
    for count in range(len(words), 0, -1):
        yield from (".".join(words[at : at + count]) for at in range(len(words) - count + 1))
