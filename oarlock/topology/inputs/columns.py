"""One field of the batch that is being read, held so that the native library can add to it."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.backend.native.samples import Form
from oarlock.proto.shapes import Shape
from oarlock.topology.inputs.fields import ArrayField, DenseField, Field, IntegerField
from oarlock.topology.inputs.sequence_fields import Ids, IdSequenceField

BLOCK_BATCHES = 16
LARGEST_BLOCK_BATCH = 1 << 19
# A batch size may be far above the number of samples that there are.
_LARGEST_SET_ASIDE = 1 << 28
_ALIGNMENT = 64


class Column:
    """A list of what `field.take` returns. `Form` says what the other attributes hold.

    Attributes:
        block: The array that holds the latest batch, among others, if there is one.
    """

    form, size = Form.OBJECTS, 0
    lengths: Any = None
    block: NDArray[Any] | None = None

    def __init__(self, field: Field) -> None:
        self.take: Callable[[Any], Any] = field.take
        self.values: Any = []

    def append(self, taken: Any) -> None:
        """Add what `field.take` returned."""
        self.values.append(taken)

    def keep(self, count: int) -> None:
        """Of the samples that the library has added, so many count."""
        del self.values[count:]

    def emptied(self) -> Any:
        """The content, for `stack_fields`."""
        content, self.values = self.values, []
        return content


class _IntegerColumn(Column):
    form = Form.INTEGERS

    def __init__(self, field: IntegerField) -> None:
        self.take, self.size, self.values = field.take, field.classes, bytearray()

    def append(self, taken: int) -> None:
        self.values += taken.to_bytes(4, sys.byteorder)

    def keep(self, count: int) -> None:
        del self.values[4 * count :]

    def emptied(self) -> NDArray[np.int32]:
        content, self.values = self.values, bytearray()
        return np.frombuffer(content, np.int32)


class _IdColumn(Column):
    form = Form.IDS

    def __init__(self, field: IdSequenceField) -> None:
        self.take, self.values, self.lengths = field.take, bytearray(), bytearray()

    def append(self, taken: bytes) -> None:
        self.values += taken
        self.lengths += (len(taken) // 8).to_bytes(4, sys.byteorder)

    def keep(self, count: int) -> None:
        if extra := self.lengths[4 * count :]:
            del self.values[len(self.values) - 8 * int.from_bytes(extra, sys.byteorder) :]
            del self.lengths[4 * count :]

    def emptied(self) -> Ids:
        content = Ids(self.values, np.frombuffer(self.lengths, np.int32))
        self.values, self.lengths = bytearray(), bytearray()
        return content


class _ArrayColumn(Column):
    """Each value is copied once, to where a step or a burst of steps will read it."""

    form = Form.ARRAYS

    def __init__(self, field: DenseField | ArrayField, batch_size: int) -> None:
        self.take, self._dtype = field.take, field.dtype
        self.size = field.size if isinstance(field, DenseField) else 0
        self._sample_shape = batch_size, *field.shape
        self._shape = (batch_size, self.size) if self.size else self._sample_shape
        self._batches = BLOCK_BATCHES if _bytes(field, batch_size) <= LARGEST_BLOCK_BATCH else 1
        self._start(0)

    def append(self, taken: bytes) -> None:
        start = self._count * len(taken)
        self.values.cast("B")[start : start + len(taken)] = taken
        self._count += 1

    def keep(self, count: int) -> None:
        self._count = count

    def emptied(self) -> NDArray[Any]:
        self.block = self._open if self._batches > 1 else None
        batch = self._open[self._row, : self._count]
        self._start((self._row + 1) % self._batches)
        return batch

    def _start(self, row: int) -> None:
        if not row:
            self._open = aligned_array((self._batches, *self._shape), self._dtype)
        self._row, self._count = row, 0
        self.values = self._open[row].reshape(self._sample_shape).data


def column_for(field: Field, batch_size: int) -> Column:
    """The quickest column for batches of at most this size."""
    if isinstance(field, IdSequenceField):
        return _IdColumn(field)
    if isinstance(field, IntegerField):
        return _IntegerColumn(field)
    # A type that NumPy does not bring, such as bfloat16, has no memoryview.
    if isinstance(field, DenseField | ArrayField) and field.dtype.char in "?bBhHiIlLqQfd":
        fits = 0 < _bytes(field, batch_size) <= _LARGEST_SET_ASIDE
        return _ArrayColumn(field, batch_size) if fits else Column(field)
    return Column(field)


def _bytes(field: DenseField | ArrayField, batch_size: int) -> int:
    return batch_size * math.prod(field.shape) * field.dtype.itemsize


def aligned_array(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An empty array that XLA need not copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    return memory[offset : offset + size].view(dtype).reshape(shape)
