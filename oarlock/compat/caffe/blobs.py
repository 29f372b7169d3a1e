"""Blobs as pycaffe shows them."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.compat.caffe.fillers import Array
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


class BaseBlob:
    """An array `data` and its gradient `diff`, both float32 and writable in place."""

    name: str

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    def _arrays(self, diff: bool) -> Array:
        raise NotImplementedError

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
        return (self._diff if diff else self._data).get()

    def reshape(self, *shape: Any) -> None:
        """Give an input another shape, which the other blobs follow at the next `forward`.

        The values stay if their number does, and otherwise are zeros.
        """
        lengths = shape[0] if len(shape) == 1 and np.ndim(shape[0]) else shape
        new = tuple(whole_number(f"Each length of blob {self.name!r}", each) for each in lengths)
        if new != self.shape:
            self._replace(self.data.copy() if math.prod(new) == self.count else 0, new)

    def _replace(self, source: Any, shape: Shape) -> None:
        if shape != self.shape:
            self._diff.set(self._loss_weight, shape)
        self._data.set(source, shape)
