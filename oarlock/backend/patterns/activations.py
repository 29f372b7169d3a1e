"""Telling JAX's activations that have a gradient of their own from those that only look alike."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from oarlock.backend.patterns.graph import origin
from oarlock.backend.rewrite import equations


def activation(equation: Any) -> Callable[[Any], Any] | None:
    """Which it is. A user's may share its name, or wrap it to give it another gradient."""
    if equation.primitive.name != "custom_jvp_call":
        return None
    function, rule = _activations().get(origin(equation), (None, None))
    is_float = function and jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating)
    return function if is_float and not moves_axes(equation) and _rule(equation) == rule else None


def moves_axes(equation: Any) -> bool:
    """Whether a function with a custom gradient transposes, as it may once it has been mapped."""
    inner = equations(equation.params["call_jaxpr"])
    return any(each.primitive.name == "transpose" for each in inner)


def _rule(equation: Any) -> list[tuple[str, list[float]]]:
    """The steps of its derivative and their constants, whatever its shape."""
    traced, *_ = equation.params["jvp_jaxpr_fun"].call_wrapped(*[False] * len(equation.invars))
    return [
        (each.primitive.name, [float(it.val) for it in each.invars if isinstance(it, Literal)])
        for each in traced.eqns
        if each.primitive.name not in ("broadcast_in_dim", "convert_element_type")
    ]


@cache
def _activations() -> dict[str, tuple[Callable[[Any], Any], Any]]:
    known, x = (jax.nn.relu, jax.nn.relu6), np.zeros(2, np.float32)
    calls = {each: jax.make_jaxpr(each)(x).eqns[0] for each in known}
    return {origin(call): (each, _rule(call)) for each, call in calls.items()}
