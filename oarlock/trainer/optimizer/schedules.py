"""Learning-rate schedules: functions of the step, which counts from 1.

Each decay gives its full rate at step 1.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from oarlock.base.checks import describe, number, whole_number
from oarlock.base.errors import ArgumentError

Rate = float | Callable[[int], float]


def rate_at(rate: Rate, step: int) -> float:
    """A fixed or scheduled rate, for the batch numbered `step`."""
    if not callable(rate):
        return rate
    return number(f"The scheduled learning rate at step {step}", rate(step), least=0)


def is_built_in(rate: Rate) -> bool:
    """Whether asking for a rate runs none of the user's code."""
    while type(rate) is Warmup:
        rate = rate.learning_rate
    return not callable(rate) or type(rate).__module__ == __name__


@dataclass(frozen=True)
class _Geometric:
    learning_rate: float
    every: int
    factor: float

    def __post_init__(self) -> None:
        number("learning_rate", self.learning_rate, least=0)
        whole_number("every", self.every)
        number("factor", self.factor, above=0, most=1)


class StepDecay(_Geometric):
    """A schedule that multiplies the learning rate by a factor at fixed intervals.

    The learning rate at step `t`, from 1, is:

        lr = learning_rate * factor ** ((t - 1) // every)

    Args:
        learning_rate: The rate at step 1.
        every: The steps between two drops.
        factor: Above 0, and at most 1.

    Example:
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> schedule = optimizer.StepDecay(0.1, every=10, factor=0.5)
        >>> [round(schedule(t), 4) for t in (1, 10, 11, 21)]
        [0.1, 0.1, 0.05, 0.025]
        >>> trainer = SGDTrainer(optimizer.Adam(schedule))
    """

    def __call__(self, step: int) -> float:
        return self.learning_rate * self.factor ** ((step - 1) // self.every)


class ExponentialDecay(_Geometric):
    """A schedule that lowers the learning rate by the same share at each step.

    The learning rate at step `t`, from 1, is:

        lr = learning_rate * factor ** ((t - 1) / every)

    Args:
        learning_rate: The rate at step 1.
        every: The steps in which the rate falls by `factor`.
        factor: Above 0, and at most 1.

    Example:
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> schedule = optimizer.ExponentialDecay(0.1, every=10, factor=0.25)
        >>> [round(schedule(t), 4) for t in (1, 6, 11)]
        [0.1, 0.05, 0.025]
        >>> trainer = SGDTrainer(optimizer.Adam(schedule))
    """

    def __call__(self, step: int) -> float:
        return self.learning_rate * math.pow(self.factor, (step - 1) / self.every)


@dataclass(frozen=True)
class _Finite:
    learning_rate: float
    steps: int
    final_rate: float = 0.0

    def __post_init__(self) -> None:
        number("learning_rate", self.learning_rate, least=0)
        whole_number("steps", self.steps)
        number("final_rate", self.final_rate, least=0)

    def _progress(self, step: int) -> float:
        return min((step - 1) / self.steps, 1)

    def _blend(self, share: float) -> float:
        return self.final_rate + (self.learning_rate - self.final_rate) * share


class CosineDecay(_Finite):
    """A schedule that lowers the learning rate along half a cosine (cosine annealing).

    The learning rate at step `t`, from 1, is:

        progress = min((t - 1) / steps, 1)
        lr = final_rate + (learning_rate - final_rate) * (1 + cos(pi * progress)) / 2

    Args:
        learning_rate: The rate at step 1.
        steps: How many steps the decay takes.
        final_rate: The rate from then on.

    Example:
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> schedule = optimizer.CosineDecay(0.1, steps=100)
        >>> [round(schedule(t), 4) for t in (1, 51, 101, 200)]
        [0.1, 0.05, 0.0, 0.0]
        >>> trainer = SGDTrainer(optimizer.Adam(schedule))
    """

    def __call__(self, step: int) -> float:
        return self._blend((1 + math.cos(math.pi * self._progress(step))) / 2)


@dataclass(frozen=True)
class PolynomialDecay(_Finite):
    """A schedule that lowers the learning rate along a line, or a power of one.

    The learning rate at step `t`, from 1, is:

        progress = min((t - 1) / steps, 1)
        lr = final_rate + (learning_rate - final_rate) * (1 - progress) ** power

    Args:
        learning_rate: The rate at step 1.
        steps: How many steps the decay takes.
        final_rate: The rate from then on.
        power: 1 is a linear decay.

    Example:
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> schedule = optimizer.PolynomialDecay(0.1, steps=100)
        >>> [round(schedule(t), 4) for t in (1, 26, 101)]
        [0.1, 0.075, 0.0]
        >>> trainer = SGDTrainer(optimizer.Adam(schedule))
    """

    power: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        number("power", self.power, above=0)

    def __call__(self, step: int) -> float:
        return self._blend(math.pow(1 - self._progress(step), self.power))


@dataclass(frozen=True)
class PiecewiseConstant:
    """A schedule that changes the learning rate after the steps that you list.

    The learning rate at step `t`, from 1, is:

        lr = rates[sum(t > boundary for boundary in boundaries)]

    Args:
        boundaries: The last step of each rate but the final one, in rising order.
        rates: One more than there are boundaries.

    Example:
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> schedule = optimizer.PiecewiseConstant([10, 20], [0.1, 0.01, 0.001])
        >>> [round(schedule(t), 4) for t in (10, 11, 21)]
        [0.1, 0.01, 0.001]
        >>> trainer = SGDTrainer(optimizer.Adam(schedule))
    """

    boundaries: Sequence[int]
    rates: Sequence[float]

    def __post_init__(self) -> None:
        steps = [whole_number("A boundary", each) for each in self.boundaries]
        rates = [number("A rate", each, least=0) for each in self.rates]
        if len(rates) != len(steps) + 1 or any(a >= b for a, b in pairwise(steps)):
            raise ArgumentError(
                "PiecewiseConstant needs rising boundaries and one rate more than there are "
                f"boundaries, got {describe(steps)} and {describe(rates)}."
            )

    def __call__(self, step: int) -> float:
        return self.rates[bisect.bisect_left(self.boundaries, step)]


@dataclass(frozen=True)
class Warmup:
    """A linear warmup of the learning rate, before a fixed rate or another schedule.

    The learning rate at step `t`, from 1, is:

        peak = learning_rate(max(t - steps, 1)) if callable(learning_rate) else learning_rate
        lr = peak * min(t / steps, 1)

    Args:
        learning_rate: The rate to reach, or a schedule that starts when the warmup ends.
        steps: How many steps the warmup takes.

    Example:
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> schedule = optimizer.Warmup(optimizer.CosineDecay(0.1, 100), steps=10)
        >>> [round(schedule(t), 4) for t in (1, 10, 61)]
        [0.01, 0.1, 0.05]
        >>> trainer = SGDTrainer(optimizer.Adam(schedule))
    """

    learning_rate: Rate
    steps: int

    def __post_init__(self) -> None:
        whole_number("steps", self.steps)
        if not callable(self.learning_rate):
            number("learning_rate", self.learning_rate, least=0)

    def __call__(self, step: int) -> float:
        return rate_at(self.learning_rate, max(step - self.steps, 1)) * min(step / self.steps, 1)
