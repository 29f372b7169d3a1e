"""What a traced function shows of itself, and running one with some equations changed."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib import import_module
from operator import is_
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
    return with_equations_changed(partial(_narrowed, dtype), function, *arguments)


def _narrowed(dtype: Any, equation: Any) -> Any:
    settings, operands = equation.params, [each.aval for each in equation.invars]
    if equation.primitive.name not in _PRODUCTS:
        return None
    if settings["precision"] is not None or any(each.dtype != jnp.float32 for each in operands):
        return equation

    def product(*given: jax.Array) -> Any:
        narrow = [each.astype(dtype) for each in given]
        result = equation.primitive.bind(*narrow, **{**settings, "preferred_element_type": None})
        return result.astype(equation.outvars[0].aval.dtype)

    return as_call(product, equation)


def with_equations_changed(
    change: Callable[[Any], Any], function: Callable[..., Any], *arguments: Any
) -> Any:
    """Call `function`, with what `change` gives for each equation. With None it looks inside."""
    return with_jaxpr_changed(partial(_changed, change=change), function, *arguments)


def with_jaxpr_changed(
    change: Callable[[Any], Any], function: Callable[..., Any], *arguments: Any
) -> Any:
    """Call `function`, as the jaxpr that `change` gives for its own."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _core().jaxpr_as_fun(_inside(traced, change))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def as_call(function: Callable[..., Any], equation: Any) -> Any:
    """An equation that calls `function`, to stand in the place of this one."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*(each.aval for each in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _changed(part: Any, change: Callable[[Any], Any]) -> Any:
    """A jaxpr, or any setting of an equation. One with no change stays itself, for JAX's caches."""
    if type(part) is tuple:
        parts = tuple(_changed(each, change) for each in part)
        return part if all(map(is_, parts, part)) else parts
    if not hasattr(part, "eqns"):
        return part
    if opened(part) is not part:
        return _inside(part, partial(_changed, change=change))
    found = [change(each) or _changed_inside(each, change) for each in part.eqns]
    return part if all(map(is_, found, part.eqns)) else part.replace(eqns=found)


def _inside(traced: Any, change: Callable[[Any], Any]) -> Any:
    """`change` of a jaxpr, in the wrapper that it has with older versions of JAX."""
    changed = change(jaxpr := opened(traced))
    if changed is jaxpr:
        return traced
    return changed if jaxpr is traced else traced.replace(jaxpr=changed)


def _changed_inside(equation: Any, change: Callable[[Any], Any]) -> Any:
    settings = {name: _changed(each, change) for name, each in equation.params.items()}
    is_same = all(map(is_, settings.values(), equation.params.values()))
    return equation if is_same else equation.replace(params=settings)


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
