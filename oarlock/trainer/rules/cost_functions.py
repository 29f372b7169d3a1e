"""Giving a cost function another gradient, for rules that differentiate the cost themselves."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.trainer.rules.base import Arrays

Function = Callable[[Arrays], jax.Array]


def with_gradient(value_and_grad: Callable[[Arrays], tuple[jax.Array, Arrays]]) -> Function:
    """The function that has this value, and to `jax.grad` this gradient."""

    def function(params: Arrays) -> jax.Array:
        return value_and_grad(params)[0]

    def tangent(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[jax.Array, jax.Array]:
        value, gradients = value_and_grad(*primals)
        terms = [jnp.real(gradients[name] * each).sum() for name, each in tangents[0].items()]
        return value, jnp.asarray(sum(terms), value.dtype)

    custom: Any = jax.custom_jvp(function)
    custom.defjvp(tangent)
    return lambda params: custom(params)


def straight_through(value: Arrays, source: Arrays) -> Arrays:
    """`value`, with the derivatives of `source`."""
    fixed = jax.lax.stop_gradient
    return {name: fixed(value[name]) + (each - fixed(each)) for name, each in source.items()}
