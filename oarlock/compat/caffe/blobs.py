"""Blobs as pycaffe shows them."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.compat.caffe.fillers import Array
from oarlock.compat.caffe.translators.losses import loss_weights
from oarlock.proto.caffe_pb2 import LayerParameter
from oarlock.proto.shapes import Shape


class LiveArray:
    """An array that is fetched when it is first read, and refilled while someone holds it."""

    def __init__(self, shape: Shape, start: float = 0.0) -> None:
        self.shape = shape
        self._source: Any = start
        self._array: Array | None = None
        self._given_out: weakref.ref[Array] | None = None

    def get(self) -> Array:
        """The array, to read and to write."""
        if self._array is None:
            self._array = self._filled(np.empty(self.shape, np.float32))
            self._given_out = weakref.ref(self._array)
        return self._array

    def set(self, source: Any, shape: Shape | None = None) -> None:
        """Take new content: a number, an array that nobody will change, or a function for one."""
        self._array, self._source = None, source
        if shape is not None and shape != self.shape:
            self.shape, self._given_out = shape, None
        elif self._given_out and (held := self._given_out()) is not None:
            self._array = self._filled(held)

    def snapshot(self) -> Any:
        """The present values, which later edits leave alone. They may stay on the device."""
        if self._array is None and callable(self._source):
            self._source = self._source()
        if self._array is None and getattr(self._source, "size", None) == math.prod(self.shape):
            return self._source
        return self.get().copy()

    def is_all(self, number: float) -> bool:
        """Whether each value is this one."""
        if self._array is None and isinstance(self._source, int | float):
            return self._source == number
        return bool((self.get() == np.float32(number)).all())

    def add(self, values: Any) -> None:
        """Add an array of the same size that nobody will change."""
        if self._array is None and self.is_all(0):
            self.set(values)
        else:
            self.get()[...] += np.asarray(values).reshape(self.shape)

    def withhold(self, refuse: Callable[[], Any]) -> None:
        """Have `refuse` raise at the next read. An array that someone holds waits for `set`."""
        self._array, self._source = None, refuse

    def _filled(self, array: Array) -> Array:
        values = np.asarray(self._source() if callable(self._source) else self._source)
        array[...] = values.reshape(self.shape) if values.size == array.size else values
        self._source = None
        return array


def copy_into(target: Array, values: ArrayLike, what: str) -> None:
    """`target[...] = values`, with an error that names `what`."""
    try:
        np.copyto(target, values)
    except (TypeError, ValueError):
        raise ArgumentError(
            f"{what} needs real numbers of shape {target.shape}, got {describe(values)}."
        ) from None


def checked_shape(name: str, given: tuple[Any, ...]) -> Shape:
    """The arguments of a blob's `reshape`: its lengths, or one list of them."""
    lengths = given[0] if len(given) == 1 and np.ndim(given[0]) else given
    return tuple(whole_number(f"Each length of blob {name!r}", each, 0) for each in lengths)


class BaseBlob:
    """An array `data` and its gradient `diff`, both float32 and writable in place."""

    name: str

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    def _arrays(self, diff: bool) -> Array:
        raise NotImplementedError

    def reshape(self, *shape: Any) -> None:
        """A layer's weights keep their shape, so any other is refused."""
        if (new := checked_shape(self.name, shape)) != self.shape:
            raise ArgumentError(
                f"Blob {self.name!r} has shape {self.shape} by its layer's settings, so it cannot "
                f"get {new}. Make a net with other settings, and copy the values into that."
            )

    @property
    def data(self) -> Array:
        return self._arrays(diff=False)

    @data.setter
    def data(self, values: ArrayLike) -> None:
        copy_into(self.data, values, f"Blob {self.name!r}")

    @property
    def diff(self) -> Array:
        return self._arrays(diff=True)

    @diff.setter
    def diff(self, values: ArrayLike) -> None:
        copy_into(self.diff, values, f"The diff of blob {self.name!r}")

    @property
    def count(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    num = property(lambda self: (*self.shape, 1)[0])
    channels = property(lambda self: (*self.shape, 1, 1)[1])
    height = property(lambda self: (*self.shape, 1, 1, 1)[2])
    width = property(lambda self: (*self.shape, 1, 1, 1, 1)[3])

    def __repr__(self) -> str:
        return f"<Blob {self.name!r} {self.shape}>"


class Blob(BaseBlob):
    """What flows between layers."""

    def __init__(self, name: str, shape: Shape, loss_weight: float = 0.0) -> None:
        self.name, self._loss_weight = name, loss_weight
        self._data, self._diff = LiveArray(shape), LiveArray(shape, loss_weight)

    @property
    def shape(self) -> Shape:
        return self._data.shape

    def _arrays(self, diff: bool) -> Array:
        return self._memory(diff).get()

    def _memory(self, diff: bool = False) -> LiveArray:
        return self._diff if diff else self._data

    def reshape(self, *shape: Any) -> None:
        """Give an input, or a Python layer's top, another shape. The next `forward` follows it.

        The values stay if their number does, and otherwise are zeros.
        """
        new = checked_shape(self.name, shape)
        if new != self.shape:
            self._replace(self.data.copy() if math.prod(new) == self.count else 0, new)

    def _replace(self, source: Any, shape: Shape) -> None:
        if shape != self.shape:
            self._diff.set(self._loss_weight, shape)
        self._data.set(source, shape)


class SharingBlob(Blob):
    """A top of Split, Flatten or Reshape, whose `data` is the very memory of the bottom."""

    def __init__(self, name: str, loss_weight: float, bottom: Blob, shares_diff: bool) -> None:
        super().__init__(name, (), loss_weight)
        self._bottom, self._shares_diff = bottom, shares_diff

    def _arrays(self, diff: bool) -> Array:
        return super()._arrays(diff).reshape(self.shape)

    def _memory(self, diff: bool = False) -> LiveArray:
        shares = self.count == self._bottom.count and (self._shares_diff or not diff)
        return self._bottom._memory(diff) if shares else super()._memory(diff)


def blobs_of(layers: Sequence[LayerParameter]) -> dict[str, Blob]:
    """A net's blobs in order, with no axes yet."""
    writers = Counter(top for layer in layers for top in layer.top)
    weights = {
        top: weight
        for layer in layers
        for top, weight in zip(layer.top, loss_weights(layer), strict=False)
    }
    blobs: dict[str, Blob] = {}
    for layer in layers:
        for top in layer.top:
            # Caffe shares even a top that is then changed in place, which spoils the bottom.
            if layer.type in ("Split", "Flatten", "Reshape") and layer.bottom and writers[top] == 1:
                shares_diff = layer.type == "Reshape" and not weights[top]
                blobs[top] = SharingBlob(top, weights[top], blobs[layer.bottom[0]], shares_diff)
            elif top not in blobs:
                blobs[top] = Blob(top, (), weights[top])
    return blobs
