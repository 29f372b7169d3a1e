"""Keeping XLA from splitting a scatter unevenly, as it may for the gradient of `table[ids[1:]]`.

It pads an axis that the devices do not divide, and can then add the padding to the first row.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding

from oarlock.backend.rewrite import as_call, with_equations_changed
from oarlock.distributed.exchange import spec_of
from oarlock.distributed.mesh import Layout

_FREE = spec_of.UNCONSTRAINED


def with_even_scatters(layout: Layout, function: Callable[[], Any]) -> Any:
    """`function()`, in which no axis of a scatter's indices is split unless it divides."""
    return with_equations_changed(partial(_even, layout), function)


def _even(layout: Layout, equation: Any) -> Any:
    if equation.primitive.name == "shard_map":
        return equation
    if not equation.primitive.name.startswith("scatter"):
        return None
    numbers, (_, indices, updates) = equation.params["dimension_numbers"], equation.invars
    axes = _axes(layout, indices.aval.shape[:-1], numbers.scatter_indices_batching_dims)
    if all(each is _FREE for each in axes):
        return equation
    shared = iter(axes)
    of_updates = [
        _FREE if at in numbers.update_window_dims else next(shared)
        for at in range(updates.aval.ndim)
    ]
    shardings = [NamedSharding(layout.mesh, spec_of(*it)) for it in ([*axes, None], of_updates)]

    def scatter(operand: jax.Array, *others: jax.Array) -> Any:
        held = map(jax.lax.with_sharding_constraint, others, shardings)
        return equation.primitive.bind(operand, *held, **equation.params)

    return as_call(scatter, equation)


def _axes(layout: Layout, shape: tuple[int, ...], batching: tuple[int, ...]) -> list[Any]:
    """The operand has the `batching` axes too, so their padding goes into its own."""
    samples = next((at for at, it in enumerate(shape) if it % layout.parts == 0), None)
    return [
        _FREE
        if at in batching or length % layout.mesh.size == 0
        else (layout.sample_sharding.spec[0] if at == samples and not batching else None)
        for at, length in enumerate(shape)
    ]
