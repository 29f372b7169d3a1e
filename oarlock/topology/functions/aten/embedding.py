"""Tables of vectors."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from oarlock.topology.functions.aten.indexing import rows_at, spoiled_unless
from oarlock.topology.functions.aten.promotion import long, widened
from oarlock.topology.functions.aten.registry import operator, refuse

_SUM, _MEAN, _MAX = range(3)

refuse(
    "an embedding's max_norm changes its weights during the forward pass",
    "embedding_renorm",
    "embedding_renorm_",
)


@operator("embedding", whole=True)
def embedding(
    weight: Array,
    indices: Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    rows = rows_at(weight, 0, indices)
    if scale_grad_by_freq:
        counts = jnp.zeros(len(weight), rows.dtype).at[indices].add(1)[indices]
        fixed = lax.stop_gradient(rows)
        rows = fixed + (rows - fixed) / counts[..., None]
    if padding_idx >= 0:
        rows = jnp.where((indices == padding_idx)[..., None], lax.stop_gradient(rows), rows)
    return rows


@operator("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Array, Array, Array, Array]:
    """The results after the first are for torch's backward pass, and nothing reads them."""
    count, places = offsets.shape[0] - include_last_offset, jnp.arange(indices.shape[0])
    bags = jnp.searchsorted(offsets, places, side="right") - 1
    if padding_idx >= 0:
        bags = jnp.where(indices == padding_idx, count, bags)
    rows = widened(embedding(weight, indices, scale_grad_by_freq=scale_grad_by_freq))
    if per_sample_weights is not None:
        rows *= per_sample_weights[:, None]
    sizes = jax.ops.segment_sum(jnp.ones(bags.shape, long()), bags, count)
    if mode == _MAX and indices.size:
        largest = jax.ops.segment_max(lax.stop_gradient(rows), bags, count)
        # Of equal values, the first alone gets the gradient.
        winners = jnp.where(rows == largest[bags], places[:, None], places.size)
        first = jax.ops.segment_min(winners, bags, count)
        result = jnp.take_along_axis(rows, first, 0, mode="fill", fill_value=0)
        result = spoiled_unless(~jnp.isnan(largest), result)
    else:
        result = jax.ops.segment_sum(rows, bags, count)
    if mode == _MEAN:
        result /= jnp.maximum(sizes, 1)[:, None]
    return result.astype(weight.dtype), bags.astype(long()), sizes, sizes
