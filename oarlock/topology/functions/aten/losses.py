"""Losses whose decompositions lose their gradients, or take too much memory."""

import jax
import jax.numpy as jnp
from jax import Array

from oarlock.backend.device import is_cpu
from oarlock.topology.functions.aten.promotion import aligned, widened
from oarlock.topology.functions.aten.registry import operator

_NONE, _MEAN, _SUM = range(3)
_BLOCK = 1 << 18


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


def _logsumexp(scores: Array) -> Array:
    """Along the last axis. On the CPU, XLA sums exponentials from a copy that is not in its plan.

    In blocks of classes that copy stays in the cache, which is also several times as fast.
    """
    classes = scores.shape[-1]
    if not is_cpu() or scores.size < 4 * _BLOCK or classes < 1024:
        return jax.nn.logsumexp(scores, -1)
    width = max(_BLOCK * classes // scores.size, 256)
    top = jax.lax.stop_gradient(scores.max(-1))
    top = jnp.where(jnp.isfinite(top), top, 0)

    def total(block: Array) -> Array:
        return jnp.exp(block - top[..., None]).sum(-1)

    def add(at: Array, so_far: Array) -> Array:
        return so_far + total(jax.lax.dynamic_slice_in_dim(scores, at * width, width, -1))

    rest = total(scores[..., classes - classes % width :])
    return jnp.log(jax.lax.fori_loop(0, classes // width, add, rest)) + top


def _less_picked(normalizer: Array, scores: Array, target: Array) -> Array:
    picked = jnp.take_along_axis(scores, target[..., None], -1, mode="clip")[..., 0]
    exists = (target >= 0) & (target < scores.shape[-1])
    return jnp.where(exists, normalizer - picked, jnp.nan)


@jax.custom_jvp
def _minus_log_chance(scores: Array, target: Array) -> Array:
    """Classes are on the last axis. One that does not exist gives NaN."""
    return _less_picked(_logsumexp(scores), scores, target)


# A language model's scores are its largest array. Differentiated in pieces, this keeps three.
@_minus_log_chance.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    scores, target = primals
    normalizer = _logsumexp(scores)
    chances = jnp.exp(scores - normalizer[..., None])
    gradient = chances - jax.nn.one_hot(target, scores.shape[-1], dtype=scores.dtype)
    return _less_picked(normalizer, scores, target), (gradient * tangents[0]).sum(-1)


@operator("cross_entropy_loss", whole=True)
def cross_entropy_loss(
    self: Array,
    target: Array,
    weight: Array | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Array:
    axis = min(self.ndim - 1, 1)
    scores, classes = jnp.moveaxis(widened(self), axis, -1), self.shape[axis]
    weights = jnp.ones(classes, scores.dtype) if weight is None else widened(weight)

    def against(shares: Array) -> Array:
        return -jnp.multiply(*aligned(jax.nn.log_softmax(scores), shares)).sum(-1)

    if jnp.issubdtype(target.dtype, jnp.floating):
        shares = jnp.moveaxis(widened(target), axis, -1) * (1 - label_smoothing)
        costs = against(jnp.multiply(*aligned(shares + label_smoothing / classes, weights)))
        counts = jnp.ones_like(costs)
    else:
        target = target.astype(int)
        counts = jnp.take(weights, target, mode="clip")
        costs = counts * _minus_log_chance(scores, target)
        if label_smoothing:
            costs = (1 - label_smoothing) * costs + label_smoothing / classes * against(weights)
        costs, counts = (jnp.where(target == ignore_index, 0, each) for each in (costs, counts))
    if reduction != _NONE:
        costs = costs.sum() / (counts.sum() if reduction == _MEAN else 1)
    return costs.astype(self.dtype)
