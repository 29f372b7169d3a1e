"""Layer, RMS, group and batch normalization. Statistics are computed in at least float32."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock.topology.functions.aten.promotion import cast, widened
from oarlock.topology.functions.aten.registry import operator


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def _affine(y: Array, weight: Array | None, bias: Array | None, shape: Sequence[int]) -> Array:
    y = y if weight is None else y * weight.reshape(shape).astype(y.dtype)
    return y if bias is None else y + bias.reshape(shape).astype(y.dtype)


def _last_axes(x: Array, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes that `shape` names, and the shape of a weight for them."""
    first = x.ndim - len(shape)
    return tuple(range(first, x.ndim)), (1,) * first + tuple(shape)


def _by_channel(x: Array) -> tuple[int, ...]:
    return (1, x.shape[1]) + (1,) * (x.ndim - 2)


@operator("native_layer_norm", whole=True)
def layer_norm(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None,
    bias: Array | None,
    eps: float,
) -> tuple[Array, Array, Array]:
    x, (axes, shape) = widened(input), _last_axes(input, normalized_shape)
    mean, variance = _moments(x, axes)
    shrink = lax.rsqrt(variance + eps)
    return _affine((x - mean) * shrink, weight, bias, shape).astype(input.dtype), mean, shrink


@operator("rms_norm", whole=True)
def rms_norm(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    eps: float | None = None,
) -> Array:
    x, (axes, shape) = widened(input), _last_axes(input, normalized_shape)
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    y = x * lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + eps)
    return _affine(y, weight, None, shape).astype(input.dtype)


@operator("native_group_norm", whole=True)
def group_norm(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
) -> tuple[Array, Array, Array]:
    x = widened(input).reshape(input.shape[0], group, math.prod(input.shape[1:]) // group)
    mean, variance = _moments(x, [2])
    shrink = lax.rsqrt(variance + eps)
    y = _affine(((x - mean) * shrink).reshape(input.shape), weight, bias, _by_channel(input))
    return y.astype(input.dtype), mean[..., 0], shrink[..., 0]


@operator("_native_batch_norm_legit_functional", whole=True)
def batch_norm(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array, Array, Array, Array, Array]:
    """Gives the result, the batch's mean and inverse deviation, and the new running statistics."""
    x, shape = widened(input), _by_channel(input)
    if training:
        mean, variance = _moments(x, [0, *range(2, x.ndim)])
        count = cast(x.size // x.shape[1], x.dtype)
        running_mean = _moved(running_mean, mean, momentum)
        running_var = _moved(running_var, variance * count / (count - 1), momentum)
    else:
        mean, variance = (widened(each).reshape(shape) for each in (running_mean, running_var))
    shrink = lax.rsqrt(variance + eps)
    y = _affine((x - mean) * _affine(shrink, weight, None, shape), None, bias, shape)
    saved = [each.ravel() if training else jnp.zeros(0, x.dtype) for each in (mean, shrink)]
    return y.astype(input.dtype), saved[0], saved[1], running_mean, running_var


def _moved(average: Array, value: Array, momentum: float) -> Array:
    moved = (1 - momentum) * widened(average) + momentum * lax.stop_gradient(value.ravel())
    return moved.astype(average.dtype)


@operator("_native_batch_norm_legit_no_training", whole=True)
def batch_norm_no_training(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    momentum: float,
    eps: float,
) -> tuple[Array, Array, Array]:
    return batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps)[:3]


@operator("_native_batch_norm_legit.no_stats", whole=True)
def batch_norm_no_stats(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array, Array, Array]:
    unused = jnp.zeros(input.shape[1], input.dtype)
    return batch_norm(input, weight, bias, unused, unused, True, momentum, eps)[:3]
