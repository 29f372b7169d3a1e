"""Projections and operators, and the layers that add or join them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.compat.paddle.trainer_config_helpers.attrs import (
    Act,
    Attr,
    Bias,
    Extras,
    Name,
    act_name,
)
from oarlock.compat.paddle.trainer_config_helpers.builder import (
    LayerOutput,
    add_bias,
    add_weight,
    bias_attribute,
    fill,
    named,
    readable,
    whole,
    write_layer,
)
from oarlock.compat.paddle.trainer_config_helpers.geometry import (
    convolution,
    image_of,
    y_and_x,
)
from oarlock.proto import LayerConfig
from oarlock.proto.model_config_pb2 import OperatorConfig, ProjectionConfig

__all__ = [
    "context_projection",
    "conv_operator",
    "conv_projection",
    "dotmul_operator",
    "dotmul_projection",
    "embedding_layer",
    "full_matrix_projection",
    "identity_projection",
    "mixed_layer",
    "scaling_projection",
    "slice_projection",
    "table_projection",
    "trans_full_matrix_projection",
]


@dataclass
class Term:
    """A projection or an operator. An `output_size` of 0 leaves the size to the layer.

    Attributes:
        dims: Its parameter's dims or size for a given output size, if it has a parameter.
        usual_size: Its size in a layer that has none.
    """

    conf: ProjectionConfig | OperatorConfig
    inputs: list[LayerOutput]
    dims: Callable[[int], Sequence[int] | int] | None = None
    attr: Attr = None
    start: dict[str, float] = field(default_factory=dict)
    usual_size: int = 0


def _projection(
    type: str,
    input: LayerOutput,
    size: int | None,
    dims: Callable[[int], Sequence[int] | int] | None = None,
    attr: Attr = None,
    **fields: Any,
) -> Term:
    fields |= {"input_size": readable(input).size, "output_size": whole("size", size or 0, 0)}
    return Term(ProjectionConfig(type=type, **fields), [input], dims, attr)


def full_matrix_projection(input: LayerOutput, size: int = 0, param_attr: Attr = None) -> Term:
    """`x W`."""
    return _projection("fc", input, size, lambda out: [input.size, out], param_attr)


def trans_full_matrix_projection(
    input: LayerOutput, size: int = 0, param_attr: Attr = None
) -> Term:
    """`x W.T`."""
    return _projection("trans_fc", input, size, lambda out: [out, input.size], param_attr)


def table_projection(input: LayerOutput, size: int = 0, param_attr: Attr = None) -> Term:
    """The row of each id."""
    return _projection("table", input, size, lambda out: [input.size, out], param_attr)


def identity_projection(
    input: LayerOutput, offset: int | None = None, size: int | None = None
) -> Term:
    """The input, or with `offset` some of its columns."""
    if offset is None:
        return _projection("identity", input, readable(input).size)
    term = _projection("identity_offset", input, size, offset=whole("offset", offset, 0))
    term.usual_size = max(input.size - int(offset), 0)
    return term


def slice_projection(input: LayerOutput, slices: Sequence[tuple[int, int]]) -> Term:
    """Ranges of columns, side by side."""
    ranges = [
        {"start": whole("start", a, 0), "end": whole("end", b, int(a) + 1)} for a, b in slices
    ]
    size = sum(each["end"] - each["start"] for each in ranges)
    return _projection("slice", input, size, slices=ranges)


def dotmul_projection(input: LayerOutput, param_attr: Attr = None) -> Term:
    """A learned factor for each value."""
    return _projection("dot_mul", input, readable(input).size, lambda out: [1, out], param_attr)


def scaling_projection(input: LayerOutput, param_attr: Attr = None) -> Term:
    """One learned factor."""
    return _projection("scaling", input, readable(input).size, lambda _: [1, 1], param_attr)


def context_projection(
    input: LayerOutput,
    context_len: int,
    context_start: int | None = None,
    padding_attr: Bias = None,
) -> Term:
    """Neighbouring steps side by side. What lies beyond the ends is learned, or with False zero."""
    length = whole("context_len", context_len)
    start = (
        -(length // 2) if context_start is None else whole("context_start", context_start, -(2**31))
    )
    rows = max(0, -start) + max(0, start + length - 1)
    attr = bias_attribute(padding_attr, usual=True) if rows else None
    fields = {"context_start": start, "context_length": length, "trainable_padding": bool(attr)}
    dims = (lambda _: [rows, input.size]) if attr else None
    return _projection("context", input, readable(input).size * length, dims, attr, **fields)


def conv_projection(
    input: LayerOutput,
    filter_size: int,
    num_filters: int,
    num_channels: int | None = None,
    stride: int = 1,
    padding: int = 0,
    filter_size_y: int | None = None,
    stride_y: int | None = None,
    padding_y: int | None = None,
    groups: int = 1,
    param_attr: Attr = None,
    trans: bool = False,
) -> Term:
    """A convolution with no bias."""
    window, strides = (
        y_and_x("filter_size", filter_size, filter_size_y),
        y_and_x("stride", stride, stride_y),
    )
    pads, image = y_and_x("padding", padding, padding_y, least=0), image_of(input, num_channels)
    conv = convolution(image, num_filters, groups, trans, window, strides, pads)
    type, size = "convt" if trans else "conv", math.prod(conv.output)
    fields = {"conv_conf": conv.conf, "num_filters": conv.output.channels}
    term = _projection(type, input, size, lambda _: conv.weights, param_attr, **fields)
    term.start = {"initial_mean": 0, "initial_std": conv.std}
    return term


def conv_operator(
    img: LayerOutput,
    filter: LayerOutput,
    filter_size: int,
    num_filters: int,
    num_channels: int | None = None,
    stride: int = 1,
    padding: int = 0,
    filter_size_y: int | None = None,
    stride_y: int | None = None,
    padding_y: int | None = None,
    trans: bool = False,
) -> Term:
    """A convolution of each sample with filters of its own."""
    geometry = stride, padding, filter_size_y, stride_y, padding_y
    like = conv_projection(img, filter_size, num_filters, num_channels, *geometry, trans=trans).conf
    conf = OperatorConfig(type=like.type, output_size=like.output_size, conv_conf=like.conv_conf)
    conf.num_filters = like.num_filters
    return Term(conf, [img, readable(filter, "filter")])


def dotmul_operator(a: LayerOutput, b: LayerOutput, scale: float = 1) -> Term:
    """`scale * a * b`."""
    conf = OperatorConfig(type="dot_mul", output_size=readable(a, "a").size, dotmul_scale=scale)
    return Term(conf, [a, readable(b, "b")])


class MixedLayer(LayerOutput):
    """It takes terms with `+=`, and is written at the end of its `with` block."""

    def __init__(self, name: str, size: int, act: Act, bias: Bias, extras: Extras) -> None:
        super().__init__(name, size)
        self._terms: list[Term] = []
        self._settings = act, bias, extras

    def __iadd__(self, term: Term) -> Self:
        if hasattr(self, "conf"):
            if not isinstance(term, Term):
                return NotImplemented
            raise ConfigError(
                f"Layer {self.name!r} is finished. Add terms inside its `with` block."
            )
        self._terms.append(term)
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
        if error is None:
            _write(self, "mixed", self._terms, *self._settings)


def mixed_layer(
    size: int = 0,
    input: Term | Sequence[Term] | None = None,
    name: Name = None,
    act: Act = None,
    bias_attr: Bias = False,
    layer_attr: Extras = None,
) -> MixedLayer:
    """The sum of projections and operators. Without `input`, use it in a `with` statement."""
    size = whole("size", size or 0, 0)
    layer = MixedLayer(named("mixed", name), size, act, bias_attr, layer_attr)
    if input is not None:
        with layer:
            layer._terms += input if isinstance(input, Sequence) else [input]
    return layer


def embedding_layer(
    input: LayerOutput,
    size: int,
    name: Name = None,
    param_attr: Attr = None,
    layer_attr: Extras = None,
) -> LayerOutput:
    """A learned row for each id."""
    table = table_projection(input, size, param_attr)
    return mixed_layer(size, table, named("embedding", name), layer_attr=layer_attr)


def concat_of_projections(
    terms: Sequence[Term], act: Act, name: str, extras: Extras, bias: Bias
) -> LayerOutput:
    """Projections side by side."""
    _write(layer := LayerOutput(name, 0), "concat2", terms, act, bias, extras)
    return layer


def _sizes(layer: LayerOutput, type: str, terms: Sequence[Term]) -> list[int]:
    """The output size of each term."""
    kinds = ProjectionConfig if type == "concat2" else ProjectionConfig | OperatorConfig
    if not terms or not all(isinstance(getattr(each, "conf", None), kinds) for each in terms):
        raise ArgumentError(
            f"Layer {layer.name!r} needs projections, got {describe(terms)}. Wrap a layer in one, "
            "such as identity_projection or full_matrix_projection."
        )
    sizes = [each.conf.output_size or each.usual_size for each in terms]
    if type == "mixed":
        given = {layer.size, *(each.conf.output_size for each in terms)} - {0}
        if len(given) > 1:
            raise ConfigError(f"Layer {layer.name!r} has terms of the sizes {sorted(given)}.")
        sizes = [max(given or sizes)] * len(terms)
    if not all(sizes):
        raise ConfigError(f"Layer {layer.name!r} needs a size, or its projections do.")
    return sizes


def _write(
    layer: LayerOutput, type: str, terms: Sequence[Term], act: Act, bias: Bias, extras: Extras
) -> None:
    sizes = _sizes(layer, type, terms)
    layer.size = sizes[0] if type == "mixed" else sum(sizes)
    # An operator's second input comes after those of all terms.
    inputs = [term.inputs[at] for at in (0, 1) for term in terms if at < len(term.inputs)]
    conf = LayerConfig(type=type, size=layer.size, active_type=act_name(act))
    write_layer(layer, conf, inputs, extras)
    layer.parents, conf = [each for term in terms for each in term.inputs], layer.conf
    for at, (term, size) in enumerate(zip(terms, sizes, strict=True)):
        if isinstance(term.conf, OperatorConfig):
            second = len(terms) + len(conf.operator_confs)
            conf.operator_confs.append(term.conf)
            conf.operator_confs[-1].input_indices.extend([at, second])
            conf.operator_confs[-1].input_sizes.extend(each.size for each in term.inputs)
            continue
        conf.inputs[at].proj_conf.CopyFrom(term.conf)
        fill(conf.inputs[at].proj_conf, name=f"_{layer.name}.w{at}", output_size=size)
        if term.dims:
            add_weight(layer, at, term.dims(size), term.attr, **term.start)
    biases = layer.size
    if all(isinstance(each.conf, ProjectionConfig) and each.conf.type == "conv" for each in terms):
        conf.shared_biases, biases = True, sum(each.conf.num_filters for each in terms)
    add_bias(layer, biases, bias, usual=False)
    if conf.bias_parameter_name:
        conf.bias_size = biases
