"""Checking one field of the samples, and gathering it into an array of our own.

Readers reuse their buffers, and JAX reads an array after the call that was given it has returned.
So every value is copied as soon as it arrives.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from operator import index
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import describe
from oarlock.base.labels import NamedLabel
from oarlock.proto.shapes import Shape, same_layout
from oarlock.topology.inputs.ragged import SparseRows

_FLOAT32 = np.dtype(np.float32)
BATCHES_HINT = " If the reader yields whole batches, pass batch_size=None."


class Unfit(Exception):
    """What is wrong with a value, with its row in the batch and its field where those are known."""

    def __init__(self, complaint: str, row: int = 0, field: str = "") -> None:
        super().__init__(complaint)
        self.row = row
        self.field = field


class Field(ABC):
    """How the values for one data layer become an array.

    Attributes:
        depth: 1 for a sequence, and 2 for a nested one.
        name: The data layer's.
        fine_lengths: Whether its model computes on every padded step, and takes any number.
    """

    depth = 0
    name = ""
    fine_lengths = False

    @abstractmethod
    def take(self, value: Any) -> Any:
        """Check and copy one sample's value."""

    def take_all(self, column: Any) -> Any:
        """Check and copy a value for each row, as a list like those of `take` or a ready array."""
        taken = []
        for row, value in enumerate(column):
            try:
                taken.append(self.take(value))
            except Unfit as problem:
                raise Unfit(str(problem).removesuffix(BATCHES_HINT), row) from None
        return taken

    def unstack(self, batch: NDArray[Any]) -> list[Any]:
        """The rows of a ready array, as `take` returns them."""
        return list(map(self.take, batch))


class ItemField(Field):
    """A field of one row a value."""

    blank: Any
    """What pads a batch that has no rows at all."""

    @abstractmethod
    def stack(self, taken: list[Any]) -> Any:
        """The batch of what `take` returned."""

    def stack_padded(self, taken: list[Any], capacity: int) -> Any:
        """The same, filled up with copies of the first row."""
        return self.stack(taken + [taken[0] if taken else self.blank] * (capacity - len(taken)))

    def take_steps(self, steps: Any) -> list[Any]:
        """Check and copy the steps of a sequence."""
        return Field.take_all(self, steps)  # type: ignore[no-any-return]


class DenseField(ItemField):
    """[samples, size] float32."""

    dtype = _FLOAT32

    def __init__(self, shape: Shape, size: int) -> None:
        self.shape = shape
        self.size = size
        self._accepted = {shape, (size,)}

    @property
    def blank(self) -> bytes:
        return np.ones(self.size, np.float32).tobytes()

    def take(self, value: Any) -> bytes:
        if type(value) is not np.ndarray or value.dtype is not _FLOAT32:
            value = _numbers(value, f"{self.size} real number(s)").astype(np.float32)
        if value.shape not in self._accepted:
            self._accept(value.shape)
        taken: bytes = value.tobytes()
        return taken

    def stack(self, taken: list[bytes]) -> NDArray[np.float32]:
        return np.frombuffer(b"".join(taken), np.float32).reshape(len(taken), self.size)

    def take_all(self, column: Any) -> Any:
        array = _plain_array(column) if hasattr(column, "shape") else None
        if array is None or not same_layout(array.shape[1:], self.shape):
            return super().take_all(column)
        return np.array(array, np.float32, order="C").reshape(len(array), self.size)

    def _accept(self, shape: Shape) -> None:
        count = int(np.prod(shape))
        if count != self.size:
            batched = len(shape) > 0 and count == shape[0] * self.size
            raise Unfit(
                f"has {count} value(s), of shape {shape}, but its data layer needs {self.size}."
                + (BATCHES_HINT if batched else "")
            )
        if not same_layout(shape, self.shape):
            raise Unfit(
                f"has shape {shape}, but its data layer needs {self.shape}: channels, height, "
                "width. Transpose it, as with image.transpose(2, 0, 1)."
            )
        self._accepted.add(shape)


