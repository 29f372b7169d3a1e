"""Metrics over several forward passes."""

from oarlock.compat.paddle.swig_paddle.passes import Pass
from oarlock.trainer.metrics import Metrics, MetricTotals, Report, Transfer


class Evaluator:
    """The totals of the passes that `machine.eval` has added since `start`."""

    def __init__(self) -> None:
        self._totals: MetricTotals | None = None

    def start(self) -> None:
        """Forget all passes."""
        self._totals = None

    def finish(self) -> None:
        """Nothing need be finished: the figures can be read at any time."""

    def getNames(self) -> list[str]:
        """The names of the figures. There are none before the first pass is added."""
        return list(self._metrics())

    def getValue(self, name: str) -> float:
        """One figure."""
        return self._metrics()[name]

    def _add(self, latest: Pass) -> None:
        if (report := latest.forward().report) is not None:
            self._totals = self._totals or MetricTotals(latest.batch.model.reporter())
            self._totals.add(Report(Transfer(report)), latest.batch.fed.size)

    def _metrics(self) -> dict[str, float]:
        return Metrics() if self._totals is None else self._totals.summary().metrics

    def toString(self) -> str:
        """All figures, as `name=value`."""
        return " ".join(f"{name}={value:g}" for name, value in self._metrics().items())

    __repr__ = toString
