"""An update equation's signature, and how it is called."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError
from oarlock.proto import ParameterConfig
from oarlock.proto.shapes import parameter_shape
from oarlock.trainer.rules.equations.rebinding import lost_state

_FILLED_IN = ("step", "name", "config")
_FORM = "An update equation is f(value, gradient, *state), such as `value -= 0.1 * gradient`."


class CustomizeUpdateEquation:
    """A function `f(value, gradient, *state)`, checked for use as an update equation.

    `SGDTrainer` wraps a function in this itself. It is also an updater for the `GradientMachine` of
    `oarlock.compat.paddle`, in a loop of your own, where the gradient is the batch's sum.

    Attributes:
        callback: The function.
        local_params_count: How many state arrays it takes for each parameter.
        local_params: As an updater, those arrays by parameter name.
    """

    def __init__(self, callback: Callable[..., Any]) -> None:
        if isinstance(callback, type):
            raise ArgumentError(
                f"update_equation is the class {callback.__name__}. Make one of it, as in "
                f"{callback.__name__}(0.01)."
            )
        if inspect.isfunction(callback) and str(callback.__module__).startswith("optax."):
            raise ArgumentError(
                f"update_equation is the function optax.{callback.__name__}. Call it, as in "
                f"optax.{callback.__name__}(0.01)."
            )
        try:
            parameters = list(inspect.signature(callback).parameters.values())
        except (TypeError, ValueError):
            raise ArgumentError(
                f"update_equation must be a Python function, one of trainer.optimizer's rules or "
                f"an Optax transformation, got {describe(callback)}."
            ) from None
        self.callback = callback
        self.local_params: dict[str, list[Any]] = {}
        self._batches = 0
        self._name = getattr(callback, "__name__", type(callback).__name__)
        kinds = inspect.Parameter
        positional = [each for each in parameters if each.kind <= kinds.POSITIONAL_OR_KEYWORD]
        keywords = [each for each in parameters if each.kind is kinds.KEYWORD_ONLY]
        if len(positional) < 2:
            raise self._error(f"names {len(positional)} positional argument(s). {_FORM}")
        self._value_name = positional[0].name
        self._state_names = [each.name for each in positional[2:] if each.default is kinds.empty]
        self.local_params_count = len(self._state_names)
        if "step" in self._state_names:
            raise self._error(
                "takes `step` by position, which would make it a state array of zeros. For the "
                "batch's number, write `*, step`."
            )
        if lost := lost_state(callback, self._value_name, self._state_names):
            wanted = ", ".join([self._value_name, *self._state_names])
            raise self._error(
                f"would leave its state {', '.join(lost)} at zero. `{lost[0]} = ...` only rebinds "
                f"a name: write `{lost[0]}[:] = ...`, or return the new ({wanted})."
            )
        own = _set_by_user(callback)
        self._keywords = [
            each.name for each in keywords if each.name in _FILLED_IN and each.name not in own
        ]
        for each in keywords:
            if each.name not in _FILLED_IN and each.default is kinds.empty:
                raise self._error(
                    f"needs {each.name!r}, but only step, name and config are filled in. Give it "
                    "a default, or use functools.partial."
                )

    def enable_types(self) -> list[int]:
        """The buffers that a machine needs for it: PARAMETER_VALUE and PARAMETER_GRADIENT."""
        return [0, 1]

    def create_local_updater(self) -> Self:
        """Itself."""
        return self

    def init(self, gradient_machine: Any) -> None:
        """Give each of a machine's parameters its state arrays, all zero."""
        configs = [each.getConfig().toProto() for each in gradient_machine.getParameters()]
        self._batches, count = 0, self.local_params_count
        self.local_params = {
            each.name: [np.zeros(parameter_shape(each), np.float32) for _ in range(count)]
            for each in configs
        }

    def startPass(self) -> None:
        """Begin a pass."""

    def finishPass(self) -> None:
        """End a pass."""

    def startBatch(self, batch_size: int) -> int:
        """Begin a batch, and return PASS_TRAIN."""
        return 0

    def finishBatch(self, cost: float) -> None:
        """End a batch, which advances `step`."""
        self._batches += 1

    def update(self, param: Any) -> None:
        """Call the function on a parameter that is not static, and clear its gradient."""
        config = param.getConfig().toProto()
        if config.is_static:
            return
        if config.name not in self.local_params:
            raise self._error(f"has no state for {config.name!r}. Call its init(machine) first.")
        buffers = (param.getBuf(type).toNumpyArrayInplace() for type in self.enable_types())
        value, gradient = (each.reshape(parameter_shape(config)) for each in buffers)
        state = self.local_params[config.name]
        results = call(self, self.callback, [value, gradient, *state], config, self._batches + 1)
        for array, result in zip([value, *state], list(map(np.array, results)), strict=False):
            array[...] = result
        gradient.fill(0)

    def _error(self, complaint: str) -> ArgumentError:
        return ArgumentError(f"The update equation {self._name} {complaint}")


def _set_by_user(callback: Callable[..., Any]) -> set[str]:
    """Arguments that are keyword-only just because of a partial, such as a step size `step=0.1`."""
    if not isinstance(callback, partial):
        return set()
    declared = inspect.signature(callback.func).parameters.values()
    positional = (each for each in declared if each.kind is each.POSITIONAL_OR_KEYWORD)
    defaulted = {each.name for each in positional if each.default is not each.empty}
    return {*callback.keywords, *defaulted, *_set_by_user(callback.func)}


def refuse_own_updater(equation: CustomizeUpdateEquation) -> None:
    """The compiled step calls the function alone, so a subclass's methods would be ignored."""
    for name in ("init", "startPass", "finishPass", "startBatch", "finishBatch", "update"):
        if getattr(type(equation), name) is not getattr(CustomizeUpdateEquation, name):
            raise equation._error(
                f"has a method {name} of its own, which SGDTrainer does not call. Do that in an "
                "event handler, or drive a GradientMachine yourself."
            )


def takes(equation: CustomizeUpdateEquation, keyword: str) -> bool:
    """Whether the function asks for `step`, `name` or `config`."""
    return keyword in equation._keywords


def call(
    equation: CustomizeUpdateEquation,
    function: Callable[..., Any],
    arrays: Sequence[Any],
    config: ParameterConfig,
    step: int,
) -> list[Any]:
    """Call `function` on value, gradient and state. Gives the arrays that it returned, if any."""
    filled = {"step": step, "name": config.name, "config": config}
    result = function(*arrays, **{name: filled[name] for name in equation._keywords})
    if result is None:
        return []
    targets = [arrays[0], *arrays[2:]]
    results = list(result) if type(result) is list or isinstance(result, tuple) else [result]
    if len(results) not in (1, len(targets)):
        wanted = ", ".join([equation._value_name, *equation._state_names])
        raise equation._error(f"returned {len(results)} values. Return the new ({wanted}).")
    for each, target in zip(results, targets, strict=False):
        if not hasattr(each, "shape") or each.shape != target.shape:
            raise equation._error(
                f"returned {describe(each)} for parameter {config.name!r}, whose shape is "
                f"{target.shape}. Return the new value, or edit it in place and return nothing."
            )
    return results


def does_nothing(equation: CustomizeUpdateEquation) -> ArgumentError:
    """The error for a function that changed no parameter on the first batch."""
    value = equation._value_name
    return equation._error(
        f"neither wrote to nor returned a value for any parameter. `{value} = {value} - ...` only "
        f"rebinds a name: write `{value} -= ...` or `{value}[:] = ...`, or return the new value."
    )
