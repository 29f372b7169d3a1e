"""The pool as users see it: a mapping from names to NumPy arrays."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from oarlock.base import checks
from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError, StaleEventError
from oarlock.base.files import PathLike
from oarlock.base.shards import LazyArray, is_global
from oarlock.base.tables import html_table
from oarlock.base.urls import Location, as_location
from oarlock.parameters.copies import note_assigned, watched
from oarlock.parameters.files import on_host
from oarlock.parameters.foreign import ForeignStore
from oarlock.parameters.formats.choice import read_any, write_any
from oarlock.parameters.interface import IParameterPool, ParameterFlag
from oarlock.parameters.listing import NUMBER_COLUMNS, listing
from oarlock.parameters.matching import UpdateReport, match
from oarlock.parameters.packed import with_integers_unpacked
from oarlock.parameters.store import DeviceStore, FreedError, Store
from oarlock.proto import ModelConfig


class ParameterPool(IParameterPool, Mapping[str, NDArray[Any]]):
    """Named weights, which stay on the device between uses.

    `pool[name]` is a NumPy copy, and `pool[name] = array` checks the shape and copies it in.
    `ParameterPool(other)` copies any mapping of names to arrays, another pool included.

    Args:
        arrays: The values, by name.

    Example:
        >>> import numpy as np
        >>> from oarlock import parameters
        >>> pool = parameters.ParameterPool({"w": np.zeros((2, 3), np.float32)})
        >>> pool["w"] = pool["w"] + 1
        >>> pool["w"].sum().item()
        6.0
    """

    # In a pool from a Caffe file, the blobs that a layer only shares with an earlier one.
    _repeats: frozenset[str] = frozenset()
    # In a pool from `create`, the half-precision parameters that training would make float32.
    _masters: frozenset[str] = frozenset()
    # In a pool from `create`, the further names that the model has for a tied parameter.
    _ties: Mapping[str, Sequence[str]] = MappingProxyType({})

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
            note_assigned(name)
            return self._store.lend(name)
        copy = self._store.read(name)
        copy.flags.writeable = False
        return copy

    def get_names(self) -> list[str]:
        """The names of all parameters, in the topology's order."""
        return self._store.names()

    def save(
        self, path: PathLike, format: str | None = None, *, topology: ModelConfig | None = None
    ) -> None:
        """Write all parameters atomically, in the `format` that is named, or else by the suffix.

        `.safetensors` is the native format. `topology` goes into a merged Paddle model. `path` may
        be an fsspec URL, as in `pool.save("s3://bucket/weights.safetensors")`.

        Args:
            path: The file or the URL.
            format: The name of a format, where the suffix does not tell it.
            topology: The model, for a format that holds it too.

        Example:
            >>> import numpy as np
            >>> from oarlock import parameters
            >>> pool = parameters.ParameterPool({"w": np.ones((2, 3))})
            >>> pool.save("weights.safetensors")
            >>> parameters.load("weights.safetensors")["w"].shape
            (2, 3)
        """
        with self._store.lock:
            arrays = {name: self._store.read(name) for name in self}
        write_any(arrays, path, format, topology)

    def update(
        self,
        other: Mapping[str, ArrayLike] | IParameterPool | PathLike,
        *,
        strict: bool = True,
        skip: str | Sequence[str] = (),
    ) -> UpdateReport:
        """Copy in, by name, the values of a pool, a dict, or a path that `parameters.load` takes.

        A name that is missing, extra or of another shape is an error, and nothing is copied. Axes
        of length 1 do not matter, and a flat array fits any shape of its size. Nor does a base
        model's prefix on one side, or the name under which a tied weight is stored.

        Args:
            other: The values, or their path.
            strict: If false, all that fits is copied, and the report lists the rest.
            skip: Names or patterns, of the pool's or the other's, to leave out.

        Example:
            >>> import numpy as np
            >>> from oarlock import parameters
            >>> pool = parameters.ParameterPool({"body.w": np.zeros(2), "head.w": np.zeros(3)})
            >>> report = pool.update({"body.w": np.ones(2), "head.w": np.ones(9)}, skip="head.*")
            >>> pool["body.w"].tolist(), pool["head.w"].tolist()
            ([1.0, 1.0], [0.0, 0.0, 0.0])
        """
        strict, skip = checks.flag("strict", strict), [skip] if isinstance(skip, str) else skip
        if not (isinstance(skip, Sequence) and all(isinstance(each, str) for each in skip)):
            raise ArgumentError(f"skip must be a list of names or patterns, got {describe(skip)}.")
        what = "given"
        if is_path := isinstance(other, str | os.PathLike):
            what, other = f"in {as_location(other)}", load(other)
        if not isinstance(other, Mapping | IParameterPool):
            raise ArgumentError(
                f"update takes a pool, a dict of arrays or a path, got {describe(other)}."
            )
        source = store_of(other if isinstance(other, IParameterPool) else ParameterPool(other))
        shapes = self._store.shapes()
        source = with_integers_unpacked(source, self._store)
        report = match(
            shapes,
            source.shapes(),
            repeats=getattr(other, "_repeats", ()),
            skip=skip,
            ties=self._ties,
            are_equal=lambda a, b: np.array_equal(source.read(a), source.read(b)),
        )
        if is_path and not report.updated:
            raise ConfigError(f"None of the weights {what} fit the pool: {report}.")
        if strict and not report.complete:
            raise ConfigError(
                f"The weights {what} do not fit the pool, so none were copied: {report}. Leave "
                "some out with skip=, or to copy all that fit, pass strict=False."
            )
        values = {
            name: _numbers(name, source.read(report.renamed.get(name, name))).reshape(shapes[name])
            for name in report.updated
        }
        with self._store.lock:
            for name, value in values.items():
                self._store.check_write(name, value)
            for name in report.updated:
                self._write_unrounded(name, values.pop(name))
        return report

    def _write_unrounded(self, name: str, value: NDArray[Any]) -> None:
        """A saved float32 master stays one, so that training goes on from where it was."""
        store = self._store
        store.write(name, value)
        may_be_master = name in self._masters and value.dtype == np.float32
        if may_be_master and not np.array_equal(store.read(name), value, equal_nan=True):
            store.free([name])
            store.put({name: jnp.asarray(value)})

    def free(self, names: str | Iterable[str]) -> None:
        """Give back the memory of these parameters. Until they are written, using them is an error.

        Their names and shapes stay. If a name is unknown, nothing is freed.
        """
        if not isinstance(names, Iterable):
            raise ArgumentError(f"names must be a name or a list of them, got {describe(names)}.")
        self._store.free([names] if isinstance(names, str) else list(names))

    def __getitem__(self, name: str) -> NDArray[Any]:
        return watched(self._store.owner, name, self._store.read(name))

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

    def _repr_html_(self) -> str | None:
        try:
            rows, totals = listing((name, self._unless_freed(name)) for name in self)
        except StaleEventError:
            return None
        return html_table(rows, NUMBER_COLUMNS, totals)

    def _view(self, name: str) -> NDArray[Any]:
        """A parameter's values, with no copy if the host has them. They must not be kept."""
        with self._store.lock:
            return on_host(self._store.peek(name))

    def _unless_freed(self, name: str) -> NDArray[Any] | None:
        try:
            return self[name]
        except FreedError:
            return None

    # Mapping would compare the arrays with ==, which has no truth value.
    __eq__ = object.__eq__
    __hash__ = object.__hash__


