"""Which arrays may be written to a parameter."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError
from oarlock.proto.dtypes import is_inexact


def require_writable(name: str, current: Any, value: NDArray[Any]) -> None:
    """Refuse a `value` whose shape or type does not suit the parameter's `current` one."""
    # A bias is stored as one row, and a plain vector is what users have.
    if current.shape not in (value.shape, (1, *value.shape)):
        raise ArgumentError(
            f"Parameter {name!r} has shape {current.shape}, but the array given has shape "
            f"{value.shape}. Reshape or transpose it."
        )
    if (current.dtype.kind == "O") != (value.dtype.kind == "O"):
        raise ArgumentError(f"Parameter {name!r} cannot change between numbers and byte strings.")
    if value.dtype.kind == "c" and current.dtype.kind != "c":
        raise ArgumentError(f"Parameter {name!r} is {current.dtype}, but the array is complex.")
    if (
        current.dtype.kind != "O"
        and not is_inexact(current.dtype)
        and not _fits(value, current.dtype)
    ):
        raise ArgumentError(
            f"Parameter {name!r} is {current.dtype}, which cannot hold the values given. "
            "Make the pool from floating-point arrays."
        )


def _fits(value: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    with np.errstate(invalid="ignore"):
        return np.array_equal(value.astype(dtype), value)
