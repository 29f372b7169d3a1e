"""The textbook update rules. A test runs the formula in each docstring beside the code."""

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
    """Stochastic gradient descent (SGD), with momentum if you ask for it.

    At step `t`, from 1, a weight `w` with the gradient `g` is updated as follows. The state,
    `v`, has the shape of `w` and starts at zero.

        g = g + weight_decay * w
        v = momentum * v + g
        w = w - lr * (g + momentum * v if nesterov else v)

    Args:
        learning_rate: `lr`: a number, or a schedule, which is a function of `t`.
        momentum: The decay of the velocity, from 0 to below 1. With 0 this is plain SGD, and `v`
            is neither read nor written.
        nesterov: Use Nesterov's momentum.
        weight_decay: The strength of an L2 penalty, which is added to the gradient.

    Example:
        >>> import numpy as np
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> rule = optimizer.Momentum(0.1, momentum=0.9)
        >>> trainer = SGDTrainer(rule)

        One step by hand, in place:

        >>> w, g = np.array([1.0]), np.array([2.0])
        >>> rule(w, g, np.zeros(1), step=1)
        >>> w.round(4)
        array([0.8])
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
    """Adam: scales each step by moving averages of the gradient and of its square.

    At step `t`, from 1, a weight `w` with the gradient `g` is updated as follows. The state,
    `m` and `s`, has the shape of `w` and starts at zero.

        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * g**2
        m_hat = m / (1 - beta1**t)
        s_hat = s / (1 - beta2**t)
        w = w - lr * m_hat / (sqrt(s_hat) + epsilon)

    Args:
        learning_rate: `lr`: a number, or a schedule, which is a function of `t`.
        beta1: The decay of the gradient's moving average.
        beta2: The decay of the squared gradient's moving average.
        epsilon: Keeps the divisor above zero.
        weight_decay: The strength of an L2 penalty, which is added to the gradient.

    Example:
        >>> import numpy as np
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> rule = optimizer.Adam(0.1)
        >>> trainer = SGDTrainer(rule)

        One step by hand, in place:

        >>> w, g = np.array([1.0]), np.array([2.0])
        >>> rule(w, g, np.zeros(1), np.zeros(1), step=1)
        >>> w.round(4)
        array([0.9])
    """

    @staticmethod
    def _rule(value: Any, gradient: Any, mean: Any, square: Any, **c: Any) -> None:
        value -= c["rate"] * _adam_direction(_decayed(gradient, value, c), mean, square, c)


@dataclass(eq=False)
class AdamW(_Moments):
    """Adam with decoupled weight decay, which stays out of the moving averages.

    At step `t`, from 1, a weight `w` with the gradient `g` is updated as follows. The state,
    `m` and `s`, has the shape of `w` and starts at zero.

        m = beta1 * m + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * g**2
        m_hat = m / (1 - beta1**t)
        s_hat = s / (1 - beta2**t)
        w = w - lr * (m_hat / (sqrt(s_hat) + epsilon) + weight_decay * w)

    Args:
        learning_rate: `lr`: a number, or a schedule, which is a function of `t`.
        beta1: The decay of the gradient's moving average.
        beta2: The decay of the squared gradient's moving average.
        epsilon: Keeps the divisor above zero.
        weight_decay: Each step shrinks a weight by this share, times the learning rate.

    Example:
        >>> import numpy as np
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> rule = optimizer.AdamW(0.1, weight_decay=0.01)
        >>> trainer = SGDTrainer(rule)

        One step by hand, in place:

        >>> w, g = np.array([1.0]), np.array([2.0])
        >>> rule(w, g, np.zeros(1), np.zeros(1), step=1)
        >>> w.round(4)
        array([0.899])
    """

    _: KW_ONLY
    weight_decay: float = 0.01

    @staticmethod
    def _rule(value: Any, gradient: Any, mean: Any, square: Any, **c: Any) -> None:
        value -= c["rate"] * (_adam_direction(gradient, mean, square, c) + c["decay"] * value)


@dataclass(eq=False)
class Adamax(_Moments):
    """Adam with the infinity norm: it divides by a decaying maximum of the gradient's size.

    At step `t`, from 1, a weight `w` with the gradient `g` is updated as follows. The state,
    `m` and `u`, has the shape of `w` and starts at zero.

        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        u = maximum(beta2 * u, abs(g) + epsilon)
        w = w - lr * (m / (1 - beta1**t)) / u

    Args:
        learning_rate: `lr`: a number, or a schedule, which is a function of `t`.
        beta1: The decay of the gradient's moving average.
        beta2: The decay of the maximum.
        epsilon: Keeps the divisor above zero.
        weight_decay: The strength of an L2 penalty, which is added to the gradient.

    Example:
        >>> import numpy as np
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> rule = optimizer.Adamax(0.1)
        >>> trainer = SGDTrainer(rule)

        One step by hand, in place:

        >>> w, g = np.array([1.0]), np.array([2.0])
        >>> rule(w, g, np.zeros(1), np.zeros(1), step=1)
        >>> w.round(4)
        array([0.9])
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
    """AdaGrad: divides each step by the root of the sum of all squared gradients so far.

    At step `t`, from 1, a weight `w` with the gradient `g` is updated as follows. The state,
    `s`, has the shape of `w` and starts at zero.

        g = g + weight_decay * w
        s = s + g**2
        w = w - lr * g / (sqrt(s) + epsilon)

    Args:
        learning_rate: `lr`: a number, or a schedule, which is a function of `t`.
        epsilon: Keeps the divisor above zero.
        weight_decay: The strength of an L2 penalty, which is added to the gradient.

    Example:
        >>> import numpy as np
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> rule = optimizer.AdaGrad(0.1)
        >>> trainer = SGDTrainer(rule)

        One step by hand, in place:

        >>> w, g = np.array([1.0]), np.array([2.0])
        >>> rule(w, g, np.zeros(1), step=1)
        >>> w.round(4)
        array([0.9])
    """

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
    """RMSProp: divides each step by the root of the squared gradient's moving average.

    At step `t`, from 1, a weight `w` with the gradient `g` is updated as follows. The state,
    `s`, has the shape of `w` and starts at zero.

        g = g + weight_decay * w
        s = rho * s + (1 - rho) * g**2
        w = w - lr * g / (sqrt(s) + epsilon)

    Args:
        learning_rate: `lr`: a number, or a schedule, which is a function of `t`.
        rho: The decay of the moving average.
        epsilon: Keeps the divisor above zero.
        weight_decay: The strength of an L2 penalty, which is added to the gradient.

    Example:
        >>> import numpy as np
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> rule = optimizer.RMSProp(0.1, rho=0.75)
        >>> trainer = SGDTrainer(rule)

        One step by hand, in place:

        >>> w, g = np.array([1.0]), np.array([2.0])
        >>> rule(w, g, np.zeros(1), step=1)
        >>> w.round(4)
        array([0.8])
    """

    @staticmethod
    def _rule(value: Any, gradient: Any, square: Any, **c: Any) -> None:
        gradient = _decayed(gradient, value, c)
        _add_square(square, gradient, c)
        value -= c["rate"] * gradient / (np.sqrt(square.real) + c["epsilon"])


@dataclass(eq=False)
class AdaDelta(_RunningSquare):
    """AdaDelta: scales each step by the ratio of recent steps' size to recent gradients' size.

    At step `t`, from 1, a weight `w` with the gradient `g` is updated as follows. The state,
    `s` and `u`, has the shape of `w` and starts at zero.

        g = g + weight_decay * w
        s = rho * s + (1 - rho) * g**2
        d = g * sqrt((u + epsilon) / (s + epsilon))
        u = rho * u + (1 - rho) * d**2
        w = w - lr * d

    Args:
        learning_rate: `lr`: a number, or a schedule, which is a function of `t`.
        rho: The decay of both moving averages.
        epsilon: Keeps the divisor above zero, and sets the size of the first steps.
        weight_decay: The strength of an L2 penalty, which is added to the gradient.

    Example:
        >>> import numpy as np
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> rule = optimizer.AdaDelta(rho=0.75)
        >>> trainer = SGDTrainer(rule)

        One step by hand, in place:

        >>> w, g = np.array([1.0]), np.array([2.0])
        >>> rule(w, g, np.zeros(1), np.zeros(1), step=1)
        >>> w.round(4)
        array([0.998])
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
