"""Batch normalization that keeps nothing but its input for the backward pass."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from oarlock.backend.cpu.stages import stage

_PIXELS_AND_SAMPLES = (1, 2, 3)


class Normalized(NamedTuple):
    """The statistics are [channels, 1, 1, 1], and have no gradient."""

    y: jax.Array
    mean: jax.Array
    variance: jax.Array


def _average(x: jax.Array) -> jax.Array:
    return x.mean(_PIXELS_AND_SAMPLES, keepdims=True)


@stage
def _moments(_: None, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    mean = _average(x)
    return mean, _average(jnp.square(x - mean))


def _normalized(epsilon: float, x: jax.Array, scale: jax.Array) -> Normalized:
    mean, variance = _moments(None, x)
    return Normalized((x - mean) * (scale * jax.lax.rsqrt(variance + epsilon)), mean, variance)


def _forward(
    epsilon: float, x: jax.Array, scale: jax.Array
) -> tuple[Normalized, tuple[jax.Array, ...]]:
    result = _normalized(epsilon, x, scale)
    return result, (x, scale, result.mean, result.variance)


@stage
def _gradients(
    epsilon: float, saved: tuple[jax.Array, ...], d_y: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, scale, mean, variance = saved
    shrink = jax.lax.rsqrt(variance + epsilon)
    d_scale = _average(d_y * (x - mean)) * shrink
    d_x = (d_y - _average(d_y) - (x - mean) * (shrink * d_scale)) * (scale * shrink)
    return d_x, d_scale * x[0].size


normalize = jax.custom_vjp(_normalized, nondiff_argnums=(0,))
normalize.defvjp(_forward, lambda epsilon, saved, d: _gradients(epsilon, saved, d.y))