class ArrayField(ItemField):
    """[samples, *shape] in any dtype. A value that an integer dtype would change is refused."""

    def __init__(self, shape: Shape, dtype: str) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.blank = np.ones(shape, self.dtype).tobytes()

    def take(self, value: Any) -> bytes:
        if type(value) is not np.ndarray or value.dtype != self.dtype:
            needed = f"{self.dtype} of shape {self.shape}"
            value = self._converted(_numbers(value, needed, self.dtype.kind))
        if value.shape != self.shape and not same_layout(value.shape, self.shape):
            batched = value.ndim > 0 and math.prod(value.shape[1:]) == math.prod(self.shape)
            raise Unfit(
                f"has shape {value.shape}, but its data layer needs {self.shape}."
                + (BATCHES_HINT if batched else "")
            )
        taken: bytes = value.tobytes()
        return taken

    def stack(self, taken: list[bytes]) -> NDArray[Any]:
        return np.frombuffer(b"".join(taken), self.dtype).reshape(-1, *self.shape)

    def take_all(self, column: Any) -> Any:
        whole = self.take_whole(column) if hasattr(column, "shape") else None
        # Going row by row finds the sample at fault.
        return super().take_all(column) if whole is None else whole

    def take_whole(self, rows: Any) -> NDArray[Any] | None:
        """A copy of all rows as one array, or None if they do not fit as they are."""
        array = _plain_array(rows, self.dtype.kind)
        if array is not None and same_layout(array.shape[1:], self.shape):
            with suppress(Unfit):
                return self._converted(array).reshape(len(array), *self.shape)
        return None

    def _converted(self, given: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(invalid="ignore", over="ignore"):
            result = np.array(given, self.dtype, order="C")
        whole = self.dtype.kind in "biu" and given.dtype != self.dtype
        if whole and (changed := result != given).any():
            raise Unfit(f"has the value {given[changed][0]}, which {self.dtype} cannot hold.")
        return result


class IntegerField(ItemField):
    """[samples] int32, each within the layer's range.

    Attributes:
        trained: The number that each class's name had in training, which a NamedLabel gets.
        is_training: Whether the first NamedLabel gives those.
    """

    blank = 0
    is_training = False

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.trained: dict[str, int] = {}

    def take(self, value: Any) -> int:
        label: int = value
        if type(value) is NamedLabel:
            label = self._as_trained(value)
        elif type(value) is not int:
            label = self._whole(value)
        if not 0 <= label < self.classes:
            raise Unfit(
                f"is {label}, which is out of range: integer_value({self.classes}) takes 0 to "
                f"{self.classes - 1}."
            )
        return label

    def stack(self, taken: Sequence[int]) -> NDArray[np.int32]:
        return np.array(taken, np.int32)

    def take_all(self, column: Any) -> Any:
        array = _plain_array(column) if hasattr(column, "shape") else None
        return super().take_all(column if array is None else array.tolist())

    def take_steps(self, steps: Any) -> list[int]:
        ids = steps.tolist() if hasattr(steps, "tolist") else list(steps)
        if ids and set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self.classes:
            return ids
        return super().take_steps(ids)

    def _as_trained(self, label: NamedLabel) -> int:
        if self.is_training and not self.trained:
            self.trained.update((name, at) for at, name in enumerate(label.classes))
        if label.is_chosen or not (self.trained or len(label.classes) < self.classes):
            return int(label)
        if label.class_name in self.trained:
            return self.trained[label.class_name]
        if self.trained:
            found = f"but training had {describe(list(self.trained))}"
        else:
            found = f"from a folder with {len(label.classes)} of the {self.classes} classes"
        raise Unfit(
            f"is the class {label.class_name!r}, {found}, so its number is unknown. Pass "
            "image_folder all classes in their order, as in classes=train.classes."
        )

    def _whole(self, value: Any) -> int:
        # A masked array would give the number that its mask hides.
        if not isinstance(value, np.ndarray):
            try:
                return index(value)
            except TypeError:
                pass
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


class SparseField(ItemField):
    """SparseRows. A repeated index adds up."""

    def __init__(self, width: int, *, binary: bool) -> None:
        self._width = width
        self._binary = binary
        self._indices = IntegerField(width)

    def take(self, value: Any) -> tuple[list[int], list[float]]:
        needed = "a list of indices" if self._binary else "a list of (index, value) pairs"
        entries = list(value.items()) if isinstance(value, Mapping) and not self._binary else value
        if not (is_list(entries) or (self._binary and isinstance(entries, Set))):
            raise Unfit(f"is {describe(value)}, but its data layer needs {needed}.")
        if self._binary:
            indices, values = sorted(entries) if isinstance(entries, Set) else entries, None
        else:
            pairs = _numbers(entries, needed)
            if pairs.size and pairs.shape[1:] != (2,):
                raise Unfit(f"is {describe(value)}, but its data layer needs {needed}.")
            indices, values = pairs.reshape(-1, 2).T
        try:
            columns = self._indices.take_steps(indices)
        except Unfit as problem:
            raise Unfit(
                f"has the index {describe(indices[problem.row])}, but its data layer needs "
                f"{needed}, with whole indices from 0 to {self._width - 1}."
            ) from None
        return columns, [1.0] * len(columns) if values is None else values.tolist()

    def stack(self, taken: list[Any]) -> SparseRows:
        return self._entries(taken, len(taken), growth=2)

    def stack_padded(self, taken: list[Any], capacity: int) -> SparseRows:
        # Sequences have several shapes already, so their entries get fewer.
        return self._entries(taken, capacity, growth=8)

    def _entries(self, taken: list[Any], count: int, growth: int) -> SparseRows:
        lengths = [len(columns) for columns, _ in taken]
        total, capacity = sum(lengths), 8 * count
        while capacity < total:
            capacity *= growth
        rows = np.full(capacity, count - 1, np.int32)
        columns, values = np.full(capacity, self._width, np.int32), np.zeros(capacity, np.float32)
        rows[:total] = np.repeat(np.arange(len(taken)), lengths)
        columns[:total] = [column for each, _ in taken for column in each]
        values[:total] = [value for _, each in taken for value in each]
        return SparseRows(rows, columns, values, count, self._width)


def is_list(value: Any) -> bool:
    """Whether it has steps. Text has none: its characters would be taken for steps."""
    if type(value) is list or len(getattr(value, "shape", ())) > 0:
        return True
    return isinstance(value, Sequence) and not isinstance(value, str)


def _plain_array(value: Any, wanted: str = "f") -> NDArray[Any] | None:
    """`value` as an array if it holds only numbers, complex ones only if that kind is `wanted`.

    NumPy would make None a NaN.
    """
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return None
    kinds = "biufc" if wanted == "c" else "biuf"
    numeric = array.dtype.kind in kinds or array.dtype.name == "bfloat16"
    return array if numeric and not np.ma.is_masked(value) else None


def _numbers(value: Any, needed: str, wanted: str = "f") -> NDArray[Any]:
    array = _plain_array(value, wanted)
    if array is None:
        hint = BATCHES_HINT if isinstance(value, Mapping) else ""
        found = "masked values" if np.ma.is_masked(value) else describe(value)
        kind = f" of {value.dtype}" if hasattr(value, "dtype") else ""
        raise Unfit(f"is {found}{kind}, but its data layer needs {needed}.{hint}")
    return array
