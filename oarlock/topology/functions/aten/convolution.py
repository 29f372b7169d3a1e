"""Convolutions of any rank, on [batch, channels, ...]."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from oarlock.topology.functions.aten.registry import operator


def per_axis(setting: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """One number stands for all axes."""
    values = (setting,) if isinstance(setting, int) else tuple(setting)
    return values * rank if len(values) == 1 else values


@operator("convolution", whole=True)
def convolution(
    input: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    rank = weight.ndim - 2
    stride, padding, dilation = (per_axis(each, rank) for each in (stride, padding, dilation))
    pads, spread = [(each, each) for each in padding], None
    if transposed:
        channels, filters, *window = weight.shape
        weight = weight.reshape(groups, channels // groups, filters, *window).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(groups * filters, -1, *window), range(2, rank + 2))
        reach = [d * (k - 1) - p for d, k, p in zip(dilation, window, padding, strict=True)]
        extra = per_axis(output_padding, rank)
        pads = [(each, each + more) for each, more in zip(reach, extra, strict=True)]
        stride, spread = (1,) * rank, stride
    y = lax.conv_general_dilated(
        input, weight, stride, pads, spread, dilation, feature_group_count=groups
    )
    return y if bias is None else y + bias.reshape(1, -1, *(1,) * rank)


@operator("col2im", whole=True)
def col2im(
    self: Array,
    output_size: Sequence[int],
    kernel_size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Array:
    settings = (per_axis(each, 2) for each in (output_size, kernel_size, dilation, padding, stride))
    rows, columns = (
        d * jnp.arange(k)[:, None]
        + s * jnp.arange((n + 2 * p - d * (k - 1) - 1) // s + 1)[None]
        - p
        for n, k, d, p, s in zip(*settings, strict=True)
    )
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    taps = jnp.broadcast_shapes(rows.shape, columns.shape)
    outer = (*self.shape[:-2], self.shape[-2] // (taps[0] * taps[1]))
    image = jnp.zeros((*outer, *per_axis(output_size, 2)), self.dtype).at[..., rows, columns]
    return image.add(self.reshape(*outer, *taps), mode="drop", wrap_negative_indices=False)
