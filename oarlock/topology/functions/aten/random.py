"""Dropout and random tensors. They have torch's distributions, and not its streams."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from oarlock.topology.functions.aten.promotion import (
    Scalar,
    aligned,
    cast,
    held_as,
    long,
    result_type,
    wide,
    widened,
)
from oarlock.topology.functions.aten.registry import operator


def _dropout(x: Array, p: float, key: Array) -> tuple[Array, Array]:
    kept = jax.random.bernoulli(key, 1 - p, x.shape)
    return jnp.where(kept, widened(x) * (1 / (1 - p) if p < 1 else 0), 0).astype(x.dtype), kept


def dropped(x: Array, p: float, key: Array | None) -> Array:
    """`x` after dropout. Only a `p` above 0 needs a key."""
    if not p:
        return x
    assert key is not None
    return _dropout(x, p, key)[0]


@operator("native_dropout", random=True, whole=True)
def native_dropout(
    input: Array, p: float, train: bool | None, *, key: Array
) -> tuple[Array, Array]:
    if train is False or not p:
        return input, jnp.ones(input.shape, bool)
    return _dropout(input, p, key)


@operator("rrelu_with_noise_functional", random=True)
def rrelu(
    self: Array,
    noise: Array,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: None = None,
    *,
    key: Array,
) -> tuple[Array, Array]:
    slope = uniform(self, lower, upper, key=key) if training else (lower + upper) / 2
    factors = jnp.where(self > 0, 1, slope).astype(self.dtype)
    return self * factors, factors if training else noise


@operator("bernoulli", "bernoulli.p", "bernoulli.Tensor", random=True, whole=True)
def bernoulli(self: Array, p: Scalar = None, *, key: Array, **_: Any) -> Array:
    chance = jnp.broadcast_to(cast(self if p is None else p, jnp.float32), self.shape)
    return jax.random.bernoulli(key, chance).astype(self.dtype)


def _new(
    draw: Callable[..., Array],
    size: Sequence[int],
    *,
    key: Array,
    dtype: DTypeLike | None = None,
    **_: Any,
) -> Array:
    return draw(key, tuple(size), held_as(jnp.float32 if dtype is None else dtype))


def _like(
    draw: Callable[..., Array], self: Array, *, key: Array, dtype: DTypeLike | None = None, **_: Any
) -> Array:
    return _new(draw, self.shape, key=key, dtype=self.dtype if dtype is None else dtype)


operator("rand", random=True)(partial(_new, jax.random.uniform))
operator("randn", random=True)(partial(_new, jax.random.normal))
operator("rand_like", random=True)(partial(_like, jax.random.uniform))
operator("randn_like", random=True)(partial(_like, jax.random.normal))


@operator("uniform", random=True)
def uniform(self: Array, from_: float = 0.0, to: float = 1.0, *, key: Array, **_: Any) -> Array:
    return jax.random.uniform(key, self.shape, self.dtype, from_, to)


@operator("exponential", random=True)
def exponential(self: Array, lambd: float = 1.0, *, key: Array, **_: Any) -> Array:
    # Gumbel noise is the logarithm of this, so it is never 0.
    draws = jax.random.exponential(key, self.shape, wide(self.dtype)) / lambd
    return jnp.maximum(draws, 1e-7).astype(self.dtype)


@operator(
    *(
        f"normal.{each}"
        for each in ("Tensor_Tensor", "Tensor_float", "float_Tensor", "float_float")
    ),
    random=True,
)
def normal(
    mean: Scalar,
    std: Scalar = 1.0,
    size: Sequence[int] = (),
    *,
    key: Array,
    dtype: DTypeLike | None = None,
    **_: Any,
) -> Array:
    """Torch passes no gradient to the mean or the deviation."""
    held = result_type(mean, std, 1.0) if dtype is None else held_as(dtype)
    mean, std = cast(mean, held), cast(std, held)
    noise = jax.random.normal(key, jnp.broadcast_shapes(mean.shape, std.shape, tuple(size)), held)
    mean, std, noise = aligned(mean, std, noise)
    return jax.lax.stop_gradient(jnp.add(mean, std * noise))


@operator("normal_functional", random=True)
def normal_like(self: Array, mean: float = 0.0, std: float = 1.0, *, key: Array, **_: Any) -> Array:
    return normal(mean, std, self.shape, key=key, dtype=self.dtype)


@operator("randint.low", random=True)
def randint(
    low: int,
    high: int,
    size: Sequence[int],
    *,
    key: Array,
    dtype: DTypeLike | None = None,
    **_: Any,
) -> Array:
    draws = jax.random.randint(key, size, cast(low, long()), cast(high, long()), long())
    return draws if dtype is None else cast(draws, dtype)


operator("randint", random=True)(partial(randint, 0))


@operator("randint_like.low_dtype", random=True)
def randint_like(
    self: Array, low: int, high: int, *, key: Array, dtype: DTypeLike | None = None, **_: Any
) -> Array:
    return randint(low, high, self.shape, key=key, dtype=self.dtype if dtype is None else dtype)


operator("randint_like", random=True)(
    lambda self, high, **named: randint_like(self, 0, high, **named)
)


@operator("randperm", random=True)
def randperm(n: int, *, key: Array, dtype: DTypeLike | None = None, **_: Any) -> Array:
    return cast(jax.random.permutation(key, jnp.arange(n)), long() if dtype is None else dtype)


@operator("multinomial", random=True)
def multinomial(
    self: Array, num_samples: int, replacement: bool = False, *, key: Array, **_: Any
) -> Array:
    logits = jnp.log(widened(jax.lax.stop_gradient(self)))
    shape = (*self.shape[:-1], num_samples)
    draws = jax.random.categorical(
        key, logits, shape=(num_samples, *shape[:-1]), replace=replacement
    )
    return jnp.moveaxis(draws, 0, -1).astype(long())
