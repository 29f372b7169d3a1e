"""The sizes of images and windows."""

import math
from typing import Any, NamedTuple

from oarlock.base.errors import ConfigError
from oarlock.compat.paddle.trainer_config_helpers.builder import (
    LayerOutput,
    readable,
    whole,
)
from oarlock.proto.model_config_pb2 import ConvConfig
from oarlock.topology.kinds.image.geometry import window_count


class Image(NamedTuple):
    """What a layer takes its input for."""

    channels: int
    height: int
    width: int

    def fields(self) -> dict[str, int]:
        """Under the names that the messages share."""
        return {"channels": self.channels, "img_size": self.width, "img_size_y": self.height}


def image_of(input: LayerOutput, num_channels: int | None, depth: int = 1) -> Image:
    """A layer with no height and width is taken to be square."""
    known = readable(input).num_filters if num_channels is None else num_channels
    if known is None:
        raise ConfigError(f"The channels of layer {input.name!r} are unknown. Give num_channels.")
    channels = whole("num_channels", known)
    pixels = readable(input).size // (channels * depth)
    width = input.width or math.isqrt(pixels) or 1
    image = Image(channels, input.height or pixels // width, width)
    if math.prod(image) * depth != input.size:
        raise ConfigError(
            f"Layer {input.name!r} has {input.size} values, which are not {channels} channel(s) of "
            f"{image.height} x {width}. Check num_channels, or give the data a height and a width."
        )
    return image


def y_and_x(name: str, given: Any, y: int | None, least: int = 1) -> tuple[int, int]:
    """`given` is the width, or a pair of width and height."""
    if y is None:
        given, y = given if isinstance(given, list | tuple) and len(given) == 2 else (given, given)
    return whole(f"{name}_y", y, least), whole(name, given, least)


def windows(length: int, span: int, stride: int, padding: int, *, ceil: bool = False) -> int:
    """How many windows fit along one axis."""
    if (span > length + 2 * padding and not ceil) or (
        count := window_count(length, span, stride, padding, ceil=ceil)
    ) < 1:
        raise ConfigError(f"A window of {span} does not fit {length} pixels, padded by {padding}.")
    return count


class Convolution(NamedTuple):
    """A convolution's message, its output, and its parameter's size and initial deviation."""

    conf: ConvConfig
    output: Image
    weights: int
    std: float


def convolution(
    image: Image,
    num_filters: int,
    groups: int,
    trans: bool,
    window: tuple[int, int],
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int] = (1, 1),
) -> Convolution:
    """The pairs are of height and width."""
    filters, groups = whole("num_filters", num_filters), whole("groups", groups)
    if filters % groups or image.channels % groups:
        raise ConfigError(
            f"{groups} groups must divide {image.channels} channels and {filters} filters."
        )
    spans = [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]
    axes = zip(image[1:], spans, stride, padding, strict=True)
    height, width = (
        whole("The output's side", (length - 1) * step + span - 2 * pad)
        if trans
        else windows(length, span, step, pad)
        for length, span, step, pad in axes
    )
    output = Image(filters, height, width)
    small, large = (image, output) if trans else (output, image)
    conf = ConvConfig(channels=image.channels, groups=groups, caffe_mode=True)
    conf.filter_channels = large.channels // groups
    conf.filter_size_y, conf.filter_size = window
    conf.stride_y, conf.stride = stride
    conf.padding_y, conf.padding = padding
    conf.output_y, conf.output_x = small[1:]
    conf.img_size_y, conf.img_size = large[1:]
    weights = small.channels * conf.filter_channels * math.prod(window)
    return Convolution(conf, output, weights, math.sqrt(2 / (window[1] ** 2 * image.channels)))
