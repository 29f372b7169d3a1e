"""Where the pixels of one top of a `NetSpec` lie in another, as fully convolutional nets need.

A map is `(axis, scale, shift)`, and takes the coordinate `x` to `scale * x + shift`. `axis` is the
last before the spatial ones, or None if any will do. The others have an entry for each spatial
axis, or one for all.
"""

from typing import Any

import numpy as np

from oarlock.base.errors import ConfigError
from oarlock.compat.caffe.net_spec import Function, Top, layers

__all__ = [
    "AxisMismatchException",
    "UndefinedMapException",
    "compose",
    "conv_params",
    "coord_map",
    "coord_map_from_to",
    "crop",
    "crop_params",
    "inverse",
]

Map = tuple[Any, Any, Any]

PASS_THROUGH_LAYERS = """
AbsVal BatchNorm Bias BNLL Clip Dropout Eltwise ELU Exp Log LRN MVN Normalize Power PReLU ReLU Scale
ShuffleChannel Sigmoid Split Swish TanH Threshold
""".split()  # noqa: SIM905

_SAME: Map = None, 1, 0


class UndefinedMapException(ConfigError, RuntimeError):
    """A layer has no map, or two tops are joined by none."""


class AxisMismatchException(ConfigError):
    """Two maps differ in which axes are the spatial ones."""


class _UncroppableError(ConfigError, AssertionError):
    pass


def conv_params(fn: Function) -> tuple[int, Any, Any, Any]:
    """The axis, stride, dilated kernel size and padding of a convolution or a pooling."""
    given = {**fn.params, **fn.params.get("convolution_param", fn.params.get("pooling_param", {}))}

    def by_axis(name: str, stem: str, default: int) -> Any:
        if f"{stem}_h" in given or f"{stem}_w" in given:
            return np.array([given.get(f"{stem}_{axis}", default) for axis in "hw"])
        return np.atleast_1d(given.get(name, default))

    if not (kernel := by_axis("kernel_size", "kernel", 0)).all():
        raise UndefinedMapException(f"This {fn.type_name} layer has no kernel_size, and so no map.")
    span = (kernel - 1) * by_axis("dilation", "dilation", 1) + 1
    return given.get("axis", 1), by_axis("stride", "stride", 1), span, by_axis("pad", "pad", 0)


def crop_params(fn: Function) -> tuple[int, Any]:
    """The first axis that a Crop layer cuts, and its offsets."""
    given = {**fn.params, **fn.params.get("crop_param", {})}
    return given.get("axis", 2), np.atleast_1d(given.get("offset", 0))


def coord_map(fn: Function) -> Map:
    """The map from a layer's bottom to its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _SAME
    if fn.type_name == "Crop":
        axis, offset = crop_params(fn)
        return axis - 1, 1, -offset
    if fn.type_name not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        raise UndefinedMapException(f"A {fn.type_name} layer has no map of coordinates.")
    axis, stride, span, pad = conv_params(fn)
    to_centre = axis, stride, (span - 1) / 2 - pad
    return to_centre if fn.type_name == "Deconvolution" else inverse(to_centre)


def compose(base_map: Map, next_map: Map) -> Map:
    """The map that applies `next_map`, and then `base_map`."""
    (axis, scale, shift), (inner_axis, inner_scale, inner_shift) = base_map, next_map
    if None not in (axis, inner_axis) and axis != inner_axis:
        raise AxisMismatchException(
            f"One map starts after axis {axis}, and one after {inner_axis}."
        )
    return inner_axis if axis is None else axis, scale * inner_scale, scale * inner_shift + shift


def inverse(coord_map: Map) -> Map:
    """The map that undoes this one."""
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def _maps_into(end: Top) -> dict[Top, Map]:
    """From each top that leads to `end` through layers with maps, the nearest first."""
    maps, reached = {end: _SAME}, [end]
    for top in reached:
        try:
            own = compose(maps[top], coord_map(top.fn))
        except UndefinedMapException:
            continue
        # A Crop takes only a shape from its second bottom.
        for bottom in top.fn.inputs[: 1 if top.fn.type_name == "Crop" else None]:
            if bottom not in maps:
                maps[bottom] = own
                reached.append(bottom)
    return maps


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """The map from one top to another, by way of a top that both come from."""
    sources = _maps_into(top_from)
    for top, onward in _maps_into(top_to).items():
        if top in sources:
            return compose(onward, inverse(sources[top]))
    raise UndefinedMapException("The two tops come from no common one through layers with maps.")


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer that cuts `top_from` to the pixels of `top_to`.

    Example:
        n.score = crop(n.upscore, n.data)
    """
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offsets = np.round(-np.atleast_1d(shift))
    if not np.allclose(scale, 1):
        raise _UncroppableError(f"No crop aligns tops whose scales differ by {scale}.")
    if (offsets < 0).any() or not np.allclose(offsets, -shift):
        raise _UncroppableError(
            f"A crop's offset is whole and at least 0, but these need {-shift}."
        )
    settings = {"axis": 2 if axis is None else axis + 1, "offset": offsets.astype(int).tolist()}
    cropped: Top = layers.Crop(top_from, top_to, crop_param=settings)
    return cropped
