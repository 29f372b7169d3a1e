"""Compiling a loop of small training steps."""

import numpy as np

# For a function whose products are too small to share among threads. This pass gives them to a
# library that shares out even tiny ones. XLA ignores the name of a pass that it does not have.
FOR_SMALL_STEPS = {"xla_disable_hlo_passes": "dot-library-rewriter"}


def keep_heap_warm(size: int) -> None:
    """Have glibc keep so many bytes when a call frees them, and not fault them in for the next.

    It keeps up to twice the largest block that has been freed, so one such block is enough.
    """
    np.empty(size, np.uint8)
