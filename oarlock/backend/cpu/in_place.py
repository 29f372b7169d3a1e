"""Changing large arrays in place, on a condition."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def in_turn_unless(skip: jax.Array, changes: Sequence[tuple[Callable[[T], T], T]]) -> list[T]:
    """Each `change(arrays)`, or with `skip` each `arrays`.

    XLA works in place in a loop, and copies after a branch. Each loop waits for the one before it,
    so that what an earlier change reads need not be copied before a later one overwrites it.
    """
    results = []
    for change, arrays in changes:
        done, result = _once_unless(skip, change, arrays)
        skip |= ~done
        results.append(result)
    return results


def _once_unless(done: jax.Array, change: Callable[[T], T], arrays: T) -> tuple[jax.Array, T]:
    return jax.lax.while_loop(
        lambda carried: ~carried[0],
        lambda carried: (jnp.asarray(True), change(carried[1])),
        (done, arrays),
    )
