"""Scaled dot-product attention, which stores no weights."""

from collections.abc import Sequence
from dataclasses import dataclass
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
    """

    scale: float
    fill: float

    def plain(self, q: Any, k: Any, v: Any, mask: Any, bias: Any, factors: Any) -> Arrays:
        scores = self.scale * jnp.einsum("nqhd,nkhd->nhqk", q, k)
        scores = scores if bias is None else scores + bias
        weights = jax.nn.softmax(scores if mask is None else jnp.where(mask, scores, self.fill))
        return [jnp.einsum("nhqk,nkhd->nqhd", weights if factors is None else weights * factors, v)]

    def forward(self, *operands: Any) -> Arrays:
        shape = (*operands[0].shape[:3], operands[2].shape[3])
        return call("attention", [shape], operands, (self.scale, self.fill))

    def has_gradients(self, wanted: Sequence[bool]) -> bool:
        return not any(wanted[3:])

    def backward(self, operands: Arrays, kept: Arrays, d: Arrays, wanted: Sequence[bool]) -> Arrays:
        shapes, settings = [each.shape for each in operands[:3]], (self.scale, self.fill)
        return [*call("attention_gradient", shapes, [*operands, *d], settings), None, None, None]
