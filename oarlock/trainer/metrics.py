"""Costs and metrics, from one batch's numbers on the device to a whole pass's totals."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.base.errors import ConfigError, UnknownNameError, choices
from oarlock.topology.compiler.compiled import Outcome, reported_scale
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.metrics import MetricKind

# A report this old has long been computed, so adding it to the total waits for nothing.
_PENDING_REPORTS = 32


class Metrics(dict[str, float]):
    """Values by evaluator name. The only evaluator of its type is also found under that type."""

    def __init__(
        self, values: Iterable[tuple[str, float]] = (), aliases: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(values)
        self._aliases = aliases or {}

    def __missing__(self, name: str) -> float:
        if name in self._aliases:
            return self[self._aliases[name]]
        raise UnknownNameError(f"There is no metric {name!r}. {choices(name, self)}")


class Summary(NamedTuple):
    """The cost and metrics of some samples, each weighted by sample and not by batch."""

    cost: float
    metrics: dict[str, float]
    num_samples: int


Numbers = tuple[Any, list[Any]]
"""A vector that adds up over batches, and a matrix for each metric that has no fixed width.

A training step appends to the vector any gradient norms, and two flags.
"""

SKIPPED, HALTED = -2, -1
"""The flags' places: its batch was skipped, and it or a step near it was not finite."""


class Transfer:
    """What one dispatch reported, fetched from the device at most once.

    Attributes:
        norms: The parameters whose gradient norms it has, or None if none were asked for.
    """

    def __init__(self, numbers: Numbers, norms: Sequence[str] | None = None) -> None:
        self.norms = norms
        self._numbers = numbers

    def fetch(self) -> Numbers:
        """The numbers, which waits for the device."""
        sums, matrices = self._numbers
        if not isinstance(sums, np.ndarray):
            self._numbers = np.asarray(sums), [np.asarray(each) for each in matrices]
        return self._numbers

    def mark_skipped(self, row: int) -> None:
        """Raise the flag of one of its steps."""
        sums, matrices = self.fetch()
        sums = sums.copy()
        np.atleast_2d(sums)[row, SKIPPED] = 1
        self._numbers = sums, matrices


class Report(NamedTuple):
    """One batch's numbers: a row of a burst's transfer, or with no row all of a single step's."""

    transfer: Transfer
    row: int | None = None

    def fetch(self) -> Numbers:
        """The numbers, which waits for the device."""
        sums, matrices = self.transfer.fetch()
        return sums if self.row is None else sums[self.row], matrices


def metric_statistics(graph: Graph, names: Iterable[str], outcome: Outcome) -> dict[str, Any]:
    """What these evaluators make of one batch, inside the compiled function."""
    statistics = {}
    for name in names:
        metric = graph.metrics[name]
        inputs = metric.paired([outcome.values[each] for each in metric.conf.input_layers])
        statistics[name] = jax.lax.stop_gradient(metric.statistics(inputs))
    return statistics


