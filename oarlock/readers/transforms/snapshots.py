"""Copies of samples, for whatever keeps one while its reader goes on."""

import array
import copy
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

# A np.void is a view of one row of a structured array, so it can change.
_IMMUTABLE = frozenset(
    {int, float, bool, complex, str, bytes, type(None), *np.sctypeDict.values()} - {np.void}
)


def snapshot(sample: T) -> T:
    """Copy the arrays in `sample` and the dicts, lists and tuples around them, keeping their types.

    Readers often refill one buffer or one dict for every sample. Other objects are shared.
    """
    # This runs once per sample and decorator, so exact types come first and skip the recursion.
    value: Any = sample
    kind = type(value)
    if kind is dict:
        value = value.copy()
        for key, item in value.items():
            if type(item) not in _IMMUTABLE:
                value[key] = snapshot(item)
    elif kind is np.ndarray and not value.dtype.hasobject:
        value = value.copy()
    elif kind is tuple:
        value = tuple([item if type(item) in _IMMUTABLE else snapshot(item) for item in value])
    elif kind is list:
        plain = _IMMUTABLE.issuperset(map(type, value))
        value = value.copy() if plain else list(map(snapshot, value))
    elif kind not in _IMMUTABLE:
        value = _snapshot_uncommon(value)
    return value  # type: ignore[no-any-return]


def _snapshot_uncommon(value: Any) -> Any:
    if isinstance(value, list):
        items = list(map(snapshot, value))
        value = copy.copy(value)
        value[:] = items
    elif isinstance(value, dict):
        value = copy.copy(value)
        for key, item in list(value.items()):
            value[key] = snapshot(item)
    elif isinstance(value, tuple) and hasattr(value, "_make"):
        value = value._make(map(snapshot, value))
    elif isinstance(value, np.ndarray | np.void):
        value = value.copy()
        if value.dtype == object:
            for index in np.ndindex(value.shape):
                value[index] = snapshot(value[index])
    elif isinstance(value, bytearray | array.array | set):
        value = copy.copy(value)
    return value
