"""Converting a stored array to the shape and dtype that its parameter declares.

The first release kept every parameter in float32. That cannot hold all integers of 32 or 64 bits,
so it split those into 16-bit parts on a further axis. Its pools and files are read here. These
functions take JAX's arrays as well as NumPy's, also under `jit`.
"""

from typing import Any

import ml_dtypes
import numpy as np

from oarlock.base.errors import ConfigError
from oarlock.proto.parameter_config_pb2 import ParameterConfig
from oarlock.proto.shapes import Shape, parameter_dtype, parameter_shape, same_layout


def as_declared(array: Any, config: ParameterConfig, *, trained: bool = False) -> Any:
    """`array` in the parameter's shape and dtype, or if it is `trained` in its `master_dtype`.

    An array that has both already is returned as it is.
    """
    shape, dtype = parameter_shape(config), parameter_dtype(config)
    array = unpacked(array, shape, dtype)
    wanted = master_dtype(dtype) if trained else dtype
    if array.dtype != wanted:
        if not _can_hold(wanted, array):
            raise ConfigError(
                f"Parameter {config.name!r} is {dtype} in the model, which cannot hold the "
                f"{array.dtype} values given. Were they made for another topology?"
            )
        array = array.astype(wanted)
    return array if array.shape == shape else array.reshape(shape)


def master_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype to train a parameter in. Small updates would be lost in less than float32."""
    return np.dtype(np.float32) if dtype.itemsize < 4 and is_inexact(dtype) else dtype


def is_inexact(dtype: np.dtype[Any]) -> bool:
    """Whether it is a floating-point or a complex type, which alone have gradients."""
    try:
        ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    except ValueError:
        return False
    return True


def is_packed_shape(found: Shape, shape: Shape, dtype: np.dtype[Any]) -> bool:
    """Whether `found` is the shape in which the first release kept such an array."""
    is_wide = dtype.kind in "iu" and dtype.itemsize > 2
    return is_wide and found[-1:] == (dtype.itemsize // 2,) and same_layout(found[:-1], shape)


def unpacked(array: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    """The integers of this shape and dtype that `array` has in parts, or else `array` itself."""
    if array.dtype != np.float32 or not is_packed_shape(array.shape, shape, dtype):
        return array
    if not _can_hold(np.dtype(np.uint16), array):
        return array
    return array.reshape(-1).astype(np.uint16).view(dtype).reshape(shape)


def _can_hold(dtype: np.dtype[Any], array: Any) -> bool:
    """Rounding is allowed to inexact types. Only NumPy's arrays have their values checked."""
    if array.dtype.kind == "c" and dtype.kind != "c":
        return False
    if is_inexact(dtype) or not isinstance(array, np.ndarray):
        return True
    with np.errstate(invalid="ignore"):
        return np.array_equal(array.astype(dtype), array)
