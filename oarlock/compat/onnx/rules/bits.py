"""Logic on booleans, and on the bits of integers, for which opset 17 has only arithmetic."""

from functools import partial

import numpy as np

from oarlock.compat.onnx.builder import BOOL, INT64, Refusal, Tensor
from oarlock.compat.onnx.lowering import Lowering, lowers

_WORTHS = 2 ** np.arange(33)


def _width(b: Lowering) -> int:
    width: int = 8 * b.results[0].dtype.itemsize
    if width > 32:
        raise Refusal("on integers of 64 bits")
    return width


def _unsigned(b: Lowering, x: Tensor) -> Tensor:
    return b.op("Mod", b.cast(x, INT64), 2 ** _width(b))


def _logical(type: str, b: Lowering, *operands: Tensor) -> Tensor:
    if operands[0].dtype == BOOL:
        return b.op(type, *operands)
    worths = b.constant(_WORTHS[: _width(b)], INT64)
    shifted = (b.op("Div", b.op("Unsqueeze", _unsigned(b, x), [-1]), worths) for x in operands)
    bits = b.op(type, *(b.cast(b.op("Mod", each, 2), BOOL) for each in shifted))
    return b.op("ReduceSum", b.op("Mul", b.cast(bits, INT64), worths), [-1], keepdims=0)


for _name in ("and", "or", "xor", "not"):
    lowers(_name, broadcasts=True, overflows=True)(partial(_logical, _name.title()))


def _factor(b: Lowering, count: Tensor) -> Tensor:
    return b.op("Gather", b.constant(_WORTHS, INT64), b.op("Min", _unsigned(b, count), _width(b)))


@lowers("shift_left", broadcasts=True, overflows=True)
def _left(b: Lowering, x: Tensor, count: Tensor) -> Tensor:
    return b.op("Mul", b.cast(x, INT64), _factor(b, count))


@lowers("shift_right_logical", broadcasts=True, overflows=True)
def _right(b: Lowering, x: Tensor, count: Tensor) -> Tensor:
    return b.op("Div", _unsigned(b, x), _factor(b, count))


@lowers("shift_right_arithmetic", broadcasts=True, overflows=True)
def _right_with_sign(b: Lowering, x: Tensor, count: Tensor) -> Tensor:
    half, factor = 2 ** (_width(b) - 1), _factor(b, count)
    x = b.op("Sub", _unsigned(b, b.op("Add", b.cast(x, INT64), half)), half)
    return b.op("Div", b.op("Sub", x, b.op("Mod", x, factor)), factor)
