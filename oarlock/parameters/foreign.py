"""Training with a pool of the user's own class."""

import hashlib
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError
from oarlock.parameters.interface import IParameterPool, ParameterFlag
from oarlock.parameters.store import Arrays, Conversions, Place, copy_on_device
from oarlock.parameters.writing import require_writable
from oarlock.proto.shapes import Shape


class ForeignStore:
    """A user's own pool. It may change unseen at any time, so each step copies in and out."""

    def __init__(self, pool: IParameterPool) -> None:
        self.lock = threading.RLock()
        self._pool = pool
        self._writes_checked = False

    @property
    def owner(self) -> object:
        return self._pool

    def shapes(self) -> dict[str, Shape]:
        return {name: np.shape(self._read(name)) for name in self._pool.get_names()}

    def names(self) -> list[str]:
        return list(self._pool.get_names())

    def read(self, name: str) -> NDArray[Any]:
        return np.array(self._read(name), order="C")

    def peek(self, name: str) -> Any:
        return np.asarray(self._read(name))

    def version(self, name: str) -> object:
        array = np.ascontiguousarray(self._read(name))
        content = (
            array.tobytes() if array.dtype.hasobject else array.reshape(-1).view(np.uint8).data
        )
        return array.dtype, array.shape, hashlib.sha256(content).digest()

    def lend(self, name: str) -> NDArray[Any]:
        return self._pool.get_parameter(name, ParameterFlag.READ_WRITE)

    def write(self, name: str, value: NDArray[Any]) -> None:
        target = self.lend(name)
        require_writable(name, target, value := np.asarray(value))
        target[...] = value

    def edits(self) -> int | None:
        return None

    def check_write(self, name: str, value: NDArray[Any]) -> None:
        require_writable(name, np.asarray(self._read(name)), value)

    def free(self, names: Sequence[str]) -> None:
        raise ArgumentError(
            f"{type(self._pool).__name__} keeps its own arrays, so oarlock cannot free them."
        )

    def get(self, names: Sequence[str], place: Place | None = None) -> Arrays:
        return self.donate(names, None, place)

    def donate(
        self,
        names: Sequence[str],
        conversions: Conversions | None = None,
        place: Place | None = None,
        frozen: Collection[str] = (),
    ) -> Arrays:
        arrays = {name: np.asarray(self._read(name)) for name in names}
        arrays |= {name: convert(arrays[name]) for name, convert in (conversions or {}).items()}
        return {name: copy_on_device(name, each, place) for name, each in arrays.items()}

    def put(self, arrays: Mapping[str, jax.Array]) -> None:
        # All are fetched first, so that a pool which raises is not left between two steps.
        targets = {
            name: self._pool.get_parameter(name, ParameterFlag.WRITE_ONLY) for name in arrays
        }
        for name, target in targets.items():
            is_array = isinstance(target, np.ndarray) and target.flags.writeable
            if not (is_array and np.can_cast(arrays[name].dtype, target.dtype)):
                raise self._cannot_write(name, arrays[name].dtype)
        for name, target in targets.items():
            target[...] = arrays[name]
            if not self._writes_checked and self.read(name).tobytes() != target.tobytes():
                raise self._cannot_write(name, arrays[name].dtype)
        self._writes_checked = True

    def recall(self) -> None:
        """It keeps none on a device."""

    def make_current(self) -> None:
        """It is never behind."""

    def before_next_use(self, catch_up: Callable[[], None] | None) -> None:
        if catch_up is not None:
            catch_up()

    def _read(self, name: str) -> NDArray[Any]:
        return self._pool.get_parameter(name, ParameterFlag.READ_ONLY)

    def _cannot_write(self, name: str, dtype: np.dtype[Any]) -> ArgumentError:
        return ArgumentError(
            f"{type(self._pool).__name__} cannot receive trained values for {name!r}. With a write "
            "flag, get_parameter must return the pool's own writable array, not a copy, and of "
            f"{dtype} or wider: small updates would be lost in less."
        )
