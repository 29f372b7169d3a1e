"""Data, and the layers that add or join their inputs."""

from collections.abc import Sequence
from typing import Any

from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.compat.paddle.trainer_config_helpers.attrs import (
    Act,
    Attr,
    Bias,
    ExtraAttr,
    Extras,
    LinearActivation,
    Name,
    SigmoidActivation,
    act_name,
)
from oarlock.compat.paddle.trainer_config_helpers.builder import (
    LayerOutput,
    add_bias,
    add_layer,
    add_weight,
    each_attr,
    fill,
    named,
    several,
    whole,
)
from oarlock.compat.paddle.trainer_config_helpers.mixed import (
    Term,
    concat_of_projections,
    dotmul_operator,
    mixed_layer,
)

__all__ = [
    "addto_layer",
    "concat_layer",
    "data_layer",
    "dropout_layer",
    "fc_layer",
    "gated_unit_layer",
]

Layers = LayerOutput | Sequence[LayerOutput]


def data_layer(
    name: str,
    size: int,
    depth: int | None = None,
    height: int | None = None,
    width: int | None = None,
    layer_attr: Extras = None,
) -> LayerOutput:
    """An input slot. Its type comes from what it is fed."""
    layer = add_layer("data", named("data", name), [], whole("size", size), layer_attr)
    if depth is not None:
        layer.conf.depth = whole("depth", depth)
    if height is not None or width is not None:
        fill(layer.conf, height=whole("height", height), width=whole("width", width))
        layer.num_filters, rest = divmod(layer.size, layer.conf.depth * layer.height * layer.width)
        if rest:
            raise ConfigError(f"{size} values are no whole number of {height} x {width} channels.")
    return layer


def fc_layer(
    input: Layers,
    size: int,
    act: Act = None,
    name: Name = None,
    param_attr: Attr | Sequence[Attr] = None,
    bias_attr: Bias = None,
    layer_attr: Extras = None,
) -> LayerOutput:
    """A fully connected layer, `act(x @ w + b)`, from [batch, input size] to [batch, size].

    Args:
        input: A layer, or a list of them, each with its own matrix.
        size: The number of outputs.
        act: The activation. By default it is tanh.
        name: The layer's name.
        param_attr: A `ParamAttr` for all matrices, or a list with one for each.
        bias_attr: A `ParamAttr` for the bias, or False to leave it out.
        layer_attr: An `ExtraAttr`, as for dropout.

    Example:
        >>> from oarlock.compat.paddle import v2 as paddle
        >>> x = paddle.layer.data("x", paddle.data_type.dense_vector(3))
        >>> line = paddle.layer.fc(x, 1, paddle.activation.Linear(), name="line")
        >>> paddle.parameters.create(line).get_shape("_line.w0")
        (3, 1)
    """
    name, inputs, size = named("fc_layer", name), several(input), whole("size", size)
    layer = add_layer("fc", name, inputs, size, layer_attr, act_name(act, "tanh"))
    for at, attr in enumerate(each_attr(param_attr, len(inputs))):
        add_weight(layer, at, [inputs[at].size, size], attr)
    add_bias(layer, size, bias_attr, usual=True)
    return layer


def gated_unit_layer(
    input: LayerOutput,
    size: int,
    act: Act = None,
    name: Name = None,
    gate_attr: Extras = None,
    gate_param_attr: Attr = None,
    gate_bias_attr: Bias = True,
    inproj_attr: Extras = None,
    inproj_param_attr: Attr = None,
    inproj_bias_attr: Bias = True,
    layer_attr: Extras = None,
) -> LayerOutput:
    """A gated linear unit: `act(x W + b) * sigmoid(x V + c)`."""
    name, act = named("gated_unit_layer", name), act or LinearActivation()
    own = inproj_param_attr, inproj_bias_attr, inproj_attr
    values = fc_layer(input, size, act, f"{name}_input_proj", *own)
    own = gate_param_attr, gate_bias_attr, gate_attr
    gate = fc_layer(input, size, SigmoidActivation(), f"{name}_gate", *own)
    return mixed_layer(0, dotmul_operator(values, gate), f"{name}_gated_act", layer_attr=layer_attr)


def addto_layer(
    input: Layers,
    act: Act = None,
    name: Name = None,
    bias_attr: Bias = None,
    layer_attr: Extras = None,
) -> LayerOutput:
    """The sum of the inputs."""
    name, inputs = named("addto", name), several(input)
    if len(sizes := {each.size for each in inputs}) > 1:
        raise ConfigError(f"Layer {name!r} adds inputs of the sizes {sorted(sizes)}.")
    layer = add_layer("addto", name, inputs, inputs[0].size, layer_attr, act_name(act))
    fill(layer.conf, **extent(next((each for each in inputs if each.height), inputs[0])))
    layer.num_filters = next((each.num_filters for each in inputs if each.num_filters), None)
    add_bias(layer, layer.size, bias_attr, usual=False)
    return layer


def dropout_layer(input: LayerOutput, dropout_rate: float, name: Name = None) -> LayerOutput:
    """Training drops values, and testing multiplies by `1 - dropout_rate`."""
    extras = ExtraAttr(drop_rate=dropout_rate)
    return addto_layer(input, name=named("dropout", name), layer_attr=extras)


def concat_layer(
    input: Layers | Term | Sequence[Term],
    act: Act = None,
    name: Name = None,
    layer_attr: Extras = None,
    bias_attr: Bias = None,
) -> LayerOutput:
    """Layers, or projections, side by side."""
    name = named("concat", name)
    given: list[Any] = list(input) if isinstance(input, list | tuple) else [input]
    if any(isinstance(each, Term) for each in given):
        return concat_of_projections(given, act, name, layer_attr, bias_attr)
    if bias_attr:
        raise ArgumentError("Only a concat_layer of projections takes a bias_attr.")
    inputs = several(given)
    size = sum(each.size for each in inputs)
    layer = add_layer("concat", name, inputs, size, layer_attr, act_name(act))
    if all(extent(each) == extent(inputs[0]) for each in inputs):
        fill(layer.conf, **extent(inputs[0]))
        layer.num_filters = size // (layer.height * layer.width) if layer.height else None
    return layer


def extent(layer: LayerOutput) -> dict[str, int]:
    """The fields that give the size of a layer's image."""
    return {"height": layer.height, "width": layer.width, "depth": layer.conf.depth}
