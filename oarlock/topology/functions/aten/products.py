"""Matrix products and attention."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from oarlock.topology.functions.aten.arithmetic import scaled
from oarlock.topology.functions.aten.promotion import Scalar, aligned, cast, is_number, wide
from oarlock.topology.functions.aten.random import dropped
from oarlock.topology.functions.aten.registry import operator


@operator("mm", "bmm", "matmul", whole=True)
def matmul(self: Array, other: Array) -> Array:
    return jnp.matmul(self, other)


@operator("addmm")
def addmm(self: Array, mat1: Array, mat2: Array, *, beta: Scalar = 1, alpha: Scalar = 1) -> Array:
    y = scaled(jnp.matmul(mat1, mat2, preferred_element_type=wide(mat1.dtype)), alpha)
    # With no weight, not even a NaN counts.
    if not (is_number(beta) and beta == 0):
        y = jnp.add(*aligned(y, scaled(self.astype(y.dtype), beta)))
    return y.astype(mat1.dtype)


@operator("linear", whole=True)
def linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    y = lax.dot_general(input, weight, (((input.ndim - 1,), (weight.ndim - 1,)), ((), ())))
    return y if bias is None else jnp.add(*aligned(y, bias))


@operator("scaled_dot_product_attention", whole=True, random=True)
def attention(
    query: Array,
    key_: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Scalar = None,
    enable_gqa: bool = False,
    key: Array | None = None,
) -> Array:
    """On [..., heads, length, size]. A query that may see no key gives zeros."""
    if enable_gqa:
        key_, value = (_for_each_head(each, query.shape[-3]) for each in (key_, value))
    dtype = wide(query.dtype)
    scores = jnp.einsum("...qd,...kd->...qk", query, key_, preferred_element_type=dtype)
    scores *= lax.rsqrt(cast(query.shape[-1], dtype)) if scale is None else cast(scale, dtype)
    if is_causal:
        earlier = jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool)
        scores = jnp.where(lax.broadcast_to_rank(earlier, scores.ndim), scores, -jnp.inf)
    sees = None
    if attn_mask is not None:
        mask = lax.broadcast_to_rank(attn_mask, scores.ndim)
        sees = (mask if mask.dtype == bool else mask != -jnp.inf).any(-1, keepdims=True)
        if mask.dtype == bool:
            scores = jnp.where(mask | ~sees, scores, -jnp.inf)
        else:
            scores += jnp.where(sees, mask, 0).astype(dtype)
    weights = dropped(jax.nn.softmax(scores), dropout_p, key).astype(value.dtype)
    result = jnp.einsum("...qk,...kd->...qd", weights, value)
    return result if sees is None else jnp.where(sees, result, 0)


def _for_each_head(x: Array, heads: int) -> Array:
    *batch, groups, length, size = x.shape
    copies = jnp.broadcast_to(x[..., None, :, :], (*batch, groups, heads // groups, length, size))
    return copies.reshape(*batch, heads, length, size)
