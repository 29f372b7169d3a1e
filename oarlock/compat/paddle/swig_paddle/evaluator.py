"""Metrics over several forward passes."""

from oarlock.compat.paddle.swig_paddle.passes import Pass
from oarlock.trainer.metrics import Metrics, MetricTotals, Report, Reports


class Evaluator:
    """The totals of the passes that `machine.eval` has added since `start`."""

    def __init__(self) -> None:
        self._tally: MetricTotals | None = None

    def start(self) -> None:
        """Forget all passes."""
        self._tally = None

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
            self._tally = self._tally or MetricTotals(latest.batch.model.reporter)
            self._tally.add(Report(Reports(report)), latest.batch.fed.size)

    def _metrics(self) -> dict[str, float]:
        return Metrics() if self._tally is None else self._tally.figures().metrics

    def __repr__(self) -> str:
        return " ".join(f"{name}={value:g}" for name, value in self._metrics().items())
