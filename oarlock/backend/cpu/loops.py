"""Compiling a loop of small training steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

# These, with their gradients and their state, about fill one core's cache.
_MOST_WEIGHTS_FOR_ONE_THREAD = 1 << 18

_small_steps = ContextVar("small_steps", default=False)


def compiler_options(weights: int, has_images: bool) -> dict[str, str]:
    """For a loop that trains so many weights. XLA ignores the name of a pass that it lacks."""
    # The first gives products to a library that shares out even tiny ones among threads.
    passes = ["dot-library-rewriter"]
    if weights <= _MOST_WEIGHTS_FOR_ONE_THREAD and not has_images:
        passes.append("cpu-parallel-task-assigner")
    return {"xla_disable_hlo_passes": ",".join(passes)}


@contextmanager
def small_steps() -> Iterator[None]:
    """What is traced meanwhile keeps small products on one thread, and leaves the reader a core."""
    token = _small_steps.set(True)
    try:
        yield
    finally:
        _small_steps.reset(token)


def is_small_step() -> bool:
    """Whether this thread is within `small_steps`."""
    return _small_steps.get()


def keep_heap_warm(size: int) -> None:
    """Have glibc keep so many bytes when a call frees them, and not fault them in for the next.

    It keeps up to twice the largest block that has been freed, so one such block is enough.
    """
    np.empty(size, np.uint8)
