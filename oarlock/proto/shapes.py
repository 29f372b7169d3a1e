"""The shape and the dtype that a ParameterConfig gives its array."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from oarlock.base.errors import ConfigError
from oarlock.proto.parameter_config_pb2 import ParameterConfig

Shape = tuple[int, ...]


def parameter_shape(config: ParameterConfig) -> Shape:
    """`dims`, or (1, size) where there are none, as in Paddle's convolutions."""
    shape = tuple(config.dims) or (1, config.size)
    if math.prod(shape) != config.size:
        raise ConfigError(
            f"Parameter {config.name!r} has size {config.size}, but its dims {shape} hold "
            f"{math.prod(shape)} values."
        )
    return shape


def parameter_dtype(config: ParameterConfig) -> np.dtype[Any]:
    """The type that the model declares for the parameter's values."""
    try:
        return np.dtype(getattr(ml_dtypes, config.dtype, config.dtype))
    except TypeError:
        raise ConfigError(
            f"Parameter {config.name!r} has the dtype {config.dtype!r}, which NumPy does not know."
        ) from None


def same_layout(first: Shape, second: Shape) -> bool:
    """Whether an array of one shape can be reshaped to the other with no doubt about the order.

    Axes of length 1 do not matter, and a flat array fits any shape of its size. A transposed
    matrix does not fit.
    """
    a, b = ([length for length in shape if length != 1] for shape in (first, second))
    return a == b or (min(len(a), len(b)) == 1 and math.prod(a) == math.prod(b))
