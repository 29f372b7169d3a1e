"""Matrices and vectors. They wrap NumPy arrays on the host, whatever `useGpu` says."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError, OarlockError

SPARSE_NON_VALUE, SPARSE_VALUE = 0, 1
SPARSE_CSR, SPARSE_CSC = 0, 1


class RangeError(ArgumentError, IndexError):
    """An index is out of range."""


class UnsupportError(OarlockError, RuntimeError):
    """An object cannot do this in its present state."""


def index_below(index: object, count: int, what: str) -> int:
    """Return `index` if it picks one of `count` things, or refuse it."""
    if isinstance(index, int | np.integer) and 0 <= index < count:
        return int(index)
    raise RangeError(f"There is no {what} {describe(index)}: there are {count}, counted from 0.")


def _converted(data: ArrayLike, dtype: type, copy: bool = True) -> NDArray[Any]:
    name = np.dtype(dtype).name
    if not copy:
        if isinstance(data, np.ndarray) and data.dtype == dtype and data.flags.c_contiguous:
            return np.asarray(data)
        raise ArgumentError(f"With copy=False, the data must be a contiguous {name} array.")
    try:
        given = np.asarray(data)
    except ValueError:
        given = np.asarray(None)
    if given.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            array: NDArray[Any] = np.array(given, dtype, order="C")
        if dtype is np.float32 or np.array_equal(array, given):
            return array
    raise ArgumentError(f"The data must be numbers that {name} can hold, got {describe(data)}.")


class _Flat:
    _dtype: ClassVar[type]

    def __init__(self, array: NDArray[Any], owner: str = "") -> None:
        self._array = array
        self._owner = owner

    @classmethod
    def create(cls, data: ArrayLike, useGpu: bool = False) -> Self:
        """A copy of a list."""
        return cls.createVectorFromNumpy(data)

    @classmethod
    def createZero(cls, size: int, useGpu: bool = False) -> Self:
        """Zeros."""
        return cls(np.zeros(whole_number("size", size, least=0), cls._dtype))

    @classmethod
    def createVectorFromNumpy(
        cls, data: ArrayLike, copy: bool = True, useGpu: bool = False
    ) -> Self:
        """With `copy=False`, it shares the array's memory."""
        array = _converted(data, cls._dtype, copy)
        if array.ndim != 1:
            raise ArgumentError(f"A vector has one axis, got {describe(array)}. Flatten it.")
        return cls(array)

    createCpuVectorFromNumpy = createGpuVectorFromNumpy = createVectorFromNumpy

    def isGpu(self) -> bool:
        """False: the values are on the host."""
        return False

    def copyToNumpyArray(self) -> NDArray[Any]:
        """A copy."""
        return self._array.copy()

    def toNumpyArrayInplace(self) -> NDArray[Any]:
        """A writable view, which stays live."""
        return self._array.view()

    def copyFromNumpyArray(self, data: ArrayLike) -> None:
        """Take the values in row-major order. A parameter's buffer cannot change its size."""
        array = _converted(data, self._dtype).reshape(-1)
        if len(array) == len(self):
            self._array[:] = array
        elif self._owner:
            raise ArgumentError(
                f"Parameter {self._owner!r} has {len(self)} values, but {len(array)} were given."
            )
        else:
            self._array = array

    def copyFrom(self, other: Self) -> None:
        """Take another vector's values."""
        self.copyFromNumpyArray(other._array)

    def getData(self) -> list[Any]:
        """The values as a list."""
        return list(self._array.tolist())

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.getData())

    def __getitem__(self, index: int) -> Any:
        return self._array[index_below(index, len(self), "element")].item()

    def __setitem__(self, index: int, value: float) -> None:
        self._array[index_below(index, len(self), "element")] = _converted(value, self._dtype)

    getSize, get, set = __len__, __getitem__, __setitem__

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._array}>"


class Vector(_Flat):
    """A vector of float32."""

    _dtype = np.float32


