"""Paddle's layers that oarlock cannot run.

A script may make such a layer and train or infer without it, so the usual ones are written as
Paddle writes them, and refused by the compiler. The others are refused at once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from oarlock.base.errors import ConfigError
from oarlock.compat.paddle.trainer_config_helpers.attrs import (
    Attr,
    BasePoolingType,
    Bias,
    Extras,
    Name,
    pooling,
)
from oarlock.compat.paddle.trainer_config_helpers.builder import (
    LayerOutput,
    add_bias,
    add_layer,
    add_weight,
    each_attr,
    fill,
    named,
    readable,
    several,
    whole,
)
from oarlock.compat.paddle.trainer_config_helpers.geometry import Image, image_of
from oarlock.compat.paddle.trainer_config_helpers.images import image_layer

__all__ = [
    "bilinear_interp_layer",
    "block_expand_layer",
    "ctc_layer",
    "lambda_cost",
    "nce_layer",
    "pad_layer",
    "rotate_layer",
    "sampling_id_layer",
    "spp_layer",
    "warp_ctc_layer",
]

Layer = LayerOutput

_ABSENT = """BeamInput CudnnAvgInclPadPooling crop_layer cross_channel_norm_layer
    cross_entropy_over_beam ctc_error_evaluator detection_map_evaluator detection_output_layer
    gru_step_naive_layer img_conv3d_layer img_pool3d_layer kmax_seq_score_layer multibox_loss_layer
    pnpair_evaluator priorbox_layer roi_pool_layer row_conv_layer scale_sub_region_layer
    selective_fc_layer seq_slice_layer sub_nested_seq_layer sub_seq_layer switch_order_layer"""


def _absent(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError(f"oarlock cannot run Paddle's {name}. Take it out of the config.")

    return refuse


REFUSED = {name: _absent(name) for name in _ABSENT.split()}


def bilinear_interp_layer(
    input: Layer, out_size_x: int, out_size_y: int, name: Name = None, layer_attr: Extras = None
) -> Layer:
    """An image at another size."""
    name, image = named("bilinear_interp_layer", name), image_of(input, None)
    output = Image(image.channels, whole("out_size_y", out_size_y), whole("out_size_x", out_size_x))
    layer = image_layer("bilinear_interp", name, input, output, layer_attr)
    conf = layer.conf.inputs[0].bilinear_interp_conf
    fill(conf, out_size_y=output.height, out_size_x=output.width)
    fill(conf.image_conf, **image.fields())
    return layer


def spp_layer(
    input: Layer,
    name: Name = None,
    num_channels: int | None = None,
    pool_type: BasePoolingType | None = None,
    pyramid_height: int | None = None,
    layer_attr: Extras = None,
) -> Layer:
    """Spatial pyramid pooling."""
    image, levels = image_of(input, num_channels), whole("pyramid_height", pyramid_height)
    output = Image(image.channels, 1, sum(4**level for level in range(levels)))
    layer = image_layer("spp", named("spp", name), input, output, layer_attr)
    conf = layer.conf.inputs[0].spp_conf
    fill(conf, pool_type=pooling(pool_type, "images").of_images, pyramid_height=levels)
    fill(conf.image_conf, **image.fields())
    return layer


def pad_layer(
    input: Layer,
    pad_c: Sequence[int] | None = None,
    pad_h: Sequence[int] | None = None,
    pad_w: Sequence[int] | None = None,
    name: Name = None,
    layer_attr: Extras = None,
) -> Layer:
    """Zeros before and after each axis of an image."""
    image, pads = image_of(input, None), [each or (0, 0) for each in (pad_c, pad_h, pad_w)]
    output = Image(*(side + sum(pad) for side, pad in zip(image, pads, strict=True)))
    layer = image_layer("pad", named("pad", name), input, output, layer_attr)
    conf = layer.conf.inputs[0].pad_conf
    conf.pad_c[:], conf.pad_h[:], conf.pad_w[:] = pads
    fill(conf.image_conf, **image.fields())
    return layer


def block_expand_layer(
    input: Layer,
    block_x: int = 0,
    block_y: int = 0,
    stride_x: int = 0,
    stride_y: int = 0,
    padding_x: int = 0,
    padding_y: int = 0,
    num_channels: int | None = None,
    name: Name = None,
    layer_attr: Extras = None,
) -> Layer:
    """An image's windows as a sequence."""
    channels = whole("num_channels", num_channels or readable(input).num_filters)
    name, size = named("block_expand_layer", name), math.prod((channels, block_x, block_y))
    layer = add_layer("blockexpand", name, [input], size, layer_attr)
    conf = layer.conf.inputs[0].block_expand_conf
    fill(conf, channels=channels, block_x=block_x, block_y=block_y)
    fill(conf, stride_x=stride_x, stride_y=stride_y, padding_x=padding_x, padding_y=padding_y)
    fill(conf, output_x=0, output_y=0, img_size_x=0, img_size_y=0)
    return layer


