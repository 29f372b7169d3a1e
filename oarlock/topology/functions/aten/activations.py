"""Activation functions. Those kept whole have decompositions whose gradients differ or overflow."""

import jax
import jax.numpy as jnp
from jax import Array

from oarlock.topology.functions.aten.promotion import Scalar, cast, in_float32, widened
from oarlock.topology.functions.aten.registry import operator

operator("relu")(jax.nn.relu)
operator("silu", whole=True)(in_float32(jax.nn.silu))
operator("mish", whole=True)(in_float32(jax.nn.mish))
operator("log_sigmoid", whole=True)(in_float32(jax.nn.log_sigmoid))


@operator("gelu", whole=True)
@in_float32
def gelu(self: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return jax.nn.gelu(self, approximate=True)
    # As torch has it. JAX's own takes erfc, which is half as quick on the CPU.
    return 0.5 * self * (1 + jax.lax.erf(self * 0.5**0.5))


@operator("elu")
@in_float32
def elu(self: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    below = alpha * jnp.expm1(jnp.where(self > 0, 0, self) * input_scale)
    return scale * jnp.where(self > 0, self, below)


@operator("leaky_relu")
@in_float32
def leaky_relu(self: Array, negative_slope: float = 0.01) -> Array:
    return jnp.where(self > 0, self, self * negative_slope)


@operator("hardtanh")
def hardtanh(self: Array, min_val: Scalar = -1, max_val: Scalar = 1) -> Array:
    low, high = cast(min_val, self.dtype), cast(max_val, self.dtype)
    return jnp.where(self <= low, low, jnp.where(self >= high, high, self))


@operator("hardsigmoid", whole=True)
@in_float32
def hardsigmoid(self: Array) -> Array:
    return hardtanh(self + 3, 0, 6) / 6


@operator("hardswish", whole=True)
@in_float32
def hardswish(self: Array) -> Array:
    return self * hardtanh(self + 3, 0, 6) / 6


@operator("softplus", whole=True)
@in_float32
def softplus(self: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(self * beta > threshold, self, jax.nn.softplus(self * beta) / beta)


@operator("_softmax", whole=True)
def softmax(self: Array, dim: int, half_to_float: bool = False) -> Array:
    y = jax.nn.softmax(widened(self), dim if self.ndim else None)
    return y if half_to_float else y.astype(self.dtype)


@operator("_log_softmax", whole=True)
def log_softmax(self: Array, dim: int, half_to_float: bool = False) -> Array:
    y = jax.nn.log_softmax(widened(self), dim if self.ndim else None)
    return y if half_to_float else y.astype(self.dtype)
