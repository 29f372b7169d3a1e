"""Checking one field of the samples, and gathering it into an array of our own.

Readers reuse their buffers, and JAX reads an array after the call that was given it has returned.
So every value is copied as soon as it arrives.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import describe
from oarlock.proto.shapes import Shape, same_layout
from oarlock.topology.kind import Spec

_FLOAT32 = np.dtype(np.float32)
_INTEGERS = (int, np.integer)
BATCHES_HINT = " If the reader yields whole batches, pass batch_size=None."


class Unfit(Exception):
    """What is wrong with a value, and for a ready batch in which row. The feeder says where."""

    def __init__(self, complaint: str, row: int = 0) -> None:
        super().__init__(complaint)
        self.row = row


class Field(ABC):
    """How the values for one data layer become an array."""

    @abstractmethod
    def take(self, value: Any) -> Any:
        """Check and copy one sample's value."""

    @abstractmethod
    def stack(self, taken: list[Any]) -> Any:
        """The batch of what `take` returned."""

    def take_all(self, column: Any) -> Any:
        """Check and copy the values of a ready batch."""
        taken = []
        for row, value in enumerate(column):
            try:
                taken.append(self.take(value))
            except Unfit as problem:
                raise Unfit(str(problem).removesuffix(BATCHES_HINT), row) from None
        return self.stack(taken)


class DenseField(Field):
    """[samples, size] float32."""

    def __init__(self, shape: Shape, size: int) -> None:
        self._shape = shape
        self._size = size
        self._accepted = {shape, (size,)}

    def take(self, value: Any) -> bytes:
        if type(value) is not np.ndarray or value.dtype is not _FLOAT32:
            value = _numbers(value, f"{self._size} real number(s)").astype(np.float32)
        if value.shape not in self._accepted:
            self._accept(value.shape)
        taken: bytes = value.tobytes()
        return taken

    def stack(self, taken: list[bytes]) -> NDArray[np.float32]:
        return np.frombuffer(b"".join(taken), np.float32).reshape(len(taken), self._size)

    def take_all(self, column: Any) -> Any:
        array = _plain_array(column) if hasattr(column, "shape") else None
        if array is None or not same_layout(array.shape[1:], self._shape):
            return super().take_all(column)
        return np.array(array, np.float32, order="C").reshape(len(array), self._size)

    def _accept(self, shape: Shape) -> None:
        count = int(np.prod(shape))
        if count != self._size:
            batched = len(shape) > 0 and count == shape[0] * self._size
            raise Unfit(
                f"has {count} value(s), of shape {shape}, but its data layer needs {self._size}."
                + (BATCHES_HINT if batched else "")
            )
        if not same_layout(shape, self._shape):
            raise Unfit(
                f"has shape {shape}, but its data layer needs {self._shape}: channels, height, "
                "width. Transpose it, as with image.transpose(2, 0, 1)."
            )
        self._accepted.add(shape)


class IntegerField(Field):
    """[samples] int32, each within the layer's range."""

    def __init__(self, classes: int) -> None:
        self._classes = classes

    def take(self, value: Any) -> int:
        label = int(value) if isinstance(value, _INTEGERS) else self._whole(value)
        if not 0 <= label < self._classes:
            raise Unfit(
                f"is {label}, which is out of range: integer_value({self._classes}) takes 0 to "
                f"{self._classes - 1}."
            )
        return label

    def stack(self, taken: list[int]) -> NDArray[np.int32]:
        return np.array(taken, np.int32)

    def take_all(self, column: Any) -> Any:
        array = _plain_array(column) if hasattr(column, "shape") else None
        return super().take_all(column if array is None else array.tolist())

    def _whole(self, value: Any) -> int:
        array = _numbers(value, "one whole number")
        if array.size != 1:
            raise Unfit(
                f"has {array.size} values, but its data layer needs one whole number, not a "
                f"one-hot vector.{BATCHES_HINT}"
            )
        number = array.item()
        if not float(number).is_integer():
            raise Unfit(f"is {number}, but its data layer needs a whole number.")
        return int(number)


def field_for(spec: Spec) -> Field:
    """The field that feeds a data layer."""
    return DenseField(spec.shape, spec.size) if spec.classes is None else IntegerField(spec.classes)


def _plain_array(value: Any) -> NDArray[Any] | None:
    """`value` as an array if it holds only real numbers. NumPy would make None a NaN."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return None
    numeric = array.dtype.kind in "biuf" or array.dtype.name == "bfloat16"
    return array if numeric and not np.ma.is_masked(value) else None


def _numbers(value: Any, needed: str) -> NDArray[Any]:
    array = _plain_array(value)
    if array is None:
        hint = BATCHES_HINT if isinstance(value, Mapping) else ""
        found = "masked values" if np.ma.is_masked(value) else describe(value)
        kind = f" of {value.dtype}" if hasattr(value, "dtype") else ""
        raise Unfit(f"is {found}{kind}, but its data layer needs {needed}.{hint}")
    return array