def load(path: PathLike, *, averaged: bool = False) -> ParameterPool:
    """Read a pool from a weight file in any format, told by its content, or from a folder.

    The folder may be a checkpoint, a run (its newest checkpoint), a Paddle pass or `save_dir`, or
    a Hugging Face model's, whose safetensors may be sharded.
    A run with `EarlyStopping(restore_best=True)` gives its best weights so far, and one of
    `oarlock train --ema` its averages. `averaged` takes those of any run that was trained with
    `ema=`. `path` may be an fsspec URL, as in `parameters.load("s3://bucket/run")`.

    Args:
        path: The file, the folder or the URL.
        averaged: Take a run's moving averages in place of its weights.

    Example:
        >>> import numpy as np
        >>> from oarlock import parameters
        >>> parameters.ParameterPool({"w": np.ones((2, 3))}).save("weights.safetensors")
        >>> parameters.load("weights.safetensors")
        <ParameterPool 'w': (2, 3)>
    """
    return load_at(as_location(path), averaged=checks.flag("averaged", averaged))


def load_at(path: Location, *, averaged: bool = False) -> ParameterPool:
    """`load`, for arguments that have been checked."""
    _, weights = read_any(path, averaged=averaged)
    pool = pool_that_owns(weights.arrays)
    pool._repeats = weights.repeats
    return pool


def pool_that_owns(arrays: Mapping[str, Any]) -> ParameterPool:
    """A pool of arrays that nothing else refers to, which therefore need no copy."""
    pool = ParameterPool({})
    pool._store = DeviceStore(
        {
            name: each if isinstance(each, LazyArray) or is_global(each) else _numbers(name, each)
            for name, each in arrays.items()
        }
    )
    return pool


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
    note_assigned(name)
    try:
        array = np.asarray(value)
    except ValueError:
        array = None
    # Caffe2 keeps such things as a vocabulary among its weights.
    if array is not None and array.dtype.kind in "OS" and _are_bytes(array):
        return array.astype(object)
    # bfloat16 and int4 are numbers to JAX alone.
    if array is None or not (array.dtype.kind == "b" or _is_number(array.dtype)):
        raise ArgumentError(f"Parameter {name!r} needs an array of numbers, got {describe(value)}.")
    return array


def _is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind != "m" and jnp.issubdtype(dtype, jnp.number)


def _are_bytes(array: NDArray[Any]) -> bool:
    return all(isinstance(each, bytes) for each in array.flat)
