"""Asking Linux to hold large tables in huge pages, as NumPy does for its arrays and XLA does not.

In small pages, finding where a random row lies takes about as long as reading it.
"""

import ctypes
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import jax

_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_PAGE = 1 << 21
_MADV_COLLAPSE = 25


def move_to_huge_pages(arrays: Iterable[Any]) -> None:
    """For those of `arrays` that XLA holds on one CPU device. No value or address changes."""
    for array in arrays:
        is_large = isinstance(array, jax.Array) and array.nbytes >= 2 * _PAGE
        if is_large and [each.platform for each in array.devices()] == ["cpu"] and _is_allowed():
            _collapse(array.block_until_ready().unsafe_buffer_pointer(), array.nbytes)


def _collapse(address: int, size: int) -> None:
    """It is only advice, which Linux refuses before 6.1, or if it has no such pages left."""
    skipped = -address % _PAGE
    whole = (size - skipped) // _PAGE * _PAGE
    start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(whole)
    ctypes.CDLL(None).madvise(start, length, _MADV_COLLAPSE)


@cache
def _is_allowed() -> bool:
    try:
        return "[never]" not in _SETTING.read_text()
    except OSError:
        return False
