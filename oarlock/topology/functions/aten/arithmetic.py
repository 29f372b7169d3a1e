"""Elementwise arithmetic and mathematical functions."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from oarlock.topology.functions.aten.promotion import (
    Scalar,
    cast,
    elementwise,
    in_float32,
    is_inexact,
    is_number,
)
from oarlock.topology.functions.aten.registry import operator

_TO_FLOATS: dict[str, Callable[[Array], Array]] = {
    "acos": jnp.arccos,
    "acosh": jnp.arccosh,
    "asin": jnp.arcsin,
    "asinh": jnp.arcsinh,
    "atan": jnp.arctan,
    "atanh": jnp.arctanh,
    "cos": jnp.cos,
    "cosh": jnp.cosh,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "exp": jnp.exp,
    "exp2": jnp.exp2,
    "expm1": jnp.expm1,
    "i0": lambda x: jnp.where(x == 0, 1, special.i0(x)),
    "lgamma": lax.lgamma,
    "log": jnp.log,
    "log10": jnp.log10,
    "log1p": jnp.log1p,
    "log2": lambda x: _exact_for_powers_of_two(x, jnp.log2(x)),
    "reciprocal": jnp.reciprocal,
    "rsqrt": lax.rsqrt,
    "sigmoid": jax.nn.sigmoid,
    "sin": jnp.sin,
    "sinh": jnp.sinh,
    "special_i0e": special.i0e,
    "special_i1": special.i1,
    "special_i1e": special.i1e,
    "special_ndtri": special.ndtri,
    "sqrt": jnp.sqrt,
    "tan": jnp.tan,
    "tanh": jnp.tanh,
}
for _name, _function in _TO_FLOATS.items():
    operator(_name)(in_float32(_function))

for _name, _function in {
    "ceil": jnp.ceil,
    "floor": jnp.floor,
    "neg": jnp.negative,
    "round": jnp.round,
    "trunc": jnp.trunc,
}.items():
    operator(_name)(partial(elementwise, _function))

operator("atan2", "atan2.out")(
    lambda self, other, **_: elementwise(_angle, self, other, floats=True)
)
operator("hypot")(partial(elementwise, jnp.hypot, floats=True))
operator("logaddexp", whole=True)(partial(elementwise, jnp.logaddexp, floats=True))
operator("fmod.Tensor", "fmod.Scalar")(partial(elementwise, jnp.fmod))
operator("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")(
    partial(elementwise, jnp.remainder)
)
operator("frexp.Tensor")(jnp.frexp)
operator("ldexp.Tensor")(partial(elementwise, lambda x, y: x * 2**y, floats=True))
operator("gcd")(partial(elementwise, jnp.gcd))
operator("lcm")(partial(elementwise, jnp.lcm))


def _exact_for_powers_of_two(x: Array, y: Array) -> Array:
    """JAX's log2(8192) is a little under 13, which a floor would turn into 12."""
    if jnp.iscomplexobj(x):
        return y
    fraction, exponent = jnp.frexp(lax.stop_gradient(x))
    return y + lax.stop_gradient(jnp.where(fraction == 0.5, exponent - 1 - y, 0))


def _angle(y: Array, x: Array) -> Array:
    """At the origin the gradient is 0."""
    origin = (x == 0) & (y == 0)
    return jnp.arctan2(*(jnp.where(origin, lax.stop_gradient(each), each) for each in (y, x)))


def scaled(x: Array, factor: Scalar) -> Array:
    """`x * factor` in the dtype of `x`, with no product for the usual 1."""
    return x if is_number(factor) and factor == 1 else x * cast(factor, x.dtype)


@operator("add.Tensor", "add.Scalar")
def add(self: Scalar, other: Scalar, alpha: Scalar = 1) -> Array:
    return elementwise(lambda x, y: x + scaled(y, alpha), self, other)


@operator("sub.Tensor", "sub.Scalar")
def sub(self: Scalar, other: Scalar, alpha: Scalar = 1) -> Array:
    return elementwise(lambda x, y: x - scaled(y, alpha), self, other)


@operator("mul.Tensor", "mul.Scalar")
def mul(self: Scalar, other: Scalar) -> Array:
    return elementwise(jnp.multiply, self, other)


@operator("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def div(self: Scalar, other: Scalar, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return elementwise(jnp.divide, self, other, floats=True)
    if rounding_mode == "floor":
        return elementwise(_floored, self, other)
    # A quotient in half precision is rounded before it is truncated.
    return jnp.trunc(elementwise(lax.div, self, other))


def _floored(x: Array, y: Array) -> Array:
    if is_inexact(x.dtype):
        return lax.stop_gradient(jnp.where(y == 0, x / y, x // y))
    return x // y


@operator("pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar")
def pow_(self: Scalar, exponent: Scalar) -> Array:
    def power(x: Array, y: Array) -> Array:
        if is_number(exponent) and exponent in range(-2 * is_inexact(x.dtype), 9):
            return lax.integer_pow(x, int(exponent.real))
        if is_number(exponent) and exponent in (0.5, -0.5):
            return lax.sqrt(x) if exponent > 0 else lax.rsqrt(x)
        if is_inexact(x.dtype):
            # The gradient for the base is 0 * inf where both are 0.
            return jnp.power(x if is_number(self) else jnp.where((x == 0) & (y == 0), 1, x), y)
        # JAX reads only the low six bits of an integer exponent, so -1 needs them to keep its sign.
        whole = jnp.power(x, jnp.where(y > 63, 62 + y % 2, jnp.abs(y)))
        return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, whole)

    return elementwise(power, self, exponent)


@operator("abs")
def abs_(self: Array) -> Array:
    # At 0, JAX's gradient is 1 and torch's is 0.
    return jnp.where(self == 0, 0, jnp.abs(self)) if is_inexact(self.dtype) else jnp.abs(self)


@operator("copysign.Tensor", "copysign.Scalar", whole=True)
def copysign(self: Array, other: Scalar) -> Array:
    def signed(x: Array, y: Array) -> Array:
        return jnp.where(jnp.signbit(y), -abs_(x), abs_(x))

    return elementwise(signed, self, other, floats=True)


@operator("sign")
def sign(self: Array) -> Array:
    return self if self.dtype == bool else jnp.where(jnp.isnan(self), 0, jnp.sign(self))


@operator("round.decimals")
def round_to(self: Array, *, decimals: int) -> Array:
    return elementwise(lambda x: jnp.round(x, decimals), self)


@operator("xlogy.Tensor", whole=True)
def xlogy(self: Scalar, other: Scalar) -> Array:
    def product(x: Array, y: Array) -> Array:
        return x * jnp.log(jnp.where((x == 0) & (y <= 0), 1, y))

    return elementwise(product, self, other, floats=True)


@operator("digamma")
@in_float32
def digamma(self: Array) -> Array:
    """By reflection, since JAX's gradient is wrong below -8."""
    below = self < 0
    part = jnp.where(below, self - jnp.round(self), 0.5)
    turn = jnp.where(part == 0, jnp.nan, math.pi / jnp.tan(math.pi * part))
    y = special.digamma(jnp.where(below, 1 - self, self)) - jnp.where(below, turn, 0)
    return jnp.where(self == 0, -1 / lax.stop_gradient(self), y)


@operator("sinc", whole=True)
@in_float32
def sinc(self: Array) -> Array:
    angle = math.pi * jnp.where(self == 0, 1, self)
    return jnp.where(self == 0, 1, jnp.sin(angle) / angle)