def rotate_layer(
    input: Layer, height: int, width: int, name: Name = None, layer_attr: Extras = None
) -> Layer:
    """Each channel turned by a right angle."""
    name, size = named("rotate_layer", name), readable(input).size
    return add_layer("rotate", name, [input], size, layer_attr, height=height, width=width)


def sampling_id_layer(input: Layer, name: Name = None, layer_attr: Extras = None) -> Layer:
    """An id drawn from each row's probabilities."""
    name = named("sampling_id_layer", name)
    return add_layer("sampling_id", name, [input], readable(input).size, layer_attr)


def lambda_cost(
    input: Layer,
    score: Layer,
    name: Name = None,
    NDCG_num: int = 5,
    max_sort_size: int = -1,
    layer_attr: Extras = None,
) -> Layer:
    """LambdaRank's cost."""
    name, fields = named("lambda_cost", name), {"NDCG_num": NDCG_num}
    fields["max_sort_size"] = max_sort_size
    return add_layer("lambda_cost", name, [input, score], 1, layer_attr, "", **fields)


def _ctc(type: str, name: Name, inputs: Sequence[Layer], size: int | None, extras: Extras) -> Layer:
    classes = size or readable(inputs[1]).size + 1
    return add_layer(type, named(f"{type}_layer", name), inputs, classes, extras)


def ctc_layer(
    input: Layer,
    label: Layer,
    size: int | None = None,
    name: Name = None,
    norm_by_times: bool = False,
    layer_attr: Extras = None,
) -> Layer:
    """Connectionist temporal classification, of probabilities."""
    layer = _ctc("ctc", name, [input, label], size, layer_attr)
    layer.conf.norm_by_times = norm_by_times
    return layer


def warp_ctc_layer(
    input: Layer,
    label: Layer,
    size: int | None = None,
    name: Name = None,
    blank: int = 0,
    norm_by_times: bool = False,
    layer_attr: Extras = None,
) -> Layer:
    """Connectionist temporal classification, of raw scores."""
    layer = _ctc("warp_ctc", name, [input, label], size, layer_attr)
    fill(layer.conf, blank=blank, norm_by_times=norm_by_times)
    return layer


def nce_layer(
    input: Layer | Sequence[Layer],
    label: Layer,
    num_classes: int | None = None,
    param_attr: Attr | Sequence[Attr] = None,
    weight: Layer | None = None,
    num_neg_samples: int = 10,
    neg_distribution: Sequence[float] | None = None,
    name: Name = None,
    bias_attr: Bias = None,
    layer_attr: Extras = None,
) -> Layer:
    """Noise-contrastive estimation."""
    inputs, classes = several(input), whole("num_classes", num_classes or readable(label).size)
    read = [*inputs, label] if weight is None else [*inputs, label, weight]
    layer = add_layer("nce", named("nce_layer", name), read, 1, layer_attr, "sigmoid")
    fill(layer.conf, num_classes=classes, num_neg_samples=num_neg_samples)
    layer.conf.neg_sampling_dist.extend(() if neg_distribution is None else neg_distribution)
    for at, attr in enumerate(each_attr(param_attr, len(inputs))):
        add_weight(layer, at, [classes, inputs[at].size], attr)
    add_bias(layer, classes, bias_attr, usual=True)
    return layer
