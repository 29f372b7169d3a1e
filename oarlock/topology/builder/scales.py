"""Telling raw scores from probabilities, by the layers that made them."""

from collections.abc import Collection, Iterable, Sequence
from enum import Enum, auto

from oarlock.base.errors import ConfigError
from oarlock.topology.builder.node import Evaluator, Layer, spec_of
from oarlock.topology.compiler.programs import PRODUCTS, Operation, Program
from oarlock.topology.functions.function import PROBED_ROWS, shaped
from oarlock.topology.functions.kinds import Custom, rows_like
from oarlock.topology.groups.nodes import GroupLayer, Outlet
from oarlock.topology.kinds.base import CostKind


class Scale(Enum):
    """What a layer's values are. `BOUNDED` ones are fed, or made of probabilities."""

    RAW = auto()
    SIGMOID = auto()
    SOFTMAX = auto()
    BOUNDED = auto()
    UNKNOWN = auto()


_PROBABILITIES = {Scale.SIGMOID, Scale.SOFTMAX, Scale.BOUNDED}
_ACTIVATIONS = {
    "sigmoid": Scale.SIGMOID,
    "softmax": Scale.SOFTMAX,
    "sequence_softmax": Scale.BOUNDED,
}
_OWN_SCALES = {
    "data": Scale.BOUNDED,
    "softmax_axis": Scale.SOFTMAX,
    "sum_to_one_norm": Scale.BOUNDED,
}

# Types of layers that pick or average values, each with the inputs that hold those.
_SELECTING = {
    **dict.fromkeys(("concat", "concat_axis", "seqconcat", "slice_axis", "pad_axis"), slice(None)),
    **dict.fromkeys(("reshape", "resize", "seqreshape", "trans", "featmap_expand"), slice(None)),
    **dict.fromkeys(("max", "average", "seqlastins", "maxout", "pool", "reduce_axes"), slice(None)),
    **dict.fromkeys(("interpolation", "multiplex", "scaling"), slice(1, None)),
    "expand": slice(1),
}
_SUMS_AND_PRODUCTS = ("addto", "mixed", "combine", "dot_prod", "convex_comb", "out_prod")
_AFFINE = ("slope_intercept", "scale_shift", "scale_axes", "bias_axes")
_SELECTING_PRIMITIVES = (
    *("slice", "dynamic_slice", "gather", "split", "rev", "concatenate", "stack", "select_n"),
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "tile", "pad", "copy"),
    *("convert_element_type", "stop_gradient", "reduce_max", "reduce_min", "reduce_sum"),
)

# The threshold that each cost teaches its first input, unless it reads logits.
_THRESHOLDS = {
    **dict.fromkeys(("sigmoid_cost", "hinge_cost", "huber_classification"), 0.0),
    **dict.fromkeys(("multi_binary_label_cross_entropy", "soft_binary_class_cross_entropy"), 0.5),
}
_SOFTMAX_COSTS = ("multi-class-cross-entropy", "softmax_cost")
_REGRESSION_COSTS = ("square_error", "huber_regression", "smooth_l1", "euclidean_cost")


def scale_of(layer: Layer) -> Scale:
    """Raw scores come from weights with no activation, and stay raw through sums and selections."""
    scales: dict[Layer, Scale] = {}
    links: dict[Layer, Layer] = {}
    pending = [layer]
    while pending:
        last = pending[-1]
        if isinstance(group := last._group if isinstance(last, Outlet) else last, GroupLayer):
            links.update(group._body.links)
        sources = [links[last]] if last in links else _sources(last)
        if unknown := [each for each in sources if each not in scales]:
            pending += unknown
        elif pending.pop() not in scales:
            given = [scales[each] for each in sources]
            scales[last] = given[0] if last in links else _scale(last, given)
    return scales[layer]


def gives_logits(layer: Layer, activation: str) -> bool:
    """Whether a layer gives raw scores, which still need that activation.

    Any layer with weights and no activation does, unless it is a function that ends in it.
    """
    kind, scale = layer._kind, scale_of(layer)
    if not kind.conf.active_type and kind.weights:
        return kind.conf.type != "custom" or scale is not _ACTIVATIONS.get(activation)
    return scale is Scale.RAW


def uses_threshold(evaluator: Evaluator) -> bool:
    """Whether it judges each value on its own, as it does against dense or sparse labels."""
    types = "classification_error", "seq_classification_error", "precision_recall"
    return evaluator._conf.type in types and spec_of(evaluator._inputs[1]).classes is None


