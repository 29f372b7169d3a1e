"""A cost or a metric that is a weighted mean, such as one over tokens or pixels."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weighted:
    """What `weighted` returns: two arrays of one shape. It may pass through `jit` and `vmap`."""

    values: jax.Array
    weights: jax.Array

    def by_row(self, rows: int) -> jax.Array:
        """[rows, 2]: each row's part of the weighted sum, and of the sum of the weights.

        If the first axis is not that of the rows, all have equal parts.
        """
        dtype = as_real(self.values).dtype
        weights = jax.lax.stop_gradient(self.weights).astype(dtype)
        terms = jnp.where(weights == 0, 0, self.values.astype(dtype)) * weights
        if terms.shape[:1] == (rows,):
            return jnp.stack([each.reshape(rows, -1).sum(axis=1) for each in (terms, weights)], 1)
        return jnp.tile(jnp.stack([terms.sum(), weights.sum()]) / rows, (rows, 1))


def weighted(values: ArrayLike, weights: ArrayLike) -> Weighted:
    """A loss's cost, or a metric, that is `sum(values * weights) / sum(weights)`.

    Both sums run over all that is averaged: a batch on all devices, the batches of one accumulated
    update, a pass or a test. So the result does not depend on how the samples are batched.

    Args:
        values: Real numbers or booleans in any shape, such as a cost for each token.
        weights: A mask or real numbers. The two are broadcast to one shape before they are summed.
            A value whose weight is 0 is left out, even if it is NaN. Weights get no gradient.

    Example:
        The mean over all real steps, in which a long sequence counts for more than a short one:

        >>> import numpy as np
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> def loss(params, batch):
        ...     values, mask = batch["y"]  # both [batch, steps]
        ...     return topology.weighted((values - params["w"]) ** 2, mask)
        >>> model = topology.from_function(loss, {"w": np.zeros(1)}, {"y": data_type.array([None])})
        >>> samples = [{"y": [1.0, 1.0, 1.0]}, {"y": [3.0]}]
        >>> SGDTrainer(optimizer.Adam()).test(samples, model, parameters.create(model)).cost
        3.0
    """
    first, second = _real_array("values", values), _real_array("weights", weights)
    shapes = f"values of shape {first.shape} and weights of shape {second.shape}"
    short, long = sorted([first.shape, second.shape], key=len)
    if len(short) == 1 and long == (*short, 1) and first.size > 1:
        raise ArgumentError(
            f"weighted got {shapes}, which would pair every value with every weight. Give both "
            "the same shape."
        )
    try:
        shape = jnp.broadcast_shapes(first.shape, second.shape)
    except ValueError:
        raise ArgumentError(
            f"weighted got {shapes}, which do not broadcast. For one weight a sample, add axes to "
            "it, as in weights[:, None]."
        ) from None
    return Weighted(jnp.broadcast_to(first, shape), jnp.broadcast_to(second, shape))


def as_real(value: Any) -> jax.Array:
    """`value` in a type that it can be summed in: float32, or under x64 perhaps float64."""
    array = jnp.asarray(value)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(jnp.float64 if array.dtype == jnp.float64 else jnp.float32)
    return array.astype(float)


def _real_array(argument: str, given: Any) -> jax.Array:
    if not (hasattr(given, "shape") or isinstance(given, int | float)) or jnp.iscomplexobj(given):
        raise ArgumentError(
            f"weighted needs an array of real numbers as its {argument}, got {describe(given)}."
        )
    return jnp.asarray(given)
