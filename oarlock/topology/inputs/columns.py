"""Gathering one field of single samples, with as little Python for each as its type allows."""

import math
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.labels import NamedLabel
from oarlock.proto.shapes import Shape
from oarlock.topology.inputs.fields import DenseField, Field, IntegerField
from oarlock.topology.inputs.sequence_fields import Ids, IdSequenceField

BLOCK_BATCHES = 16
LARGEST_BLOCK_BATCH = 1 << 19
_ALIGNMENT = 64
_FLOAT32 = np.dtype(np.float32)


class Column:
    """The values of the batch that is being read, as a list of what `field.take` returns.

    Attributes:
        add: Takes a value as a sample has it. If it raises, the column is as it was, and the value
            may still be one that `field.take` can convert for `append`.
        block: The array that holds the latest batch, among others, if there is one.
    """

    add: Callable[[Any], object]
    block: NDArray[Any] | None = None

    def __init__(self, field: Field) -> None:
        self._taken: Any = []
        take, append = field.take, self._taken.append
        self.add = lambda value: append(take(value))

    def __len__(self) -> int:
        return len(self._taken)

    def append(self, taken: Any) -> None:
        """Add what `field.take` returned."""
        self._taken.append(taken)

    def emptied(self) -> Any:
        """The content, for `stack_fields`."""
        content = self._taken[:]
        del self._taken[:]
        return content


class _IntegerColumn(Column):
    """Their range is checked when they are stacked."""

    def __init__(self, field: IntegerField) -> None:
        self._taken = array("I")
        append, special = self._taken.append, {np.ma.MaskedArray, NamedLabel}
        # The array would take the number that a mask hides, and one folder's number for a class.
        self.add = lambda value: append(field.take(value) if type(value) in special else value)


class _IdColumn(Column):
    def __init__(self, field: IdSequenceField) -> None:
        self._ids, self._taken = array("Q"), array("i")
        from_list, add_length = self._ids.fromlist, self._taken.append

        def add(value: Any) -> None:
            if type(value) is list:
                from_list(value)
                add_length(len(value))
            else:
                self.append(field.take(value))

        self.add = add

    def append(self, taken: bytes) -> None:
        self._ids.frombytes(taken)
        self._taken.append(len(taken) // self._ids.itemsize)

    def emptied(self) -> Ids:
        ids = self._ids.tobytes()
        del self._ids[:]
        return Ids(ids, np.frombuffer(super().emptied(), np.int32))


class _DenseColumn(Column):
    """Each value is copied once, to where a burst of steps will read it."""

    _end: int
    """How many numbers of the open block have been written or skipped."""

    def __init__(self, field: DenseField, batch_size: int) -> None:
        self._shape = BLOCK_BATCHES, batch_size, field.size
        self._size = size = field.size
        self._new_block()
        ndarray, is_flat = np.ndarray, True

        def add(value: Any) -> None:
            nonlocal is_flat
            if is_flat and type(value) is ndarray:
                start = self._end
                try:
                    # A memoryview takes nothing but float32 of this very shape.
                    self._numbers[start : (end := start + size)] = value
                    self._end = end
                    return
                except ValueError:
                    is_flat = False
            self.append(field.take(value))

        self.add = add

    def __len__(self) -> int:
        return self._end // self._size - self._row * self._shape[1]

    def append(self, taken: bytes) -> None:
        start = self._end
        self._numbers[start : start + self._size] = memoryview(taken).cast("f")
        self._end = start + self._size

    def emptied(self) -> NDArray[np.float32]:
        self.block = self._open
        batch = self._open[self._row, : len(self)]
        self._row += 1
        self._end = self._row * self._shape[1] * self._size
        if self._row == BLOCK_BATCHES:
            self._new_block()
        return batch

    def _new_block(self) -> None:
        self._open = aligned_array(self._shape, _FLOAT32)
        self._numbers: Any = self._open.reshape(-1).data
        self._row = self._end = 0


def column_for(field: Field, batch_size: int) -> Column:
    """The quickest column for batches of at most this size."""
    if isinstance(field, IdSequenceField):
        return _IdColumn(field)
    if isinstance(field, IntegerField):
        return _IntegerColumn(field)
    if isinstance(field, DenseField) and 0 < 4 * batch_size * field.size <= LARGEST_BLOCK_BATCH:
        return _DenseColumn(field, batch_size)
    return Column(field)


def aligned_array(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An empty array that XLA need not copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    return memory[offset : offset + size].view(dtype).reshape(shape)
