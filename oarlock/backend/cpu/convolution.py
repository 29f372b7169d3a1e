"""A convolution as im2col, a matrix product, and col2im.

The backward pass for the input, and so a transposed convolution, is those three in reverse.
"""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.backend.cpu.stages import (
    Room,
    apart,
    is_split,
    stage,
    stage_on_rows,
    suits_cpu_kernels,
)
from oarlock.backend.cpu.windows import NONE, Table, Windows, image_table, inverse, take

# Beyond these, im2col takes too much memory, or col2im too long to compile.
_MOST_COPIED_VALUES = 1 << 25
_MOST_OVERLAPS = 49
# Copying a value takes as long as about this many multiplications in a matrix product.
_COST_OF_A_COPY = 16
# Up to so many terms a value, one loop over the image is quicker than im2col and a product.
_MOST_DIRECT_TERMS = 32
# Rows of a matrix that lie a multiple of this many values apart evict each other from the cache.
_CACHE_PERIOD = 512

Saved = tuple[jax.Array, jax.Array, jax.Array | None]
"""What the backward pass needs: the input or its im2col, the matrix and any bias."""


@dataclass(frozen=True)
class _Patches:
    """One side of the matrix product: [groups, its rows, pixels, samples], an image's im2col.

    Attributes:
        rows, columns: The windows that are laid out.
        backwards: The image is the result of the windows in `rows`, rather than what they cover.
        spare: How many pixels of zeros follow the others.
    """

    groups: int
    channels: int
    rows: Windows
    columns: Windows
    backwards: bool = False
    spare: int = 0

    @property
    def heights(self) -> tuple[int, int]:
        """Of the image, and of each copy."""
        heights = self.rows.length, self.rows.count
        return heights[::-1] if self.backwards else heights

    @property
    def image(self) -> tuple[int, int, int]:
        return self.channels, self.heights[0], self.columns.length

    @property
    def shape(self) -> tuple[int, int, int]:
        depth = self.channels // self.groups * self.rows.window * self.columns.window
        return self.groups, depth, self.heights[1] * self.columns.count + self.spare

    @property
    def is_the_image(self) -> bool:
        return not self.spare and all(
            axis == _whole(axis.length) for axis in (self.rows, self.columns)
        )

    def table(self) -> Table:
        ys = self.rows.pixels()
        if self.backwards:
            ys = np.concatenate([inverse(each, self.rows.length) for each in ys])
        table = image_table(ys, self.columns.pixels(), self.columns.length)
        by_tap = table.reshape(self.rows.window * self.columns.window, -1)
        return np.pad(by_tap, [(0, 0), (0, self.spare)], constant_values=NONE)


def _whole(length: int) -> Windows:
    return Windows(length, 1, 1, 0, length)


@stage_on_rows
def _im2col_rows(patches: _Patches, rows: jax.Array) -> jax.Array:
    return take(rows, patches.table(), patches.channels)


@stage_on_rows
def _col2im_rows(patches: _Patches, rows: jax.Array) -> jax.Array:
    uses = inverse(patches.table(), math.prod(patches.image[1:]))
    return reduce(jnp.add, (take(rows, each, patches.channels) for each in uses))


def _im2col(patches: _Patches, image: jax.Array) -> jax.Array:
    if patches.is_the_image:
        return image.reshape(*patches.shape, -1)
    return _im2col_rows(patches, patches.shape, image)


def _col2im(patches: _Patches, array: jax.Array) -> jax.Array:
    """For each pixel of the image, the sum of its entries in the patches."""
    if patches.is_the_image:
        return array.reshape(*patches.image, -1)
    return _col2im_rows(patches, patches.image, array)


@dataclass(frozen=True)
class Plan:
    """How one convolution is computed, for one batch size.

    Attributes:
        keeps_patches: The backward pass reuses the input's im2col, instead of repeating it.
    """

    source: _Patches
    target: _Patches
    keeps_patches: bool = False

    @property
    def is_direct(self) -> bool:
        """Whether the result is summed term by term, with im2col for the backward pass alone."""
        source = self.source
        few_terms = source.shape[1] <= _MOST_DIRECT_TERMS
        return (
            few_terms and self.target.is_the_image and not (source.backwards or source.is_the_image)
        )

    @property
    def copied_rows(self) -> int:
        return math.prod(self.source.shape) + math.prod(self.target.shape)

    @property
    def cost(self) -> int:
        products = math.prod(self.source.shape) * self.target.shape[1]
        return products + _COST_OF_A_COPY * self.copied_rows

    def apply(
        self,
        x: jax.Array,
        w: jax.Array,
        bias: jax.Array | None,
        *,
        transposed: bool,
        room: Room | None,
    ) -> jax.Array:
        """`w` is [filters, channels / groups, height, width], also where it is `transposed`.

        Only training has `room`. Its backward pass is written out, which rules out forward mode.
        """
        source, target = self.source, self.target
        matrix = w.swapaxes(1, 2) if target.backwards else w
        matrix = matrix.reshape(source.groups, target.shape[1], source.shape[1])
        if transposed:
            source, target, matrix = target, source, matrix.swapaxes(1, 2)
        # Sums of bfloat16 would round at every term, and a bfloat16 result would round the bias.
        wide = jnp.result_type(x, w, jnp.float32)
        plan = Plan(source, target)
        if room and not plan.is_direct and not source.is_the_image:
            plan = replace(plan, keeps_patches=room.take(math.prod(source.shape) * x.shape[-1]))
        arrays = [None if each is None else each.astype(wide) for each in (x, matrix, bias)]
        y: jax.Array = _trained(plan, *arrays) if room else _forward(plan, *arrays)[0]
        return y


