"""Where a pool's arrays live, and how the compiled step takes and returns them.

The step donates the arrays that it takes, so they are gone until it puts their successors back.
Hold `lock` from `take` to `put`.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError, UnknownNameError, choices
from oarlock.parameters.interface import IParameterPool, ParameterFlag
from oarlock.parameters.loans import LentArray, lock, unlock
from oarlock.proto.shapes import Shape

_STORES: weakref.WeakSet["DeviceStore"] = weakref.WeakSet()


class FreedError(ArgumentError):
    """A parameter's values were used after `pool.free`."""


class _Freed(NamedTuple):
    """What stays of a parameter that was freed."""

    shape: Shape
    dtype: np.dtype[Any]


class Store(Protocol):
    """The inside of a pool."""

    lock: threading.RLock

    @property
    def owner(self) -> object:
        """The object that lives as long as these weights do."""

    def shapes(self) -> dict[str, Shape]:
        """Every parameter's shape, with no copy of its values."""

    def names(self) -> list[str]:
        """Every parameter's name."""

    def read(self, name: str) -> NDArray[Any]:
        """A copy."""

    def lend(self, name: str) -> NDArray[Any]:
        """An array whose edits count until the next step takes it."""

    def write(self, name: str, value: NDArray[Any]) -> None:
        """Check `value` and copy it in."""

    def check_write(self, name: str, value: NDArray[Any]) -> None:
        """Raise what `write` would, and change nothing."""

    def free(self, names: Sequence[str]) -> None:
        """Let go of the values. The names and shapes stay, and `write` gives them new ones."""

    def peek(self, names: Sequence[str]) -> list[jax.Array]:
        """The current values as float32, to read and not to donate."""

    def take(self, names: Sequence[str]) -> list[jax.Array]:
        """The current values as float32, for a step that will replace them."""

    def put(self, names: Sequence[str], values: Iterable[jax.Array]) -> None:
        """Keep a step's results, which may still be being computed."""

    def before_next_use(self, catch_up: Callable[[], None] | None) -> None:
        """Say that the values are behind. Until this is withdrawn with None, any use of them calls
        `catch_up` first, which must `put` the right ones.
        """


