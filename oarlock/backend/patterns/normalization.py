"""Batch, layer and RMS normalization, with the scale, bias, shortcut and ReLU that follow them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp

from oarlock.backend.kernels.normalization import BatchNorm, LayerNorm
from oarlock.backend.native.primitive import Arrays
from oarlock.backend.patterns.arithmetic import averaged, base_of, factors, parts, power
from oarlock.backend.patterns.match import FEWEST_VALUES, Match, Operand, is_float32
from oarlock.backend.patterns.views import View, long_axes


@dataclass(frozen=True)
class _Norm:
    """`x` less its mean, over its deviation, and then as much as has been found to follow.

    Attributes:
        means: The places where the program has the mean. RMS normalization has none.
        scales: Each with the exponent 1 or -1.
        by_channel: Whether it is batch normalization, where the weights go with the statistics.
    """

    x: View
    variance: View
    epsilon: float
    means: tuple[View, ...]
    scales: Sequence[tuple[View, int]] = ()
    bias: View | None = None
    shortcut: View | None = None
    relu: bool = False
    by_channel: bool = False

    @property
    def over(self) -> list[int]:
        return self.variance.repeated

    @property
    def kept(self) -> list[int]:
        return [axis for axis in long_axes(self.x.shape) if axis not in self.over]

    def takes_as_weight(self, view: View) -> bool:
        return view.varying <= set(self.kept if self.by_channel else self.over)


def normalization(view: View) -> Match | None:
    if not is_float32(view) or view.size < FEWEST_VALUES or not (norm := _with_epilogue(view)):
        return None
    rows, columns = (norm.over, norm.kept) if norm.by_channel else (norm.kept, norm.over)
    weights = [norm.bias, *(each for each, _ in norm.scales)]
    operands = [
        *(each and Operand(each, [rows, columns]) for each in (norm.x, norm.shortcut)),
        *(each and Operand(each, [columns]) for each in weights),
    ]
    extras = [[each.value for each in norm.means], [norm.variance.value]] * norm.by_channel
    return Match(partial(_compute, norm), operands, rows + columns, extras)


def _compute(norm: _Norm, x: Any, shortcut: Any, bias: Any, *scales: Any) -> Arrays:
    powers = [each ** it[1] for each, it in zip(scales, norm.scales, strict=True)]
    scale = reduce(jnp.multiply, powers) if powers else None
    if norm.by_channel:
        return BatchNorm(norm.epsilon, norm.relu)(x, scale, bias, shortcut)
    return LayerNorm(norm.epsilon, bool(norm.means))(x, scale, bias)


def _with_epilogue(view: View) -> _Norm | None:
    if (inner := view.after_relu()) is None:
        return _with_addends(view, 2)
    norm = None if inner.is_shared else _with_addends(inner, 2)
    return replace(norm, relu=True) if norm and norm.by_channel else None


def _with_addends(view: View, most: int) -> _Norm | None:
    for inner, addend in view.either_way("add") if most else ():
        norm = None if inner.is_shared or inner.repeated else _with_addends(inner, most - 1)
        if norm and not norm.shortcut:
            if not norm.bias and norm.takes_as_weight(addend):
                return replace(norm, bias=addend)
            if norm.by_channel and not addend.repeated:
                return replace(norm, shortcut=addend)
    return _scaled(view)


def _scaled(view: View) -> _Norm | None:
    for part in parts(view) if view.value.maker in ("mul", "div") else ():
        root = power(part) if part.repeated else None
        norm = _statistics(root[0]) if root and abs(root[1]) == 0.5 else None
        if root and norm and (found := _of_factors(view, norm, part, -1 if root[1] > 0 else 1)):
            return found
    return None


def _of_factors(view: View, norm: _Norm, root: View, exponent: int) -> _Norm | None:
    """If `view` has the centred `x` once, and the root of the variance once, to that exponent."""

    def is_subject(each: View) -> bool:
        if norm.means:
            return norm.x.equals(_centred(each, norm.over))
        # Flax takes a mean of 0 away.
        x, zero = each.operands("sub") or (each, None)
        return norm.x.equals(each) or (norm.x.equals(x) and zero is not None and zero.scalar() == 0)

    found = factors(view, lambda each: each.equals(root) or is_subject(each))
    subjects = [each for each in found if is_subject(each[0])]
    roots = [each for each in found if each[0].equals(root)]
    if [each[1] for each in subjects] != [1] or [each[1] for each in roots] != [exponent]:
        return None
    means = (*norm.means, subjects[0][0].operands("sub")[1]) if norm.means else ()
    norm = replace(norm, means=means, scales=[it for it in found if it not in subjects + roots])
    varying = set().union(*(each.varying for each, _ in norm.scales))
    # With no weights to tell by, statistics that are not of the first axis are those of channels.
    by_channel = varying == {*norm.kept} if varying else norm.kept[:1] > norm.over[:1]
    norm = replace(norm, by_channel=by_channel and len(norm.kept) == 1 and bool(means))
    is_wide = norm.by_channel or math.prod(view.shape[axis] for axis in norm.over) >= 8
    return norm if is_wide and all(norm.takes_as_weight(it) for it, _ in norm.scales) else None


def _statistics(view: View) -> _Norm | None:
    """If it is a variance or a mean square, plus a constant."""
    for variance, constant in view.either_way("add"):
        if (epsilon := constant.scalar()) is not None and (found := _spread(variance)):
            return None if found[0].repeated else _Norm(found[0], variance, epsilon, found[1])
    return None


def _spread(view: View) -> tuple[View, tuple[View, ...]] | None:
    for inner, floor in view.either_way("max"):
        if floor.scalar() == 0 and inner.repeated == view.repeated:
            return _spread(inner)
    if found := view.operands("sub"):
        x, mean = base_of(averaged(found[0]), 2), base_of(found[1], 2)
        is_alike = mean is not None and mean.repeated == found[0].repeated == view.repeated
        return (x, (mean,)) if x and mean and is_alike and x.equals(averaged(mean)) else None
    if (squared := base_of(averaged(view), 2)) is None:
        return None
    x = _centred(squared, view.repeated)
    return (x, (squared.operands("sub")[1],)) if x else (squared, ())


def _centred(view: View, over: list[int]) -> View | None:
    """If it is something less its own mean over these axes, that."""
    if not (found := view.operands("sub")) or found[1].repeated != over:
        return None
    return found[0] if found[0].equals(averaged(found[1])) else None
