"""Arithmetic, comparisons and conversions."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from oarlock.compat.onnx.builder import BOOL, INT32, Node, Refusal, Tensor, held_as
from oarlock.compat.onnx.lowering import Lowering, lowers

_SAME = "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor log sign sin sinh sqrt"
_RENAMED = {
    **{name: name.title() for name in f"{_SAME} tan tanh add sub mul div neg pow max min".split()},
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


def _renamed(type: str) -> Callable[..., Tensor]:
    def translate(b: Lowering, *operands: Tensor, **_: Any) -> Tensor:
        dtype = INT32 if operands[0].dtype == BOOL else operands[0].dtype
        return b.op(type, *(b.cast(each, dtype) for each in operands))

    return translate


for _name, _type in _RENAMED.items():
    _overflows = _name in ("abs", "add", "sub", "mul", "neg")
    lowers(_name, broadcasts=True, overflows=_overflows)(_renamed(_type))


def _log1p(b: Lowering, x: Tensor) -> Tensor:
    """The factor makes up for what rounding 1 + x loses."""
    u = b.op("Add", x, 1)
    y = b.op("Mul", b.op("Log", u), b.op("Div", x, b.op("Sub", u, 1)))
    y = b.where(b.op("Or", b.op("Equal", u, 1), b.op("Equal", u, math.inf)), x, y)
    y.stands_for = Node("Log1p", [x], {})
    return y


def _expm1(b: Lowering, x: Tensor) -> Tensor:
    """Near 0, taking 1 from exp(x) would leave few digits."""
    half = b.op("Tanh", b.op("Mul", x, 0.5))
    near = b.op("Div", b.op("Add", half, half), b.op("Sub", 1, half))
    y = b.where(b.op("Less", b.op("Abs", x), 0.5), near, b.op("Sub", b.op("Exp", x), 1))
    y.stands_for = Node("Expm1", [x], {})
    return y


def _atan2(b: Lowering, y: Tensor, x: Tensor) -> Tensor:
    def is_negative(each: Tensor) -> Tensor:
        return b.op("Or", b.op("Less", each, 0), b.op("Less", b.op("Reciprocal", each), 0))

    angle = b.where(b.op("Equal", y, 0), 0, b.op("Atan", b.op("Div", y, x)))
    turn = b.where(is_negative(y), b.constant(-math.pi, y.dtype), math.pi)
    return b.op("Add", angle, b.where(is_negative(x), turn, 0))


def _remainder(b: Lowering, x: Tensor, y: Tensor) -> Tensor:
    """For integers, ONNX Runtime's `fmod` goes by way of floats."""
    if x.dtype.kind == "f":
        return b.op("Mod", x, y, fmod=1)
    return b.op("Sub", x, b.op("Mul", _quotient(b, x, y), y))


def _quotient(b: Lowering, x: Tensor, y: Tensor) -> Tensor:
    """An integer over 0 is -1 in JAX, where a runtime would fail."""
    if x.dtype.kind == "f" or (y.value is not None and y.value.all()):
        return b.op("Div", x, y)
    is_zero = b.op("Equal", y, 0)
    return b.where(is_zero, -1, b.op("Div", x, b.where(is_zero, 1, y)))


def _is_not_after(b: Lowering, x: Tensor, y: Tensor) -> Tensor:
    """In the order of a sort, where NaN comes last."""
    return b.op("Or", b.op("LessOrEqual", x, y), b.op("Not", b.op("Equal", y, y)))


_COMPOSED: dict[str, Callable[..., Tensor]] = {
    "log1p": _log1p,
    "expm1": _expm1,
    "atan2": _atan2,
    "rem": _remainder,
    "div": _quotient,
    "rsqrt": lambda b, x: b.op("Reciprocal", b.op("Sqrt", x)),
    "cbrt": lambda b, x: b.op("Mul", b.op("Sign", x), b.op("Pow", b.op("Abs", x), 1 / 3)),
    "exp2": lambda b, x: b.op("Pow", 2, x),
    "erfc": lambda b, x: b.op("Sub", 1, b.op("Erf", x)),
    "ne": lambda b, x, y: b.op("Not", b.op("Equal", x, y)),
    "le_to": _is_not_after,
    "lt_to": lambda b, x, y: b.op("Not", _is_not_after(b, y, x)),
    "is_finite": lambda b, x: b.op("Less", b.op("Abs", x), math.inf),
    "clamp": lambda b, low, x, high: b.op("Min", b.op("Max", x, low), high),
}


def _without_settings(translate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda b, *operands, **_: translate(b, *operands)


for _name, _translate in _COMPOSED.items():
    lowers(_name, broadcasts=True)(_without_settings(_translate))


@lowers("square", "integer_pow", broadcasts=True, overflows=True)
def _integer_power(b: Lowering, x: Tensor, y: int = 2) -> Tensor:
    if y < 0:
        return b.op("Reciprocal", _integer_power(b, x, -y))
    if y < 2:
        return x if y else b.constant(1, x.dtype)
    half = _integer_power(b, x, y // 2)
    return b.op("Mul", b.op("Mul", half, half), x) if y % 2 else b.op("Mul", half, half)


@lowers("round", broadcasts=True)
def _round(b: Lowering, x: Tensor, rounding_method: Any) -> Tensor:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return b.op("Round", x)
    size = b.op("Abs", x)
    is_half = b.op("Equal", b.op("Sub", size, b.op("Floor", size)), 0.5)
    return b.where(is_half, b.op("Mul", b.op("Sign", x), b.op("Ceil", size)), b.op("Round", x))


@lowers("select_n", broadcasts=True)
def _select(b: Lowering, which: Tensor, *cases: Tensor) -> Tensor:
    if which.value is not None and which.value.size == 1:
        return cases[int(which.value.item())]
    y = cases[0]
    for at, case in enumerate(cases[1:], 1):
        y = b.where(which if which.dtype == BOOL else b.op("GreaterOrEqual", which, at), case, y)
    return y


@lowers("convert_element_type", broadcasts=True, overflows=True)
def _convert(b: Lowering, x: Tensor, new_dtype: Any, **_: Any) -> Tensor:
    if jnp.issubdtype(new_dtype, jnp.floating) and new_dtype.itemsize < 2:
        raise Refusal(f"to {new_dtype}")
    if x.dtype.kind == "f" and jnp.issubdtype(new_dtype, jnp.integer):
        # JAX saturates and takes NaN for 0, where ONNX leaves the result open.
        bounds = jnp.iinfo(new_dtype)  # type: ignore[no-untyped-call]
        is_over = b.op("GreaterOrEqual", x, float(bounds.max))
        inside = b.where(
            b.op("Or", is_over, b.op("IsNaN", x)), 0, b.op("Max", x, float(bounds.min))
        )
        return b.where(is_over, bounds.max, b.cast(inside, held_as(new_dtype)))
    if x.value is not None and not x.shape:
        return b.constant(np.asarray(x.value).astype(held_as(new_dtype)))
    return b.cast(x, held_as(new_dtype))


@lowers("dim_as_value")
def _length(b: Lowering, dim: Any) -> Tensor:
    return b.scalar(dim)
