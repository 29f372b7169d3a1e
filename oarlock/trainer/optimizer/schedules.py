"""Learning-rate schedules: functions of the step, which counts from 1.

Each decay gives its full rate at step 1. In the formulas n is the number of steps already taken.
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
    """`learning_rate * factor ** (n // every)`."""

    def __call__(self, step: int) -> float:
        return self.learning_rate * self.factor ** ((step - 1) // self.every)


class ExponentialDecay(_Geometric):
    """`learning_rate * factor ** (n / every)`."""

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
    """Half a cosine from `learning_rate` to `final_rate`, which holds once n reaches `steps`."""

    def __call__(self, step: int) -> float:
        return self._blend((1 + math.cos(math.pi * self._progress(step))) / 2)


@dataclass(frozen=True)
class PolynomialDecay(_Finite):
    """From `learning_rate` to `final_rate` as `(1 - n / steps) ** power`; power 1 is a line."""

    power: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        number("power", self.power, above=0)

    def __call__(self, step: int) -> float:
        return self._blend(math.pow(1 - self._progress(step), self.power))


@dataclass(frozen=True)
class PiecewiseConstant:
    """`rates[0]` up to and including step `boundaries[0]`, then `rates[1]`, and so on."""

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
    """Rise in a line to `learning_rate` over `steps` steps. A schedule given as it starts then."""

    learning_rate: Rate
    steps: int

    def __post_init__(self) -> None:
        whole_number("steps", self.steps)
        if not callable(self.learning_rate):
            number("learning_rate", self.learning_rate, least=0)

    def __call__(self, step: int) -> float:
        return rate_at(self.learning_rate, max(step - self.steps, 1)) * min(step / self.steps, 1)
