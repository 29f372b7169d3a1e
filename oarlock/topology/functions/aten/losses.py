"""Losses whose decompositions lose their gradients."""

import jax
import jax.numpy as jnp
from jax import Array

from oarlock.topology.functions.aten.promotion import aligned, widened
from oarlock.topology.functions.aten.registry import operator

_NONE, _MEAN, _SUM = range(3)


@jax.custom_jvp
def _cross_entropy(p: Array, target: Array) -> Array:
    return (target - 1) * jnp.maximum(jnp.log1p(-p), -100) - target * jnp.maximum(jnp.log(p), -100)


# A chance of 0 or 1, which a sigmoid soon gives, would otherwise have a gradient of NaN.
_cross_entropy.defjvps(
    lambda d, _, p, target: d * (p - target) / jnp.maximum(p * (1 - p), 1e-12),
    lambda d, _, p, target: d * (jnp.log1p(-p) - jnp.log(p)),
)


@operator("binary_cross_entropy", whole=True)
def binary_cross_entropy(
    self: Array, target: Array, weight: Array | None = None, reduction: int = _MEAN
) -> Array:
    costs: Array = _cross_entropy(widened(self), widened(target))
    if weight is not None:
        costs = jnp.multiply(*aligned(costs, jax.lax.stop_gradient(weight)))
    total = costs if reduction == _NONE else costs.mean() if reduction == _MEAN else costs.sum()
    return total.astype(self.dtype)
