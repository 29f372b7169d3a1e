"""Keeping the order of confident scores, which float32 rounds to one probability.

The sigmoid of any score above 17 is exactly 1, so a metric that ranks would see ties. A value's
residual is its signed distance from the limit that it has almost reached. Later layers pass it on
as they would a tangent, and metrics break ties by it. Nothing is traced until a metric asks.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.topology.compiler.programs import PRODUCTS, Operation, Program
from oarlock.topology.compiler.values import Residual, Value, as_rows
from oarlock.topology.kinds.base import CostKind, LayerKind, Run, is_built_in

# Nearer to zero than this, the probability itself is about as fine as its log-odds.
_CONFIDENT = 4.0
# The distance would underflow soon after these log-odds, so from here it falls as their inverse.
_EXTREME = 60.0
# Residuals are computed by recursion.
_MOST_LAYERS = 100
_MAY_SATURATE = ("custom", "softmax_axis")
_WEIGHS_EACH_VALUE = ("addto", "scale_shift", "scale_axes", "bias_axes", "prelu")
_EXTREMA = ("reduce_max", "reduce_min", "max", "min")


def tie_breaks(value: Value) -> jax.Array | None:
    """Rows that order the equal numbers in `value.rows` as exact arithmetic would, if known."""
    if value.logits:
        name, logits = value.logits[0], as_rows(value.logits[1])
        return _log_odds(logits, (1,)) if name == "softmax" else logits
    found = value.residual and value.residual.compute()
    return None if found is None else jnp.nan_to_num(as_rows(found))


def with_residual(
    result: Value, function: Callable[..., Any], inputs: Sequence[Value], *, maximum: bool = False
) -> Value:
    """`result`, whose data is `function(*inputs)`, with the means to find its residual.

    With `maximum`, the function is known to pick the largest of some of its inputs' values.
    """
    depth = 1 + max((each.residual.depth for each in inputs if each.residual), default=0)
    if depth > _MOST_LAYERS:
        return result
    compute = cache(partial(_through_function, function, inputs, maximum))
    return replace(result, residual_of=(result.data, Residual(compute, depth)))


def with_layer_residual(
    result: Value, kind: LayerKind, weights: Mapping[str, Any], inputs: Sequence[Value], run: Run
) -> Value:
    """The same for what `kind.forward` gave. `run` is a copy from before it drew any key."""
    conf = kind.conf
    if result.residual or isinstance(kind, CostKind):
        return result
    if is_built_in(type(kind)) and conf.type not in _MAY_SATURATE:
        mixes = bool(kind.weights) and conf.type not in _WEIGHS_EACH_VALUE
        if mixes or not any(each.residual for each in inputs):
            return result

    def forward(*given: Value) -> Any:
        output = kind.forward(weights, given, _apart(run))
        return output.data if isinstance(output, Value) else output

    maximum = (
        conf.type in ("max", "maxout")
        or (conf.type == "combine" and conf.array_conf.function == "max")
        or (conf.type == "pool" and "max" in conf.inputs[0].pool_conf.pool_type)
    )
    return with_residual(result, forward, inputs, maximum=maximum)


def _apart(run: Run) -> Run:
    """A copy that draws the same keys, and whose updates of the state go nowhere."""
    again = copy(run)
    vars(again).update({name: {} for name, each in vars(run).items() if isinstance(each, dict)})
    return again


def _through_function(
    function: Callable[..., Any], inputs: Sequence[Value], maximum: bool
) -> jax.Array | None:
    found = {at: each.residual and each.residual.compute() for at, each in enumerate(inputs)}
    residuals = {at: each for at, each in found.items() if each is not None}

    def of_arrays(places: Sequence[int], *arrays: jax.Array) -> Any:
        given = list(inputs)
        for at, array in zip(places, arrays, strict=True):
            given[at] = Value(array, levels=inputs[at].levels)
        return function(*given)

    if maximum:
        if not residuals:
            return None
        keys = [_key(residuals.get(at, jnp.zeros_like(x.data))) for at, x in enumerate(inputs)]
        return _key(of_arrays(range(len(inputs)), *keys))
    arrays = [jax.lax.stop_gradient(inputs[at].data) for at in residuals]
    program = Program(jax.make_jaxpr(partial(of_arrays, list(residuals)))(*arrays))
    return _through_program(program, arrays, dict(enumerate(residuals.values())))


def _through_program(
    program: Program, arguments: Sequence[jax.Array], residuals: dict[int, Any]
) -> jax.Array | None:
    """The result's residual, from those of the arguments and of what saturates on the way."""
    reached, carrying = set(residuals), set()
    for at, operation in enumerate(program.operations):
        passes = _passes_residuals(operation) and not reached.isdisjoint(operation.inputs)
        if passes or _saturates(program, operation):
            reached.update(operation.outputs)
            carrying.add(at)
    if program.result not in reached or program.has_effects:
        return None
    values = dict(enumerate(arguments))
    values.update({at: jax.lax.stop_gradient(each) for at, each in program.constants.items()})
    for at, operation in enumerate(program.operations):
        outputs = _apply(operation, *(values[each] for each in operation.inputs))
        values.update(zip(operation.outputs, outputs, strict=True))
        if at in carrying:
            found = _through_operation(program, operation, values, residuals)
            for number, residual in zip(operation.outputs, found, strict=False):
                if jnp.issubdtype(residual.dtype, jnp.floating):
                    residuals[number] = residual
    return residuals.get(program.result)


