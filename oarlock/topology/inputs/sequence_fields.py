"""The fields whose values are sequences of any length."""

from array import array as typed_list
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import describe
from oarlock.proto.shapes import same_layout
from oarlock.topology.inputs.fields import (
    BATCHES_HINT,
    ArrayField,
    Field,
    IntegerField,
    ItemField,
    Unfit,
    is_list,
)

_INT64 = np.dtype(np.int64)
_SIGNED = (_INT64, np.dtype(np.int32))


class SequenceField(Field):
    """A list of items, or a list of such lists."""

    def __init__(self, item: ItemField, depth: int) -> None:
        self.item = item
        self.depth = depth

    def take(self, value: Any) -> list[Any]:
        if self.depth == 1:
            return self._steps(value, "")
        if not is_list(value):
            raise Unfit(f"is {describe(value)}, but its data layer needs a list of lists of steps.")
        return [self._steps(part, f"in sub-sequence {at} ") for at, part in enumerate(value)]

    def lengths(self, sequences: Sequence[Any]) -> NDArray[np.int32]:
        """The length of each that `take` returned, or of each sub-sequence."""
        return np.fromiter(map(len, sequences), np.int32, len(sequences))

    def stack_steps(self, sequences: Sequence[Any], capacity: int) -> Any:
        """The steps of the innermost sequences, end to end and padded."""
        return self.item.stack_padded(list(chain.from_iterable(sequences)), capacity)

    def _steps(self, value: Any, where: str) -> list[Any]:
        if not is_list(value):
            raise Unfit(f"{where}is {describe(value)}, but its data layer needs a list of steps.")
        try:
            return self.item.take_steps(value)
        except Unfit as problem:
            raise Unfit(f"{where}at step {problem.row} {problem}") from None


class Ids(NamedTuple):
    """A batch of what `IdSequenceField.take` returns, joined end to end."""

    joined: bytearray
    lengths: NDArray[np.int32]


class IdSequenceField(SequenceField):
    """A list of whole numbers, taken as the bytes of int64s and range-checked a batch at a time."""

    item: IntegerField

    def take(self, value: Any) -> Any:
        if type(value) is list:
            try:
                return typed_list("Q", value).tobytes()
            except (TypeError, OverflowError):
                pass  # The general way converts it, or says what is wrong.
        elif type(value) is np.ndarray and value.ndim == 1 and value.dtype in _SIGNED:
            return value.astype(_INT64, copy=False).tobytes()
        return np.array(super().take(value), _INT64).tobytes()

    def lengths(self, sequences: Any) -> NDArray[np.int32]:
        if isinstance(sequences, Ids):
            return sequences.lengths
        return super().lengths(sequences) // _INT64.itemsize

    def stack_steps(self, sequences: Any, capacity: int) -> Any:
        joined = sequences.joined if isinstance(sequences, Ids) else b"".join(sequences)
        ids = np.frombuffer(joined, _INT64)
        if len(ids) and ids.view(np.uint64).max() >= self.item.classes:
            ends = self.lengths(sequences).cumsum()
            SequenceField(self.item, 1).take_all(np.split(ids, ends[:-1]))
        padded = np.empty(capacity, np.int32)
        padded[: len(ids)], padded[len(ids) :] = ids, ids[0] if len(ids) else 0
        return padded


class ArraySequenceField(SequenceField):
    """An array whose first axis has any length, taken whole as its bytes."""

    item: ArrayField

    def take(self, value: Any) -> Any:
        if not is_list(value):
            raise Unfit(
                f"is {describe(value)}, but its data layer needs an array of shape "
                f"{(None, *self.item.shape)}."
            )
        if (whole := self.item.take_whole(value)) is not None:
            return whole.tobytes()
        if isinstance(value, np.ndarray) and not same_layout(value.shape[1:], self.item.shape):
            batched = value.ndim > 1 and value.shape[2:] == self.item.shape
            if len(value):
                raise Unfit(
                    f"has shape {value.shape}, but its data layer needs "
                    f"{(None, *self.item.shape)}.{BATCHES_HINT * batched}"
                )
        return b"".join(super().take(value))

    def lengths(self, sequences: Sequence[Any]) -> NDArray[np.int32]:
        sizes = np.fromiter(map(len, sequences), np.int64, len(sequences))
        return (sizes // len(self.item.blank)).astype(np.int32)

    def stack_steps(self, sequences: Sequence[Any], capacity: int) -> Any:
        size = len(self.item.blank)
        first = next((each[:size] for each in sequences if each), self.item.blank)
        padding = first * (capacity - sum(map(len, sequences)) // size)
        return self.item.stack([*sequences, padding])
