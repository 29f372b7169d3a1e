"""The rewrite that puts native kernels in place of the operations that they compute.

It works on a model's forward jaxpr, before differentiation, where a normalization or an attention
is still whole. It goes by operations and shapes, so it serves every kind of model alike.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax

from oarlock.backend.device import is_cpu
from oarlock.backend.native import library
from oarlock.backend.patterns.closures import has_closed_rule
from oarlock.backend.patterns.evaluation import PATTERNS, bind, evaluate, run_graph
from oarlock.backend.patterns.graph import Graph
from oarlock.backend.patterns.meshes import patterns_for
from oarlock.backend.patterns.sums import sums
from oarlock.backend.patterns.updates import LARGE, guarded_updates, unguarded_updates

S = TypeVar("S")
T = TypeVar("T")


def with_kernels(function: Callable[[], T], arrays: Any) -> T:
    """`function()`, which gives a pytree of arrays, with native kernels where they can run.

    `arrays` is a pytree of what it reads, which shows whether it is traced, and for what devices.
    """
    mesh = _mesh_for_kernels(jax.tree.leaves(arrays))
    if mesh is None or not (patterns := PATTERNS if mesh.empty else patterns_for(mesh)):
        return function()
    traced, as_result = _traced(function)
    return function() if has_closed_rule(traced) else as_result(evaluate(traced, (), patterns))


def with_updates_in_place(step: Callable[[], T], weights: Any) -> T:
    """`step()`, which checks new `weights` by `jax.jit(all_finite)` and then chooses new or old."""
    if not _has_large_arrays(weights):
        return step()
    traced, as_result = _traced(step)
    graph = Graph(traced)
    return as_result(run_graph(graph, sums(graph) | guarded_updates(graph), bind))


def with_state_in_place(step: Callable[[S], tuple[S, T]], state: S) -> tuple[S, T]:
    """`step(state)`, which checks nothing, and whose first result takes the place of `state`."""
    if not _has_large_arrays(state):
        return step(state)
    traced, as_result = _traced(step, state)
    graph = Graph(traced)
    return as_result(run_graph(graph, unguarded_updates(graph), bind, *jax.tree.leaves(state)))


def _has_large_arrays(arrays: Any) -> bool:
    large = [each for each in jax.tree.leaves(arrays) if each.size >= LARGE]
    return (mesh := _mesh_for_kernels(large)) is not None and bool(mesh.empty)


def _traced(function: Callable[..., T], *given: Any) -> tuple[Any, Callable[[list[Any]], T]]:
    """Its jaxpr, and what makes its result of that jaxpr's outputs."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*given)
    return traced, partial(jax.tree.unflatten, jax.tree.structure(shapes))


def _mesh_for_kernels(leaves: list[Any]) -> Any:
    """That of the traced ones, which is empty on one device. None where no kernel can run."""
    types = [jax.typeof(each) for each in leaves if isinstance(each, jax.core.Tracer)]
    if not types or jax.config.jax_disable_jit or not is_cpu():  # type: ignore[attr-defined]
        return None
    if library.in_use() == library.PLAIN or any(
        type(n) is not int for it in types for n in it.shape
    ):
        return None
    return max((each.sharding.mesh for each in types), key=lambda mesh: not mesh.empty)
