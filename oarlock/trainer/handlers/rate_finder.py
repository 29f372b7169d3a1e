"""Trying a range of learning rates in one short run."""

import copy
import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import describe, number, whole_number
from oarlock.base.errors import ArgumentError, DivergenceError
from oarlock.base.files import PathLike
from oarlock.parameters import IParameterPool, ParameterPool
from oarlock.parameters.pool import store_of
from oarlock.readers.protocol import ReaderLike
from oarlock.topology.compiler.graph import DataTypes, TopologyLike
from oarlock.trainer.data.feeder import Feeding
from oarlock.trainer.events import BaseEvent, CompleteTrainOneBatch, StopTraining
from oarlock.trainer.handlers import plots
from oarlock.trainer.optimizer.base import Optimizer
from oarlock.trainer.rules.optax import Transformation

_WINDOW = 5
_BLOWN_UP = 3
_MARGIN = 10


@dataclass(frozen=True, eq=False)
class RateSweep:
    """What `find_learning_rate` saw.

    Attributes:
        rates: The rate of each step, up to where the cost blew up.
        costs: The cost of the batch after each of those steps.
    """

    rates: NDArray[np.float64]
    costs: NDArray[np.float64]

    @property
    def suggestion(self) -> float | None:
        """A tenth of the rate with the lowest smoothed cost, or None if the cost never fell."""
        best = int(np.argmin(_smoothed(self.costs))) if len(self.costs) else 0
        return float(self.rates[best]) / _MARGIN if best > _WINDOW else None

    def plot(self, path: PathLike | None = None) -> Any:
        """Draw cost against rate, write it to `path` if given, and return the matplotlib Figure."""
        figure, (axes,) = plots.new_figure(1)
        plots.label(axes, "cost", "learning rate")
        blue, red, *_ = plots.COLOURS
        smoothed = _smoothed(self.costs)
        lines = {
            "batches": axes.plot(self.rates, self.costs, color=blue, alpha=0.3, linewidth=0.8)[0],
            "smoothed": axes.plot(self.rates, smoothed, color=blue)[0],
        }
        if (rate := self.suggestion) is not None:
            lines[f"suggestion: {rate:.2g}"] = axes.axvline(rate, color=red, linestyle="--")
            # The blow-up at the end would flatten all that comes before it.
            low, fall = self.costs.min(), smoothed[0] - self.costs.min()
            axes.set_ylim(low - 0.1 * fall, low + 1.6 * fall)
        if len(self.rates):
            axes.set_xscale("log")
        plots.add_legend(figure, lines, columns=len(lines))
        plots.save(figure, path)
        return figure

    def __repr__(self) -> str:
        advice = "no suggestion" if (rate := self.suggestion) is None else f"suggestion {rate:.2g}"
        return f"<RateSweep of {len(self.rates)} rates, {advice}>"


def find_learning_rate(
    optimizer: Optimizer | Callable[[Callable[[Any], Any]], Any],
    reader: ReaderLike[Any],
    topology: TopologyLike,
    parameters: IParameterPool,
    *,
    low: float = 1e-5,
    high: float = 10.0,
    steps: int = 100,
    batch_size: int | None = 32,
    data_types: DataTypes | None = None,
    feeding: Feeding | None = None,
    **trainer_options: Any,
) -> RateSweep:
    """Train a copy of the weights while the rate grows from `low` to `high`, by equal factors.

    The pool, the optimizer and every trainer stay as they were. A short reader is read repeatedly.

    Args:
        optimizer: A rule from `trainer.optimizer`, whose own rate is ignored, or a function that
            makes an update equation from a schedule, such as `optax.adam`.
        trainer_options: For `SGDTrainer`, such as `clip_norm`.
    """
    # The trainer imports this package for its progress bar.
    from oarlock.trainer.sgd import SGDTrainer

    low = number("low", low, above=0)
    steps = whole_number("steps", steps, least=2)
    growth = (number("high", high, above=low) / low) ** (1 / (steps - 1))
    if trainer_options.get("accumulate", 1) != 1:
        raise ArgumentError(
            "find_learning_rate makes one update a batch. In place of accumulate, pass a "
            "batch_size that many times as large."
        )
    costs: list[float] = []

    def record(event: BaseEvent) -> None:
        if isinstance(event, CompleteTrainOneBatch):
            costs.append(event.cost)
            if len(costs) > steps or _has_blown_up(costs):
                raise StopTraining

    store = store_of(parameters)
    with store.lock:
        pool = ParameterPool({name: store.read(name) for name in store.names()})
    trainer = SGDTrainer(_with_rising_rate(optimizer, low, growth), **trainer_options)
    try:
        trainer.train(
            reader,
            topology,
            pool,
            num_passes=steps + 1,
            event_handler=record,
            batch_size=batch_size,
            data_types=data_types,
            feeding=feeding,
            progress=False,
            read_ahead=0,
        )
    except DivergenceError:
        # At the first batch, the fault is in the data or the weights.
        if not costs:
            raise
    return RateSweep(low * growth ** np.arange(len(costs) - 1.0), np.array(costs[1:]))


def _with_rising_rate(optimizer: Any, low: float, growth: float) -> Any:
    first = 1

    def schedule(step: Any) -> Any:
        return low * growth ** (step - first)

    if isinstance(optimizer, Optimizer):
        equation = copy.copy(optimizer)
        equation.learning_rate = schedule
        return equation
    try:
        with suppress(ValueError):
            inspect.signature(optimizer).bind(schedule)
    except TypeError:
        raise ArgumentError(
            f"find_learning_rate cannot set the rate of {describe(optimizer)}. Pass a rule from "
            "trainer.optimizer, or a function that makes your update equation from a schedule, "
            "such as optax.adam."
        ) from None
    made = optimizer(schedule)
    if isinstance(made, Transformation):
        first = 0  # Optax counts its steps from there.
    return made


def _has_blown_up(costs: list[float]) -> bool:
    start, latest = (math.fsum(part) / len(part) for part in (costs[:_WINDOW], costs[-_WINDOW:]))
    return latest > start + _BLOWN_UP * abs(start)


def _smoothed(costs: NDArray[np.float64]) -> NDArray[np.float64]:
    reach = _WINDOW // 2
    return np.array([costs[max(at - reach, 0) : at + reach + 1].mean() for at in range(len(costs))])
