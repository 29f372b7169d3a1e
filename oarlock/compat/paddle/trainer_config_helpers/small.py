"""Layers that are a formula of each row."""

from collections.abc import Sequence
from typing import Any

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
    add_layer,
    add_weight,
    fill,
    named,
    readable,
    several,
    whole,
)

__all__ = [
    "clip_layer",
    "conv_shift_layer",
    "convex_comb_layer",
    "cos_sim",
    "dot_prod_layer",
    "eos_layer",
    "factorization_machine",
    "interpolation_layer",
    "l2_distance_layer",
    "linear_comb_layer",
    "maxid_layer",
    "multiplex_layer",
    "out_prod_layer",
    "power_layer",
    "repeat_layer",
    "resize_layer",
    "row_l2_norm_layer",
    "scale_shift_layer",
    "scaling_layer",
    "slope_intercept_layer",
    "sum_to_one_norm_layer",
    "tensor_layer",
    "trans_layer",
]

Layer = LayerOutput


def _plain(
    type: str, name: Name, inputs: Sequence[Layer], extras: Extras, size: int = 0, **fields: Any
) -> Layer:
    """By default it has the size of its last input."""
    size = size or readable(inputs[-1]).size
    return add_layer(type, named(f"{type}_layer", name), inputs, size, extras, **fields)


def scaling_layer(
    input: Layer, weight: Layer, name: Name = None, layer_attr: Extras = None
) -> Layer:
    """`weight * input`."""
    return _plain("scaling", name, [weight, input], layer_attr)


def power_layer(input: Layer, weight: Layer, name: Name = None, layer_attr: Extras = None) -> Layer:
    """`input ** weight`."""
    layer = _plain("power", name, [weight, input], layer_attr)
    layer.parents.reverse()
    return layer


def interpolation_layer(
    input: Sequence[Layer], weight: Layer, name: Name = None, layer_attr: Extras = None
) -> Layer:
    """`weight * input[0] + (1 - weight) * input[1]`."""
    return _plain("interpolation", name, [weight, *several(input)], layer_attr)


def slope_intercept_layer(
    input: Layer,
    name: Name = None,
    slope: float = 1,
    intercept: float = 0,
    layer_attr: Extras = None,
) -> Layer:
    """`slope * input + intercept`."""
    return _plain("slope_intercept", name, [input], layer_attr, slope=slope, intercept=intercept)


def scale_shift_layer(
    input: Layer, name: Name = None, param_attr: Attr = None, bias_attr: Bias = None
) -> Layer:
    """One learned factor, and one learned shift."""
    layer = _plain("scale_shift", named("scale_shift", name), [input], None)
    add_weight(layer, 0, [1, 1], param_attr)
    add_bias(layer, 1, bias_attr, usual=True)
    return layer


def clip_layer(input: Layer, min: float, max: float, name: Name = None) -> Layer:
    """The input, kept within bounds."""
    layer = _plain("clip", named("clip", name), [input], None)
    fill(layer.conf.inputs[0].clip_conf, min=min, max=max)
    return layer


def sum_to_one_norm_layer(input: Layer, name: Name = None, layer_attr: Extras = None) -> Layer:
    """Each row over its sum."""
    return _plain("sum_to_one_norm", name, [input], layer_attr)


def row_l2_norm_layer(input: Layer, name: Name = None, layer_attr: Extras = None) -> Layer:
    """Each row over its length."""
    return _plain("row_l2_norm", name, [input], layer_attr)


def trans_layer(input: Layer, name: Name = None, layer_attr: Extras = None) -> Layer:
    """The transpose of the batch."""
    return _plain("trans", name, [input], layer_attr)


def resize_layer(input: Layer, size: int, name: Name = None) -> Layer:
    """The batch's values, in rows of `size`."""
    return _plain("resize", named("resize", name), [input], None, whole("size", size))


