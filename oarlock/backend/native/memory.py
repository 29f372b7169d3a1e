"""Keeping XLA's scratch memory from one step to the next. `src/memory.cc` says how."""

import ctypes

from oarlock.backend.device import is_cpu
from oarlock.backend.native import library

_keeper: ctypes.CDLL | None = None


def keep_scratch() -> None:
    """From now on, XLA's latest large blocks wait up to 30 seconds for their next use."""
    global _keeper
    if not _keeper and is_cpu() and (name := library.in_use()) != library.PLAIN:
        _keeper = library.loaded(name)
        assert _keeper is not None
        _keeper.oarlock_watch_memory(b"/jaxlib/libjax_common")


def release_scratch() -> None:
    """Give those blocks back now, where memory is counted or is about to be needed."""
    if _keeper:
        _keeper.oarlock_release_memory()
