"""Apache SINGA's `Snapshot`. For a whole pool, `pool.save("x.bin")` and `parameters.load` do."""

import errno
import math
import os
import sys
import warnings
import weakref
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oarlock.base.checks import describe, flag, number, whole_number
from oarlock.base.errors import ArgumentError, MissingFileError, UnknownNameError, choices
from oarlock.base.files import PathLike, as_path, file_errors
from oarlock.parameters import ParameterPool
from oarlock.parameters.formats import singa
from oarlock.parameters.formats.common import check_text
from oarlock.proto.arrays import as_array

__all__ = ["FeedForwardNet", "Snapshot"]

_DRAFTS: weakref.WeakSet["_Draft"] = weakref.WeakSet()


class Snapshot:
    """Named arrays in `<f>.bin` and `<f>.desc`: to write if `mode` is true, else to read.

    What is written replaces the earlier files on `close()`, at the end of a `with` block, or as in
    SINGA when the object is dropped. After an error they stay as they were.

    `buffer_size` is what SINGA will be given, in MiB: a tensor that needs more is written, with a
    warning. `version` is that of the SINGA that will read, such as 3000 for 3.0.0. Below 1100 the
    suffix is `.model`, and from 2000 a SINGA_VERSION record comes first. After reading it is that
    record's value, or None.

    The names of SINGA's C++ class work too: `prefix` for `f`, `max_param_size` for `buffer_size`,
    the modes `kRead` and `kWrite`, and `Read` and `Write`.
    """

    kRead, kWrite = 0, 1

    def __init__(
        self,
        f: PathLike | None = None,
        mode: bool | int | None = None,
        buffer_size: float = 10,
        *,
        version: int = 1100,
        prefix: PathLike | None = None,
        max_param_size: float | None = None,
    ) -> None:
        given = prefix if f is None else f
        if given is None or not (f is None or prefix is None):
            raise ArgumentError("A Snapshot needs one prefix, as in Snapshot('model', True).")
        stem = as_path(given, "prefix")
        buffer_size = buffer_size if max_param_size is None else max_param_size
        self._buffer = number("buffer_size", buffer_size, above=0) * 2**20
        self._draft: _Draft | None = None
        self._arrays: dict[str, NDArray[Any]] | None = None
        self.version: int | None = None
        if flag("mode", mode):
            self.version = whole_number("version", version, least=1000, most=2**31 - 1)
            self._path = Path(f"{stem}{singa.SUFFIXES[self.version < 1100]}")
            self._draft = _Draft(self._path, self.version)
            weakref.finalize(self, self._draft.dropped)
            if self.version >= 2000:
                self.write(singa.VERSION_NAME, np.array([self.version], np.int32))
        else:
            self._path = _find(stem)
            self._arrays = singa.read_records(self._path)
            if singa.VERSION_NAME in self._arrays:
                self.version = int(np.nan_to_num(self._arrays.pop(singa.VERSION_NAME).flat[0]))

    def write(self, param_name: object, param_val: ArrayLike) -> None:
        """Add a float32, float64 or int32 array. A scalar is stored with the shape (1,)."""
        if self._draft is None or self._draft.writer is None:
            raise ArgumentError(f"The snapshot {self._path} is closed, or was opened for reading.")
        if isinstance(param_name, bytes):
            param_name = param_name.decode(errors="surrogateescape")
        name = str(param_name)
        size = self._draft.write(name, param_val)
        if size > self._buffer:
            warnings.warn(
                f"To read {name!r} from {self._path}, SINGA will need buffer_size="
                f"{math.ceil(size / 2**20)} or more.",
                stacklevel=2,
            )

    def read(self) -> dict[str, NDArray[Any]]:
        """Copies of all arrays in the file's order, row-major however they were stored."""
        if self._arrays is None:
            if self._draft is not None:
                # Whoever gave the wrong mode must not lose the snapshot that they meant to read.
                self._draft.refused = True
            raise ArgumentError(f"The snapshot {self._path} is closed, or was opened for writing.")
        return {name: array.copy() for name, array in self._arrays.items()}

    def Write(self, key: object, param: ArrayLike) -> None:
        """Add an array under the name `key`, as `write` does."""
        self.write(key, param)

    def Read(self) -> list[tuple[str, NDArray[Any]]]:
        """What `read` gives, as a list of (name, array) pairs."""
        return list(self.read().items())

    def close(self) -> None:
        """Put what was written in place, or let go of what was read."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._arrays = None
        if self._draft is not None:
            self._draft.finish(keep=error is None)


class _ParamSpec(NamedTuple):
    name: str


class FeedForwardNet:
    """A pool under the names with which SINGA's net of this name saves and loads its parameters.

    Example:
        FeedForwardNet(pool).save("model", 20)
        FeedForwardNet(pool).load("model", 20)
    """

    def __init__(self, pool: ParameterPool) -> None:
        if not isinstance(pool, ParameterPool):
            raise ArgumentError(f"pool must be a ParameterPool, got {describe(pool)}.")
        self._pool = pool

    def param_specs(self) -> list[_ParamSpec]:
        """For each parameter, something with its `name`."""
        return [_ParamSpec(name) for name in self._pool]

    def param_values(self) -> list[NDArray[Any]]:
        """The parameters in that order. Edits count until the next training step."""
        return [self._pool.get_parameter(name) for name in self._pool]

    def save(self, f: PathLike, buffer_size: float = 10) -> None:
        """Write all parameters as the snapshot with the prefix `f`."""
        with Snapshot(f, True, buffer_size) as snapshot:
            for name in self._pool:
                snapshot.write(name, self._pool[name])

    def load(self, f: PathLike, buffer_size: float = 10) -> None:
        """Give each parameter its value in the snapshot `f`. An error changes none of them."""
        stored = Snapshot(f, False, buffer_size).read()
        if missing := [name for name in self._pool if name not in stored]:
            raise UnknownNameError(
                f"The snapshot {f} has no {missing[0]!r}. {choices(missing[0], stored)}"
            )
        self._pool.update({name: stored[name] for name in self._pool})


class _Draft:
    """The files while they are written. It outlives its Snapshot, to finish them."""

    def __init__(self, path: Path, version: int) -> None:
        self._path, self._process = path, os.getpid()
        self._files: AbstractContextManager[singa.RecordWriter] = singa.record_writer(path, version)
        self.writer: singa.RecordWriter | None = self._files.__enter__()
        self.refused = False
        self.prefix = os.path.realpath(path.with_suffix(""))
        self._last_uncaught = id(getattr(sys, "last_value", None))
        _DRAFTS.add(self)

    def write(self, name: str, value: ArrayLike) -> int:
        assert self.writer is not None
        try:
            check_text([name])
            array = as_array(value, f"Tensor {name!r}")
            with file_errors("write", self._path):
                return self.writer.write(name, array)
        except ArgumentError:
            self.refused = True
            raise
        except BaseException:
            # Half a record may be in the file.
            self.finish(keep=False)
            raise

    def finish(self, keep: bool) -> None:
        if self.writer is not None:
            self.writer = None
            error = None if keep else GeneratorExit()
            self._files.__exit__(None if keep else GeneratorExit, error, None)

    def dropped(self) -> None:
        """An error may have kept the program from writing the rest, so then nothing is kept."""
        if self.writer is None or os.getpid() != self._process:
            return
        crashed = id(getattr(sys, "last_value", None)) != self._last_uncaught
        self.finish(keep=not (crashed or self.refused))
        if crashed or self.refused:
            warnings.warn(
                f"{self._path} was not written: there was an error, and no close().", stacklevel=1
            )


def _find(stem: Path) -> Path:
    with file_errors("read", stem):
        found = singa.find_records(stem)
        if found is None and stem.suffix in singa.SUFFIXES and stem.is_file():
            found = stem
    unfinished = any(at.writer and at.prefix == os.path.realpath(stem) for at in list(_DRAFTS))
    advice = "it is still open for writing. Call close() on the writer first"
    if found is None:
        reason = advice if unfinished else "it has no .bin or .model file"
        raise MissingFileError(errno.ENOENT, f"Cannot read the snapshot {stem}: {reason}.")
    if unfinished:
        warnings.warn(f"Reading the earlier snapshot {stem}, since {advice}.", stacklevel=3)
    return found
