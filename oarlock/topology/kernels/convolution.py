"""A convolution in three moves: copy rows, multiply by a matrix, add rows up.

The gradient for the input, and so a transposed convolution, is the same three moves backwards.
"""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.topology.kernels.stages import is_split, stage, stage_on_rows, suits_cpu_kernels
from oarlock.topology.kernels.windows import NONE, Table, Windows, image_table, inverse, take

# Beyond these, the copies take too much memory, or their sum too long to compile.
_MOST_COPIED_VALUES = 1 << 25
_MOST_OVERLAPS = 49
# Copying a value takes as long as about this many multiplications in a matrix product.
_COST_OF_A_COPY = 16
# Rows of a matrix that lie a multiple of this many values apart evict each other from the cache.
_CACHE_PERIOD = 512


@dataclass(frozen=True)
class _Copies:
    """One side of the matrix product: [groups, its rows, pixels, samples], copied from an image.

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
        copies = self.channels // self.groups * self.rows.window * self.columns.window
        return self.groups, copies, self.heights[1] * self.columns.count + self.spare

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
def _spread_rows(copies: _Copies, rows: jax.Array) -> jax.Array:
    return take(rows, copies.table(), copies.channels)


@stage_on_rows
def _collect_rows(copies: _Copies, rows: jax.Array) -> jax.Array:
    uses = inverse(copies.table(), math.prod(copies.image[1:]))
    return reduce(jnp.add, (take(rows, each, copies.channels) for each in uses))


def _spread(copies: _Copies, image: jax.Array) -> jax.Array:
    if copies.is_the_image:
        return image.reshape(*copies.shape, -1)
    return _spread_rows(copies, copies.shape, image)


def _collect(copies: _Copies, array: jax.Array) -> jax.Array:
    """For each pixel of the image, the sum of its copies."""
    if copies.is_the_image:
        return array.reshape(*copies.image, -1)
    return _collect_rows(copies, copies.image, array)


@dataclass(frozen=True)
class Plan:
    """How one convolution is computed, for one batch size."""

    source: _Copies
    target: _Copies

    @property
    def copied_rows(self) -> int:
        return math.prod(self.source.shape) + math.prod(self.target.shape)

    @property
    def cost(self) -> int:
        products = math.prod(self.source.shape) * self.target.shape[1]
        return products + _COST_OF_A_COPY * self.copied_rows

    def apply(self, x: jax.Array, w: jax.Array, *, transposed: bool, training: bool) -> jax.Array:
        """`w` is [filters, channels / groups, height, width], also where it is `transposed`."""
        source, target = self.source, self.target
        matrix = w.swapaxes(1, 2) if target.backwards else w
        matrix = matrix.reshape(source.groups, target.shape[1], source.shape[1])
        if transposed:
            source, target, matrix = target, source, matrix.swapaxes(1, 2)
        # Sums of bfloat16 would round at every term.
        wide = jnp.result_type(x, w, jnp.float32)
        # A written-out gradient rules out forward mode, so only training has one.
        function = _trained if training else _filtered
        y: jax.Array = function(Plan(source, target), x.astype(wide), matrix.astype(wide))
        return y.astype(jnp.result_type(x, w))


def plan_for(
    batch: jax.Array, groups: int, channels: int, filters: int, rows: Windows, columns: Windows
) -> Plan | None:
    """The cheapest plan, or None where XLA's own convolution is the better choice."""
    overlaps = math.prod(-(-each.window // each.stride) for each in (rows, columns))
    if not suits_cpu_kernels(batch) or overlaps > _MOST_OVERLAPS:
        return None
    inputs, outputs = partial(_Copies, groups, channels), partial(_Copies, groups, filters)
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


def _needs_spare_pixel(copies: _Copies, samples: int) -> bool:
    _, depth, pixels = copies.shape
    return min(depth, pixels) >= 32 and pixels * samples % _CACHE_PERIOD == 0


@stage
def _product(_: None, matrix: jax.Array, copies: jax.Array) -> jax.Array:
    return jnp.einsum("gok,gkpn->gopn", matrix, copies)


@stage
def _outer_product(_: None, first: jax.Array, second: jax.Array) -> jax.Array:
    # Summing over two axes costs a transposition, but merging them would gather a split batch.
    if not is_split(first, second):
        first, second = (each.reshape(*each.shape[:2], -1) for each in (first, second))
    summed = range(2, first.ndim)
    return jax.lax.dot_general(first, second, ((summed, summed), ((0,), (0,))))


def _filtered(plan: Plan, x: jax.Array, matrix: jax.Array) -> jax.Array:
    return _collect(plan.target, _product(None, matrix, _spread(plan.source, x)))


@stage
def _matrix_gradient(plan: Plan, x: jax.Array, d_copies: jax.Array) -> jax.Array:
    """Copying `x` again is cheaper than keeping its copies. As a stage, it is not done early."""
    copies = _spread(plan.source, x)
    # XLA repacks the second factor, so that is better the smaller one.
    if copies.shape[1] < d_copies.shape[1]:
        return _outer_product(None, d_copies, copies)
    return _outer_product(None, copies, d_copies).swapaxes(1, 2)


def _backward(
    plan: Plan, saved: tuple[jax.Array, jax.Array], d_y: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, matrix = saved
    d_copies = _spread(plan.target, d_y)
    d_x = _collect(plan.source, _product(None, matrix.swapaxes(1, 2), d_copies))
    return d_x, _matrix_gradient(plan, x, d_copies)


_trained = jax.custom_vjp(_filtered, nondiff_argnums=(0,))
_trained.defvjp(lambda plan, x, matrix: (_filtered(plan, x, matrix), (x, matrix)), _backward)
