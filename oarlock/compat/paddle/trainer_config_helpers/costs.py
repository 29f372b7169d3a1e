"""Costs. `coeff` scales the gradient of a cost, and not its value."""

from collections.abc import Callable, Sequence
from typing import Any

from oarlock.base.checks import number
from oarlock.base.errors import ConfigError
from oarlock.compat.paddle.trainer_config_helpers.attrs import (
    Attr,
    Bias,
    Extras,
    Name,
)
from oarlock.compat.paddle.trainer_config_helpers.builder import (
    LayerOutput,
    add_bias,
    add_layer,
    add_weight,
    current,
    each_attr,
    named,
    readable,
    several,
    whole,
)
from oarlock.compat.paddle.trainer_config_helpers.evaluators import classification_error_evaluator

__all__ = [
    "classification_cost",
    "crf_decoding_layer",
    "crf_layer",
    "cross_entropy",
    "cross_entropy_with_selfnorm",
    "hsigmoid",
    "huber_classification_cost",
    "huber_regression_cost",
    "mse_cost",
    "multi_binary_label_cross_entropy",
    "rank_cost",
    "regression_cost",
    "smooth_l1_cost",
    "soft_binary_class_cross_entropy",
    "square_error_cost",
    "sum_cost",
]

Layer = LayerOutput
Weight = LayerOutput | None


def _cost(
    type: str,
    name: str,
    inputs: Sequence[Layer],
    coeff: float,
    extras: Extras,
    weight: Weight = None,
) -> Layer:
    inputs = inputs if weight is None else [*inputs, weight]
    return add_layer(type, name, inputs, 1, extras, coeff=number("coeff", coeff))


def classification_cost(
    input: Layer,
    label: Layer,
    weight: Weight = None,
    name: Name = None,
    evaluator: Any = classification_error_evaluator,
    layer_attr: Extras = None,
    coeff: float = 1,
) -> Layer:
    """The cross-entropy of a softmax. It also adds `evaluator`, which may be a list."""
    conf = readable(input).conf
    # A group's output hides the activation of the layer inside it.
    while conf.type == "gather_agent":
        links = (link for sub in current().model.sub_models for link in sub.out_links)
        conf = current().layers[next(e.layer_name for e in links if e.link_name == conf.name)]
    if conf.active_type != "softmax":
        raise ConfigError(
            f"classification_cost needs an input with act=SoftmaxActivation(), and {input.name!r} "
            "has none. For probabilities that are made in another way, use cross_entropy."
        )
    layer = cross_entropy(input, label, named("cost", name), coeff, weight, layer_attr)
    for each in evaluator if isinstance(evaluator, list | tuple) else filter(None, [evaluator]):
        each(input=input, label=label, name=each.__name__, weight=weight)
    return layer


def cross_entropy(
    input: Layer,
    label: Layer,
    name: Name = None,
    coeff: float = 1,
    weight: Weight = None,
    layer_attr: Extras = None,
) -> Layer:
    """`-log(input[label])`."""
    name = named("cross_entropy", name)
    return _cost("multi-class-cross-entropy", name, [input, label], coeff, layer_attr, weight)


def cross_entropy_with_selfnorm(
    input: Layer,
    label: Layer,
    name: Name = None,
    coeff: float = 1,
    softmax_selfnorm_alpha: float = 0.1,
    layer_attr: Extras = None,
) -> Layer:
    """A cross-entropy that also draws the sum of its input to 1."""
    name, type = (
        named("cross_entropy_with_selfnorm", name),
        "multi_class_cross_entropy_with_selfnorm",
    )
    layer = _cost(type, name, [input, label], coeff, layer_attr)
    layer.conf.softmax_selfnorm_alpha = softmax_selfnorm_alpha
    layer.conf.ClearField("size")
    return layer


def _pair_cost(type: str, prefix: str) -> Callable[..., Layer]:
    def cost(
        input: Layer, label: Layer, name: Name = None, coeff: float = 1, layer_attr: Extras = None
    ) -> Layer:
        return _cost(type, named(prefix, name), [input, label], coeff, layer_attr)

    cost.__name__ = cost.__qualname__ = prefix
    return cost


multi_binary_label_cross_entropy = _pair_cost(*["multi_binary_label_cross_entropy"] * 2)
soft_binary_class_cross_entropy = _pair_cost(*["soft_binary_class_cross_entropy"] * 2)
huber_classification_cost = _pair_cost("huber_classification", "huber_classification_cost")
smooth_l1_cost = _pair_cost("smooth_l1", "smooth_l1_cost")