def _through_operation(
    program: Program, operation: Operation, values: Mapping[int, Any], residuals: Mapping[int, Any]
) -> list[Any]:
    """The residuals of its outputs, or an empty list."""
    name, inputs = operation.primitive.name, operation.inputs
    if softmax := program.softmax_of(operation):
        return [_distance(_log_odds(values[softmax[0]], softmax[1]))]
    if name == "logistic":
        return [_distance(values[inputs[0]])]
    if name == "tanh":
        return [2 * _distance(2 * values[inputs[0]])]
    moving = [each for each in dict.fromkeys(inputs) if each in residuals]
    if not moving:
        return []
    if name == "stop_gradient":
        return [residuals[inputs[0]]]
    if name in _EXTREMA and set(moving) == set(inputs):
        return list(map(_key, _apply(operation, *(_key(residuals[each]) for each in inputs))))

    def apply(*arrays: jax.Array) -> list[Any]:
        given = dict(zip(moving, arrays, strict=True))
        return _apply(operation, *(given.get(each, values[each]) for each in inputs))

    try:
        return list(jax.jvp(apply, [values[n] for n in moving], [residuals[n] for n in moving])[1])
    except (NotImplementedError, ValueError):
        return []  # It has no derivative, so its output is ranked as it is.


def _saturates(program: Program, operation: Operation) -> bool:
    return operation.primitive.name in ("logistic", "tanh") or bool(program.softmax_of(operation))


def _passes_residuals(operation: Operation) -> bool:
    """Products and loops make new scores, and would be costly to run twice."""
    return operation.primitive.name not in (*PRODUCTS, "scan", "while", "cond")


def _apply(operation: Operation, *arrays: Any) -> list[Any]:
    outputs = operation.primitive.bind(*arrays, **operation.settings)
    return list(outputs) if operation.primitive.multiple_results else [outputs]


def _distance(log_odds: jax.Array) -> jax.Array:
    """A probability minus the nearer of 0 and 1."""
    size = jnp.abs(log_odds)
    tail = jax.nn.sigmoid(-jnp.minimum(size, _EXTREME)) * (_EXTREME / jnp.maximum(size, _EXTREME))
    return jnp.where(size > _CONFIDENT, -jnp.sign(log_odds) * tail, 0)


def _log_odds(logits: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """log(p / (1 - p)) for the softmax along `axes`, with no 1 - p that cancels."""
    if len(axes) == 1 and logits.shape[axes[0]] == 2:
        return logits - jnp.flip(logits, axes)
    shifted = logits - logits.max(axes, keepdims=True)
    is_best = shifted == 0
    rest = jax.nn.logsumexp(jnp.where(is_best, -jnp.inf, shifted), axes, keepdims=True)
    count = is_best.sum(axes, keepdims=True, dtype=logits.dtype)
    others = count + jnp.exp(rest) - jnp.exp(shifted)
    return jnp.where(is_best & (count == 1), -rest, shifted - jnp.log(others))


def _key(residual: jax.Array) -> jax.Array:
    """A number that grows with the value, from its residual. It is its own inverse."""
    return jnp.where(residual == 0, 0, -1 / residual)
