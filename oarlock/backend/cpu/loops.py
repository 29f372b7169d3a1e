"""Compiling a loop of small training steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from oarlock.backend.native import library

# So many weights, with their gradients and their state, about fill one core's cache.
MOST_FOR_ONE_CORE = 1 << 18
_MOST_IDLE_TURNS = 4

_small_steps = ContextVar("small_steps", default=False)


def spares_a_core(weights: int, has_images: bool) -> bool:
    """Whether a loop that trains so many weights leaves one core to the reader."""
    return weights <= MOST_FOR_ONE_CORE and not has_images


def compiler_options(spares_a_core: bool) -> dict[str, str]:
    """For a loop of steps. XLA ignores the name of a pass that it lacks."""
    # The first gives products to a library that shares out even tiny ones among threads.
    passes = ["dot-library-rewriter"]
    if spares_a_core:
        passes.append("cpu-parallel-task-assigner")
    return {"xla_disable_hlo_passes": ",".join(passes)}


@contextmanager
def small_steps() -> Iterator[None]:
    """What is traced meanwhile takes the kernels that leave the reader a core."""
    token = _small_steps.set(True)
    try:
        yield
    finally:
        _small_steps.reset(token)


def is_small_step() -> bool:
    """Whether this thread is within `small_steps`."""
    return _small_steps.get()


def help_with(result: Any) -> None:
    """Take on tasks of the kernels that spare a core, until `result` is ready or none comes."""
    kernels, idle = library.loaded(library.in_use()), 0
    while kernels and idle < _MOST_IDLE_TURNS and not result.is_ready():
        idle = 0 if kernels.oarlock_lend_thread() else idle + 1


def keep_heap_warm(size: int) -> None:
    """Have glibc keep so many bytes when a call frees them, and not fault them in for the next.

    It keeps up to twice the largest block that has been freed, so one such block is enough.
    """
    np.empty(size, np.uint8)
