"""Tensors as arrays, and arrays as tensors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.base.errors import ConfigError


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """NumPy's form of one of torch's dtypes."""
    name = str(dtype).removeprefix("torch.")
    if not hasattr(jnp, name):
        raise ConfigError(f"The module uses {dtype}, which JAX lacks. Convert it to another dtype.")
    found: np.dtype[Any] = np.dtype(getattr(jnp, name))
    return found


def jax_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype in which JAX computes what torch would in `dtype`."""
    return np.dtype(jax.dtypes.canonicalize_dtype(numpy_dtype(dtype)))


def torch_dtype(dtype: Any) -> Any:
    """The dtype of the tensor that stands for an array. Torch needs ids and labels as int64."""
    name = np.dtype(dtype).name
    return torch.int64 if name == "int32" else getattr(torch, name)


def as_array(tensor: Any) -> NDArray[Any]:
    """A copy of a tensor's values."""
    array = np.empty(tuple(tensor.shape), numpy_dtype(tensor.dtype))
    if array.size:
        as_tensor(array).copy_(tensor.detach())
    return array


def as_tensor(array: NDArray[Any]) -> Any:
    """A tensor in the memory of a contiguous array, also for the dtypes that NumPy itself lacks."""
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)
