"""An elementwise update of large arrays, which is checked first and then made in place."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from oarlock.backend.native.library import call
from oarlock.backend.native.primitive import Arrays, ForwardOnly

OPERATIONS = ("add", "sub", "mul", "div", "max", "min", "sqrt", "rsqrt", "neg", "abs", "sign")
"""By their names in `jax.lax`. The first six take two operands."""
MOST_ARRAYS, MOST_VALUES = 16, 96


@dataclass(frozen=True)
class Equation:
    """Values are numbered: first the arrays, then the single numbers, then what each step gives.

    Attributes:
        steps: Each is a place in OPERATIONS, and the numbers of two values.
        results: The values that replace the first arrays.
        is_small: Whether it leaves a core to the reader.
        has_product: Whether the last array is given as the factors `a` and `b` of `a.T @ b`.
    """

    arrays: int
    numbers: int
    steps: tuple[tuple[int, int, int], ...]
    results: tuple[int, ...]
    is_small: bool = False
    has_product: bool = False

    @property
    def settings(self) -> list[int]:
        flags = self.is_small, self.has_product
        counts = *flags, self.arrays, self.numbers, len(self.steps), len(self.results)
        return [*counts, *(each for step in self.steps for each in step), *self.results]

    def plainly(self, operands: Arrays) -> list[Any]:
        *values, numbers = operands[: self.arrays + self.has_product + 1]
        if self.has_product:
            values[-2:] = [(values[-2].T @ values[-1]).reshape(values[0].shape)]
        values.extend(numbers)
        for operation, *places in self.steps:
            given = [values[at] for at in places[: 1 + (operation < 6)]]
            values.append(getattr(lax, OPERATIONS[operation])(*given))
        return [values[at] for at in self.results]


@dataclass(frozen=True)
class UpdateCheck(ForwardOnly):
    """[0], or [NaN] if a result would not be finite.

    Its operands are arrays of one shape, an array of the single numbers, and None or the arrays'
    `Range`s. It reads no array if those leave no doubt.
    """

    equation: Equation

    def plain(self, *operands: Any) -> Arrays:
        finite = jnp.stack([jnp.isfinite(it).all() for it in self.equation.plainly(operands)])
        return [jnp.where(finite.all(), jnp.zeros(1, jnp.float32), jnp.nan)]

    def forward(self, *operands: Any) -> Arrays:
        return call("update_check", [(1,)], operands, self.equation.settings)


@dataclass(frozen=True)
class Update(ForwardOnly):
    """The results or, unless a last operand is [0], the arrays that they would replace.

    Attributes:
        gives_ranges: Whether one more array has bounds on each of the results, which are finite.
    """

    equation: Equation
    gives_ranges: bool = False

    def plain(self, *operands: Any) -> Arrays:
        pairs = zip(self.equation.plainly(operands), operands, strict=False)
        found = [jnp.where(operands[-1] == 0, new, old) for new, old in pairs]
        return [*found, unknown_ranges(len(found))] if self.gives_ranges else found

    def forward(self, *operands: Any) -> Arrays:
        count, settings = len(self.equation.results), self.equation.settings
        shapes = [*[operands[0].shape] * count, (count, 2) if self.gives_ranges else None]
        return call("update", shapes, operands, settings, in_place=count)[
            : count + self.gives_ranges
        ]


@dataclass(frozen=True)
class Range(ForwardOnly):
    """The least and the greatest value of a finite array."""

    def plain(self, array: Any) -> Arrays:
        return [jnp.stack([array.min(), array.max()])]

    def forward(self, array: Any) -> Arrays:
        return call("range", [(2,)], [array])


def unknown_ranges(count: int) -> Any:
    """Those of so many arrays that may hold anything."""
    return np.tile(np.array([-np.inf, np.inf], np.float32), (count, 1))