def repeat_layer(
    input: Layer,
    num_repeats: int,
    as_row_vector: bool = True,
    act: Act = None,
    name: Name = None,
    layer_attr: Extras = None,
) -> Layer:
    """Each row so many times, or without `as_row_vector` each value."""
    name, count = named("repeat_layer", name), whole("num_repeats", num_repeats)
    layer = _plain("featmap_expand", name, [input], layer_attr, count * readable(input).size)
    fill(layer.conf, active_type=act_name(act), num_filters=count)
    fill(layer.conf, user_arg=None if as_row_vector else "as_col_vec")
    return layer


def multiplex_layer(input: Sequence[Layer], name: Name = None, layer_attr: Extras = None) -> Layer:
    """For each row, the first input picks one of the others."""
    return _plain("multiplex", name, several(input), layer_attr)


def dot_prod_layer(
    input1: Layer, input2: Layer, name: Name = None, layer_attr: Extras = None
) -> Layer:
    """The inner product."""
    return _plain("dot_prod", name, [input1, input2], layer_attr, 1)


def out_prod_layer(
    input1: Layer, input2: Layer, name: Name = None, layer_attr: Extras = None
) -> Layer:
    """The outer product, flattened."""
    size = readable(input1).size * readable(input2).size
    return _plain("out_prod", name, [input1, input2], layer_attr, size)


def l2_distance_layer(x: Layer, y: Layer, name: Name = None, layer_attr: Extras = None) -> Layer:
    """The distance."""
    return _plain("l2_distance", name, [x, y], layer_attr, 1)


def cos_sim(
    a: Layer,
    b: Layer,
    scale: float = 1,
    size: int = 1,
    name: Name = None,
    layer_attr: Extras = None,
) -> Layer:
    """`scale` times the cosine of `a` with each of the `size` vectors in `b`."""
    type, name = "cos" if size == 1 else "cos_vm", named("cos_sim", name)
    return _plain(type, name, [a, b], layer_attr, whole("size", size), cos_scale=scale)


def linear_comb_layer(
    weights: Layer,
    vectors: Layer,
    size: int | None = None,
    name: Name = None,
    layer_attr: Extras = None,
) -> Layer:
    """The weighted sum of the vectors of `size` in `vectors`."""
    size = whole("size", size or readable(vectors).size / readable(weights).size)
    name = named("linear_comb_layer", name)
    return _plain("convex_comb", name, [weights, vectors], layer_attr, size)


convex_comb_layer = linear_comb_layer


def conv_shift_layer(a: Layer, b: Layer, name: Name = None, layer_attr: Extras = None) -> Layer:
    """The circular convolution of `a` with `b`."""
    return _plain("conv_shift", name, [a, b], layer_attr, readable(a).size)


def tensor_layer(
    a: Layer,
    b: Layer,
    size: int,
    act: Act = None,
    name: Name = None,
    param_attr: Attr = None,
    bias_attr: Bias = None,
    layer_attr: Extras = None,
) -> Layer:
    """`a W b` for each of `size` matrices."""
    layer = _plain("tensor", name, [a, b], layer_attr, whole("size", size), act=act_name(act))
    add_weight(layer, 0, [a.size, b.size, layer.size], param_attr)
    add_bias(layer, layer.size, bias_attr, usual=True)
    return layer


def factorization_machine(
    input: Layer,
    factor_size: int,
    act: Act = None,
    name: Name = None,
    param_attr: Attr = None,
    layer_attr: Extras = None,
) -> Layer:
    """The second-order term of a factorization machine."""
    type, factors = "factorization_machine", whole("factor_size", factor_size)
    layer = _plain(type, named(type, name), [input], layer_attr, 1, act=act_name(act))
    layer.conf.factor_size = factors
    add_weight(layer, 0, [input.size, factors], param_attr)
    return layer


def maxid_layer(input: Layer, name: Name = None, layer_attr: Extras = None) -> Layer:
    """The column of each row's largest value."""
    return _plain("maxid", name, [input], layer_attr)


def eos_layer(input: Layer, eos_id: int, name: Name = None, layer_attr: Extras = None) -> Layer:
    """Whether each id is `eos_id`."""
    name, eos_id = named("eos_layer", name), whole("eos_id", eos_id, 0)
    return _plain("eos_id", name, [input], layer_attr, 2, eos_id=eos_id)
