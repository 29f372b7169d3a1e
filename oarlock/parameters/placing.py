"""Putting an array on several devices, so that each process touches only its own shards."""

from functools import cache
from typing import Any

import jax

from oarlock.base.shards import Box, box_of, held_here, part_of


def lies_as(array: Any, sharding: Any) -> bool:
    """Whether it is on the devices already, in these shards."""
    if not isinstance(array, jax.Array):
        return False
    return array.sharding == sharding or array.sharding.is_equivalent_to(sharding, array.ndim)


def placed(array: Any, sharding: Any) -> jax.Array:
    """A NumPy, JAX or lazy array in these shards. It involves no other process.

    An array that is spread over processes must have them already.
    """
    result: jax.Array
    if lies_as(array, sharding):
        result = array
    elif isinstance(array := held_here(array), jax.Array) and sharding.is_fully_addressable:
        result = jax.device_put(array, sharding)
    elif isinstance(array, jax.Array) and sharding.is_fully_replicated:
        # NumPy could not hold a random key, whose copies must come in the sharding's order.
        devices = sharding.addressable_devices_indices_map(array.shape)
        copies = [jax.device_put(array, each) for each in devices]
        result = jax.make_array_from_single_device_arrays(array.shape, sharding, copies)
    else:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)

        @cache
        def part(box: Box) -> Any:
            return part_of(array, box).astype(dtype, copy=False)

        result = jax.make_array_from_callback(
            array.shape, sharding, lambda index: part(box_of(index, array.shape))
        )
        part.cache_clear()
    return result
