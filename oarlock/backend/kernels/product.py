"""The product of two matrices, plus a bias."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.backend.native.library import call
from oarlock.backend.native.primitive import Arrays, Kernel


@dataclass(frozen=True)
class Product(Kernel):
    """`a @ b + bias` in float32, for factors in float32 or bfloat16.

    Attributes:
        a_transposed, b_transposed: Whether that factor is given as its transpose.
        rounded: Whether the factors are rounded to bfloat16, as are those of the backward pass.
        is_small: Whether it leaves a core to the reader, for float32 factors that fit in a cache.
    """

    a_transposed: bool = False
    b_transposed: bool = False
    rounded: bool = False
    is_small: bool = False

    def plain(self, a: Any, b: Any, bias: Any = None) -> Arrays:
        a, b = (each.astype(jnp.bfloat16 if self.rounded else jnp.float32) for each in (a, b))
        summed = (int(not self.a_transposed),), (int(self.b_transposed),)
        y = jax.lax.dot_general(a, b, (summed, ((), ())), preferred_element_type=jnp.float32)
        return [y if bias is None else y + bias[None]]

    def takes_addend(self, *, backward: bool) -> bool:
        return not self.is_small

    def forward(self, a: Any, b: Any, bias: Any = None, addend: Any = None) -> Arrays:
        return self._call(a, b, bias, addend, gradient=0)

    def _call(self, a: Any, b: Any, bias: Any, addend: Any, gradient: int) -> Arrays:
        """The rows of zeros are skipped in the factor that is a `gradient`: 1 for a, or 2 for b."""
        shape = a.shape[self.a_transposed], b.shape[not self.b_transposed]
        settings = self.a_transposed, self.b_transposed, self.rounded, gradient
        if self.is_small:
            return call("small_product", [shape], [a, b, bias], settings[:2])
        return call("product", [shape], [a, b, bias, addend], settings)

    def backward(
        self, operands: Arrays, kept: Arrays, d: Arrays, wanted: Sequence[bool], addend: Any = None
    ) -> Arrays:
        """XLA drops the calls whose results are not wanted."""
        (a, b, *_), (d_y,) = operands, d
        a_turned, b_turned = self.a_transposed, self.b_transposed

        def times(
            first: Any, first_turned: bool, second: Any, second_turned: bool, plus: Any = None
        ) -> Any:
            kernel = Product(first_turned, second_turned, self.rounded, self.is_small)
            return kernel._call(first, second, None, plus, gradient=1 if first is d_y else 2)[0]

        factors = (b, b_turned, d_y, True) if a_turned else (d_y, False, b, not b_turned)
        d_a = times(*factors, addend)
        d_b = times(d_y, True, a, a_turned) if b_turned else times(a, not a_turned, d_y, False)
        return [d_a.astype(a.dtype), d_b.astype(b.dtype), column_sums(d_y)][: len(operands)]


@dataclass(frozen=True)
class ColumnSums(Kernel):
    """The sum of a matrix's rows."""

    def plain(self, matrix: Any) -> Arrays:
        return [matrix.sum(0)]

    def forward(self, matrix: Any) -> Arrays:
        return [column_sums(matrix)]

    def backward(self, operands: Arrays, kept: Arrays, d: Arrays, wanted: Sequence[bool]) -> Arrays:
        return [jax.lax.broadcast(d[0], operands[0].shape[:1])]


def column_sums(array: Any) -> Any:
    """The sums over all axes but the last, natively. It is for a kernel's backward pass."""
    return call("column_sums", [array.shape[-1:]], [array.reshape(-1, array.shape[-1])])[0]
