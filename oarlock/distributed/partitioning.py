"""Keeping a program from those operations that XLA gets wrong when it shards them.

It pads an axis of a scatter that the devices do not divide, as in the gradient of `table[ids[1:]]`,
and can then add the padding to the first row. And it does not clamp the start of a dynamic slice as
one device does, so it reads other rows (openxla/xla#49122) or drops an update (openxla/xla#49118).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from oarlock.backend.rewrite import as_call, with_equations_changed
from oarlock.distributed.exchange import spec_of
from oarlock.distributed.mesh import Layout

_FREE = spec_of.UNCONSTRAINED


def safely_partitioned(layout: Layout, function: Callable[[], Any]) -> Any:
    """`function()`, with slices that start in bounds and scatters that are split evenly."""
    return with_equations_changed(partial(_safe, layout), function)


def _safe(layout: Layout, equation: Any) -> Any:
    name = equation.primitive.name
    if name in ("dynamic_slice", "dynamic_update_slice"):
        return _in_bounds(equation)
    if name.startswith("scatter"):
        return _even(layout, equation)
    return equation if name == "shard_map" else None


def _in_bounds(equation: Any) -> Any:
    shape = equation.invars[0].aval.shape
    arrays = len(equation.invars) - len(shape)
    sizes = equation.params["slice_sizes"] if arrays == 1 else equation.invars[1].aval.shape

    def clamped(*operands: jax.Array) -> Any:
        starts = [
            jnp.clip(start, 0, min(length - size, np.iinfo(start.dtype).max))
            for start, length, size in zip(operands[arrays:], shape, sizes, strict=True)
        ]
        return equation.primitive.bind(*operands[:arrays], *starts, **equation.params)

    return as_call(clamped, equation)


def _even(layout: Layout, equation: Any) -> Any:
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
