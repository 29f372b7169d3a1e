"""Functions of each value of a layer, and the operators `+`, `-` and `*` on layers."""

from collections.abc import Callable
from numbers import Real

from oarlock.base.checks import describe, number
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.compat.paddle.trainer_config_helpers import attrs
from oarlock.compat.paddle.trainer_config_helpers.attrs import BaseActivation, Name
from oarlock.compat.paddle.trainer_config_helpers.builder import LayerOutput, named
from oarlock.compat.paddle.trainer_config_helpers.mixed import identity_projection, mixed_layer
from oarlock.compat.paddle.trainer_config_helpers.small import (
    repeat_layer,
    scaling_layer,
    slope_intercept_layer,
)

__all__ = [
    "abs",
    "exp",
    "log",
    "reciprocal",
    "relu",
    "sigmoid",
    "softmax",
    "sqrt",
    "square",
    "tanh",
]


def _function(prefix: str, activation: type[BaseActivation]) -> Callable[..., LayerOutput]:
    def function(input: LayerOutput, name: Name = None) -> LayerOutput:
        return mixed_layer(0, identity_projection(input), named(prefix, name), activation())

    function.__name__ = function.__qualname__ = prefix
    return function


abs = _function("abs", attrs.AbsActivation)
exp = _function("exp", attrs.ExpActivation)
log = _function("log", attrs.LogActivation)
reciprocal = _function("reciprocal", attrs.ReciprocalActivation)
relu = _function("relu", attrs.ReluActivation)
sigmoid = _function("sigmoid", attrs.SigmoidActivation)
softmax = _function("softmax", attrs.SoftmaxActivation)
sqrt = _function("sqrt", attrs.SqrtActivation)
square = _function("square", attrs.SquareActivation)
tanh = _function("tanh", attrs.TanhActivation)


def _operand(other: object) -> LayerOutput | float:
    if isinstance(other, Real):
        return number("A number that is combined with a layer", other)
    if not isinstance(other, LayerOutput):
        raise ArgumentError(f"A layer goes with a number or another layer, not {describe(other)}.")
    return other


def _add(layer: LayerOutput, given: object) -> LayerOutput:
    if not isinstance(other := _operand(given), LayerOutput):
        return slope_intercept_layer(layer, intercept=other)
    wide, narrow = (other, layer) if layer.size < other.size else (layer, other)
    if narrow.size not in (1, wide.size):
        raise ConfigError(
            f"Layers {layer.name!r} and {other.name!r} have the sizes {layer.size} and "
            f"{other.size}. To be added, they need the same size, or one of them the size 1."
        )
    if narrow.size < wide.size:
        narrow = repeat_layer(narrow, wide.size)
    return mixed_layer(0, [identity_projection(wide), identity_projection(narrow)])


def _multiply(layer: LayerOutput, given: object) -> LayerOutput:
    if not isinstance(other := _operand(given), LayerOutput):
        return slope_intercept_layer(layer, slope=other)
    if 1 not in (layer.size, other.size):
        raise ConfigError(
            f"To multiply {layer.name!r} by {other.name!r}, one of them needs the size 1. For a "
            "product value by value, use dotmul_operator in a mixed layer."
        )
    return scaling_layer(other, layer) if layer.size == 1 else scaling_layer(layer, other)


def _subtract(layer: LayerOutput, given: object) -> LayerOutput:
    other = _operand(given)
    return _add(layer, _multiply(other, -1) if isinstance(other, LayerOutput) else -other)


_OPERATORS: dict[str, Callable[..., LayerOutput]] = {
    "add": _add,
    "radd": _add,
    "mul": _multiply,
    "rmul": _multiply,
    "sub": _subtract,
    "rsub": lambda layer, other: _add(_multiply(layer, -1), other),
    "neg": lambda layer: _multiply(layer, -1),
}
# They are made of layers, whose modules import that of LayerOutput.
for _name, _operator in _OPERATORS.items():
    setattr(LayerOutput, f"__{_name}__", _operator)
