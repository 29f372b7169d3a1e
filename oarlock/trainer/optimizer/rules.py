"""The textbook update rules, in the notation that the package's docstring explains."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from oarlock.trainer.optimizer.base import Optimizer
from oarlock.trainer.optimizer.schedules import Rate


def _decayed(gradient: Any, value: Any, c: dict[str, Any]) -> Any:
    """Without decay the term is left out, which lets a table's unused rows be skipped."""
    return gradient + c["decay"] * value if c["decays"] else gradient


def _squared(array: Any, factor: Any = None) -> Any:
    """`factor * array * conj(array)`, which is real. The state that sums these is read as real."""
    scaled = array if factor is None else factor * array
    return (scaled * array.conj()).real


@dataclass(eq=False)
class Momentum(Optimizer):
    """`v = momentum * v + g`, then `w -= lr * v`. With momentum 0 it is plain SGD, with no `v`.

    With `nesterov`, `w -= lr * (g + momentum * v)`.
    """

    learning_rate: Rate
    momentum: float = 0.0
    nesterov: bool = False
    _: KW_ONLY
    weight_decay: float = 0.0

    @property
    def _uses_state(self) -> bool:
        return self.momentum != 0

    def _coefficients(self, step: int) -> dict[str, float]:
        branches = {"plain": not self._uses_state, "nesterov": self.nesterov}
        return {**self._common(step), "momentum": self.momentum, **branches}

    @staticmethod
    def _rule(value: Any, gradient: Any, velocity: Any, **c: Any) -> None:
        gradient = _decayed(gradient, value, c)
        if c["plain"]:
            value -= c["rate"] * gradient
            return
        velocity[...] = c["momentum"] * velocity + gradient
        value -= c["rate"] * (gradient + c["momentum"] * velocity if c["nesterov"] else velocity)


@dataclass(eq=False)
class _Moments(Optimizer):
    _reads_step = True

    learning_rate: Rate = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    _: KW_ONLY
    weight_decay: float = 0.0

    def _coefficients(self, step: int) -> dict[str, float]:
        return {
            **self._common(step),
            "beta1": self.beta1,
            "beta2": self.beta2,
            "rest1": 1 - self.beta1,
            "rest2": 1 - self.beta2,
            "debias1": 1 / (1 - self.beta1**step),
            "debias2": 1 / (1 - self.beta2**step),
            "epsilon": self.epsilon,
        }


def _adam_direction(gradient: Any, mean: Any, square: Any, c: dict[str, Any]) -> Any:
    mean[...] = c["beta1"] * mean + c["rest1"] * gradient
    square[...] = c["beta2"] * square + _squared(gradient, c["rest2"])
    return c["debias1"] * mean / (np.sqrt(c["debias2"] * square.real) + c["epsilon"])


@dataclass(eq=False)
class Adam(_Moments):
    """`m = beta1 * m + (1 - beta1) * g` and `s = beta2 * s + (1 - beta2) * g**2`, then
    `w -= lr * (m / (1 - beta1**t)) / (sqrt(s / (1 - beta2**t)) + epsilon)`.
    """

    @staticmethod
    def _rule(value: Any, gradient: Any, mean: Any, square: Any, **c: Any) -> None:
        value -= c["rate"] * _adam_direction(_decayed(gradient, value, c), mean, square, c)


@dataclass(eq=False)
class AdamW(_Moments):
    """Adam, whose decay stays out of the gradient: each step also takes `lr * weight_decay * w`."""

    _: KW_ONLY
    weight_decay: float = 0.01

    @staticmethod
    def _rule(value: Any, gradient: Any, mean: Any, square: Any, **c: Any) -> None:
        value -= c["rate"] * (_adam_direction(gradient, mean, square, c) + c["decay"] * value)


@dataclass(eq=False)
class Adamax(_Moments):
    """`m` as in Adam and `u = max(beta2 * u, abs(g) + epsilon)`, then
    `w -= lr * (m / (1 - beta1**t)) / u`.
    """

    learning_rate: Rate = 0.002

    @staticmethod
    def _rule(value: Any, gradient: Any, mean: Any, peak: Any, **c: Any) -> None:
        gradient = _decayed(gradient, value, c)
        mean[...] = c["beta1"] * mean + c["rest1"] * gradient
        np.maximum(c["beta2"] * peak.real, np.abs(gradient) + c["epsilon"], out=peak.real)
        value -= c["rate"] * c["debias1"] * mean / peak.real


@dataclass(eq=False)
class AdaGrad(Optimizer):
    """`s += g**2`, then `w -= lr * g / (sqrt(s) + epsilon)`."""

    learning_rate: Rate = 0.01
    epsilon: float = 1e-10
    _: KW_ONLY
    weight_decay: float = 0.0

    def _coefficients(self, step: int) -> dict[str, float]:
        return {**self._common(step), "epsilon": self.epsilon}

    @staticmethod
    def _rule(value: Any, gradient: Any, square: Any, **c: Any) -> None:
        gradient = _decayed(gradient, value, c)
        square += _squared(gradient)
        value -= c["rate"] * gradient / (np.sqrt(square.real) + c["epsilon"])


@dataclass(eq=False)
class _RunningSquare(Optimizer):
    learning_rate: Rate = 0.001
    rho: float = 0.9
    epsilon: float = 1e-8
    _: KW_ONLY
    weight_decay: float = 0.0

    def _coefficients(self, step: int) -> dict[str, float]:
        numbers = {"rho": self.rho, "rest": 1 - self.rho, "epsilon": self.epsilon}
        return {**self._common(step), **numbers}


def _add_square(running: Any, latest: Any, c: dict[str, Any]) -> None:
    running[...] = c["rho"] * running + _squared(latest, c["rest"])


@dataclass(eq=False)
class RMSProp(_RunningSquare):
    """`s = rho * s + (1 - rho) * g**2`, then `w -= lr * g / (sqrt(s) + epsilon)`."""

    @staticmethod
    def _rule(value: Any, gradient: Any, square: Any, **c: Any) -> None:
        gradient = _decayed(gradient, value, c)
        _add_square(square, gradient, c)
        value -= c["rate"] * gradient / (np.sqrt(square.real) + c["epsilon"])


@dataclass(eq=False)
class AdaDelta(_RunningSquare):
    """`s = rho * s + (1 - rho) * g**2` and `d = g * sqrt((u + epsilon) / (s + epsilon))`, then
    `u = rho * u + (1 - rho) * d**2` and `w -= lr * d`.
    """

    learning_rate: Rate = 1.0
    rho: float = 0.95
    epsilon: float = 1e-6

    @staticmethod
    def _rule(value: Any, gradient: Any, square: Any, moved: Any, **c: Any) -> None:
        gradient = _decayed(gradient, value, c)
        _add_square(square, gradient, c)
        change = gradient * np.sqrt((moved.real + c["epsilon"]) / (square.real + c["epsilon"]))
        _add_square(moved, change, c)
        value -= c["rate"] * change