def square_error_cost(
    input: Layer,
    label: Layer,
    weight: Weight = None,
    name: Name = None,
    coeff: float = 1,
    layer_attr: Extras = None,
) -> Layer:
    """The sum of the squared differences, with no half and no mean.

    Args:
        input: The prediction, [batch, size].
        label: The target, [batch, size].
        weight: A layer of size 1, which multiplies each sample's loss.
        name: The layer's name.
        coeff: Multiplies this loss's gradient.
        layer_attr: An `ExtraAttr`.

    Example:
        >>> from oarlock.compat.paddle import v2 as paddle
        >>> x = paddle.layer.data("x", paddle.data_type.dense_vector(3))
        >>> line = paddle.layer.fc(x, 1, paddle.activation.Linear(), name="line")
        >>> y = paddle.layer.data("y", paddle.data_type.dense_vector(1))
        >>> cost = paddle.layer.square_error_cost(line, y)
    """
    name = named("square_error_cost", name)
    return _cost("square_error", name, [input, label], coeff, layer_attr, weight)


regression_cost = mse_cost = square_error_cost


def huber_regression_cost(
    input: Layer,
    label: Layer,
    name: Name = None,
    delta: float = 1,
    coeff: float = 1,
    layer_attr: Extras = None,
) -> Layer:
    """Squared up to `delta`, and linear beyond."""
    name = named("huber_regression_cost", name)
    layer = _cost("huber_regression", name, [input, label], coeff, layer_attr)
    layer.conf.delta = delta
    return layer


def rank_cost(
    left: Layer,
    right: Layer,
    label: Layer,
    weight: Weight = None,
    name: Name = None,
    coeff: float = 1,
    layer_attr: Extras = None,
) -> Layer:
    """The logistic cost of `left - right`."""
    name = named("rank_cost", name)
    return _cost("rank-cost", name, [left, right, label], coeff, layer_attr, weight)


def sum_cost(input: Layer, name: Name = None, layer_attr: Extras = None) -> Layer:
    """The sum of the input."""
    return _cost("sum_cost", named("sum_cost", name), [input], 1, layer_attr)


def hsigmoid(
    input: Layer | Sequence[Layer],
    label: Layer,
    num_classes: int | None = None,
    name: Name = None,
    bias_attr: Bias = None,
    param_attr: Attr | Sequence[Attr] = None,
    layer_attr: Extras = None,
) -> Layer:
    """A binary tree of sigmoids over the classes."""
    inputs, classes = several(input), whole("num_classes", num_classes or readable(label).size, 2)
    layer = add_layer("hsigmoid", named("hsigmoid", name), [*inputs, label], 1, layer_attr)
    layer.conf.num_classes = classes
    for at, attr in enumerate(each_attr(param_attr, len(inputs))):
        add_weight(layer, at, [classes - 1, inputs[at].size], attr)
    add_bias(layer, classes - 1, bias_attr, usual=True)
    return layer


def _chain(
    type: str,
    name: Name,
    inputs: Sequence[Layer | None],
    size: int | None,
    attr: Attr,
    extras: Extras,
) -> Layer:
    classes = whole("size", size or readable(inputs[0]).size)
    given = [each for each in inputs if each is not None]
    layer = add_layer(type, named(f"{type}_layer", name), given, classes, extras)
    add_weight(layer, 0, [classes + 2, classes], attr)
    return layer


def crf_layer(
    input: Layer,
    label: Layer,
    size: int | None = None,
    weight: Weight = None,
    param_attr: Attr = None,
    name: Name = None,
    coeff: float = 1,
    layer_attr: Extras = None,
) -> Layer:
    """The cost of a linear-chain CRF."""
    inputs = [input, readable(label, "label"), weight]
    layer = _chain("crf", name, inputs, size, param_attr, layer_attr)
    layer.conf.coeff, layer.size = coeff, 1
    return layer


def crf_decoding_layer(
    input: Layer,
    size: int | None = None,
    label: Layer | None = None,
    param_attr: Attr = None,
    name: Name = None,
    layer_attr: Extras = None,
) -> Layer:
    """The best path, and with a `label` whether each step is wrong."""
    layer = _chain("crf_decoding", name, [input, label], size, param_attr, layer_attr)
    layer.size = layer.size if label is None else 1
    return layer
