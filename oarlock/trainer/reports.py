"""Costs and metrics, from one batch's numbers on the device to a whole pass's figures."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import UnknownNameError, choices
from oarlock.topology.compiler import Outcome, reported_scale
from oarlock.topology.graph import Graph

# A report this old has long been computed, so adding it to the total waits for nothing.
_PENDING_REPORTS = 32


class Metrics(dict[str, float]):
    """Figures by evaluator name. The only evaluator of its type is also found under that type."""

    def __init__(
        self, figures: Iterable[tuple[str, float]] = (), aliases: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(figures)
        self._aliases = aliases or {}

    def __missing__(self, name: str) -> float:
        if name in self._aliases:
            return self[self._aliases[name]]
        raise UnknownNameError(f"There is no metric {name!r}. {choices(name, self)}")


class Figures(NamedTuple):
    """The cost and metrics of some samples, each weighted by sample and not by batch."""

    cost: float
    metrics: dict[str, float]
    num_samples: int


class Reports:
    """What one dispatch reported, fetched from the device at most once."""

    def __init__(self, array: jax.Array) -> None:
        self._array: Any = array

    def fetch(self) -> NDArray[np.float32]:
        """The numbers, which waits for the device."""
        self._array = fetched = np.asarray(self._array)
        return fetched


class Report(NamedTuple):
    """One batch's report: a row of a burst's reports, or with no row all of a single step's."""

    reports: Reports
    row: int | None = None

    def fetch(self) -> NDArray[np.float32]:
        """The numbers, which waits for the device."""
        return self.reports.fetch() if self.row is None else self.reports.fetch()[self.row]


class Reporter:
    """A report is one vector that adds up over batches, so that it takes one transfer to read.

    It holds each cost's sum and normaliser, then each metric's statistics.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._scales = [reported_scale(cost) for cost in graph.costs.values()]
        self.width = 2 * len(graph.costs) + sum(each.width for each in graph.metrics.values())
        types = [metric.conf.type for metric in graph.metrics.values()]
        names = zip(types, graph.metrics, strict=True)
        self._aliases = {type: name for type, name in names if types.count(type) == 1}

    def pack(self, outcome: Outcome) -> jax.Array:
        """The report of a batch, inside the compiled function."""
        parts: list[Any] = [part for name in self._graph.costs for part in outcome.costs[name]]
        for metric in self._graph.metrics.values():
            parts.append(metric.statistics([outcome.values[n] for n in metric.conf.input_layers]))
        return jnp.concatenate([jnp.asarray(part, jnp.float32).reshape(-1) for part in parts])

    def cost(self, report: NDArray[Any]) -> float:
        """The sum of the costs' means."""
        numbers, cost = report[: 2 * len(self._scales)].tolist(), 0.0
        for at, scale in enumerate(self._scales):
            total, normaliser = numbers[2 * at : 2 * at + 2]
            cost += scale * total / normaliser if normaliser else scale * total
        return cost

    def metrics(self, report: NDArray[Any]) -> dict[str, float]:
        """Every evaluator's figures."""
        metrics, start = Metrics(aliases=self._aliases), 2 * len(self._scales)
        for name, metric in self._graph.metrics.items():
            statistics = report[start : start + metric.width].astype(np.float64)
            metrics.update(metric.results(name, statistics))
            start += metric.width
        return metrics


class Tally:
    """Sums reports in float64, without waiting for the device until the figures are asked for."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._pending: deque[Report] = deque()
        self._total: Any = np.zeros(1)
        self._num_samples = 0

    def add(self, report: Report, num_samples: int) -> None:
        """Count one batch."""
        self._num_samples += num_samples
        self._pending.append(report)
        self._fold(keep=_PENDING_REPORTS)

    def figures(self) -> Figures:
        """The figures of all batches so far."""
        self._fold(keep=0)
        reporter, total = self._reporter, self._total
        return Figures(reporter.cost(total), reporter.metrics(total), self._num_samples)

    def _fold(self, keep: int) -> None:
        while len(self._pending) > keep:
            self._total = self._total + self._pending.popleft().fetch()
