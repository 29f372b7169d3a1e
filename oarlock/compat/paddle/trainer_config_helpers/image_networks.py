"""Usual stacks of image layers."""

from collections.abc import Sequence
from typing import Any

from oarlock.compat.paddle.trainer_config_helpers.attrs import (
    Act,
    Attr,
    BasePoolingType,
    Bias,
    ExtraAttr,
    Extras,
    LinearActivation,
    Name,
    ReluActivation,
    SoftmaxActivation,
)
from oarlock.compat.paddle.trainer_config_helpers.builder import (
    LayerOutput,
    named,
)
from oarlock.compat.paddle.trainer_config_helpers.dense import dropout_layer, fc_layer
from oarlock.compat.paddle.trainer_config_helpers.images import (
    batch_norm_layer,
    img_conv_layer,
    img_pool_layer,
)

__all__ = [
    "img_conv_bn_pool",
    "img_conv_group",
    "simple_img_conv_pool",
    "small_vgg",
    "vgg_16_network",
]

Layer = LayerOutput
Pooling = BasePoolingType | None


def simple_img_conv_pool(
    input: Layer,
    filter_size: int,
    num_filters: int,
    pool_size: int,
    name: Name = None,
    pool_type: Pooling = None,
    act: Act = None,
    groups: int = 1,
    conv_stride: int = 1,
    conv_padding: int = 0,
    bias_attr: Bias = None,
    num_channel: int | None = None,
    param_attr: Attr = None,
    shared_bias: bool = True,
    conv_layer_attr: Extras = None,
    pool_stride: int = 1,
    pool_padding: int = 0,
    pool_layer_attr: Extras = None,
) -> Layer:
    """A convolution and a pool."""
    name = named("conv_pool", name)
    filters = filter_size, num_filters, f"{name}_conv", num_channel, act, groups
    attrs = bias_attr, param_attr, shared_bias, conv_layer_attr
    features = img_conv_layer(input, *filters, conv_stride, conv_padding, 1, *attrs)
    window = pool_type, pool_stride, pool_padding, pool_layer_attr
    return img_pool_layer(features, pool_size, f"{name}_pool", None, *window)


def img_conv_bn_pool(
    input: Layer,
    filter_size: int,
    num_filters: int,
    pool_size: int,
    name: Name = None,
    pool_type: Pooling = None,
    act: Act = None,
    groups: int = 1,
    conv_stride: int = 1,
    conv_padding: int = 0,
    conv_bias_attr: Bias = None,
    num_channel: int | None = None,
    conv_param_attr: Attr = None,
    shared_bias: bool = True,
    conv_layer_attr: Extras = None,
    bn_param_attr: Attr = None,
    bn_bias_attr: Bias = None,
    bn_layer_attr: Extras = None,
    pool_stride: int = 1,
    pool_padding: int = 0,
    pool_layer_attr: Extras = None,
) -> Layer:
    """A convolution, batch normalization and a pool."""
    name = named("conv_bn_pool", name)
    filters = filter_size, num_filters, f"{name}_conv", num_channel, LinearActivation(), groups
    attrs = conv_bias_attr, conv_param_attr, shared_bias, conv_layer_attr
    features = img_conv_layer(input, *filters, conv_stride, conv_padding, 1, *attrs)
    norm = bn_bias_attr, bn_param_attr, bn_layer_attr
    features = batch_norm_layer(features, act, f"{name}_bn", False, None, *norm)
    window = pool_type, pool_stride, pool_padding, pool_layer_attr
    return img_pool_layer(features, pool_size, f"{name}_pool", None, *window)


def img_conv_group(
    input: Layer,
    conv_num_filter: Sequence[int],
    pool_size: int,
    num_channels: int | None = None,
    conv_padding: Any = 1,
    conv_filter_size: Any = 3,
    conv_act: Any = None,
    conv_with_batchnorm: Any = False,
    conv_batchnorm_drop_rate: Any = 0,
    pool_stride: int = 1,
    pool_type: Pooling = None,
    param_attr: Attr = None,
) -> Layer:
    """Several convolutions and a pool. Each conv_ setting is one value, or a list of them."""
    settings = (
        conv_padding,
        conv_filter_size,
        conv_act,
        conv_with_batchnorm,
        conv_batchnorm_drop_rate,
    )
    for at, filters in enumerate(conv_num_filter):
        padding, size, act, normalised, drop_rate = (
            each[at] if isinstance(each, list | tuple) else each for each in settings
        )
        channels, first_act = (
            None if at else num_channels,
            LinearActivation() if normalised else act,
        )
        input = img_conv_layer(
            input, size, filters, None, channels, first_act, padding=padding, param_attr=param_attr
        )
        if normalised:
            input = batch_norm_layer(input, act, layer_attr=ExtraAttr(drop_rate=drop_rate or None))
    return img_pool_layer(input, pool_size, pool_type=pool_type, stride=pool_stride)


def small_vgg(input_image: Layer, num_channels: int, num_classes: int) -> Layer:
    """Ten convolutions with batch normalization, for 32 x 32 images, and a softmax."""
    x, blocks = input_image, {64: [0.3, 0], 128: [0.4, 0], 256: [0.4, 0.4, 0], 512: [0.4, 0.4, 0]}
    for filters, rates in blocks.items():
        x = img_conv_group(
            x,
            [filters] * len(rates),
            2,
            num_channels if x is input_image else None,
            conv_with_batchnorm=True,
            conv_batchnorm_drop_rate=rates,
            pool_stride=2,
        )
    x = dropout_layer(img_pool_layer(x, 2, stride=2), 0.5)
    x = fc_layer(x, 512, LinearActivation(), layer_attr=ExtraAttr(drop_rate=0.5))
    return fc_layer(batch_norm_layer(x), num_classes, SoftmaxActivation())


def vgg_16_network(input_image: Layer, num_channels: int, num_classes: int = 1000) -> Layer:
    """VGG-16, up to its softmax."""
    x = input_image
    for filters in ([64] * 2, [128] * 2, [256] * 3, [512] * 3, [512] * 3):
        x = img_conv_group(x, filters, 2, num_channels if x is input_image else None, pool_stride=2)
    for _ in range(2):
        x = fc_layer(x, 4096, ReluActivation(), layer_attr=ExtraAttr(drop_rate=0.5))
    return fc_layer(x, num_classes, SoftmaxActivation())
