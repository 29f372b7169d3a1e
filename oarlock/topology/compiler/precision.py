"""Running a user's own kind wholly in bfloat16, as its `low_precision` asks.

The built-in kinds round their products alone, with `Run.product`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.topology.compiler.values import Value
from oarlock.topology.kinds.base import LayerKind, Run


def forward_in_precision(
    kind: LayerKind, weights: Mapping[str, Any], inputs: Sequence[Value], run: Run
) -> jax.Array | Value:
    """`kind.forward`, in the run's type if the kind allows it."""
    # Converting a whole table would cost more than reading its rows.
    if run.dtype == jnp.float32 or not kind.low_precision or kind.lookups:
        return kind.forward(weights, inputs, run)
    lowered = {
        slot: each if kind.weights[slot].is_state else _cast(each, run.dtype)
        for slot, each in weights.items()
    }
    result = kind.forward(lowered, [_cast_value(each, run.dtype) for each in inputs], run)
    if isinstance(result, Value):
        return _cast_value(result, jnp.float32)
    return _cast(result, jnp.float32)


def _cast_value(value: Value, dtype: Any) -> Value:
    extras = {name: _cast(each, dtype) for name, each in value.extras.items()}
    return replace(value.map_rows(lambda data: _cast(data, dtype)), extras=extras)


def _cast(array: Any, dtype: Any) -> jax.Array:
    is_real = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jnp.floating)
    cast: jax.Array = array.astype(dtype) if is_real else array
    return cast
