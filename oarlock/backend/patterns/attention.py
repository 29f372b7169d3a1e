"""Attention: a product, any scale, bias and mask, a softmax, any dropout, and a second product."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp

from oarlock.backend.kernels.attention import Attention, JoinedAttention
from oarlock.backend.native.primitive import Arrays
from oarlock.backend.patterns.arithmetic import scaled
from oarlock.backend.patterns.graph import Node
from oarlock.backend.patterns.match import FEWEST_VALUES, Match, Operand, is_float32
from oarlock.backend.patterns.products import Factor, product_node, sides, widened
from oarlock.backend.patterns.slices import side_by_side
from oarlock.backend.patterns.views import View, long_axes

_DEEPEST = 5


@dataclass(frozen=True)
class _Scores:
    """A product in the axes of the weights, and what is done to it.

    Attributes:
        masks: Each with the value that it has where a score is shown.
        factors, gain: The weights after the softmax are multiplied by these.
        selects: Whether the factors are the masks of a `where`, which drops a NaN too.
    """

    product: View
    node: Node
    scale: float = 1
    biases: tuple[View, ...] = ()
    masks: tuple[tuple[View, bool], ...] = ()
    fill: float = -math.inf
    factors: tuple[View, ...] = ()
    gain: float = 1
    selects: bool = False


def attention(view: View) -> Match | None:
    if not (found := product_node(view, "dot_general")):
        return None
    first, second = sides(found[1], unrounded=True)
    for weights, values in ((first, second), (second, first)):
        if len(weights.summed) == 1 and weights.view.size >= FEWEST_VALUES:
            scores = _dropped(weights.view, weights.summed[0], _DEEPEST)
            if scores and (match := _match(found[0], scores, weights, values)):
                return match
    return None


def _dropped(view: View, key_axis: int, depth: int) -> _Scores | None:
    if not depth or view.repeated or not is_float32(view):
        return None
    if scores := _softmax(view, key_axis):
        return scores
    if (found := scaled(view)) and (scores := _dropped(found[0], key_axis, depth - 1)):
        return replace(scores, gain=scores.gain * found[1])
    choices, selects = list(view.either_way("mul")), False
    if (chosen := _selected(view)) and chosen[2:] == (True, 0):
        choices, selects = [chosen[:2]], True
    for inner, factor in choices:
        scores = _dropped(inner, key_axis, depth - 1)
        if scores and (not scores.factors or scores.selects == selects):
            return replace(scores, factors=(*scores.factors, factor), selects=selects)
    return None


def _selected(view: View) -> tuple[View, View, bool, float] | None:
    """For a `where` with a constant: the other choice, the mask, what shows that, the constant."""
    if len(found := view.operands("select_n")) == 3 and found[0].value.dtype == bool:
        for shown in (True, False):
            if (constant := found[2 - shown].scalar()) is not None:
                return found[1 + shown], found[0], shown, constant
    return None


def _softmax(view: View, key_axis: int) -> _Scores | None:
    view = view._replace(value=view.value.softmax or view.value)
    if not (found := view.operands("div")) or found[1].repeated != [key_axis]:
        return None
    if not (
        found[0].equals(found[1].reduced("reduce_sum")) and (powers := found[0].operands("exp"))
    ):
        return None
    if not (found := powers[0].operands("sub")) or found[1].repeated != [key_axis]:
        return None
    scores, largest = found[0], (found[1].operands("stop_gradient") or found[1:])[0]
    largest = next((a for a, b in largest.either_way("max") if b.scalar() == -math.inf), largest)
    return _scores(scores, _DEEPEST) if scores.equals(largest.reduced("reduce_max")) else None


def _scores(view: View, depth: int) -> _Scores | None:
    if product := product_node(view, "dot_general"):
        return _Scores(*product)
    if not depth or view.repeated:
        return None
    if (found := scaled(view)) and (scores := _scores(found[0], depth - 1)):
        return (
            None
            if scores.masks or scores.biases
            else replace(scores, scale=scores.scale * found[1])
        )
    if (chosen := _selected(view)) and (scores := _scores(chosen[0], depth - 1)):
        masked = replace(scores, masks=(*scores.masks, chosen[1:3]), fill=chosen[3])
        return masked if not scores.masks or scores.fill == masked.fill else None
    for inner, bias in view.either_way("add"):
        # A bias changes nothing of an infinite fill.
        if (scores := _scores(inner, depth - 1)) and scores.fill == -math.inf:
            return replace(scores, biases=(*scores.biases, bias))
    return None


def _match(result: View, scores: _Scores, weights: Factor, values: Factor) -> Match | None:
    """All operands are brought into the axes of the weights, with one more for a head's size."""
    shape, (key_axis,), product = weights.view.shape, weights.summed, scores.product
    q, k = sides(scores.node, unrounded=True)
    if product.places(q.places) == [key_axis]:
        q, k = k, q
    asking = [axis for axis in product.places(q.places) if axis in weights.free]
    sizes = [axis for axis in values.free if axis in long_axes(values.view.shape)]
    if (
        product.places(k.places) != [key_axis]
        or not asking
        or len(q.summed) != 1
        or len(sizes) != 1
    ):
        return None
    query_axis, size_axis = max(asking, key=shape.__getitem__), len(shape)
    outer = [axis for axis in long_axes(shape) if axis not in (query_axis, key_axis)]
    samples, heads = outer[:1], outer[1:]

    def operand(view: View, places: dict[int, int], size: int, length_axis: int) -> Operand:
        moved = view.moved(places | {size: size_axis}, (*shape, view.shape[size]))
        return Operand(moved, [samples, [length_axis], heads, [size_axis]])

    operands, scale = [], scores.scale
    for side, length_axis in ((q, query_axis), (k, key_axis)):
        in_product = zip(
            [*side.batch, *side.free], [*range(len(side.batch)), *side.places], strict=True
        )
        places = {own: place for own, axis in in_product for place in product.places([axis])}
        view, factor = (is_float32(side.view) and scaled(side.view)) or (side.view, 1)
        operands.append(operand(view, places, side.summed[0], length_axis))
        scale *= factor
    places = dict(zip([*values.batch, *values.summed], [*weights.batch, key_axis], strict=True))
    operands.append(operand(values.view, places, sizes[0], key_axis))
    # Keys that many groups of queries share, as a codebook is, would be copied for each group.
    most = max(weights.view.size, math.prod(operands[0].lengths))
    if any(math.prod(it.lengths) > max(most, math.prod(it.view.value.shape)) for it in operands):
        return None
    joined_shape = None
    if joined := side_by_side(operands):
        sample_count, length, head_count, size = operands[0].lengths
        operands, joined_shape = [joined], (sample_count, length, 3 * head_count, size)
    per_score = [*(mask for mask, _ in scores.masks), *scores.biases, *scores.factors]
    operands += [Operand(it, [samples, heads, [query_axis], [key_axis]], 3) for it in per_score]

    in_result = dict(zip(weights.batch, range(len(weights.batch)), strict=True))
    in_result.update(zip(weights.free, weights.places, strict=True))
    order = [in_result[axis] for axis in (*samples, query_axis, *heads)]
    compute = partial(_compute, replace(scores, scale=scale), joined_shape)
    return Match(compute, operands, result.places([*order, *values.places]))


def _compute(scores: _Scores, joined_shape: Sequence[int] | None, *arrays: Any) -> Arrays:
    def combined(function: Any, arrays: Sequence[Any]) -> Any:
        return reduce(function, arrays) if arrays else None

    kernel, count = Attention(scores.scale, scores.fill, scores.selects), len(scores.masks)
    given = [arrays[0].reshape(joined_shape)] if joined_shape else arrays[:3]
    others = arrays[len(given) :]
    masks = [it if shown else ~it for it, (_, shown) in zip(others, scores.masks, strict=False)]
    biases, factors = (
        others[count : count + len(scores.biases)],
        others[count + len(scores.biases) :],
    )
    (y,) = (JoinedAttention(kernel) if joined_shape else kernel)(
        *map(widened, given),
        combined(jnp.logical_and, masks),
        combined(jnp.add, biases),
        combined(jnp.multiply, [widened(each) for each in factors]),
    )
    return [y if scores.gain == 1 else y * scores.gain]
