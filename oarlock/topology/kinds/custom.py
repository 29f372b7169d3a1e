"""The builder that puts a JAX function among built layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oarlock.base.checks import flag
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer, layers, spec_of, start
from oarlock.topology.functions.equinox_parts import equinox_parts
from oarlock.topology.functions.function import PROBED_ROWS, Callee, Function, Given, shaped
from oarlock.topology.functions.kinds import code_layer, rows_like
from oarlock.topology.functions.trees import joined, parameter_name, state_name, take_apart

__all__ = ["custom"]

_STARTS = ("initial_mean", "initial_std", "initial_min", "initializer")


def custom(
    function: Callable[..., Any],
    input: Layer | Sequence[Layer],
    params: Any = None,
    *,
    state: Any = None,
    cost: bool = False,
    act: str | None = None,
    name: str | None = None,
    param_attr: Param | Mapping[str, Param] | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """A layer that computes `function(params, *inputs)`, or with no `params` `function(*inputs)`.

    Each input and the result have one row a sample, or a step of a sequence. Arguments named `key`,
    `training` and `step` are filled in, and so is `valid`, which says which rows are not padding.

    Args:
        params: A pytree of the arrays to train, at their initial values.
        state: A pytree that is kept and not trained. The function gets it as `state`, and returns
            `(result, next_state)`.
        cost: The result is each row's cost, or those and a dict of metrics. Any of them may be
            `topology.weighted`.
        param_attr: For all of `params`, or by path, as in `{"gate.w": attr.Param(l2_rate=0.1)}`.
    """
    inputs, has_params, has_state = layers(input), params is not None, state is not None
    if flag("cost", cost) and (act or layer_attr):
        raise ArgumentError("A custom cost takes no act and no layer_attr.")
    if not inputs:
        raise ArgumentError("layer.custom needs at least one input.")
    positional = ["params"] * has_params + [f"input{at}" for at in range(len(inputs))]
    offered = ["key", "training", "step", "valid"] + ["state", "frozen"] * has_state
    callee = Callee(function, "The function of layer.custom", positional, offered)
    if has_state:
        callee.require_state()
        if spec_of(inputs[0]).steps and "valid" not in callee.keywords:
            raise ArgumentError(
                f"{callee.subject} keeps a state of sequences, whose last rows are padding. Give "
                "it an argument named valid, and leave out the rows where that is false."
            )

    def call(given: Given) -> tuple[Any, Any]:
        *arrays, valid = given.inputs
        returned = callee(*[given.params] * has_params, *arrays, valid=valid, **given._asdict())
        return callee.with_state(returned) if has_state else (returned, None)

    has_padding = bool(spec_of(inputs[0]).steps)
    trained, kept, initial = take_apart(params, state, parameter_name, state_name)
    parts = equinox_parts(params, state)
    wrapped = Function(callee.subject, call, trained, kept, cost, joined, parts, has_padding)
    shapes = [rows_like(each, PROBED_ROWS) for each in inputs]
    probe = wrapped.probe([*shapes, shaped((PROBED_ROWS,), bool)])
    if getattr(probe.result.output, "dtype", None) in ("complex64", "complex128"):
        raise ConfigError(
            f"{callee.subject} returns complex numbers, but layers pass on real ones."
        )
    conf = start("custom_cost" if cost else "custom", name, inputs, act, layer_attr)
    return code_layer(conf, inputs, wrapped, probe, initial, _attrs(param_attr, [*trained.shapes]))


def _attrs(given: Any, paths: Sequence[str]) -> dict[str, Param]:
    attrs = (
        dict(given) if isinstance(given, Mapping) else dict.fromkeys(paths if given else (), given)
    )
    if any(getattr(each, field, None) is not None for each in attrs.values() for field in _STARTS):
        raise ArgumentError("layer.custom starts from its params, so param_attr cannot say how.")
    if isinstance(given, Param) and given.name and len(paths) > 1:
        raise ArgumentError(
            f"One name cannot serve the parameters {list(paths)}. Give param_attr by path."
        )
    return attrs
