"""Noticing an int64 that outgrows the 32 bits in which JAX holds it, as a hash or a sum may.

The operator is computed again in floats, unless its result is known to be small. Most are: they are
positions, or counts of a mask.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from oarlock.topology.functions.aten.promotion import cast, is_number, long

aten = torch.ops.aten

_LIMIT = 2.0**31
# Which arguments of an operator hold the numbers that it works on.
_OPERANDS: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys((aten.neg, aten.abs, aten.sum, aten.cumsum, aten.prod, aten.cumprod), (0,)),
    **dict.fromkeys((aten.add, aten.sub, aten.mul, aten.pow), (0, 1)),
    **dict.fromkeys((aten.mm, aten.bmm, aten.matmul), (0, 1)),
    **dict.fromkeys((aten.scatter_add, aten.index_add), (0, 3)),
    aten.scatter_reduce: (0, 3),
    aten.index_put: (0, 2),
    aten.addmm: (0, 1, 2),
}
_SHIFTS = aten.bitwise_left_shift, aten.__lshift__
_NO_LARGER = {
    *(aten._to_copy, aten.alias, aten.clone, aten.neg, aten.abs, aten.scalar_tensor, aten.cat),
    *(aten.expand, aten.permute, aten.select, aten.slice, aten.squeeze, aten.unsqueeze, aten.view),
}


class Integers:
    """Those of one run of a graph."""

    def __init__(self) -> None:
        self._bounds: dict[Any, float] = {}

    def fit(
        self,
        node: Any,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
    ) -> list[jax.Array]:
        """The conditions under which a node's `result` is torch's. Most nodes have none."""
        recorded, kind = node.meta.get("val"), getattr(node.target, "overloadpacket", None)
        if getattr(recorded, "dtype", None) not in (torch.int32, torch.int64) or long() == np.int64:
            return []
        self._bounds[node] = bound = self._bound(kind, node, args, kwargs)
        if bound < _LIMIT or recorded.dtype != torch.int64:
            return []
        if kind is aten._to_copy and jnp.issubdtype(args[0].dtype, jnp.floating):
            # T5 converts the logarithm of 0, and then drops the result.
            return [~jnp.any(jnp.isfinite(args[0]) & (abs(_real(args[0])) > _LIMIT))]
        if kind in _SHIFTS:
            x, bits = jnp.broadcast_arrays(*map(_real, args))
            estimate = x * 2**bits
        elif kind in _OPERANDS:
            reals = [_real(it) if at in _OPERANDS[kind] else it for at, it in enumerate(args)]
            estimate = function(*reals, **{k: v for k, v in kwargs.items() if k != "dtype"})
        else:
            return []
        # A result that has wrapped is off by 2**32 or more, which no rounding comes near.
        return [~jnp.any(abs(estimate - _real(result)) > _LIMIT)]

    def _bound(self, kind: Any, node: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> float:
        """No value of the result is further from 0."""
        bounds = list(map(self._of, node.args, args))
        if kind in _NO_LARGER:
            return bounds[0]
        if kind is aten.arange:
            return max(bounds[:2])
        if kind in (aten.full, aten.full_like):
            return bounds[1]
        if kind in (aten.add, aten.sub) and len(args) == 2 and not kwargs:
            return sum(bounds)
        if kind is aten.mul:
            return math.prod(bounds)
        if kind in (aten.sum, aten.cumsum):
            return bounds[0] * self._of(None, args[0].size)
        return math.inf

    def _of(self, source: Any, value: Any) -> float:
        # A list may also be the results of one node, such as a sort.
        if isinstance(value, list) and isinstance(source, Sequence):
            return max(map(self._of, source, value), default=0)
        if is_number(value):
            return float(abs(value))
        if jax.export.is_symbolic_dim(value):
            # An exported size may be any. A batch's number of steps is far below this.
            return 2.0**24
        return (
            1 if getattr(value, "dtype", None) == np.bool_ else self._bounds.get(source, math.inf)
        )


def _real(value: Any) -> jax.Array:
    held = value if isinstance(value, jax.Array) else cast(value, np.int64)
    return jax.lax.stop_gradient(held).astype(np.float32)
