"""Two-dimensional convolution, of images with the channels last."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from oarlock.backend.kernels.product import column_sums
from oarlock.backend.native.library import call
from oarlock.backend.native.primitive import Arrays, Kernel

Pair = tuple[int, int]

_LAYOUTS = ("NHWC", "HWIO", "NHWC")
# With fewer, transforming the images takes longer than the products that it saves.
_FEWEST_WINOGRAD_CHANNELS = 8
# One kernel gives both gradients where transforms are most of the work, and it has enough tasks.
_MOST_SHARING_CHANNELS, _FEWEST_SHARING_TILES = 48, 768


def _tiles(images: Sequence[int], taps: int) -> int:
    """Those of Winograd's algorithm, in [samples, height, width]."""
    return images[0] * math.prod(-(-length // (7 - taps)) for length in images[1:])


@dataclass(frozen=True)
class Convolution(Kernel):
    """Of [samples, height, width, channels] with [height, width, channels / groups, filters].

    Attributes:
        padding: For each axis, the zeros before and after. None is negative.
        exact: Whether Winograd's algorithm is ruled out, which rounds a few times as much.
    """

    stride: Pair
    padding: tuple[Pair, Pair]
    dilation: Pair = (1, 1)
    exact: bool = False

    def plain(self, x: Any, w: Any, bias: Any = None) -> Arrays:
        y = jax.lax.conv_general_dilated(
            x, w, self.stride, self.padding, None, self.dilation, _LAYOUTS, x.shape[3] // w.shape[2]
        )
        return [y if bias is None else y + bias[None, None, None]]

    def forward(self, x: Any, w: Any, bias: Any = None) -> Arrays:
        return [self._call("", x.shape, w.shape, self._result(x.shape, w.shape), [x, w, bias])]

    def takes_addend(self, *, backward: bool) -> bool:
        return backward

    def backward(
        self, operands: Arrays, kept: Arrays, d: Arrays, wanted: Sequence[bool], addend: Any = None
    ) -> Arrays:
        (x, w, *_), (d_y,) = operands, d
        if all(wanted[:2]) and self._shares_transforms(x.shape, w.shape):
            given = [x, w, d_y, addend]
            d_x, d_w = call("winograd_gradients", [x.shape, w.shape], given, self._settings())
        else:
            d_x = self.input_gradient(d_y, w, x.shape, addend) if wanted[0] else None
            d_w = self.filter_gradient(x, d_y, w.shape) if wanted[1] else None
        return [d_x, d_w, column_sums(d_y) if any(wanted[2:]) else None][: len(operands)]

    def input_gradient(self, d_y: Any, w: Any, shape: Sequence[int], addend: Any = None) -> Any:
        """Natively, for images of that shape."""
        return self._call("_input_gradient", shape, w.shape, shape, [d_y, w, addend])

    def filter_gradient(self, x: Any, d_y: Any, shape: Sequence[int]) -> Any:
        """Natively, for filters of that shape."""
        return self._call("_filter_gradient", x.shape, shape, shape, [x, d_y])

    def algorithm(self, x: Sequence[int], w: Sequence[int], part: str = "") -> str:
        """The library's name of the quickest, for images and filters of these shapes."""
        samples, *extent, filters = self._result(x, w)
        if w[2] == 1 and x[3] == filters:
            return "depthwise"
        taps = 5 if w[0] == 5 else 3
        is_common = (*w[:3], *self.stride, *self.dilation) == (taps, taps, x[3], 1, 1, 1, 1)
        # Larger filters repay the transforms, however few they are.
        width = min(x[3], filters) if taps == 3 else x[3]
        if self.exact or not is_common or width < _FEWEST_WINOGRAD_CHANNELS:
            return "direct"
        # For each channel and filter. Transforming the filters costs as much as 24 tiles do.
        tiles = _tiles(x[:3] if part == "_input_gradient" else (samples, *extent), taps)
        return "winograd" if 48 * (tiles + 24) < taps**2 * samples * math.prod(extent) else "direct"

    def _shares_transforms(self, x: Sequence[int], w: Sequence[int]) -> bool:
        """Whether both gradients are quicker by one kernel, whose tiles are those of the images."""
        return (
            {self.algorithm(x, w, it) for it in ("", "_input_gradient")} == {"winograd"}
            and 5 * math.prod(self._result(x, w)[1:3]) >= 4 * math.prod(x[1:3])
            and max(w[2:]) <= _MOST_SHARING_CHANNELS
            and _tiles(x[:3], w[0]) >= _FEWEST_SHARING_TILES
        )

    def _settings(self) -> list[int]:
        axes = zip(self.stride, self.dilation, self.padding, strict=True)
        return [each for s, d, pads in axes for each in (s, d, pads[0])]

    def _result(self, x: Sequence[int], w: Sequence[int]) -> tuple[int, ...]:
        axes = zip(x[1:3], w[:2], self.stride, self.dilation, self.padding, strict=True)
        extent = [(n + sum(pads) - (k - 1) * d - 1) // s + 1 for n, k, s, d, pads in axes]
        return x[0], *extent, w[3]

    def _call(
        self, part: str, x: Sequence[int], w: Sequence[int], result: Sequence[int], operands: Arrays
    ) -> Any:
        return call(self.algorithm(x, w, part) + part, [result], operands, self._settings())[0]


@dataclass(frozen=True)
class TransposedConvolution(Kernel):
    """The gradient of a `convolution` for its images, whose shape is `result`."""

    convolution: Convolution
    result: tuple[int, ...]

    def plain(self, x: Any, w: Any) -> Arrays:
        images = jax.ShapeDtypeStruct(self.result, x.dtype)  # type: ignore[no-untyped-call]
        found: Arrays = jax.linear_transpose(lambda y: self.convolution.plain(y, w)[0], images)(x)
        return found

    def forward(self, x: Any, w: Any) -> Arrays:
        return [self.convolution.input_gradient(x, w, self.result)]

    def backward(self, operands: Arrays, kept: Arrays, d: Arrays, wanted: Sequence[bool]) -> Arrays:
        (x, w), (d_y,) = operands, d
        d_w = self.convolution.filter_gradient(d_y, x, w.shape)
        return [*self.convolution.forward(d_y, w), d_w]
