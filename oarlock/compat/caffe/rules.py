"""Caffe's six update rules, as the update of the one training step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oarlock.base.checks import number
from oarlock.proto import ParameterConfig
from oarlock.proto.caffe_pb2 import SolverParameter
from oarlock.trainer.optimizer.base import MakesRule
from oarlock.trainer.rules.base import Arrays, ByParameter, Fetch, Hyper, Rule, Update, zero_slots


class _Numbers(NamedTuple):
    """`rate` has Adam's correction in it."""

    rate: Any
    momentum: Any
    momentum2: Any
    rms_decay: Any
    delta: Any
    weight_decay: Any


# Each rule gives what to subtract from the weights, and then its new history.


def _sgd(c: _Numbers, g: jax.Array, h: jax.Array) -> list[jax.Array]:
    h = c.momentum * h + c.rate * g
    return [h, h]


def _nesterov(c: _Numbers, g: jax.Array, h: jax.Array) -> list[jax.Array]:
    new = c.momentum * h + c.rate * g
    return [(1 + c.momentum) * new - c.momentum * h, new]


def _adagrad(c: _Numbers, g: jax.Array, h: jax.Array) -> list[jax.Array]:
    h = h + g * g
    return [c.rate * g / (jnp.sqrt(h) + c.delta), h]


def _rmsprop(c: _Numbers, g: jax.Array, h: jax.Array) -> list[jax.Array]:
    h = c.rms_decay * h + (1 - c.rms_decay) * g * g
    return [c.rate * g / (jnp.sqrt(h) + c.delta), h]


def _adadelta(c: _Numbers, g: jax.Array, h: jax.Array, v: jax.Array) -> list[jax.Array]:
    h = c.momentum * h + (1 - c.momentum) * g * g
    d = g * jnp.sqrt((v + c.delta) / (h + c.delta))
    return [c.rate * d, h, c.momentum * v + (1 - c.momentum) * d * d]


def _adam(c: _Numbers, g: jax.Array, h: jax.Array, v: jax.Array) -> list[jax.Array]:
    h = c.momentum * h + (1 - c.momentum) * g
    v = c.momentum2 * v + (1 - c.momentum2) * g * g
    return [c.rate * h / (jnp.sqrt(v) + c.delta), h, v]


RULES: dict[str, tuple[Callable[..., list[jax.Array]], int]] = {
    "SGD": (_sgd, 1),
    "Nesterov": (_nesterov, 1),
    "AdaGrad": (_adagrad, 1),
    "RMSProp": (_rmsprop, 1),
    "AdaDelta": (_adadelta, 2),
    "Adam": (_adam, 2),
}
"""By solver type: the rule, and how many arrays of history it has for each blob."""


class Optimizer(MakesRule):
    """A solver's update equation. A change to any number counts from the next iteration.

    Attributes:
        type: The rule's name.
        learning_rate: The present rate, which the solver's policy sets. Also `lr` and `base_lr`.
        momentum, momentum2, rms_decay, delta, weight_decay: As in the solver's file.
    """

    def __init__(self, given: SolverParameter, rate: float, decays: Mapping[str, float]) -> None:
        self.type, self.learning_rate = given.type, rate
        self.momentum, self.momentum2 = given.momentum, given.momentum2
        self.rms_decay, self.delta = given.rms_decay, given.delta
        self.weight_decay = given.weight_decay
        self._l1, self._decays = given.regularization_type == "L1", decays
        self._foresee: Callable[[int], float | None] = lambda iteration: None

    @property
    def lr(self) -> float:
        return self.learning_rate

    @lr.setter
    def lr(self, rate: float) -> None:
        self.learning_rate = number("The learning rate", rate)

    base_lr = lr

    def _numbers(self, step: int, rate: float) -> tuple[float, ...]:
        if self.type == "Adam":
            rate *= (1 - self.momentum2**step) ** 0.5 / (1 - self.momentum**step)
        return (rate, *(number(name, getattr(self, name)) for name in _Numbers._fields[1:]))

    def _make_rule(self, configs: Sequence[ParameterConfig], keeps_change: bool = False) -> Rule:
        rates = tuple(each.learning_rate for each in configs)
        decays = tuple(self._decays.get(each.name, 1.0) for each in configs)
        names = tuple(each.name for each in configs)
        # The history of SGD is its change.
        extra = keeps_change and self.type != "SGD"
        return _Rule(configs, self, _Solve(names, self.type, self._l1, rates, decays, extra))

    def __repr__(self) -> str:
        return f"<Caffe's {self.type} at the rate {self.learning_rate:g}>"


class KeepingChanges(MakesRule):
    """An optimizer whose last array of state, for each blob, is what it last subtracted.

    The difference of the weights would lose a change that is small beside them.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def _make_rule(self, configs: Sequence[ParameterConfig]) -> Rule:
        return self._optimizer._make_rule(configs, keeps_change=True)


@dataclass(frozen=True)
class _Solve(ByParameter):
    type: str
    l1: bool
    lr_mults: tuple[float, ...]
    decay_mults: tuple[float, ...]
    keeps_change: bool

    is_shareable = True

    def updater(self, hyper: Hyper) -> Callable[..., Sequence[jax.Array]]:
        c, (rule, count) = _Numbers(*hyper.numbers.astype(jnp.float32)), RULES[self.type]

        def update(at: int, w: jax.Array, g: jax.Array, *history: jax.Array) -> list[jax.Array]:
            if decay_mult := self.decay_mults[at]:
                g += c.weight_decay * decay_mult * (jnp.sign(w) if self.l1 else w)
            change, *new = rule(c._replace(rate=c.rate * self.lr_mults[at]), g, *history[:count])
            return [w - change, *new, *[change] * self.keeps_change]

        return update


class _Rule(Rule):
    reads_config = plans_purely = True

    def __init__(
        self, configs: Sequence[ParameterConfig], optimizer: Optimizer, function: _Solve
    ) -> None:
        super().__init__(configs)
        self._optimizer, self._function = optimizer, function

    @property
    def learning_rate(self) -> float:
        return self._optimizer.learning_rate

    def init(self, params: Arrays) -> Any:
        count = RULES[self._function.type][1] + self._function.keeps_change
        return {name: zero_slots(it, count) for name, it in params.items()}

    def plan(self, number: int, fetch: Fetch) -> Update:
        return Update(self._function, self._optimizer._numbers(number, self.learning_rate))

    def predict(self, number: int) -> Update:
        rate = self._optimizer._foresee(number - 1)
        rate = self.learning_rate if rate is None else rate
        return Update(self._function, self._optimizer._numbers(number, rate))
