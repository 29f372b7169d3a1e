"""Builder functions for metrics. Pass what they return to `parse_network`."""

from collections.abc import Iterable

from oarlock.base.checks import describe, number, one_of, whole_number
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.proto import EvaluatorConfig
from oarlock.topology.builder.node import Evaluator, Layer, one_layer, spec_of
from oarlock.topology.metrics import metric_kind_of
from oarlock.topology.metrics.chunks import SCHEMES

__all__ = [
    "auc",
    "chunk",
    "classification_error",
    "column_sum",
    "precision_recall",
    "seq_classification_error",
    "sum",
]

_MOST = 2**31 - 1


def _start(type: str, name: str | None, top_k: int = 1, threshold: float = 0.5) -> EvaluatorConfig:
    if name is not None and not isinstance(name, str):
        raise ArgumentError(f"An evaluator's name must be text, got {describe(name)}.")
    conf = EvaluatorConfig(name=name or "", type=type)
    if whole_number("top_k", top_k, most=_MOST) != conf.top_k:
        conf.top_k = top_k
    if number("threshold", threshold) != conf.classification_threshold:
        conf.classification_threshold = threshold
    return conf


def _finish(conf: EvaluatorConfig, weight: Layer | None, **needed: Layer) -> Evaluator:
    inputs = [one_layer(each, argument) for argument, each in needed.items()]
    if weight is not None:
        inputs.append(one_layer(weight, "weight"))
    metric_kind_of(conf)(conf, [spec_of(each) for each in inputs])
    return Evaluator(conf, inputs)


def classification_error(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    weight: Layer | None = None,
    top_k: int = 1,
    threshold: float = 0.5,
) -> Evaluator:
    """The share of rows whose label is not among the `top_k` largest values of `input`.

    With dense labels of 0 and 1, it is the share of values on the wrong side of `threshold`.
    """
    conf = _start("classification_error", name, top_k, threshold)
    return _finish(conf, weight, input=input, label=label)


def seq_classification_error(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    weight: Layer | None = None,
    top_k: int = 1,
    threshold: float = 0.5,
) -> Evaluator:
    """The share of sequences with any wrong step. `weight` has one value for each sequence.

    `input` has a score for each class, or predicted ids.
    """
    conf = _start("seq_classification_error", name, top_k, threshold)
    return _finish(conf, weight, input=input, label=label)


def auc(
    input: Layer, label: Layer, name: str | None = None, *, weight: Layer | None = None
) -> Evaluator:
    """The exact area under the ROC curve, for a `label` of 0 or 1.

    `input` is one score a row, or a softmax of two whose last value is that of class 1.
    """
    made = _finish(_start("last-column-auc", name), weight, input=input, label=label)
    kind, classes = input._kind, spec_of(label).classes
    if input.size > 2 or classes not in (None, 2):
        raise ConfigError(
            "evaluator.auc is for two classes, so it needs an input of size 1 or 2 and a label of "
            f"integer_value(2), but has size {input.size} and {classes or 'real'} label values."
        )
    if input.size == 2 and kind.weights and not kind.conf.active_type:
        raise ConfigError(
            "evaluator.auc ranks by the last value alone, but its input gives two raw scores, of "
            'which only the difference has a meaning. Give that layer act="softmax".'
        )
    return made


def precision_recall(
    input: Layer,
    label: Layer,
    positive_label: int | None = None,
    weight: Layer | None = None,
    name: str | None = None,
    *,
    threshold: float = 0.5,
) -> Evaluator:
    """Precision, recall and F1 of the class `positive_label`, or else their averages over all.

    With an integer label, `input` has a score for each class, or predicted ids. With dense or
    sparse labels, every class whose value reaches `threshold` is predicted.
    """
    conf = _start("precision_recall", name, threshold=threshold)
    if positive_label is not None:
        conf.positive_label = whole_number("positive_label", positive_label, -1, _MOST)
    return _finish(conf, weight, input=input, label=label)


def chunk(
    input: Layer,
    label: Layer,
    chunk_scheme: str,
    num_chunk_types: int,
    name: str | None = None,
    excluded_chunk_types: Iterable[int] | None = None,
) -> Evaluator:
    """Precision, recall and F1 of whole tagged spans. `input` has ids, or a score for each tag.

    The schemes' tags are B, I for "IOB"; I, E for "IOE"; B, I, E, S for "IOBES"; and one for
    "plain". With n tags, an id is `type * n + tag`, and `num_chunk_types * n` is outside.
    """
    conf = _start("chunk", name)
    conf.chunk_scheme = one_of("chunk_scheme", chunk_scheme, SCHEMES)
    conf.num_chunk_types = whole_number("num_chunk_types", num_chunk_types, most=_MOST)
    excluded = () if excluded_chunk_types is None else excluded_chunk_types
    if not isinstance(excluded, Iterable):
        raise ArgumentError(f"excluded_chunk_types must be a list, got {describe(excluded)}.")
    conf.excluded_chunk_types.extend(
        whole_number("An excluded chunk type", each, 0, _MOST) for each in excluded
    )
    return _finish(conf, None, input=input, label=label)


def sum(input: Layer, name: str | None = None, weight: Layer | None = None) -> Evaluator:
    """The sum of each row's values, as a mean over the rows."""
    return _finish(_start("sum", name), weight, input=input)


def column_sum(input: Layer, name: str | None = None, weight: Layer | None = None) -> Evaluator:
    """The last value of each row, as a mean over the rows."""
    return _finish(_start("last-column-sum", name), weight, input=input)
