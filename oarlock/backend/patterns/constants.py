"""The number that an array is filled with, where the program's constants alone decide it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_MOVES = {"broadcast_in_dim", "copy", "reshape", "squeeze", "transpose"}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "gt")},
    "div": np.divide,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow": np.power,
    "convert_element_type": lambda x: x,
}


def number_in(constant: Any) -> float | None:
    """If it is a single real number on the host, that."""
    if not isinstance(constant, np.ndarray | np.generic | float | int):
        return None
    array = np.asarray(constant)
    return float(array) if not array.ndim and np.can_cast(array.dtype, np.float64) else None


def folded(equation: Any, numbers: Sequence[float | None]) -> float | None:
    """The number of its one result, from those of its operands."""
    name = equation.primitive.name
    if name == "select_n" and numbers[0] is not None:
        return numbers[1 + int(numbers[0])]
    if None in numbers or not (name in _MOVES or name in _ARITHMETIC):
        return None
    dtype, dtypes = equation.outvars[0].aval.dtype, [each.aval.dtype for each in equation.invars]
    if name in _MOVES or (name == "convert_element_type" and dtypes == [dtype]):
        return numbers[0]
    # Arithmetic in any other type would round otherwise.
    if dtype not in (np.float32, np.bool_):
        return None
    with np.errstate(all="ignore"):
        typed = [np.array(n).astype(it) for n, it in zip(numbers, dtypes, strict=True)]
        return float(dtype.type(_ARITHMETIC[name](*typed)))
