"""Matrix products and attention."""

from collections.abc import Sequence
from string import ascii_letters

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from oarlock.backend.cpu.half_weights import half_product
from oarlock.backend.device import is_cpu
from oarlock.base.errors import ConfigError
from oarlock.topology.functions.aten.arithmetic import scaled
from oarlock.topology.functions.aten.promotion import Scalar, aligned, cast, is_number, wide
from oarlock.topology.functions.aten.random import dropped
from oarlock.topology.functions.aten.registry import operator


@operator("mm", "bmm", "matmul", whole=True)
def matmul(self: Array, other: Array) -> Array:
    return jnp.matmul(self, other)


def _times_weight(x: Array, weight: Array, axis: int, dtype: DTypeLike) -> Array:
    if is_cpu() and weight.ndim == 2 and weight.dtype in (jnp.bfloat16, jnp.float16):
        return half_product(x, weight, axis).astype(dtype)
    return lax.dot_general(x, weight, (((x.ndim - 1,), (axis,)), ((), ())), None, dtype)


@operator("addmm", "addmv")
def addmm(self: Array, mat1: Array, mat2: Array, *, beta: Scalar = 1, alpha: Scalar = 1) -> Array:
    y = scaled(_times_weight(mat1, mat2, 0, wide(mat1.dtype)), alpha)
    # With no weight, not even a NaN counts.
    if not (is_number(beta) and beta == 0):
        y = jnp.add(*aligned(y, scaled(self.astype(y.dtype), beta)))
    return y.astype(mat1.dtype)


@operator("addbmm")
def addbmm(
    self: Array, batch1: Array, batch2: Array, *, beta: Scalar = 1, alpha: Scalar = 1
) -> Array:
    return addmm(
        self,
        lax.collapse(batch1.swapaxes(0, 1), 1),
        lax.collapse(batch2, 0, 2),
        beta=beta,
        alpha=alpha,
    )


@operator("_trilinear")
def trilinear(
    i1: Array,
    i2: Array,
    i3: Array,
    expand1: Sequence[int],
    expand2: Sequence[int],
    expand3: Sequence[int],
    sumdim: Sequence[int],
    unroll_dim: int = 1,
) -> Array:
    def axes_but(missing: Sequence[int]) -> str:
        return "".join(
            ascii_letters[at] for at in range(i1.ndim + len(expand1)) if at not in missing
        )

    factors = ",".join(map(axes_but, (expand1, expand2, expand3)))
    return jnp.einsum(f"{factors}->{axes_but(sumdim)}", i1, i2, i3)


@operator("_grouped_mm")
def grouped_mm(
    self: Array,
    mat2: Array,
    offs: Array | None = None,
    bias: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """The rows of `self` up to each of `offs` times that group's matrix, as for experts."""
    if bias is not None or (offs is not None and (self.ndim, mat2.ndim) != (2, 3)):
        raise ConfigError("A grouped product can only take groups of rows, and no bias.")
    if offs is None:
        return matmul(self, mat2)
    return lax.ragged_dot(self, mat2, jnp.diff(offs, prepend=0))


@operator("linear", whole=True)
def linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    y = _times_weight(input, weight, weight.ndim - 1, jnp.result_type(input, weight))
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
