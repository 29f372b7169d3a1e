"""Nested Python values as JSON with arrays beside it, so that nothing is ever unpickled."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def encode(
    value: Any,
    arrays: dict[str, NDArray[Any]],
    owner: str,
    names: dict[int, str] | None = None,
    known: Mapping[int, str] | None = None,
) -> Any:
    """A copy of `value` as JSON. Its arrays go to `arrays`; `owner` is named if it cannot be.

    Every JSON object has one key, which says what it stands for. `names` gets the name that each
    array is stored under, by its `id`. `known` has the same for those that `arrays` has already.
    """
    if known and id(value) in known:
        return {"array": known[id(value)]}
    if isinstance(value, np.ndarray | np.generic | jax.Array) and _is_numeric(value.dtype):
        arrays[name := f"value.{len(arrays)}"] = np.array(value, order="C")
        if names is not None:
            names[id(value)] = name
        return {"scalar" if isinstance(value, np.generic) else "array": name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, Mapping):
        return {"dict": [encode(list(pair), arrays, owner, names, known) for pair in value.items()]}
    if isinstance(value, list):
        return [encode(each, arrays, owner, names, known) for each in value]
    if isinstance(value, deque):
        return {"deque": [encode(list(value), arrays, owner, names, known), value.maxlen]}
    for name, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            return {name: encode(list(value), arrays, owner, names, known)}
    raise ArgumentError(
        f"The state_dict of {owner} holds {describe(value)}, which a checkpoint cannot store. Use "
        "numbers, text, arrays, and lists, tuples, sets or dicts of those."
    )


def decode(stored: Any, arrays: Mapping[str, NDArray[Any]]) -> Any:
    """A fresh copy of what `encode` was given."""
    if isinstance(stored, list):
        return [decode(each, arrays) for each in stored]
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind in ("array", "scalar"):
        return np.array(arrays[content]) if kind == "array" else arrays[content][()]
    if kind == "deque":
        return deque(*decode(content, arrays))
    makers = {**_CONTAINERS, "dict": dict, "float": float, "bytes": bytes.fromhex}
    return makers[kind](decode(content, arrays))


def _is_numeric(dtype: Any) -> bool:
    """bfloat16 is floating to JAX alone."""
    return getattr(dtype, "kind", "V") in "biufc" or jnp.issubdtype(dtype, jnp.floating)