def default_threshold(evaluator: Evaluator, layers: Iterable[Layer]) -> float:
    """The value that parts the classes: 0.5 for probabilities, and 0 for raw scores.

    A cost among `layers` that trains the same values has the last word, since raw scores that are
    regressed on labels of 0 and 1 part at 0.5.
    """
    prediction, label = evaluator._inputs[:2]
    scale, same = scale_of(prediction), _same_values(prediction)
    if scale in (Scale.SIGMOID, Scale.SOFTMAX):
        return 0.5
    taught: set[float | None] = set()
    for cost in layers:
        conf = cost._kind.conf
        if not isinstance(cost._kind, CostKind) or same.isdisjoint(_same_values(cost._inputs[0])):
            continue
        if conf.type in _THRESHOLDS:
            taught.add(0.0 if conf.from_logits else _THRESHOLDS[conf.type])
        elif conf.type in _REGRESSION_COSTS and label in cost._inputs:
            taught.add(0.5)
        elif conf.type in _SOFTMAX_COSTS and scale is Scale.RAW:
            taught.add(None)  # A softmax ignores a shift, so its scores have no zero.
    if not taught and scale is not Scale.UNKNOWN:
        return 0.0 if scale is Scale.RAW else 0.5
    if len(found := [each for each in taught if each is not None]) != 1:
        name = evaluator._conf.name or evaluator._conf.type
        raise ConfigError(
            f"Evaluator {name!r} needs the value at which layer "
            f"{prediction.name!r} predicts a class, and the model does not show it. Pass "
            "threshold=0.5 if that layer gives probabilities, or threshold=0 if it gives logits."
        )
    return found[0]


def _same_values(layer: Layer) -> set[Layer]:
    """The layer, and those whose values it only passes on, as dropout and `last_seq` do."""
    found = {layer}
    while len(sources := _sources(layer)) == 1 and not layer._kind.weights:
        if layer._kind.conf.type in (*_AFFINE, "custom", "clip"):
            break
        found.add(layer := sources[0])
    return found


def _sources(layer: Layer) -> Sequence[Layer]:
    """The layers whose scales decide this one's."""
    if isinstance(layer, GroupLayer):
        return layer._body.outputs[:1]
    if isinstance(layer, Outlet):
        return [layer._group._body.outputs[layer._number]]
    conf = layer._kind.conf
    if conf.active_type or (conf.type == "mixed" and layer._kind.weights):
        return ()
    if conf.type == "pointwise":
        return layer._inputs if conf.array_conf.function in ("dropout", "stop_gradient") else ()
    if conf.type in (*_SUMS_AND_PRODUCTS, *_AFFINE, "concat2", "clip", "custom"):
        return layer._inputs
    return layer._inputs[_SELECTING.get(conf.type, slice(0))]


def _scale(layer: Layer, sources: Sequence[Scale]) -> Scale:
    conf = layer._kind.conf
    if isinstance(layer, GroupLayer | Outlet):
        return sources[0]
    if conf.active_type:
        return _ACTIVATIONS.get(conf.active_type, Scale.UNKNOWN)
    if conf.type in _OWN_SCALES:
        return _OWN_SCALES[conf.type]
    if conf.type == "custom":
        return _function_scale(layer, sources)
    if conf.type == "clip":
        bounds = conf.inputs[0].clip_conf
        if bounds.min >= 0:
            return Scale.BOUNDED if bounds.max <= 1 else Scale.UNKNOWN
    if conf.type in _AFFINE and set(sources) <= _PROBABILITIES:
        centred = min(conf.intercept, conf.intercept + conf.slope) < 0
        return Scale.UNKNOWN if centred else Scale.BOUNDED
    if layer._kind.weights and not (conf.type == "addto" and set(sources) <= _PROBABILITIES):
        return Scale.RAW
    return _combined(sources) if conf.type in (*_SUMS_AND_PRODUCTS, *_AFFINE) else _common(sources)


def _common(scales: Collection[Scale]) -> Scale:
    """That of values that are picked from all of these."""
    if len(set(scales)) == 1:
        return next(iter(scales))
    return Scale.BOUNDED if scales and set(scales) <= _PROBABILITIES else Scale.UNKNOWN


def _combined(scales: Collection[Scale]) -> Scale:
    """That of their sum or their product."""
    if Scale.RAW in scales:
        return Scale.RAW
    common = _common(scales)
    return Scale.BOUNDED if len(scales) > 1 and common in _PROBABILITIES else common


def _function_scale(layer: Layer, sources: Sequence[Scale]) -> Scale:
    """The same rules for the operations of a user's function."""
    kind = layer._kind
    assert isinstance(kind, Custom)
    inputs = [
        *(rows_like(each, PROBED_ROWS) for each in layer._inputs),
        shaped((PROBED_ROWS,), bool),
    ]
    program = Program(kind.code.function.probe(inputs).traced)
    # Its arguments are the weights, the inputs, and then what has no scale.
    scales = dict(enumerate([*[Scale.RAW] * len(kind.weights), *sources]))
    for operation in program.operations:
        if given := [scales[each] for each in operation.inputs if each in scales]:
            scale = _operation_scale(program, operation, given)
            scales.update(dict.fromkeys(operation.outputs, scale))
    return scales.get(program.result, Scale.UNKNOWN)


def _operation_scale(program: Program, operation: Operation, given: Sequence[Scale]) -> Scale:
    name = operation.primitive.name
    if name == "logistic":
        return Scale.SIGMOID
    if program.softmax_of(operation):
        return Scale.SOFTMAX
    if name in _SELECTING_PRIMITIVES:
        return _common(given)
    # Fed values may be anything once they have been computed with, and so may a quotient.
    by_constant = name == "div" and operation.inputs[1] in program.constants
    if name in ("add", "sub", "mul", "neg", *PRODUCTS) or by_constant:
        is_known = Scale.RAW in given or (name in ("mul", "div") and Scale.BOUNDED not in given)
        return _combined([*given, *given]) if is_known else Scale.UNKNOWN
    return Scale.UNKNOWN