class IVector(_Flat):
    """A vector of int32."""

    _dtype = np.int32


class Matrix:
    """A matrix of float32, dense or sparse."""

    def __init__(self, array: NDArray[np.float32]) -> None:
        self._array = array
        self._shape = array.shape

    @staticmethod
    def createDense(data: ArrayLike, height: int, width: int, useGpu: bool = False) -> "Matrix":
        """From a flat list, row by row. A short one fills the start, and the rest is zero."""
        array, shape = _converted(data, np.float32).ravel(), _shape(height, width)
        if array.size > height * width:
            raise ArgumentError(f"A {height} x {width} matrix cannot hold {array.size} values.")
        return Matrix(np.pad(array, (0, height * width - array.size)).reshape(shape))

    @staticmethod
    def createDenseFromNumpy(data: ArrayLike, copy: bool = True, useGpu: bool = False) -> "Matrix":
        """With `copy=False`, it shares the array's memory."""
        array = _converted(data, np.float32, copy)
        if array.ndim != 2:
            raise ArgumentError(f"A matrix has two axes, got {describe(array)}. Reshape it.")
        return Matrix(array)

    createCpuDenseFromNumpy = createGpuDenseFromNumpy = createDenseFromNumpy

    @staticmethod
    def createZero(height: int, width: int, useGpu: bool = False) -> "Matrix":
        """Zeros."""
        return Matrix(np.zeros(_shape(height, width), np.float32))

    @staticmethod
    def createSparse(
        height: int,
        width: int,
        nnz: int,
        isNonVal: bool = True,
        trans: bool = False,
        useGpu: bool = False,
    ) -> "Matrix":
        """Zeros, to fill with `sparseCopyFrom`. With `isNonVal`, every entry is 1."""
        if trans:
            raise UnsupportError("A sparse matrix cannot be transposed. Give its rows.")
        return SparseMatrix(_shape(height, width), binary=isNonVal)

    def getHeight(self) -> int:
        """The number of rows."""
        return int(self._shape[0])

    def getWidth(self) -> int:
        """The number of columns."""
        return int(self._shape[1])

    def isSparse(self) -> bool:
        """Whether it came from `createSparse`."""
        return isinstance(self, SparseMatrix)

    def isGpu(self) -> bool:
        """False: the values are on the host."""
        return False

    def get(self, x: int, y: int) -> float:
        """The value in row `x` and column `y`.

        Paddle compares `x` with the width and `y` with the height, so a column that it lets
        through may lie beyond the row's end. That reads on into the next row, here as there.
        """
        height, width = self._shape
        row = index_below(x, height, "row")
        column = index_below(y, max(height, width) if row < width else width, "column")
        values = self.copyToNumpyMat() if self.isSparse() else self._array
        return float(values.flat[index_below(row * width + column, values.size, "element")])

    def set(self, x: int, y: int, val: float) -> None:
        """Change the value in row `x` and column `y` of a dense matrix."""
        place = index_below(x, self._shape[0], "row"), index_below(y, self._shape[1], "column")
        self.toNumpyMatInplace()[place] = _converted(val, np.float32)

    def getData(self) -> list[float]:
        """The values as a flat list, row by row."""
        return list(self.copyToNumpyMat().ravel().tolist())

    def getSparseValueType(self) -> int:
        """SPARSE_NON_VALUE for a sparse matrix whose entries are all 1, and else SPARSE_VALUE."""
        return SPARSE_NON_VALUE if self._sparse().binary else SPARSE_VALUE

    def getSparseFormat(self) -> int:
        """SPARSE_CSR: a sparse matrix has compressed rows."""
        self._sparse()
        return SPARSE_CSR

    def getSparseRowCols(self, i: int) -> list[int]:
        """The columns of the entries in row `i` of a sparse matrix."""
        return [column for column, _ in self.getSparseRowColsVal(i)]

    def getSparseRowColsVal(self, i: int) -> list[tuple[int, float]]:
        """The entries in row `i` of a sparse matrix, as pairs of column and value."""
        return self._sparse().entries(index_below(i, self._shape[0], "row"))

    def _sparse(self) -> "SparseMatrix":
        if not isinstance(self, SparseMatrix):
            raise UnsupportError("This matrix is dense. Make a sparse one with createSparse.")
        return self

    def copyToNumpyMat(self) -> NDArray[np.float32]:
        """A dense copy."""
        return self._array.copy()

    def toNumpyMatInplace(self) -> NDArray[np.float32]:
        """A writable view."""
        return self._array.view()

    def copyFromNumpyMat(self, data: ArrayLike) -> None:
        """Take the values of an array of the same shape."""
        array = _converted(data, np.float32)
        if array.shape != self._shape:
            raise ArgumentError(f"The matrix has shape {self._shape}, but got {describe(array)}.")
        self.toNumpyMatInplace()[...] = array

    def sparseCopyFrom(self, rows: ArrayLike, cols: ArrayLike, values: ArrayLike = ()) -> None:
        """Take the entries of a sparse matrix. Row i has those from `rows[i]` to `rows[i + 1]`."""
        self._sparse()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._shape[0]} x {self._shape[1]}>"