def plan_for(
    batch: jax.Array, groups: int, channels: int, filters: int, rows: Windows, columns: Windows
) -> Plan | None:
    """The cheapest plan, or None where XLA's own convolution is the better choice."""
    overlaps = math.prod(-(-each.window // each.stride) for each in (rows, columns))
    if not suits_cpu_kernels(batch) or overlaps > _MOST_OVERLAPS:
        return None
    inputs, outputs = partial(_Patches, groups, channels), partial(_Patches, groups, filters)
    plans = [Plan(inputs(rows, columns), outputs(_whole(rows.count), _whole(columns.count)))]
    if rows.stride == 1:
        # Windows along the width before the product, and along the height after it: a 3 x 3 filter
        # then needs three copies on each side, rather than nine and one.
        after = outputs(rows, _whole(columns.count), backwards=True)
        plans.append(Plan(inputs(_whole(rows.length), columns), after))
    plan, samples = min(plans, key=lambda each: each.cost), len(batch)
    if plan.copied_rows * samples > _MOST_COPIED_VALUES:
        return None
    if _needs_spare_pixel(plan.source, samples):
        return Plan(replace(plan.source, spare=1), replace(plan.target, spare=1))
    return plan


def _needs_spare_pixel(patches: _Patches, samples: int) -> bool:
    _, depth, pixels = patches.shape
    return min(depth, pixels) >= 32 and pixels * samples % _CACHE_PERIOD == 0


@stage
def _product(_: None, matrix: jax.Array, patches: jax.Array) -> jax.Array:
    return jnp.einsum("gok,gkpn->gopn", matrix, patches)


@stage
def _outer_product(_: None, first: jax.Array, second: jax.Array) -> jax.Array:
    # Summing over two axes costs a transposition, but merging them would gather a split batch.
    if not is_split(first, second):
        first, second = (each.reshape(*each.shape[:2], -1) for each in (first, second))
    summed = range(2, first.ndim)
    return jax.lax.dot_general(first, second, ((summed, summed), ((0,), (0,))))


@stage
def _directly(plan: Plan, x: jax.Array, matrix: jax.Array, bias: jax.Array | None) -> jax.Array:
    rows, columns = plan.source.rows, plan.source.columns
    # Padding inside the loop would keep it from being vectorised.
    x = apart(lambda x: columns.padded(rows.padded(x, 1, 0), 2, 0))(x)
    x = x.reshape(len(matrix), -1, *x.shape[1:])
    lines = [line for image in jnp.split(x, x.shape[1], 1) for line in rows.cut(image, 2)]
    taps = [tap for line in lines for tap in columns.cut(line, 3)]
    terms = [tap * matrix[:, :, at, None, None, None] for at, tap in enumerate(taps)]
    # Two sums keep the processor's adders busier than one.
    y = reduce(jnp.add, [reduce(jnp.add, half) for half in (terms[::2], terms[1::2]) if half])
    return _biased(y.reshape(-1, *y.shape[2:]), bias)


def _biased(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else y + bias


def _forward(plan: Plan, x: Any, matrix: Any, bias: Any) -> tuple[jax.Array, Saved]:
    if plan.is_direct:
        return _directly(plan, x, matrix, bias), (x, matrix, bias)
    patches = _im2col(plan.source, x)
    y = _biased(_col2im(plan.target, _product(None, matrix, patches)), bias)
    return y, (patches if plan.keeps_patches else x, matrix, bias)


@stage
def _matrix_gradient(plan: Plan, x: jax.Array, d_patches: jax.Array) -> jax.Array:
    """As a stage, it does not repeat the im2col of `x` until that is needed."""
    patches = x if plan.keeps_patches else _im2col(plan.source, x)
    # XLA repacks the second factor, so that is better the smaller one.
    if patches.shape[1] < d_patches.shape[1]:
        return _outer_product(None, d_patches, patches)
    return _outer_product(None, patches, d_patches).swapaxes(1, 2)


def _backward(plan: Plan, saved: Saved, d_y: jax.Array) -> Saved:
    x, matrix, bias = saved
    d_patches = _im2col(plan.target, d_y)
    d_x = _col2im(plan.source, _product(None, matrix.swapaxes(1, 2), d_patches))
    if bias is not None:
        bias = d_y.sum([at for at, size in enumerate(bias.shape) if size == 1], keepdims=True)
    return d_x, _matrix_gradient(plan, x, d_patches), bias


_trained = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0,))
_trained.defvjp(_forward, _backward)
