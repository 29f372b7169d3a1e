"""Where a pool's arrays live, and how the compiled step takes and returns them.

A step donates its arrays, so they are gone until it puts their successors back. From `donate` to
`put`, hold `lock`, or have `before_next_use` bring them back on demand.
"""

import gc
import threading
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError, UnknownNameError, choices
from oarlock.base.ranks import world_size
from oarlock.base.shards import LazyArray, held_here, is_global, is_spread
from oarlock.parameters.loans import LentArray, lock, unlock
from oarlock.parameters.placing import lies_as, placed
from oarlock.parameters.writing import require_writable
from oarlock.proto.shapes import Shape

Arrays = dict[str, jax.Array]

Conversions = Mapping[str, Callable[[Any], Any]]
"""By name, what gives a NumPy or JAX array the form that it is trained in, or else returns it."""

Place = Callable[[str, Shape], Any]
"""Gives the sharding in which a parameter of this name and shape is to be used."""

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

    def peek(self, name: str) -> Any:
        """The NumPy, JAX or lazy array itself, to look at while `lock` is held."""

    def version(self, name: str) -> object:
        """Something that equals what it was before only if the values have not changed since."""

    def lend(self, name: str) -> NDArray[Any]:
        """An array whose edits count until it is next donated."""

    def write(self, name: str, value: NDArray[Any]) -> None:
        """Check `value` and copy it in."""

    def edits(self) -> int | None:
        """A count that rises when weights are written. None while they may change unseen."""

    def check_write(self, name: str, value: NDArray[Any]) -> None:
        """Raise what `write` would, and change nothing."""

    def free(self, names: Sequence[str]) -> None:
        """Let go of the values. The names and shapes stay, and `write` gives them new ones."""

    def get(self, names: Sequence[str], place: Place | None = None) -> Arrays:
        """The current values on the device, in their own dtypes. They must not be donated."""

    def donate(
        self,
        names: Sequence[str],
        conversions: Conversions | None = None,
        place: Place | None = None,
        frozen: Collection[str] = (),
    ) -> Arrays:
        """The current values, for a step that may replace them. Their loans end.

        What `conversions` make of some of them stays in the pool. The step only reads `frozen`.
        """

    def put(self, arrays: Mapping[str, jax.Array]) -> None:
        """Keep a step's results, which may still be being computed."""

    def recall(self) -> None:
        """Bring back the arrays that a `place` has moved, for use on the default device."""

    def make_current(self) -> None:
        """Have a trainer that is ahead of the pool put its results in."""

    def before_next_use(self, catch_up: Callable[[], None] | None) -> None:
        """Say that the values are behind. Until this is withdrawn with None, any use of them calls
        `catch_up` first, which must `put` the right ones.
        """


