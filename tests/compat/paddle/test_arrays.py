"""Matrices, vectors and Arguments."""

import numpy as np
import pytest

from oarlock import ArgumentError, DataError
from oarlock.compat.paddle import DataProviderConverter
from oarlock.compat.paddle.swig_paddle import (
    Arguments,
    IVector,
    Matrix,
    RangeError,
    UnsupportError,
    Vector,
)
from oarlock.topology import data_type


@pytest.mark.parametrize(("kind", "dtype"), [(Vector, np.float32), (IVector, np.int32)])
def test_vectors_copy_unless_they_are_asked_to_share(kind, dtype):
    array = np.arange(3, dtype=dtype)
    copied, sharing = kind.createVectorFromNumpy(array), kind.createVectorFromNumpy(array, False)
    array[0], copied[1] = 7, 8
    copied.copyToNumpyArray()[2] = 9
    sharing.toNumpyArrayInplace()[2] = 5
    assert (list(copied), sharing.getData(), array.tolist()) == ([0, 8, 2], [7, 1, 5], [7, 1, 5])
    copied.copyFrom(kind.createZero(2))
    assert (len(copied), copied[1], copied.copyToNumpyArray().dtype) == (2, 0, dtype)
    for index in (2, -1):
        with pytest.raises(RangeError, match=f"no element {index}"):
            copied[index]
    with pytest.raises(ArgumentError, match="copy=False"):
        kind.createVectorFromNumpy(np.zeros(2), copy=False)


@pytest.mark.parametrize("data", [[1.5], [2**40], [np.nan], ["1"], [[1], [2, 3]], None])
def test_ids_are_never_rounded_or_wrapped(data):
    with pytest.raises(ArgumentError, match="int32 can hold"):
        IVector.create(data)


def test_dense_matrices():
    matrix = Matrix.createDense(range(6), 2, 3)
    matrix.toNumpyMatInplace()[0, 0] = 9
    assert (matrix.getHeight(), matrix.getWidth(), matrix.isSparse()) == (2, 3, False)
    assert matrix.copyToNumpyMat().tolist() == [[9, 1, 2], [3, 4, 5]]
    matrix.copyFromNumpyMat(np.ones((2, 3)))
    assert matrix.copyToNumpyMat().sum() == 6
    with pytest.raises(ArgumentError, match=r"has shape \(2, 3\)"):
        matrix.copyFromNumpyMat(np.ones((3, 2)))
    with pytest.raises(ArgumentError, match="cannot hold 7 values"):
        Matrix.createDense(range(7), 2, 3)


def test_sparse_matrices():
    matrix = Matrix.createSparse(3, 2, 3, isNonVal=False)
    matrix.sparseCopyFrom([0, 2, 2, 3], [0, 1, 1], [0.5, 2, 3])
    assert matrix.copyToNumpyMat().tolist() == [[0.5, 2], [0, 0], [0, 3]]
    for entries, complaint in (
        (([0, 2, 1, 3], [0, 1, 1], [1, 1, 1]), "offsets that rise"),
        (([0, 2, 2, 3], [0, 1, 2], [1, 1, 1]), "no column 2"),
        (([0, 2, 2, 3], [0, 1, 1]), "needs 3 values"),
    ):
        with pytest.raises(ArgumentError, match=complaint):
            matrix.sparseCopyFrom(*entries)
    with pytest.raises(UnsupportError, match="is sparse"):
        matrix.toNumpyMatInplace()


def test_arguments_keep_their_slots():
    args = Arguments.createArguments(1)
    args.setSlotValue(0, value := Matrix.createDense([1, 2, 3, 4], 2, 2))
    args.resize(2)
    args.setSlotIds(1, IVector.create([5, 6, 7]))
    assert args.getSlotValue(0) is value and args.getSlotGrad(0) is args.getSlotValue(1) is None
    assert (args.getSlotNum(), args.getBatchSize(), args.getBatchSize(1), args.sum()) == (
        2,
        2,
        3,
        10,
    )
    with pytest.raises(RangeError, match="no slot 2"):
        args.getSlotIds(2)
    with pytest.raises(ArgumentError, match="must be a swig_paddle.IVector"):
        args.setSlotIds(0, Vector.create([1]))


def test_the_converter_checks_every_sample():
    converter = DataProviderConverter(
        [data_type.integer_value_sequence(3), data_type.sparse_float_vector_sequence(2)]
    )
    args = converter.convert([([1, 2], [[(1, 4.0)]]), ([], [[], [(0, 5.0)]])])
    assert (list(args.getSlotIds(0)), list(args.getSlotSequenceStartPositions(0))) == (
        [1, 2],
        [0, 2, 2],
    )
    assert args.getSlotValue(1).copyToNumpyMat().tolist() == [[0, 4], [0, 0], [5, 0]]
    with pytest.raises(
        DataError, match="Field 0 of sample 1 at step 0 is 3, which is out of range"
    ):
        converter([([1], []), ([3], [])])
    with pytest.raises(DataError, match="Sample 0 must be a tuple of 2"):
        converter([([1],)])


def test_single_values_and_a_short_list():
    matrix = Matrix.createDense([5, 6, 7], 3, 2)
    matrix.set(2, 1, 9)
    assert (matrix.getData(), matrix.get(1, 0), matrix.get(2, 1)) == ([5, 6, 7, 0, 0, 9], 7, 9)
    for call in (lambda: matrix.get(3, 0), lambda: matrix.get(2, 2), lambda: matrix.set(0, 2, 1)):
        with pytest.raises(IndexError):
            call()
    sparse = Matrix.createSparse(2, 9, 3, False)
    sparse.sparseCopyFrom([0, 0, 3], [8, 2, 8], [1, 2, 3])
    assert (sparse.getSparseRowCols(0), sparse.get(1, 8), sparse.getSparseValueType()) == ([], 4, 1)
    assert sparse.getSparseRowColsVal(1) == [(8, 1), (2, 2), (8, 3)]
    with pytest.raises(RuntimeError, match="is dense"):
        matrix.getSparseRowCols(0)
