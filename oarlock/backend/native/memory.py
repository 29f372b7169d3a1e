"""Keeping XLA's scratch memory from one step to the next. `src/memory.cc` says how."""

import ctypes
from functools import cache

from oarlock.backend.device import is_cpu
from oarlock.backend.native import library

_keeping = False


@cache
def _watching(instruction_set: str) -> ctypes.CDLL | None:
    found = library.loaded(instruction_set)
    return found if found and found.oarlock_watch_memory(b"/jaxlib/libjax_common") else None


def keep_scratch(wanted: bool) -> None:
    """Either way, what is kept now is given back, and large buffers get huge pages from now on."""
    global _keeping
    _keeping = wanted
    if is_cpu() and (name := library.in_use()) != library.PLAIN and (found := _watching(name)):
        found.oarlock_keep_memory(wanted)


def release_scratch() -> None:
    """Give back what is kept now, so that it is not taken for memory in use."""
    keep_scratch(_keeping)