class SparseMatrix(Matrix):
    """Compressed rows."""

    def __init__(self, shape: tuple[int, int], *, binary: bool) -> None:
        self._shape = shape
        self.binary = binary
        self.sparseCopyFrom(np.zeros(shape[0] + 1), ())

    def sparseCopyFrom(self, rows: ArrayLike, cols: ArrayLike, values: ArrayLike = ()) -> None:
        starts, columns = _converted(rows, np.int32).ravel(), _converted(cols, np.int32).ravel()
        numbers = _converted(values, np.float32).ravel()
        if len(starts) != self._shape[0] + 1 or not are_offsets(starts, len(columns)):
            raise ArgumentError(
                f"rows must be {self._shape[0] + 1} offsets that rise from 0 to {len(columns)}, "
                f"got {describe(starts.tolist())}."
            )
        if len(numbers) != (needed := 0 if self.binary else len(columns)):
            raise ArgumentError(
                f"A matrix with isNonVal={self.binary} needs {needed} values for {len(columns)} "
                f"entries, got {len(numbers)}."
            )
        for column in (columns.min(), columns.max()) if columns.size else ():
            index_below(int(column), self._shape[1], "column")
        self._starts, self._columns, self._values = starts, columns, numbers

    def entries(self, row: int) -> list[tuple[int, float]]:
        """One row's columns, each with its value."""
        part = slice(*self._starts[row : row + 2])
        columns = self._columns[part].tolist()
        values = [1.0] * len(columns) if self.binary else self._values[part].tolist()
        return list(zip(columns, values, strict=True))

    def rows(self) -> list[list[Any]]:
        """Each row as a sample gives it: indices, or (index, value) pairs."""
        entries = self._columns.tolist()
        if not self.binary:
            entries = list(zip(entries, self._values.tolist(), strict=True))
        return [entries[start:end] for start, end in pairwise(self._starts.tolist())]

    def copyToNumpyMat(self) -> NDArray[np.float32]:
        dense = np.zeros(self._shape, np.float32)
        rows = np.repeat(np.arange(self._shape[0]), np.diff(self._starts))
        np.add.at(dense, (rows, self._columns), 1 if self.binary else self._values)
        return dense

    def toNumpyMatInplace(self) -> NDArray[np.float32]:
        raise UnsupportError("This matrix is sparse. Use copyToNumpyMat or sparseCopyFrom.")


def are_offsets(starts: NDArray[Any], total: int) -> bool:
    """Whether `starts` go from 0 to `total`, and never fall."""
    ends = len(starts) > 0 and (starts[0], starts[-1]) == (0, total)
    return bool(ends and (np.diff(starts) >= 0).all())


def _shape(height: int, width: int) -> tuple[int, int]:
    return whole_number("height", height, least=0), whole_number("width", width, least=0)
