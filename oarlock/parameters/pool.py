"""The pool as users see it: a mapping from names to NumPy arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError
from oarlock.base.files import PathLike, as_path
from oarlock.parameters.checkpoints import read_newest
from oarlock.parameters.files import read_weights, write_weights
from oarlock.parameters.interface import IParameterPool, ParameterFlag
from oarlock.parameters.store import DeviceStore, ForeignStore, Store


class ParameterPool(IParameterPool, Mapping[str, NDArray[Any]]):
    """Named weights, which stay on the device between uses.

    `pool[name]` is a NumPy copy, and `pool[name] = array` checks the shape and copies it in.
    `ParameterPool(other)` copies any mapping of names to arrays, another pool included.
    """

    def __init__(self, arrays: Mapping[str, ArrayLike]) -> None:
        if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
            raise ArgumentError(
                f"A pool is made from a dict of names and arrays, got {describe(arrays)}. "
                "For a topology's parameters, call parameters.create(topology)."
            )
        self._store: Store = DeviceStore(
            {name: _numbers(name, arrays[name]).copy() for name in arrays}
        )

    def get_parameter(
        self, name: str, flag: ParameterFlag = ParameterFlag.READ_WRITE
    ) -> NDArray[Any]:
        """A read-only copy, or with a write flag an array to edit in place.

        Edits count until the next training step. That step makes the array read-only, so a late
        write fails rather than gets lost.
        """
        if flag not in (
            ParameterFlag.READ_ONLY,
            ParameterFlag.WRITE_ONLY,
            ParameterFlag.READ_WRITE,
        ):
            raise ArgumentError(f"flag must be a ParameterFlag, got {describe(flag)}.")
        if flag & ParameterFlag.WRITE_ONLY:
            return self._store.lend(name)
        copy = self._store.read(name)
        copy.flags.writeable = False
        return copy

    def get_names(self) -> list[str]:
        """The names of all parameters, in the topology's order."""
        return self._store.names()

    def save(self, path: PathLike) -> None:
        """Write all parameters to a `.safetensors` file, atomically."""
        with self._store.lock:
            arrays = dict(self)
        write_weights(arrays, as_path(path))

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._store.read(name)

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        self._store.write(name, _numbers(name, value))

    def __contains__(self, name: object) -> bool:
        return name in self._store.names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.names())

    def __len__(self) -> int:
        return len(self._store.names())

    def __reduce__(self) -> tuple[Any, ...]:
        # copy.copy and copy.deepcopy both give a pool that trains on its own.
        return ParameterPool, (dict(self),)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name!r}: {shape}" for name, shape in self._store.shapes().items())
        return f"<{type(self).__name__} {shapes}>"

    # Mapping would compare the arrays with ==, which has no truth value.
    __eq__ = object.__eq__
    __hash__ = object.__hash__


def load(path: PathLike) -> ParameterPool:
    """Read a pool from a safetensors file of any suffix, a checkpoint, or a run's newest one."""
    source = as_path(path)
    return ParameterPool(read_newest(source).weights if source.is_dir() else read_weights(source))


def store_of(pool: object) -> Store:
    """The trainer's access to any pool."""
    if isinstance(pool, ParameterPool):
        return pool._store
    if isinstance(pool, IParameterPool):
        return ForeignStore(pool)
    raise ArgumentError(
        f"parameters must be a parameter pool, got {type(pool).__name__}. Make one with "
        "parameters.create(topology), parameters.load(path) or parameters.ParameterPool(arrays)."
    )


def _numbers(name: str, value: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError:
        array = None
    # bfloat16 is floating to JAX alone.
    if array is None or not (
        array.dtype.kind in "biuf" or jnp.issubdtype(array.dtype, jnp.floating)
    ):
        raise ArgumentError(
            f"Parameter {name!r} needs an array of real numbers, got {describe(value)}."
        )
    return array
