"""What a pattern gives: a kernel, where its operands come from, and how its result is laid out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from oarlock.backend.native.primitive import Arrays
from oarlock.backend.patterns.graph import Value
from oarlock.backend.patterns.views import View, whole

FEWEST_VALUES = 1 << 12
"""For smaller arrays, XLA's fused loops are as quick as calling a kernel."""


class Operand(NamedTuple):
    """A view, with each group of its axes merged into one. The groups hold all that it varies on.

    Attributes:
        may_repeat: How many of the first groups get the length 1, if it does not vary on them.
    """

    view: View
    groups: Sequence[Sequence[int]]
    may_repeat: int = 0

    @property
    def kept(self) -> list[Sequence[int]]:
        """The groups, of which those that may repeat and do are empty."""
        return [
            [] if at < self.may_repeat and self.view.varying.isdisjoint(group) else group
            for at, group in enumerate(self.groups)
        ]

    @property
    def lengths(self) -> list[int]:
        return [math.prod(self.view.shape[axis] for axis in group) for group in self.kept]


def in_order(view: View, axes: Sequence[int]) -> Operand:
    """The view, transposed."""
    return Operand(view, [[axis] for axis in axes])


def as_it_is(value: Value) -> Operand:
    return in_order(whole(value), range(len(value.shape)))


@dataclass(frozen=True)
class Match:
    """A way to compute the value at which a pattern started.

    Attributes:
        compute: Takes an array, or None, for each operand. Its first result is the value.
        order: The value's long axes, in the order that this result has them.
        extras: The values that the further results are, as far as the program has them.
        is_elementwise: Whether it takes its one operand in any order of the axes.
    """

    compute: Callable[..., Arrays]
    operands: Sequence[Operand | None]
    order: Sequence[int]
    extras: Sequence[Sequence[Value]] = ()
    is_elementwise: bool = False


Pattern = Callable[[View], Match | None]


def is_float32(view: View) -> bool:
    return bool(view.value.dtype == jnp.float32)


def before_cast(view: View, dtype: Any) -> View:
    """If it was converted from that type, what from. Otherwise itself."""
    found = view.operands("convert_element_type")
    return found[0] if found and found[0].value.dtype == dtype else view
