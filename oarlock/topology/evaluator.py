"""Builder functions for metrics, which follow scikit-learn. Pass them to `parse_network`."""

from collections.abc import Iterable, Sequence

from oarlock.base.checks import describe, number, one_of, whole_number
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.proto import EvaluatorConfig
from oarlock.topology.builder.node import Evaluator, Layer, one_layer, spec_of
from oarlock.topology.builder.scales import Scale, scale_of, uses_threshold
from oarlock.topology.kinds.costs.labels import COUNTED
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


def _start(
    type: str, name: str | None, top_k: int = 1, threshold: float | None = None
) -> EvaluatorConfig:
    if name is not None and not isinstance(name, str):
        raise ArgumentError(f"An evaluator's name must be text, got {describe(name)}.")
    conf = EvaluatorConfig(name=name or "", type=type)
    if whole_number("top_k", top_k, most=_MOST) != conf.top_k:
        conf.top_k = top_k
    if threshold is not None:
        conf.classification_threshold = number("threshold", threshold)
    return conf


def _finish(conf: EvaluatorConfig, weight: Layer | None, **needed: Layer) -> Evaluator:
    inputs = [one_layer(each, argument) for argument, each in needed.items()]
    if weight is not None:
        inputs.append(one_layer(weight, "weight"))
    metric_kind_of(conf)(conf, [spec_of(each) for each in inputs])
    if not uses_threshold(made := Evaluator(conf, inputs)) and conf.classification_threshold == 0.5:
        conf.ClearField("classification_threshold")
    if weight is not None or not _is_as_in_paddle(conf, inputs):
        conf.sklearn_rules = True
    return made


def _is_as_in_paddle(conf: EvaluatorConfig, inputs: Sequence[Layer]) -> bool:
    """Whether both rules give one figure on any data, so that the config need not choose."""
    kind = inputs[0]._kind
    if kind.output.steps:
        return False
    if conf.type in ("sum", "last-column-sum"):
        return COUNTED not in kind.extras
    act = kind.conf.active_type
    direct = act == "softmax" or (bool(kind.weights) and not act)
    by_best_class = conf.top_k == 1 and spec_of(inputs[1]).classes is not None
    return conf.type == "classification_error" and direct and by_best_class


def classification_error(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    weight: Layer | None = None,
    top_k: int = 1,
    threshold: float | None = None,
) -> Evaluator:
    """The share of rows whose label is not among the `top_k` largest values of `input`.

    That is scikit-learn's `zero_one_loss`, or 1 minus its `top_k_accuracy_score`. With dense or
    sparse labels of 0 and 1 it is `hamming_loss`, the share of values on the wrong side of
    `threshold`. By default that is 0.5 for probabilities, and 0 for raw scores.

        top5 = evaluator.classification_error(output, label, "top5_error", top_k=5)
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
    threshold: float | None = None,
) -> Evaluator:
    """The share of sequences with any wrong step. `weight` has one value for each sequence.

    `input` has a score for each class, or predicted ids. A step is judged as a row is by
    `classification_error`.
    """
    conf = _start("seq_classification_error", name, top_k, threshold)
    return _finish(conf, weight, input=input, label=label)


def auc(
    input: Layer, label: Layer, name: str | None = None, *, weight: Layer | None = None
) -> Evaluator:
    """The exact area under the ROC curve, for a `label` of 0 or 1, as `roc_auc_score` gives it.

    `input` is one score a row, or a softmax of two whose last value is that of class 1. Confident
    scores keep their order, though their probabilities all round to 1. If a class is missing, the
    area is NaN.

        area = evaluator.auc(layer.fc(hidden, 1, act="sigmoid"), label, "auc")
    """
    made = _finish(_start("last-column-auc", name), weight, input=input, label=label)
    classes = spec_of(label).classes
    if input.size > 2 or classes not in (None, 2):
        raise ConfigError(
            "evaluator.auc is for two classes, so it needs an input of size 1 or 2 and a label of "
            f"integer_value(2), but has size {input.size} and {classes or 'real'} label values."
        )
    if input.size == 2 and scale_of(input) is Scale.RAW:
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
    threshold: float | None = None,
) -> Evaluator:
    """Precision, recall and F1 of the class `positive_label`, or else their averages over all.

    They are those of scikit-learn's `precision_recall_fscore_support`. With an integer label,
    `input` has a score for each class, or predicted ids. With dense or sparse labels, every class
    whose value reaches `threshold` is predicted. By default that is 0.5 for probabilities, and 0
    for raw scores.

        spam = evaluator.precision_recall(output, label, positive_label=1, name="spam")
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
