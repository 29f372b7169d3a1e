"""The layers of images."""

import math
from collections.abc import Sequence

from oarlock.base.checks import one_of
from oarlock.base.errors import ConfigError
from oarlock.compat.paddle.trainer_config_helpers.attrs import (
    Act,
    Attr,
    BasePoolingType,
    Bias,
    Extras,
    Name,
    ParamAttr,
    act_name,
    pooling,
)
from oarlock.compat.paddle.trainer_config_helpers.builder import (
    LayerOutput,
    add_bias,
    add_layer,
    add_weight,
    fill,
    named,
    readable,
    whole,
)
from oarlock.compat.paddle.trainer_config_helpers.dense import extent
from oarlock.compat.paddle.trainer_config_helpers.geometry import (
    Image,
    convolution,
    image_of,
    windows,
    y_and_x,
)

__all__ = [
    "batch_norm_layer",
    "img_cmrnorm_layer",
    "img_conv_layer",
    "img_pool_layer",
    "maxout_layer",
    "prelu_layer",
]

Side = int | Sequence[int]


def image_layer(
    type: str, name: str, input: LayerOutput, output: Image, extras: Extras, act: str = ""
) -> LayerOutput:
    """A layer whose output is an image."""
    layer = add_layer(type, name, [input], math.prod(output), extras, act)
    layer.num_filters, layer.conf.height, layer.conf.width = output
    return layer


def img_conv_layer(
    input: LayerOutput,
    filter_size: Side,
    num_filters: int,
    name: Name = None,
    num_channels: int | None = None,
    act: Act = None,
    groups: int = 1,
    stride: Side = 1,
    padding: Side = 0,
    dilation: Side = 1,
    bias_attr: Bias = None,
    param_attr: Attr = None,
    shared_biases: bool = True,
    layer_attr: Extras = None,
    filter_size_y: int | None = None,
    stride_y: int | None = None,
    padding_y: int | None = None,
    dilation_y: int | None = None,
    trans: bool = False,
    layer_type: Name = None,
) -> LayerOutput:
    """A convolution, or with `trans` its transpose. The default activation is relu."""
    types = ("exconvt", "cudnn_convt") if trans else ("exconv", "cudnn_conv")
    type, name = one_of("layer_type", layer_type or types[0], types), named("conv", name)
    dilations = y_and_x("dilation", dilation, dilation_y)
    conv = convolution(
        image_of(input, num_channels),
        num_filters,
        groups,
        trans,
        y_and_x("filter_size", filter_size, filter_size_y),
        y_and_x("stride", stride, stride_y),
        y_and_x("padding", padding, padding_y, least=0),
        dilations,
    )
    conv.conf.dilation_y, conv.conf.dilation = dilations
    layer = image_layer(type, name, input, conv.output, layer_attr, act_name(act, "relu"))
    layer.conf.inputs[0].conv_conf.CopyFrom(conv.conf)
    fill(layer.conf, num_filters=layer.num_filters, shared_biases=bool(shared_biases))
    add_weight(layer, 0, conv.weights, param_attr, initial_mean=0, initial_std=conv.std)
    add_bias(
        layer, [conv.output.channels if shared_biases else layer.size, 1], bias_attr, usual=True
    )
    return layer


def img_pool_layer(
    input: LayerOutput,
    pool_size: int,
    name: Name = None,
    num_channels: int | None = None,
    pool_type: BasePoolingType | None = None,
    stride: int = 1,
    padding: int = 0,
    layer_attr: Extras = None,
    pool_size_y: int | None = None,
    stride_y: int | None = None,
    padding_y: int | None = None,
    ceil_mode: bool = True,
    exclude_mode: bool | None = None,
) -> LayerOutput:
    """By default the maximum, with a stride of 1."""
    name, image = named("pool", name), image_of(input, num_channels)
    window, strides = (
        y_and_x("pool_size", pool_size, pool_size_y),
        y_and_x("stride", stride, stride_y),
    )
    pads = y_and_x("padding", padding, padding_y, least=0)
    axes = zip(image[1:], window, strides, pads, strict=True)
    output = Image(image.channels, *(windows(*axis, ceil=ceil_mode) for axis in axes))
    layer = image_layer("pool", name, input, output, layer_attr)
    conf = layer.conf.inputs[0].pool_conf
    fill(conf, pool_type=pooling(pool_type, "images").of_images, exclude_mode=exclude_mode)
    fill(conf, output_y=output.height, output_x=output.width, **image.fields())
    conf.size_y, conf.size_x = window
    conf.stride_y, conf.stride = strides
    conf.padding_y, conf.padding = pads
    return layer


