"""Comparisons, logic, bits, and choosing between values."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from oarlock.topology.functions.aten.promotion import (
    Scalar,
    aligned,
    cast,
    elementwise,
    promoted,
    result_type,
)
from oarlock.topology.functions.aten.registry import operator


def _compare(function: Callable[..., Array], self: Scalar, other: Scalar) -> Array:
    return function(*promoted(self, other, saturate=True))


def _on_truths(function: Callable[..., Array], *values: Array) -> Array:
    return function(*aligned(*(each.astype(bool) for each in values)))


_RELATIONS: dict[str, Callable[..., Array]] = {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}
for _name, _function in _RELATIONS.items():
    operator(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_compare, _function))

for _name in ("and", "or", "xor", "not"):
    operator(f"logical_{_name}")(partial(_on_truths, getattr(jnp, f"logical_{_name}")))

for _name in ("and", "or", "xor", "left_shift", "right_shift"):
    _overloads = ("Tensor", "Tensor_Scalar" if "shift" in _name else "Scalar", "Scalar_Tensor")
    operator(*(f"bitwise_{_name}.{each}" for each in _overloads))(
        partial(elementwise, getattr(jnp, f"bitwise_{_name}"))
    )

operator("__lshift__.Tensor", "__lshift__.Scalar")(partial(elementwise, jnp.left_shift))
operator("__rshift__.Tensor", "__rshift__.Scalar")(partial(elementwise, jnp.right_shift))
operator("bitwise_not")(jnp.invert)
operator("isinf")(jnp.isinf)
operator("isnan")(jnp.isnan)
operator("signbit")(jnp.signbit)
operator("maximum")(partial(_compare, jnp.maximum))
operator("minimum")(partial(_compare, jnp.minimum))
operator("fmax")(partial(_compare, lambda x, y: jnp.where((x >= y) | jnp.isnan(y), x, y)))
operator("fmin")(partial(_compare, lambda x, y: jnp.where((x <= y) | jnp.isnan(y), x, y)))


@operator("where.self")
def where(condition: Array, self: Scalar, other: Scalar) -> Array:
    condition, self, other = aligned(condition.astype(bool), *promoted(self, other))
    return jnp.where(condition, self, other)


@operator("clamp", "clamp.Tensor")
def clamp(self: Array, min: Scalar = None, max: Scalar = None) -> Array:
    """On a bound, all of the gradient goes to `self`, where `jnp.clip` would pass on half."""
    dtype = result_type(self, min, max)
    x = self.astype(dtype)
    for bound, beyond in ((min, jnp.less), (max, jnp.greater)):
        if bound is not None:
            x, bound = aligned(x, cast(bound, dtype, saturate=True))
            x = jnp.where(beyond(x, bound) | jnp.isnan(bound), bound, x)
    return x
