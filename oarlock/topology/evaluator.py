"""Builder functions for metrics. Pass what they return to `parse_network`."""

from oarlock.base.checks import describe, number, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.proto import EvaluatorConfig
from oarlock.topology.metrics import metric_kind_of
from oarlock.topology.node import Evaluator, Layer, one_layer, spec_of

__all__ = ["classification_error"]


def classification_error(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    weight: Layer | None = None,
    top_k: int = 1,
    threshold: float = 0.5,
) -> Evaluator:
    """The share of samples whose label is not among the `top_k` largest values of `input`.

    With dense labels of 0 and 1, it is the share of values on the wrong side of `threshold`.
    """
    if name is not None and not isinstance(name, str):
        raise ArgumentError(f"An evaluator's name must be text, got {describe(name)}.")
    conf = EvaluatorConfig(name=name or "", type="classification_error")
    if whole_number("top_k", top_k, most=2**31 - 1) != conf.top_k:
        conf.top_k = top_k
    if number("threshold", threshold) != conf.classification_threshold:
        conf.classification_threshold = threshold
    inputs = [one_layer(input), one_layer(label, "label")]
    if weight is not None:
        inputs.append(one_layer(weight, "weight"))
    metric_kind_of(conf)(conf, [spec_of(each) for each in inputs])
    return Evaluator(conf, inputs)