class Reporter:
    """Makes and reads reports, whose vector one transfer fetches.

    The vector has each cost's sum and normaliser, and then the statistics of each evaluator.

    Args:
        objectives: The costs of a trainer's objectives. Each is then a metric, the first is the
            cost, and other costs are left out with the evaluators that read them. With none, the
            cost is the sum of all.

    Attributes:
        costs, evaluators: The names of those that it reports.
    """

    def __init__(self, graph: Graph, objectives: Sequence[str] = ()) -> None:
        self._graph = graph
        self._by_objective = bool(objectives)
        self.costs = tuple(dict.fromkeys(objectives or graph.costs))
        others = graph.costs.keys() - self.costs
        self._metrics = {
            name: each
            for name, each in graph.metrics.items()
            if not others or others.isdisjoint(graph.needed_for(each.conf.input_layers))
        }
        self.evaluators = tuple(self._metrics)
        if repeated := self._metrics.keys() & objectives:
            raise ConfigError(
                f"A metric and an objective's cost are both named {min(repeated)!r}. Rename one."
            )
        self._scales = [(2 * at, reported_scale(graph.costs[n])) for at, n in enumerate(self.costs)]
        self._summed = self._scales[:1] if objectives else self._scales
        self.costs_width = 2 * len(self.costs)
        self.width = self.costs_width + sum(each.width or 0 for each in self._metrics.values())
        self._types = Counter(metric.conf.type for metric in self._metrics.values())

    def columns(self, cost: str) -> slice:
        """Where the vector has a cost's sum and normaliser."""
        start = 2 * self.costs.index(cost)
        return slice(start, start + 2)

    def report(self, outcome: Outcome) -> Numbers:
        """The report of a forward pass, inside the compiled function."""
        return self.pack(outcome.costs, metric_statistics(self._graph, self.evaluators, outcome))

    def pack(self, costs: Mapping[str, Any], metrics: Mapping[str, Any], *more: Any) -> Numbers:
        """The report of these sums and statistics, followed by `more` numbers.

        The update that ends a pass's last window has no batch, and so no `metrics`.
        """
        parts: list[Any] = [part for name in self.costs for part in costs[name]]
        matrices: list[Any] = []
        for name, metric in self._metrics.items():
            if name in metrics:
                (matrices if metric.width is None else parts).append(metrics[name])
        return jnp.concatenate([jnp.asarray(it, float).ravel() for it in (*parts, *more)]), matrices

    def cost(self, report: Numbers) -> float:
        """The sum of the costs' means, or the first objective's."""
        return _mean_cost(report[0][: self.costs_width].tolist(), self._summed)

    def metrics(self, report: Numbers) -> dict[str, float]:
        """The objectives' costs, and every evaluator's results."""
        values: dict[str, float] = {}
        aliases: dict[str, str] = {}
        start, matrices = self.costs_width, iter(report[1])
        if self._by_objective:
            pairs, sums = zip(self.costs, self._scales, strict=True), report[0][:start].tolist()
            values = {name: _mean_cost(sums, [scale]) for name, scale in pairs}
        for name, metric in self._metrics.items():
            end = start + (metric.width or 0)
            statistics = next(matrices) if metric.width is None else report[0][start:end]
            results = metric.results(name, statistics.astype(np.float64))
            if repeated := values.keys() & results.keys():
                raise metric.error(f"reports {min(repeated)!r}, as another does. Rename one.")
            values.update(results)
            aliases.update(self._aliases(name, metric, results))
            start = end
        return Metrics(values.items(), aliases)

    def _aliases(self, name: str, metric: MetricKind, keys: Collection[str]) -> dict[str, str]:
        """The other names of one evaluator's results, each with the reported one."""
        stems = [name, metric.conf.type] if self._types[metric.conf.type] == 1 else [name]
        endings = {key.removeprefix(name): key for key in keys}
        for other, ending in metric.spellings.items():
            if ending in endings:
                endings[other] = endings[ending]
        return {stem + ending: key for stem in stems for ending, key in endings.items()}


def _mean_cost(sums: Sequence[float], scales: Sequence[tuple[int, float]]) -> float:
    cost = 0.0
    for at, scale in scales:
        total, normaliser = scale * sums[at], sums[at + 1]
        cost += total / normaliser if normaliser else total
    return cost


class MetricTotals:
    """Sums reports in float64, without waiting for the device until the summary is asked for.

    Skipped batches do not count.
    """

    def __init__(self, reporter: Reporter) -> None:
        self.num_samples = 0
        self._reporter = reporter
        self._pending: list[tuple[Report, int]] = []
        self._sums = np.zeros(reporter.width)
        self._matrices: list[list[Any]] = []

    def add(self, report: Report, num_samples: int) -> None:
        """Count one batch."""
        self.num_samples += num_samples
        self._pending.append((report, num_samples))
        if len(self._pending) >= 2 * _PENDING_REPORTS:
            self._fold(keep=_PENDING_REPORTS)

    def summary(self) -> Summary:
        """The cost and metrics of all batches so far."""
        total = self._total()
        if not self.num_samples:
            return Summary(math.nan, {}, 0)
        return Summary(self._reporter.cost(total), self._reporter.metrics(total), self.num_samples)

    def state_dict(self) -> dict[str, Any]:
        """The totals so far."""
        sums, matrices = self._total()
        return {"sums": sums, "matrices": matrices, "num_samples": self.num_samples}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        self._sums, self.num_samples = state["sums"], state["num_samples"]
        self._matrices = [state["matrices"]] if state["matrices"] else []

    def _total(self) -> Numbers:
        self._fold(keep=0)
        return self._sums, [np.concatenate(parts) for parts in zip(*self._matrices, strict=True)]

    def _fold(self, keep: int) -> None:
        width, count, due = len(self._sums), len(self._pending) - keep, []
        for report, num_samples in self._pending[:count]:
            numbers = report.fetch()
            if len(numbers[0]) > width and numbers[0][SKIPPED]:
                self.num_samples -= num_samples
            else:
                due.append(numbers)
        # One by one, so that the total does not depend on when it was last asked for.
        total = np.add.accumulate([self._sums, *[sums[:width] for sums, _ in due]])[-1]
        self._sums, self._pending = total.copy(), self._pending[count:]
        self._matrices += [matrices for _, matrices in due if matrices]