def img_cmrnorm_layer(
    input: LayerOutput,
    size: int,
    scale: float = 0.0128,
    power: float = 0.75,
    name: Name = None,
    num_channels: int | None = None,
    layer_attr: Extras = None,
) -> LayerOutput:
    """Response normalization across `size` channels."""
    image, size = image_of(input, num_channels), whole("size", size)
    layer = image_layer("norm", named("crmnorm", name), input, image, layer_attr)
    conf = layer.conf.inputs[0].norm_conf
    fill(conf, norm_type="cmrnorm-projection", size=size, scale=scale / size, pow=power)
    fill(conf, output_y=image.height, output_x=image.width, blocked=False, **image.fields())
    return layer


def batch_norm_layer(
    input: LayerOutput,
    act: Act = None,
    name: Name = None,
    img3D: bool = False,
    num_channels: int | None = None,
    bias_attr: Bias = None,
    param_attr: Attr = None,
    layer_attr: Extras = None,
    batch_norm_type: Name = None,
    epsilon: float = 1e-5,
    moving_average_fraction: float = 0.9,
    use_global_stats: bool | None = None,
    mean_var_names: Sequence[Name] | None = None,
) -> LayerOutput:
    """Batch normalization, by default with relu."""
    name, types = named("batch_norm", name), ("batch_norm", "cudnn_batch_norm")
    type = one_of("batch_norm_type", batch_norm_type or types[0], types)
    channels = num_channels or readable(input).num_filters or input.size
    depth = readable(input).conf.depth if img3D else None
    image = image_of(input, channels, depth or 1)
    layer = add_layer(type, name, [input] * 3, input.size, layer_attr, act_name(act, "relu"))
    layer.num_filters = image.channels
    fill(layer.conf.inputs[0].image_conf, img_size_z=depth, **image.fields())
    fill(layer.conf, moving_average_fraction=moving_average_fraction, epsilon=epsilon)
    fill(layer.conf, use_global_stats=use_global_stats, **extent(input) if input.height else {})
    add_weight(layer, 0, image.channels, param_attr or ParamAttr(initial_mean=1, initial_std=0))
    mean, variance = mean_var_names or (None, None)
    for at, own_name in ((1, mean), (2, variance)):
        statistic = ParamAttr(own_name, is_static=True, initial_mean=0, initial_std=0)
        statistic.attr["is_shared"] = True
        add_weight(layer, at, [1, image.channels], statistic)
    add_bias(layer, image.channels, bias_attr, usual=True)
    return layer


def maxout_layer(
    input: LayerOutput,
    groups: int,
    num_channels: int | None = None,
    name: Name = None,
    layer_attr: Extras = None,
) -> LayerOutput:
    """The maximum of each run of `groups` channels."""
    image, groups = image_of(input, num_channels), whole("groups", groups)
    if image.channels % groups:
        raise ConfigError(f"groups={groups} must divide the {image.channels} channels.")
    output = image._replace(channels=image.channels // groups)
    layer = image_layer("maxout", named("maxout_layer", name), input, output, layer_attr)
    layer.conf.inputs[0].maxout_conf.groups = groups
    fill(layer.conf.inputs[0].maxout_conf.image_conf, **image.fields())
    return layer


def prelu_layer(
    input: LayerOutput,
    name: Name = None,
    partial_sum: int = 1,
    channel_shared: bool | None = None,
    num_channels: int | None = None,
    param_attr: Attr = None,
    layer_attr: Extras = None,
) -> LayerOutput:
    """A learned slope below zero for each `partial_sum` values, each channel, or all."""
    name, size = named("prelu_layer", name), readable(input).size
    if channel_shared is not None:
        partial_sum = size if channel_shared else size // image_of(input, num_channels).channels
    if size % (run := whole("partial_sum", partial_sum)):
        raise ConfigError(f"partial_sum={run} must divide the input's {size} values.")
    layer = add_layer("prelu", name, [input], size, layer_attr, partial_sum=run)
    layer.num_filters = num_channels or input.num_filters
    fill(layer.conf, **extent(input))
    add_weight(
        layer, 0, [1, size // run], param_attr or ParamAttr(initial_mean=0.25, initial_std=0)
    )
    return layer
