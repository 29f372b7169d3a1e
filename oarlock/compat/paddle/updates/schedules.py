"""Paddle's learning-rate schedules, which count samples or passes where ours count batches."""

import bisect
import math
from collections.abc import Callable
from itertools import pairwise

from oarlock.base.checks import number, one_of
from oarlock.base.errors import ConfigError
from oarlock.proto import OptimizationConfig

Schedule = Callable[[int, int], float]
"""The rate for so many samples, the current batch included, in the pass of this number from 0."""

_FORMULAS: dict[str, Callable[[float, float, float, int], float]] = {
    "constant": lambda rate, a, b, n: rate,
    "poly": lambda rate, a, b, n: rate * math.pow(1 + a * n, -b),
    "caffe_poly": lambda rate, a, b, n: 0 if n > a else rate * math.pow(1 - n / a, b),
    "exp": lambda rate, a, b, n: rate * math.pow(a, n / b),
    "discexp": lambda rate, a, b, n: rate * math.pow(a, n // b),
    "linear": lambda rate, a, b, n: max(rate - a * n, b),
}


def schedule_of(config: OptimizationConfig) -> Schedule:
    """The schedule that `config` describes."""
    name = config.learning_rate_schedule
    one_of("learning_rate_schedule", name, (*_FORMULAS, "manual", "pass_manual"))
    rate = number("learning_rate", config.learning_rate, least=0)
    if name not in _FORMULAS:
        ends, factors = _segments(config.learning_rate_args)

        def manual(samples: int, pass_id: int) -> float:
            count = samples if name == "manual" else pass_id
            return rate * factors[bisect.bisect_left(ends, count, hi=len(ends) - 1)]

        return manual
    a, b = config.learning_rate_decay_a, config.learning_rate_decay_b

    def formula(samples: int, pass_id: int) -> float:
        try:
            found = _FORMULAS[name](rate, a, b, samples)
        except (ArithmeticError, ValueError):
            found = math.nan
        if not 0 <= found < math.inf:
            raise ConfigError(
                f"The schedule {name!r} gives no usable rate after {samples} sample(s), with "
                f"learning_rate_decay_a={a:g} and learning_rate_decay_b={b:g}. Change them."
            )
        return found

    formula(0, 0)
    return formula


def _segments(text: str) -> tuple[list[int], list[float]]:
    try:
        pairs = [part.split(":") for part in text.split(",")]
        ends, factors = [int(end) for end, _ in pairs], [float(factor) for _, factor in pairs]
    except ValueError:
        ends, factors = [], [math.nan]
    if any(a >= b for a, b in pairwise(ends)) or not all(0 <= f < math.inf for f in factors):
        raise ConfigError(
            "learning_rate_args must list rising counts with their factors, as in "
            f"'1000:1.0,2000:0.1', got {text!r}."
        )
    return ends, factors
