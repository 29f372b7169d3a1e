"""What a traced function shows of itself, and running one with products in less precision."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp

_PRODUCTS = ("dot_general", "conv_general_dilated")
_NOT_FOR_A_LOOP = ("conv_general", "reduce_window", "scan", "while", "callback", "ffi_call")


def is_safe_in_loop(traced: Any) -> bool:
    """Whether a function is plain arithmetic on matrices, which may run in a loop, and run twice.

    With more axes, the work of a step may be far more than its number of weights suggests.
    """
    return not traced.effects and all(
        not any(word in each.primitive.name for word in _NOT_FOR_A_LOOP)
        and all(_long_axes(output.aval) <= 2 for output in each.outvars)
        for each in equations(traced)
    )


def calls_python(traced: Any) -> bool:
    """Whether a function calls back into Python while it runs, and so may raise at any call."""
    return any("callback" in each.primitive.name for each in equations(traced))


def used_inputs(traced: Any, outputs: Sequence[bool]) -> list[bool]:
    """Which inputs the chosen outputs may depend on."""
    jaxpr = opened(traced)
    live = {id(each) for each, chosen in zip(jaxpr.outvars, outputs, strict=True) if chosen}
    for equation in reversed(jaxpr.eqns):
        wanted = [id(each) in live for each in equation.outvars]
        if any(wanted):
            used = [True] * len(equation.invars)
            if equation.primitive.name == "jit":
                used = used_inputs(equation.params["jaxpr"], wanted)
            live.update(id(each) for each, it in zip(equation.invars, used, strict=True) if it)
    return [id(each) in live for each in jaxpr.invars]


def with_products_in(dtype: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, with its float32 matrix products and convolutions computed in `dtype`.

    Casting its arguments would instead round the targets, the cost and the statistics as well.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _core().jaxpr_as_fun(_narrowed(traced, dtype))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _narrowed(part: Any, dtype: Any) -> Any:
    """A jaxpr, or any setting of an equation, with the products inside it replaced."""
    if type(part) is tuple:
        return tuple(_narrowed(each, dtype) for each in part)
    if hasattr(part, "eqns") and opened(part) is part:
        return part.replace(eqns=[_narrowed_equation(each, dtype) for each in part.eqns])
    if hasattr(part, "eqns"):
        return part.replace(jaxpr=_narrowed(part.jaxpr, dtype))
    return part


def _narrowed_equation(equation: Any, dtype: Any) -> Any:
    settings, operands = equation.params, [each.aval for each in equation.invars]
    if equation.primitive.name not in _PRODUCTS:
        return equation.replace(params={k: _narrowed(v, dtype) for k, v in settings.items()})
    if settings["precision"] is not None or any(each.dtype != jnp.float32 for each in operands):
        return equation

    def product(*given: jax.Array) -> Any:
        narrow = [each.astype(dtype) for each in given]
        result = equation.primitive.bind(*narrow, **{**settings, "preferred_element_type": None})
        return result.astype(equation.outvars[0].aval.dtype)

    (call,) = jax.make_jaxpr(jax.jit(product))(*operands).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def equations(traced: Any) -> Iterator[Any]:
    """All of them, also those inside calls and loops."""
    for equation in opened(traced).eqns:
        yield equation
        for inner in _core().jaxprs_in_params(equation.params):
            yield from equations(inner)


def opened(traced: Any) -> Any:
    """Older versions of JAX wrap a jaxpr that has constants."""
    return traced if isinstance(traced, _core().Jaxpr) else traced.jaxpr


def _long_axes(array: Any) -> int:
    return sum(length > 1 for length in getattr(array, "shape", ()))


@cache
def _core() -> Any:
    """Imported on use, since it takes a tenth as long as all of oarlock."""
    return import_module("jax.extend.core")
