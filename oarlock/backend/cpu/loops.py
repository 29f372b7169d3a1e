"""Compiling a loop of small training steps."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

# This pass gives products to a library that shares out even tiny ones among threads. XLA ignores
# the name of a pass that it does not have.
_FOR_SMALL_STEPS = {"xla_disable_hlo_passes": "dot-library-rewriter"}


def jit_small_steps(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, for a function whose products are too small to share among threads."""
    return jax.jit(function, compiler_options=_FOR_SMALL_STEPS)


def keep_heap_warm(size: int) -> None:
    """Have glibc keep so many bytes when a call frees them, and not fault them in for the next.

    It keeps up to twice the largest block that has been freed, so one such block is enough.
    """
    np.empty(size, np.uint8)
