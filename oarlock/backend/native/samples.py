"""Copying a reader's samples into columns, by `src/samples.cc`."""

import ctypes
from collections.abc import Callable, Collection, Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int64, c_void_p, py_object
from enum import IntEnum
from functools import cache
from typing import Any, Protocol

import numpy as np

from oarlock.backend.native import library


class Form(IntEnum):
    """How a column holds its `values`."""

    OBJECTS = 0
    """A list of what `take` returns."""
    INTEGERS = 1
    """A bytearray of int32s, from 0 to below `size`."""
    IDS = 2
    """A bytearray of int64s. `lengths` is another, with each sample's count as an int32."""
    ARRAYS = 3
    """A memoryview with a row for each sample. If `size` is not 0, a value may be a flat vector."""


class Column(Protocol):
    """A value that is not plain goes through `take`, which gives an int or bytes for the form."""

    form: Form
    size: int
    take: Callable[[Any], Any]
    values: Any
    lengths: Any


class _Column(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("form", "size")),
        *((name, py_object) for name in ("key", "take", "values", "lengths")),
    )


class _Samples(ctypes.Structure):
    _fields_ = (
        *((name, py_object) for name in ("by_key", "in_order", "unusual_keys", "refusal")),
        *((name, c_int64) for name in ("usual_length", "width")),
        ("columns", POINTER(_Column)),
    )


class Gatherer:
    """Takes plain dicts and tuples. Without the library it takes nothing.

    Args:
        keys: Where a dict has each column's value, or None if no dict is taken.
        unusual_keys: A dict that has one of these besides is not taken.
        refusal: If a column's `take` raises this, that sample is not taken.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        keys: Sequence[str] | None,
        unusual_keys: Collection[str],
        refusal: type[Exception],
    ) -> None:
        self._columns, self._gather = columns, _bound(library.in_use())
        self._native = (_Column * len(columns))()
        for at, each in enumerate(columns):
            self._native[at] = _Column(each.form, each.size, keys and keys[at], each.take)
        by_key, length = keys and dict, len(set(keys or ()))
        self._samples = _Samples(
            by_key, None, tuple(unusual_keys), refusal, length, len(columns), self._native
        )

    def gather(self, samples: Iterator[Any], *, tuples: bool) -> tuple[int, list[Any]]:
        """Add to the empty columns. Returns how many were taken, and the first that was not.

        That one's values may be in some of the columns.
        """
        if self._gather is None:
            return 0, []
        for native, column in zip(self._native, self._columns, strict=True):
            native.values, native.lengths = column.values, column.lengths
        self._samples.in_order = tuple if tuples else None
        left: list[Any] = []
        gather, python = self._gather
        return gather(python, self._samples, samples, left), left


@cache
def _bound(instruction_set: str) -> tuple[Callable[..., int], Any] | None:
    """The function, which is called with the GIL held, and its table of Python's own."""
    if instruction_set == library.PLAIN:
        return None
    loaded: Any = library.loaded(instruction_set)
    names = ctypes.CFUNCTYPE(c_char_p)(("oarlock_python_functions", loaded))().decode().split()
    functions = (ctypes.cast(getattr(ctypes.pythonapi, name), c_void_p).value for name in names)
    # An object's type is the last word of its header, in every build of CPython.
    words = [*functions, *map(id, (int, np.int64, list, np.ndarray)), object.__basicsize__ - 8]
    signature = ctypes.PYFUNCTYPE(c_int64, c_void_p, POINTER(_Samples), py_object, py_object)
    return signature(("oarlock_gather", loaded)), (c_void_p * len(words))(*words)
