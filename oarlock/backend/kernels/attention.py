"""Scaled dot-product attention, which stores no weights."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.backend.native.library import call
from oarlock.backend.native.primitive import Arrays, Kernel


@dataclass(frozen=True)
class Attention(Kernel):
    """`(softmax(where(mask, scale * q @ k.T + bias, fill)) * factors) @ v`.

    `q`, `k` and `v` are [samples, length, heads, size]. The other operands may be None. They are
    [samples, heads, queries, keys], where each of the first three may be 1.

    Attributes:
        selects: Whether a factor of 0 gives 0 even for NaN, the weight of a query with no keys.
    """

    scale: float
    fill: float
    selects: bool = False

    def plain(self, q: Any, k: Any, v: Any, mask: Any, bias: Any, factors: Any) -> Arrays:
        scores = self.scale * jnp.einsum("nqhd,nkhd->nhqk", q, k)
        scores = scores if bias is None else scores + bias
        weights = jax.nn.softmax(scores if mask is None else jnp.where(mask, scores, self.fill))
        if factors is not None:
            weights = (jnp.where(factors != 0, weights, 0) if self.selects else weights) * factors
        return [jnp.einsum("nhqk,nkhd->nqhd", weights, v)]

    def forward(self, *operands: Any) -> Arrays:
        shape = (*operands[0].shape[:3], operands[2].shape[3])
        return call("attention", [shape], operands, (*astuple(self), False))

    def has_gradients(self, wanted: Sequence[bool]) -> bool:
        return not any(wanted[3:])

    def backward(self, operands: Arrays, kept: Arrays, d: Arrays, wanted: Sequence[bool]) -> Arrays:
        shapes, settings = [each.shape for each in operands[:3]], (*astuple(self), False)
        return [*call("attention_gradient", shapes, [*operands, *d], settings), None, None, None]


@dataclass(frozen=True)
class JoinedAttention(Kernel):
    """`attention` of one array in place of `q`, `k` and `v`, with their heads in that order."""

    attention: Attention

    def plain(self, joined: Any, *others: Any) -> Arrays:
        q, k, v = jnp.split(joined, 3, axis=2)
        return self.attention.plain(q, k, v, *others)

    def forward(self, *operands: Any) -> Arrays:
        samples, length, heads, size = operands[0].shape
        settings = *astuple(self.attention), True
        return call("attention", [(samples, length, heads // 3, size)], operands, settings)

    def has_gradients(self, wanted: Sequence[bool]) -> bool:
        return not any(wanted[1:])

    def backward(self, operands: Arrays, kept: Arrays, d: Arrays, wanted: Sequence[bool]) -> Arrays:
        shapes, settings = [operands[0].shape], (*astuple(self.attention), True)
        return [*call("attention_gradient", shapes, [*operands, *d], settings), None, None, None]
