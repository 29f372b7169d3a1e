"""Named arrays as bytes, to send to other processes, and checksums to compare them by."""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.base.shards import held_here


def packed(arrays: Mapping[str, NDArray[Any]], note: Any = None) -> bytes:
    """The arrays, with a `note` of plain JSON."""
    index = [(name, each.dtype.name, each.shape) for name, each in arrays.items()]
    head = json.dumps([note, index]).encode() + b"\n"
    return b"".join([head, *(each.tobytes() for each in arrays.values())])


def unpacked(data: bytes) -> tuple[dict[str, NDArray[Any]], Any]:
    """The arrays, which are read-only, and the note."""
    offset = data.index(b"\n") + 1
    note, index = json.loads(data[:offset])
    arrays = {}
    for name, dtype, shape in index:
        arrays[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[name].nbytes
    return arrays, note


def narrowed(field: NDArray[Any]) -> NDArray[Any]:
    """A batch's field as its checksum reads it: contiguous, and in 32 bits if it has 64.

    The first release fed 32 bits even under x64, and its checkpoints' checksums must still match.
    """
    if field.itemsize < 8 or field.dtype == np.complex64:
        return np.ascontiguousarray(field)
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(field, f"{field.dtype.kind}{field.itemsize // 2}")


def checksum(array: Any) -> int:
    """Of the bytes of an array that this process holds whole."""
    array = held_here(array)
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    # A copy, since a mere view of a device array would stop a step from reusing its memory.
    return zlib.crc32(np.array(array, order="C").reshape(-1).view(np.uint8).data)