class DeviceStore:
    """Arrays that move to the device on first use and stay there.

    An array that was lent for editing is the parameter's true value until it is donated.

    Attributes:
        gather: From the name and the array of a spread parameter, gives the whole of it.
        offered: By name, the arrays whose shards another process may ask for, the newest first.
    """

    def __init__(self, arrays: dict[str, Any]) -> None:
        """Keep `arrays`, which nothing else may refer to, unless they are read-only."""
        self.lock = threading.RLock()
        self._versions: dict[str, object] = {}
        self._values: dict[str, Any] = dict(arrays)
        # The device's copies of those arrays that JAX would narrow, as it does float64.
        self._narrowed: Arrays = {}
        self._lent: set[str] = set()
        self._edits = 0
        # These may be another owner's memory, on the CPU's device too, so they are never donated.
        self._shared = {
            name
            for name, each in arrays.items()
            if isinstance(each, np.ndarray) and not each.flags.writeable
        }
        self.gather: Callable[[str, jax.Array], LazyArray] | None = None
        # Until the next step: shards that were replaced here, which another process may yet ask
        # for, those that were last cut from a lent array, and the whole arrays that were made of
        # shards for use on one device.
        self._retired: Arrays = {}
        self._cut: Arrays = {}
        self._whole: Arrays = {}
        self.offered = self._values, self._cut, self._retired
        self._written: set[str] = set()
        # With several processes, the checksum of each lent array when it was last looked at.
        self._loan_sums: dict[str, int] = {}
        self._catch_up: Callable[[], None] | None = None
        # Since `mark`, the values that have been replaced. The count of edits and `_cut` then.
        self._replaced: dict[str, Any] | None = None
        self._edits_at_mark = 0
        self._cut_at_mark: Arrays = {}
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
            value = self.peek(name)
            return np.asarray(value) if isinstance(value, LazyArray) else np.array(value, order="C")

    def peek(self, name: str) -> Any:
        if not is_spread(value := _held(name, self._find(name))):
            return held_here(value)
        if (gather := self.gather) is None:
            raise ArgumentError(
                f"Parameter {name!r} is sharded across processes, and can be read only once a "
                "trainer with those devices has had the pool."
            )
        return gather(name, value)

    def is_spread(self, name: str) -> bool:
        """Whether some process holds only a part of it."""
        return is_spread(self._find(name))

    def version(self, name: str) -> object:
        with self.lock:
            self._find(name)
            return object() if name in self._lent else self._versions.setdefault(name, object())

    def lend(self, name: str) -> NDArray[Any]:
        with self.lock:
            self._find(name)
            if name not in self._lent:
                self._replace(name, self.read(name).view(LentArray))
                self._note_loan(name)
            lent: NDArray[Any] = self._values[name]
            return lent

    def lend_again(self, name: str, array: LentArray) -> None:
        """Bring an array that a step has locked up to date, and let its edits count again."""
        with self.lock:
            current = self.peek(name)
            if name not in self._lent:
                unlock(array)
                array[...] = current
                self._replace(name, array)
                self._note_loan(name)

    def write(self, name: str, value: Any) -> None:
        with self.lock:
            current = self._find(name)
            is_alike = (value.shape, value.dtype) == (current.shape, current.dtype)
            if isinstance(value, LazyArray) and is_alike and name not in self._lent:
                self._count_write(name)
                self._replace(name, value)
                return
            require_writable(name, current, value := np.asarray(value))
            self._count_write(name)
            if name in self._lent:
                current[...] = value
            else:
                copy = value.astype(current.dtype, order="C").reshape(current.shape)
                self._replace(name, copy)

    def take_written(self) -> set[str]:
        """The names that were written since the last call, or among processes edited in place."""
        sums = {name: _checksum(self._values[name]) for name in self._lent & self._loan_sums.keys()}
        names = self._written | {name for name in sums if sums[name] != self._loan_sums[name]}
        self._written, self._loan_sums = set(), sums
        return names

    def edits(self) -> int | None:
        return None if self._lent else self._edits

    def check_write(self, name: str, value: NDArray[Any]) -> None:
        with self.lock:
            require_writable(name, self._find(name), value)

    def free(self, names: Sequence[str]) -> None:
        with self.lock:
            for name, value in [(name, self._find(name)) for name in names]:
                if name in self._lent:
                    lock(value)
                    self._lent.discard(name)
                self._replace(name, _Freed(value.shape, value.dtype))
                self._retired.pop(name, None)
                self._cut.pop(name, None)

    def get(self, names: Sequence[str], place: Place | None = None) -> Arrays:
        with self.lock:
            self.make_current()
            return {name: self._on_device(name, place) for name in names}

    def donate(
        self,
        names: Sequence[str],
        conversions: Conversions | None = None,
        place: Place | None = None,
        frozen: Collection[str] = (),
    ) -> Arrays:
        self.make_current()
        self.unmark()
        for name in self._lent.intersection(names):
            lent = self._values[name]
            self._values[name] = np.array(lent, order="C")
            lock(lent)
            self._lent.discard(name)
        for name in self._shared.intersection(names).difference(frozen):
            self._replace(name, self.read(name))
        self._whole = {}
        # A step on one device leaves other processes with the shards that they had.
        retired = {} if place is None else dict(self._retired)
        whole = {name for name in names if name in retired and not is_global(self._values[name])}
        for name, convert in (conversions or {}).items():
            if isinstance(self._values[name], LazyArray):
                self._on_device(name, place)
            if (converted := convert(_held(name, self._values[name]))) is not self._values[name]:
                self._replace(name, converted)
        arrays = {name: self._on_device(name, place) for name in names}
        # Until their successors were in place, another process could still ask for these. One that
        # lacks the whole may yet need them for another layout.
        for name, old in retired.items():
            is_needed = name in whole and not lies_as(old, arrays[name].sharding)
            if self._retired[name] is old and not is_needed:
                del self._retired[name]
        return arrays

    def put(self, arrays: Mapping[str, jax.Array]) -> None:
        self._values.update(arrays)
        self._whole = {}
        for name in self._versions.keys() & arrays.keys():
            del self._versions[name]

    def recall(self) -> None:
        with self.lock:
            self.make_current()
            for name, value in list(self._values.items()):
                if getattr(self._narrowed.get(name, value), "committed", False):
                    if is_spread(value):
                        self._retired[name] = value
                    self._values[name] = self.read(name)
                    self._narrowed.pop(name, None)

    def make_current(self) -> None:
        if self._catch_up is not None:
            self._catch_up()

    def before_next_use(self, catch_up: Callable[[], None] | None) -> None:
        self._catch_up = catch_up

    def mark(self) -> None:
        """Keep the values that writes replace from now on, until `unmark` or the next step."""
        self._replaced = {name: np.array(self._values[name]) for name in self._lent}
        self._edits_at_mark, self._cut_at_mark = self._edits, dict(self._cut)

    def unmark(self) -> None:
        """Let go of what `mark` has kept."""
        self._replaced, self._cut_at_mark = None, {}

    @property
    def is_marked(self) -> bool:
        """Whether `as_marked` can give the values of the mark."""
        return self._replaced is not None

    @property
    def has_changed(self) -> bool:
        """Whether the values may differ from those of the mark."""
        return self._replaced != {}

    @contextmanager
    def as_marked(self) -> Iterator[None]:
        """Inside, the values are those of the mark, and are only to be looked at."""
        with self.lock:
            marked = self._replaced or {}
            # Other processes will go back to these too. All that were cut earlier give way.
            cut = {k: v for k, v in self._cut.items() if v is not self._cut_at_mark.get(k)}
            self.unmark()
            latest = {name: self._values[name] for name in marked}, self._lent, self._edits
            try:
                self._swap(marked, set(), self._edits_at_mark)
                yield
            finally:
                self._swap(*latest)
                self._cut.update(cut)

    def _count_write(self, name: str) -> None:
        self._edits += 1
        self._written.add(name)

    def _note_loan(self, name: str) -> None:
        self._lent.add(name)
        if world_size() > 1:
            self._loan_sums[name] = _checksum(self._values[name])

    def _swap(self, values: Mapping[str, Any], lent: set[str], edits: int) -> None:
        self._lent, self._edits = lent, edits
        for name, value in values.items():
            self._replace(name, value)

    def _replace(self, name: str, value: Any) -> None:
        if self._replaced is not None:
            self._replaced.setdefault(name, self._values[name])
        if is_spread(self._values[name]):
            self._retired[name] = self._values[name]
        self._values[name] = value
        self._narrowed.pop(name, None)
        self._whole.pop(name, None)
        self._versions.pop(name, None)
        self._shared.discard(name)

    def _on_device(self, name: str, place: Place | None) -> jax.Array:
        """Arrays are placed one at a time, so that no device has to hold all of them whole."""
        value = _held(name, self._values[name])
        if name in self._lent:
            if is_spread(copy := copy_on_device(name, value, place)):
                self._retire_cut(name, copy.sharding)
                self._cut[name] = copy
            return copy
        is_narrowed = jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype
        home = self._narrowed if is_narrowed else self._values
        value = home.get(name, value)
        if place is not None:
            sharding = place(name, value.shape)
            if is_spread(value) and not lies_as(value, sharding):
                self._retired[name], value = value, self.peek(name)
            home[name] = placed(value, sharding)
            self._retire_cut(name, sharding)
            self._cut.pop(name, None)
        elif is_global(value):
            if name not in self._whole:
                whole = self.peek(name)
                is_ready = isinstance(whole, jax.Array)
                self._whole[name] = whole if is_ready else jax.device_put(np.asarray(whole))
            home = self._whole
        elif not isinstance(value, jax.Array):
            home[name] = jax.device_put(np.asarray(value))
        array: jax.Array = home[name]
        return array

    def _retire_cut(self, name: str, sharding: Any) -> None:
        """Other processes need shards of the old layout to make those of the new."""
        if name in self._cut and not lies_as(self._cut[name], sharding):
            self._retired[name] = self._cut[name]

    def _find(self, name: str) -> Any:
        self.make_current()
        if name not in self._values:
            raise UnknownNameError(
                f"The pool has no parameter {name!r}. {choices(name, self._values)}"
            )
        return self._values[name]


def stores_with(names: Collection[str]) -> list[DeviceStore]:
    """Those of all pools in use that have each of these parameters."""
    gc.collect()
    return [store for store in list(_STORES) if {*names} <= {*store.names()}]


def bytes_on_host() -> int:
    """The size of the weights that all pools hold as NumPy arrays, and not on a device."""
    values = [value for store in list(_STORES) for value in list(store._values.values())]
    return sum(value.nbytes for value in values if isinstance(value, np.ndarray))


def _checksum(array: NDArray[Any]) -> int:
    return zlib.crc32(array.tobytes())


def _held(name: str, value: Any) -> Any:
    if isinstance(value, _Freed):
        raise FreedError(
            f"Parameter {name!r} was freed. Give it values again with pool[name] = array, or with "
            "pool.update."
        )
    return value


def copy_on_device(name: str, value: NDArray[Any], place: Place | None) -> jax.Array:
    """On the CPU, device_put may share memory, so it gets a copy of an array that others hold."""
    if place is not None:
        return placed(value, place(name, value.shape))
    uploaded: jax.Array = jax.device_put(np.array(value, order="C"))
    return uploaded