class DeviceStore:
    """Arrays that move to the device on first use and stay there.

    An array that was lent for editing is the parameter's true value until a step takes it.
    """

    def __init__(self, arrays: dict[str, NDArray[Any]]) -> None:
        """Keep `arrays`, which nothing else may refer to."""
        self.lock = threading.RLock()
        self._values: dict[str, Any] = dict(arrays)
        self._on_host = set(arrays)
        self._lent: set[str] = set()
        self._catch_up: Callable[[], None] | None = None
        _STORES.add(self)

    @property
    def owner(self) -> object:
        return self

    def shapes(self) -> dict[str, Shape]:
        return {name: value.shape for name, value in self._values.items()}

    def names(self) -> list[str]:
        return list(self._values)

    def read(self, name: str) -> NDArray[Any]:
        # A mere view of a device array would stop the step from reusing its memory.
        with self.lock:
            return np.array(_held(name, self._find(name)), order="C")

    def lend(self, name: str) -> NDArray[Any]:
        with self.lock:
            self._find(name)
            if name not in self._lent:
                self._values[name] = self.read(name).view(LentArray)
                self._on_host.add(name)
                self._lent.add(name)
            lent: NDArray[Any] = self._values[name]
            return lent

    def lend_again(self, name: str, array: LentArray) -> None:
        """Bring an array that a step has locked up to date, and let its edits count again."""
        with self.lock:
            current = _held(name, self._find(name))
            if name not in self._lent:
                unlock(array)
                array[...] = current
                self._values[name] = array
                self._on_host.add(name)
                self._lent.add(name)

    def write(self, name: str, value: NDArray[Any]) -> None:
        with self.lock:
            current = self._find(name)
            _check_write(name, current, value)
            if name in self._lent:
                current[...] = value
            else:
                self._values[name] = value.astype(current.dtype, order="C").reshape(current.shape)
                self._on_host.add(name)

    def check_write(self, name: str, value: NDArray[Any]) -> None:
        with self.lock:
            _check_write(name, self._find(name), value)

    def free(self, names: Sequence[str]) -> None:
        with self.lock:
            for name, value in [(name, self._find(name)) for name in names]:
                if name in self._lent:
                    lock(value)
                    self._lent.discard(name)
                self._values[name] = _Freed(value.shape, value.dtype)
                # This sends a step down the slow path, which refuses it.
                self._on_host.add(name)

    def peek(self, names: Sequence[str]) -> list[jax.Array]:
        with self.lock:
            self._make_current()
            if not self._on_host:
                return [self._values[name] for name in names]
            for name in self._on_host.intersection(names) - self._lent:
                if _held(name, self._values[name]).dtype == np.float32:
                    self._move_to_device(name)
            return [
                _upload(self._values[name]) if name in self._on_host else self._values[name]
                for name in names
            ]

    def take(self, names: Sequence[str]) -> list[jax.Array]:
        self._make_current()
        if self._on_host:
            for name in self._on_host.intersection(names):
                self._move_to_device(name)
        return [self._values[name] for name in names]

    def put(self, names: Sequence[str], values: Iterable[jax.Array]) -> None:
        self._values.update(zip(names, values, strict=True))

    def before_next_use(self, catch_up: Callable[[], None] | None) -> None:
        self._catch_up = catch_up

    def _make_current(self) -> None:
        if self._catch_up is not None:
            self._catch_up()

    def _move_to_device(self, name: str) -> None:
        on_host = _held(name, self._values[name])
        self._values[name] = _upload(on_host, is_private=name not in self._lent)
        lock(on_host)
        self._on_host.discard(name)
        self._lent.discard(name)

    def _find(self, name: str) -> Any:
        self._make_current()
        if name not in self._values:
            raise UnknownNameError(
                f"The pool has no parameter {name!r}. {choices(name, self._values)}"
            )
        return self._values[name]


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

    def lend(self, name: str) -> NDArray[Any]:
        return self._pool.get_parameter(name, ParameterFlag.READ_WRITE)

    def write(self, name: str, value: NDArray[Any]) -> None:
        target = self.lend(name)
        _check_write(name, target, value)
        target[...] = value

    def check_write(self, name: str, value: NDArray[Any]) -> None:
        _check_write(name, np.asarray(self._read(name)), value)

    def free(self, names: Sequence[str]) -> None:
        raise ArgumentError(
            f"{type(self._pool).__name__} keeps its own arrays, so oarlock cannot free them."
        )

    def peek(self, names: Sequence[str]) -> list[jax.Array]:
        return [_upload(self._read(name)) for name in names]

    take = peek

    def put(self, names: Sequence[str], values: Iterable[jax.Array]) -> None:
        # All are fetched first, so that a pool which raises is not left between two steps.
        targets = [self._pool.get_parameter(name, ParameterFlag.WRITE_ONLY) for name in names]
        for name, target in zip(names, targets, strict=True):
            is_array = isinstance(target, np.ndarray) and target.flags.writeable
            if not (is_array and target.dtype in (np.float32, np.float64)):
                raise self._cannot_write(name)
        for name, target, value in zip(names, targets, values, strict=True):
            target[...] = value
            if not self._writes_checked and not np.array_equal(
                self._read(name), target, equal_nan=True
            ):
                raise self._cannot_write(name)
        self._writes_checked = True

    def before_next_use(self, catch_up: Callable[[], None] | None) -> None:
        if catch_up is not None:
            catch_up()

    def _read(self, name: str) -> NDArray[Any]:
        return self._pool.get_parameter(name, ParameterFlag.READ_ONLY)

    def _cannot_write(self, name: str) -> ArgumentError:
        return ArgumentError(
            f"{type(self._pool).__name__} cannot receive trained values for {name!r}. With a write "
            "flag, get_parameter must return the pool's own writable array, not a copy, and of "
            "float32 or float64: small updates would be lost in less."
        )


def bytes_on_host() -> int:
    """The size of the weights that all pools hold as NumPy arrays, and not on a device."""
    values = [value for store in list(_STORES) for value in list(store._values.values())]
    return sum(value.nbytes for value in values if isinstance(value, np.ndarray))


def _held(name: str, value: Any) -> Any:
    if isinstance(value, _Freed):
        raise FreedError(
            f"Parameter {name!r} was freed. Give it values again with pool[name] = array, or with "
            "pool.update."
        )
    return value


def _check_write(name: str, current: Any, value: NDArray[Any]) -> None:
    # A bias is stored as one row, and a plain vector is what users have.
    if current.shape not in (value.shape, (1, *value.shape)):
        raise ArgumentError(
            f"Parameter {name!r} has shape {current.shape}, but the array given has shape "
            f"{value.shape}. Reshape or transpose it."
        )
    if (current.dtype.kind == "O") != (value.dtype.kind == "O"):
        raise ArgumentError(f"Parameter {name!r} cannot change between numbers and byte strings.")
    if current.dtype.kind in "biu" and not _fits(value, current.dtype):
        raise ArgumentError(
            f"Parameter {name!r} is {current.dtype}, which cannot hold the values given. "
            "Make the pool from floating-point arrays."
        )


def _fits(value: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    with np.errstate(invalid="ignore"):
        return np.array_equal(value.astype(dtype), value)


def _upload(value: NDArray[Any], *, is_private: bool = False) -> jax.Array:
    """On the CPU, device_put may share memory, so it gets a copy of an array that others hold."""
    convert = np.asarray if is_private else np.array
    uploaded: jax.Array = jax.device_put(convert(value, np.float32, order="C"))
    return uploaded
