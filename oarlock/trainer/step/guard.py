"""Keeping a step's results only if all of them are finite."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.backend.cpu.stages import is_split
from oarlock.trainer.rules.base import Arrays
from oarlock.trainer.step.sparse import Rows

T = TypeVar("T")

# A change that stays finite times this is under half a unit in the last place of float32's largest
# number, so adding any number of them to a finite row leaves it finite.
_HEADROOM = 2.0**26
# Any sum of finite numbers times this is finite.
_SHRINK = 2.0**-100
_LARGE = 1 << 12
_NOWHERE = 2**31 - 1


def finite_flags(costs: jax.Array, changed: Arrays, state: Any, rows: Rows) -> jax.Array:
    """Whether the costs, each changed parameter and each array of the state are finite.

    It takes isfinite, since XLA's maximum can drop a NaN.
    """
    arrays = [
        _row_sums(each, _HEADROOM if rows[at].by_use else _SHRINK)
        if at in rows and each.ndim
        else each
        for at, each in enumerate(changed)
    ]
    arrays = [costs, *arrays, *_checked(state)]
    if is_split(*arrays):
        return jnp.stack([jnp.isfinite(each).all() for each in arrays])
    # They share one reduction, since each would be a few more kernels to compile and to start.
    parts = [_shortened(each) for each in arrays]
    owners = np.arange(len(parts), dtype=np.int32).repeat([len(each) for each in parts])
    bad = ~jnp.isfinite(jnp.concatenate(parts))
    return jax.ops.segment_sum(bad.astype(jnp.int32), owners, len(parts)) == 0


def _shortened(array: jax.Array) -> jax.Array:
    """A short float32 vector that is finite if `array` is, and only then."""
    if array.dtype == jnp.float32:
        if array.size < _LARGE:
            return array.ravel()
        if 1 < len(array) < array.size and jax.default_backend() == "cpu":
            return _shortened(_row_sums(array.reshape(len(array), -1), _SHRINK))
    return jnp.where(jnp.isfinite(array).all(), jnp.zeros(1, jnp.float32), jnp.nan)


def _row_sums(matrix: jax.Array, factor: float) -> jax.Array:
    """On the CPU a product is several times as quick as any other reduction."""
    return matrix @ jnp.full(matrix.shape[1], factor, jnp.float32)


def _checked(state: Any) -> Arrays:
    """The state's leaves, with a zero for each that need not be finite."""

    def counts(leaf: Any) -> bool:
        # Optax starts some single numbers, such as a best value so far, at infinity.
        return jnp.issubdtype(leaf.dtype, jnp.floating) and (leaf.ndim or type(state) is list)

    return [leaf if counts(leaf) else jnp.zeros(()) for leaf in jax.tree.leaves(state)]


def all_finite(arrays: Any) -> jax.Array:
    """For a pytree of arrays of one shape, in one pass over them.

    XLA writes the flags out before it reduces them, so each covers a value of every quarter.
    """
    leaves = jax.tree.leaves(arrays)
    height = len(leaves[0])
    quarter = -(-height // 4)
    starts = [min(at * quarter, height - quarter) for at in range(4)]
    flags = (jnp.isfinite(each[start : start + quarter]) for each in leaves for start in starts)
    return reduce(jnp.logical_and, flags).all()


def without_untouched(old: Any, new: Any) -> Any:
    """`new`, with a zero in the place of each array that the update has left alone."""
    return _merged(old, new, lambda before, after: jnp.zeros(()) if after is before else after)


def kept(halted: jax.Array, old: Any, new: Any) -> Any:
    """`new`, or `old` if training is halted."""
    return _merged(old, new, lambda a, b: a if a is b else jnp.where(halted, a, b))


def nowhere_if_halted(halted: jax.Array, rows: Rows) -> Rows:
    """Sending a table's new rows to no place saves a pass over them."""
    return {
        at: each._replace(numbers=jnp.where(halted, _NOWHERE, each.numbers))
        for at, each in rows.items()
    }


def in_turn_unless_halted(
    halted: jax.Array, changes: Sequence[tuple[Callable[[T], T], T]]
) -> list[T]:
    """Each `change(arrays)`, or if training is halted each `arrays`.

    XLA works in place in a loop, and copies after a branch. Each loop waits for the one before it,
    so that what an earlier change reads need not be copied before a later one overwrites it.
    """
    results = []
    for change, arrays in changes:
        done, result = _once_unless(halted, change, arrays)
        halted |= ~done
        results.append(result)
    return results


def _once_unless(done: jax.Array, change: Callable[[T], T], arrays: T) -> tuple[jax.Array, T]:
    return jax.lax.while_loop(
        lambda carried: ~carried[0],
        lambda carried: (jnp.asarray(True), change(carried[1])),
        (done, arrays),
    )


def flagged(sums: jax.Array, halted: jax.Array) -> jax.Array:
    """A report's vector, ending with whether training is halted."""
    flag = jnp.broadcast_to(halted.astype(sums.dtype), (*sums.shape[:-1], 1))
    return jnp.concatenate([sums, flag], axis=-1)


def _merged(old: Any, new: Any, merge: Any) -> Any:
    """An Optax state that has changed its structure has no old values to compare with."""
    structures: list[Any] = [jax.tree.structure(each) for each in (old, new)]
    return jax.tree.map(merge, old, new) if structures[0] == structures[1] else new
