"""Costs and metrics, from one batch's numbers on the device to a whole pass's figures."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.base.errors import UnknownNameError, choices
from oarlock.topology.compiler.compiled import Outcome, reported_scale
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.metrics import MetricKind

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


Numbers = tuple[Any, list[Any]]
"""A vector that adds up over batches, and a matrix for each metric that has no fixed width.

A training step appends a flag to the vector, which is up if it or one near it was not finite.
"""


class Reports:
    """What one dispatch reported, fetched from the device at most once."""

    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers

    def fetch(self) -> Numbers:
        """The numbers, which waits for the device."""
        sums, matrices = self._numbers
        if not isinstance(sums, np.ndarray):
            self._numbers = np.asarray(sums), [np.asarray(each) for each in matrices]
        return self._numbers


class Report(NamedTuple):
    """One batch's report: a row of a burst's reports, or with no row all of a single step's."""

    reports: Reports
    row: int | None = None

    def fetch(self) -> Numbers:
        """The numbers, which waits for the device."""
        sums, matrices = self.reports.fetch()
        return sums if self.row is None else sums[self.row], matrices


class Reporter:
    """Makes and reads reports. The vector has each cost's sum and normaliser, then the statistics
    of each metric, so that one transfer fetches it all.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._scales = [(2 * at, reported_scale(c)) for at, c in enumerate(graph.costs.values())]
        self._costs_width = 2 * len(graph.costs)
        self.width = self._costs_width + sum(each.width or 0 for each in graph.metrics.values())
        self._types = Counter(metric.conf.type for metric in graph.metrics.values())

    def pack(self, outcome: Outcome) -> Numbers:
        """The report of a batch, inside the compiled function."""
        parts: list[Any] = [part for name in self._graph.costs for part in outcome.costs[name]]
        matrices: list[Any] = []
        for metric in self._graph.metrics.values():
            inputs = metric.paired([outcome.values[name] for name in metric.conf.input_layers])
            statistics = jax.lax.stop_gradient(metric.statistics(inputs))
            (matrices if metric.width is None else parts).append(statistics)
        return jnp.concatenate([jnp.asarray(part, jnp.float32).ravel() for part in parts]), matrices

    def cost(self, report: Numbers) -> float:
        """The sum of the costs' means."""
        numbers, cost = report[0][: self._costs_width].tolist(), 0.0
        for at, scale in self._scales:
            total, normaliser = scale * numbers[at], numbers[at + 1]
            cost += total / normaliser if normaliser else total
        return cost

    def metrics(self, report: Numbers) -> dict[str, float]:
        """Every evaluator's figures."""
        figures: dict[str, float] = {}
        aliases: dict[str, str] = {}
        start, matrices = self._costs_width, iter(report[1])
        for name, metric in self._graph.metrics.items():
            end = start + (metric.width or 0)
            statistics = next(matrices) if metric.width is None else report[0][start:end]
            results = metric.results(name, statistics.astype(np.float64))
            if repeated := figures.keys() & results.keys():
                raise metric.error(f"reports {min(repeated)!r}, as another does. Rename one.")
            figures.update(results)
            aliases.update(self._aliases(name, metric, results))
            start = end
        return Metrics(figures.items(), aliases)

    def _aliases(self, name: str, metric: MetricKind, keys: Collection[str]) -> dict[str, str]:
        """The other names of one evaluator's figures, each with the reported one."""
        stems = [name, metric.conf.type] if self._types[metric.conf.type] == 1 else [name]
        endings = {key.removeprefix(name): key for key in keys}
        for other, ending in metric.spellings.items():
            if ending in endings:
                endings[other] = endings[ending]
        return {stem + ending: key for stem in stems for ending, key in endings.items()}


class MetricTotals:
    """Sums reports in float64, without waiting for the device until the figures are asked for."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._pending: list[Report] = []
        self._sums = np.zeros(reporter.width)
        self._matrices: list[list[Any]] = []
        self._num_samples = 0

    def add(self, report: Report, num_samples: int) -> None:
        """Count one batch."""
        self._num_samples += num_samples
        self._pending.append(report)
        if len(self._pending) >= 2 * _PENDING_REPORTS:
            self._fold(keep=_PENDING_REPORTS)

    def figures(self) -> Figures:
        """The figures of all batches so far."""
        total = self._total()
        return Figures(self._reporter.cost(total), self._reporter.metrics(total), self._num_samples)

    def state_dict(self) -> dict[str, Any]:
        """The totals so far."""
        sums, matrices = self._total()
        return {"sums": sums, "matrices": matrices, "num_samples": self._num_samples}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        self._sums, self._num_samples = state["sums"], state["num_samples"]
        self._matrices = [state["matrices"]] if state["matrices"] else []

    def _total(self) -> Numbers:
        self._fold(keep=0)
        return self._sums, [np.concatenate(parts) for parts in zip(*self._matrices, strict=True)]

    def _fold(self, keep: int) -> None:
        due = [report.fetch() for report in self._pending[: len(self._pending) - keep]]
        width = len(self._sums)
        # One by one, so that the total does not depend on when it was last asked for.
        total = np.add.accumulate([self._sums, *[sums[:width] for sums, _ in due]])[-1]
        self._sums, self._pending = total.copy(), self._pending[len(due) :]
        self._matrices += [matrices for _, matrices in due if matrices]
