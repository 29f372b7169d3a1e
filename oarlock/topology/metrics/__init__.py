"""Metric kinds. Each gathers statistics over batches, so the batch size never changes a result."""

from oarlock.base.errors import ConfigError, choices
from oarlock.proto import EvaluatorConfig
from oarlock.topology.metrics.auc import AreaUnderCurve
from oarlock.topology.metrics.base import MetricKind
from oarlock.topology.metrics.chunks import Chunks
from oarlock.topology.metrics.error_rates import ClassificationError, SequenceError
from oarlock.topology.metrics.precision_recall import PrecisionRecall
from oarlock.topology.metrics.printer import TextPrinter
from oarlock.topology.metrics.sums import LastColumnSum, Sum
from oarlock.topology.metrics.weighted_mean import WeightedMean

__all__ = ["METRIC_KINDS", "MetricKind", "metric_kind_of"]

METRIC_KINDS: dict[str, type[MetricKind]] = {
    "chunk": Chunks,
    "classification_error": ClassificationError,
    "last-column-auc": AreaUnderCurve,
    "last-column-sum": LastColumnSum,
    "precision_recall": PrecisionRecall,
    "seq_classification_error": SequenceError,
    "seq_text_printer": TextPrinter,
    "sum": Sum,
    "weighted_mean": WeightedMean,
}


def metric_kind_of(conf: EvaluatorConfig) -> type[MetricKind]:
    """The class that runs an evaluator."""
    if conf.type not in METRIC_KINDS:
        raise ConfigError(
            f"Evaluator {conf.name!r} has type {conf.type!r}, which oarlock cannot run. "
            f"{choices(conf.type, METRIC_KINDS)}"
        )
    return METRIC_KINDS[conf.type]
