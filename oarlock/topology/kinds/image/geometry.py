"""The geometry that image layers share."""

import math
from typing import Any

from oarlock.base.checks import whole_number
from oarlock.base.errors import ArgumentError
from oarlock.proto import LayerConfig
from oarlock.topology.builder.node import Layer
from oarlock.topology.kinds.base import LayerKind, layer_error

Image = tuple[int, int, int]
Pair = tuple[int, int]
Extent = int | tuple[int, int]

_LARGEST = 2**31 - 1


def height_and_width(name: str, given: Extent, height: int | None, least: int = 1) -> Pair:
    """Read an argument as Paddle does: a number, a (width, height) pair, or with `name_y`."""
    width: object = given
    if isinstance(given, tuple | list):
        if len(given) != 2 or height is not None:
            raise ArgumentError(
                f"{name} must be one number, or a (width, height) pair with no {name}_y."
            )
        width, height = given
    x = whole_number(name, width, least, _LARGEST)
    return (x if height is None else whole_number(f"{name}_y", height, least, _LARGEST), x)


def image_for_builder(conf: LayerConfig, input: Layer, num_channels: int | None) -> Image:
    """The (channels, height, width) of a builder's input. A flat input is taken to be square."""
    if num_channels is not None:
        whole_number("num_channels", num_channels)
    if len(input.shape) == 3:
        channels, height, width = input.shape
        if num_channels not in (None, channels):
            raise layer_error(
                conf, f"has num_channels={num_channels}, but its input has {channels}."
            )
        return channels, height, width
    side = math.isqrt(input.size // num_channels) if num_channels else 0
    if not num_channels or num_channels * side * side != input.size:
        raise layer_error(
            conf,
            f"needs an image, but its input has shape {input.shape}. Give the data layer a height "
            "and a width, or give this layer the num_channels of a square image.",
        )
    return num_channels, side, side


def image_input(kind: LayerKind, index: int, recorded: Image) -> Image:
    """An input's (channels, height, width). As in Paddle, its own overrides the recorded one."""
    spec = kind.real_input(index)
    if len(spec.shape) == 3 and spec.shape[0] == recorded[0]:
        return recorded[0], spec.shape[1], spec.shape[2]
    if math.prod(recorded) != spec.size:
        raise kind.error(
            f"expects images of {' x '.join(map(str, recorded))} values, but its "
            f"{kind.input_name(index)} has shape {spec.shape}."
        )
    return recorded


def y_and_x(conf: Any, y: str, x: str) -> Pair:
    """Two fields of a message. The height falls back to the width where it is absent."""
    return getattr(conf, y if conf.HasField(y) else x), getattr(conf, x)


def window_count(length: int, window: int, stride: int, padding: int, *, ceil: bool) -> int:
    """How many windows fit along one axis. With `ceil`, the last may hang over the edge."""
    room = length + 2 * padding - window
    return (-(-room // stride) if ceil else room // stride) + 1
