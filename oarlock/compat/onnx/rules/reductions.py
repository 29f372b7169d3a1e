"""Sums, extremes and orders along axes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.compat.onnx.builder import BOOL, INT32, INT64, Dim, Refusal, Tensor
from oarlock.compat.onnx.lowering import Lowering, lowers


def _numbers(b: Lowering, x: Tensor) -> Tensor:
    return b.cast(x, INT32) if x.dtype == BOOL else x


@lowers("reduce_sum", overflows=True)
def _sum(b: Lowering, x: Tensor, axes: Sequence[int], **_: Any) -> Tensor:
    return b.op("ReduceSum", x, list(axes), keepdims=0) if axes else x


def _reduction(type: str, *, logical: bool = False) -> Callable[..., Tensor]:
    def translate(b: Lowering, x: Tensor, axes: Sequence[int], **_: Any) -> Tensor:
        if logical and x.dtype != BOOL:
            raise Refusal("on the bits of integers")
        if not axes:
            return x
        reduced = partial(b.op, axes=list(map(int, axes)), keepdims=0)
        y = reduced(type, _numbers(b, x))
        if x.dtype.kind == "f" and type != "ReduceProd":
            # Runtimes pass over a NaN, which would then give a plausible number.
            sizes, plain = reduced("ReduceL1", x), y.node
            y = b.where(b.op("Equal", sizes, sizes), y, sizes)
            y.stands_for = plain
        # The maximum of no booleans is the lowest integer.
        return b.op("Greater", y, 0) if x.dtype == BOOL else y

    return translate


lowers("reduce_max")(_reduction("ReduceMax"))
lowers("reduce_min")(_reduction("ReduceMin"))
lowers("reduce_prod", overflows=True)(_reduction("ReduceProd"))
lowers("reduce_or")(_reduction("ReduceMax", logical=True))
lowers("reduce_and")(_reduction("ReduceMin", logical=True))


@lowers("argmax")
def _argmax(b: Lowering, x: Tensor, axes: Sequence[int], **_: Any) -> Tensor:
    return b.op("ArgMax", _numbers(b, x), axis=int(axes[0]), keepdims=0)


@lowers("argmin")
def _argmin(b: Lowering, x: Tensor, axes: Sequence[int], **_: Any) -> Tensor:
    return b.op("ArgMin", _numbers(b, x), axis=int(axes[0]), keepdims=0)


@lowers("cumsum", overflows=True)
def _cumsum(b: Lowering, x: Tensor, axis: int, reverse: bool) -> Tensor:
    return b.op("CumSum", x, b.scalar(axis), reverse=int(reverse))


def _cumulative(combine: Callable[..., jax.Array]) -> Callable[..., list[Tensor]]:
    def translate(b: Lowering, x: Tensor, axis: int, reverse: bool) -> list[Tensor]:
        def step(carry: Any, row: jax.Array) -> Any:
            total = jnp.where(carry[0], combine(carry[1], row), row)
            return (True, total), total

        def along(x: jax.Array) -> jax.Array:
            rows = jnp.moveaxis(x, axis, 0)
            start = False, jnp.zeros(rows.shape[1:], x.dtype)
            return jnp.moveaxis(jax.lax.scan(step, start, rows, reverse=reverse)[1], 0, axis)

        return b.call(along, x)

    return translate


lowers("cummax")(_cumulative(jnp.maximum))
lowers("cummin")(_cumulative(jnp.minimum))
lowers("cumprod", overflows=True)(_cumulative(jnp.multiply))
lowers("cumlogsumexp")(_cumulative(jnp.logaddexp))


def ranking(b: Lowering, x: Tensor, k: Dim, axis: int, *, largest: bool = False) -> Tensor:
    """The places of the `k` lowest or largest values along an axis. Ties keep their order."""
    x, settings = _numbers(b, x), {"axis": int(axis), "largest": int(largest)}
    return b.node("TopK", [x, b.vector([k])], [x.dtype, INT64], settings)[1]


@lowers("top_k")
def _top_k(b: Lowering, x: Tensor, k: Dim, axis: int = -1, **_: Any) -> list[Tensor]:
    places = ranking(b, x, k, axis, largest=True)
    return [b.op("GatherElements", x, places, axis=axis), places]


@lowers("sort")
def _sort(b: Lowering, *given: Tensor, dimension: int, num_keys: int, **_: Any) -> list[Tensor]:
    arrays = list(given)
    for key in reversed(range(num_keys)):
        order = ranking(b, arrays[key], b.shape[dimension], dimension)
        arrays = [b.op("GatherElements", each, order, axis=dimension) for each in arrays]
    return arrays
