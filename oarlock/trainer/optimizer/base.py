"""What the built-in rules share, and their short way into the step."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields
from typing import Any, ClassVar

import numpy as np

from oarlock.base.checks import number
from oarlock.base.errors import ArgumentError, choices
from oarlock.proto import ParameterConfig
from oarlock.trainer.optimizer.schedules import Rate, is_built_in, rate_at
from oarlock.trainer.optimizer.settings import Settings
from oarlock.trainer.rules.base import Arrays, Fetch, Rule, Update, zero_slots
from oarlock.trainer.rules.equations.recording import Recording
from oarlock.trainer.rules.equations.update import compiled, empty_tape

_FRACTIONS = ("momentum", "beta1", "beta2", "rho")


class MakesRule(ABC):
    """An update equation that needs more than a step's number, and so brings its own Rule."""

    # That of a trainer which is given none.
    _reduction: ClassVar[str] = "mean"
    # Whether its Rule runs the parameters' `update_hooks`.
    _runs_hooks: ClassVar[bool] = False

    @abstractmethod
    def _make_rule(self, configs: Sequence[ParameterConfig]) -> Rule:
        """The rule for these trainable parameters."""

    def _settings(self) -> object:
        """Something whose repr tells this rule from one with another rate or other settings."""
        return {name: it for name, it in vars(self).items() if isinstance(it, int | float | str)}


class Optimizer(ABC):
    """An update equation in two parts, so that it need not be recorded again for each batch.

    `_coefficients` does the arithmetic on plain numbers, in float64. `_rule` is an ordinary
    in-place equation, which takes those as keyword arguments.
    """

    learning_rate: Rate
    weight_decay: float
    _rule: ClassVar[Callable[..., None]]
    # Whether `_coefficients` uses the step for more than the rate.
    _reads_step: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if is_plain(self):
            arrays = _array_parameters(type(self)._rule)
            step = inspect.Parameter("step", inspect.Parameter.KEYWORD_ONLY, default=1)
            self.__signature__ = inspect.Signature([*arrays, step])

    def __call__(self, value: Any, gradient: Any, *state: Any, step: int = 1) -> None:
        """Update `value` and `state` in place, for the batch numbered `step` from 1."""
        type(self)._rule(value, gradient, *state, **self._coefficients(step))

    @abstractmethod
    def _coefficients(self, step: int) -> dict[str, float]:
        """The rule's numbers for this step. A bool among them picks a branch of the rule."""

    @property
    def _uses_state(self) -> bool:
        """False only where a bool of `_coefficients` keeps the rule from touching its state."""
        return True

    def _common(self, step: int) -> dict[str, float]:
        decay = self.weight_decay
        return {"rate": rate_at(self.learning_rate, step), "decay": decay, "decays": decay > 0}

    def __setattr__(self, name: str, value: Any) -> None:
        settings = [each.name for each in fields(self)]  # type: ignore[arg-type]
        if name in _FRACTIONS:
            value = number(name, value, least=0, below=1)
        elif name in ("epsilon", "weight_decay") or (
            name == "learning_rate" and not callable(value)
        ):
            value = number(name, value, least=0)
        elif name == "nesterov":
            value = bool(value)
        elif name not in (*settings, "__signature__") and not _is_subclassed(self):
            # Otherwise `optimizer.lr = 0.1` would silently change nothing.
            raise ArgumentError(
                f"{type(self).__name__} has no setting {name!r}. {choices(name, settings)}"
            )
        super().__setattr__(name, value)


def is_plain(equation: object) -> bool:
    """Whether `equation` is a built-in rule whose call no subclass has changed."""
    return isinstance(equation, Optimizer) and type(equation).__call__ is Optimizer.__call__


def _is_subclassed(optimizer: Optimizer) -> bool:
    return not type(optimizer).__module__.startswith("oarlock.")


def _array_parameters(rule: Callable[..., None]) -> list[inspect.Parameter]:
    parameters = inspect.signature(rule).parameters.values()
    return [each for each in parameters if each.kind is not inspect.Parameter.VAR_KEYWORD]


class BuiltInRule(Rule):
    """Records the rule once, with stand-ins for its coefficients too."""

    plans_purely = True

    def __init__(self, configs: Sequence[ParameterConfig], optimizer: Optimizer) -> None:
        super().__init__(configs)
        self._optimizer = optimizer
        self.settings, self.optimizers = Settings(optimizer), [optimizer]
        self._width = len(_array_parameters(type(optimizer)._rule))
        self._recorded: dict[tuple[Any, ...], Update] = {}
        self._last: tuple[dict[str, float], Update] | None = None
        # The optimizer's attributes, if with those the last plan is that of every step.
        self._constant_for: dict[str, Any] | None = None

    @property
    def ignores_state(self) -> bool:
        return not self._optimizer._uses_state

    @property
    def learning_rate(self) -> Rate:
        return self._optimizer.learning_rate

    def init(self, params: Arrays) -> Any:
        """Later plans are for the dtypes of `params`."""
        self._dtypes, count = [params[name].dtype for name in self.names], self._width - 2
        if self._optimizer._uses_state:
            return {name: zero_slots(value, count) for name, value in params.items()}
        # A handler may yet switch the state on. Until then, NumPy's zeros take no memory.
        return {n: [np.zeros(v.shape, v.dtype) for _ in range(count)] for n, v in params.items()}

    def in_use(self) -> AbstractContextManager[None]:
        return self.settings.in_use()

    def state_dict(self) -> dict[str, Any]:
        return self.settings.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.settings.load_state_dict(state)

    def plan(self, number: int, fetch: Fetch) -> Update:
        self.settings.require_restored()
        return self._at(number)

    def predict(self, number: int) -> Update:
        if self._last and not is_built_in(self._optimizer.learning_rate):
            return self._last[1]
        return self._at(number)

    def _at(self, step: int) -> Update:
        optimizer = self._optimizer
        if self._last and vars(optimizer) == self._constant_for:
            return self._last[1]
        coefficients = optimizer._coefficients(step)
        if self._last is None or self._last[0] != coefficients:
            branches = {name: each for name, each in coefficients.items() if type(each) is bool}
            numbers = {name: each for name, each in coefficients.items() if name not in branches}
            key = tuple(branches.items())
            if key not in self._recorded:
                self._recorded[key] = self._record(branches, list(numbers))
            function, literals, arrays = self._recorded[key]
            self._last = coefficients, Update(function, (*numbers.values(), *literals), arrays)
        varies = optimizer._reads_step or callable(optimizer.learning_rate)
        # A subclass may compute its settings, from anything.
        self._constant_for = None if varies or _is_subclassed(optimizer) else dict(vars(optimizer))
        return self._last[1]

    def _record(self, branches: dict[str, Any], names: Sequence[str]) -> Update:
        # Every rule works by element, so one tape serves all shapes.
        width = self._width if self._optimizer._uses_state else 2
        recordings = {}
        for dtype in set(self._dtypes):
            start = empty_tape([(2,)] * width, dtype, numbers=len(names))
            recordings[dtype] = Recording(start, fetch=None)
            arguments, unused = recordings[dtype].arguments(), [None] * (self._width - width)
            numbers = dict(zip(names, arguments[width:], strict=True))
            type(self._optimizer)._rule(*arguments[:width], *unused, **numbers, **branches)
        return compiled(
            self.names, [recordings[dtype] for dtype in self._dtypes], shared=len(names)
        )
