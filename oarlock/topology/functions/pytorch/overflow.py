"""Noticing an int64 that outgrows the 32 bits in which JAX holds it, as a hash does."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from oarlock.topology.functions.aten.promotion import cast, long

aten = torch.ops.aten


def _real(value: Any) -> jax.Array:
    held = value if isinstance(value, jax.Array) else cast(value, np.int64)
    return jax.lax.stop_gradient(held).astype(np.float32)


def _converted(x: jax.Array, *_: Any) -> jax.Array | None:
    """T5 converts the logarithm of 0, and then drops the result."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return jnp.where(jnp.isfinite(x), _real(x), 0) if is_float else None


def _both(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda *pair: function(*jnp.broadcast_arrays(*map(_real, pair)))


_ESTIMATES: dict[Any, Callable[..., jax.Array | None]] = {
    aten.mul: _both(jnp.multiply),
    aten.pow: _both(jnp.power),
    aten.bitwise_left_shift: _both(lambda x, bits: x * 2**bits),
    aten.__lshift__: _both(lambda x, bits: x * 2**bits),
    aten._to_copy: _converted,
}


def fits(node: Any, args: Sequence[Any]) -> list[jax.Array]:
    """The conditions under which a node's integers are torch's. Most nodes have none."""
    estimate = _ESTIMATES.get(getattr(node.target, "overloadpacket", None))
    if estimate is None or node.meta["val"].dtype != torch.int64 or long() == np.int64:
        return []
    value = estimate(*args)
    return [] if value is None else [~jnp.any(abs(value) > 2.0**31)]
