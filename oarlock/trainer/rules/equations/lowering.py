"""Running a tape as pure JAX code, with NumPy's views and in-place writes.

Every array is float32 or bool here. Integers are whole floats, so they round where NumPy's int64
is exact, rather than overflow as int32 would.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.trainer.rules.equations.operations import ASSIGN, INDEX
from oarlock.trainer.rules.equations.tape import Call, Outside, Ref, Tape


def run_tape(
    tape: Tape, arguments: Sequence[jax.Array], numbers: Iterator[Any], arrays: Iterator[Any]
) -> list[jax.Array]:
    """The arguments' values at the end of the tape, which takes what it needs of the iterators."""
    slots: list[_Owner | _View] = [_Owner(each, "f") for each in arguments]

    def resolve(arg: Ref | Outside) -> Any:
        if isinstance(arg, Ref):
            return slots[arg.slot].read()
        return next(arrays if arg.is_array else numbers)

    for call, kind, is_view in tape.steps:
        if is_view:
            slots.append(_View(slots[call.args[0].slot], call))
            continue
        result = compute(call, resolve)
        if call.target is not None:
            slots[call.target.slot].write(result)
        slots.append(_Owner(result, kind))
    return [slot.read() for slot in slots[: len(arguments)]]


def compute(call: Call, resolve: Callable[[Ref | Outside], Any]) -> jax.Array:
    """A call's result. For one that changes an array, that is the array's new value."""
    args, kwargs = call.bind(resolve)
    where = kwargs.pop("where") if call.target is not None and "where" in kwargs else None
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        # By default, accelerators keep only three digits of a matrix product's operands.
        jax.default_matmul_precision("highest"),
    ):
        result: jax.Array = call.operation.jax(*args, **kwargs)
        if call.target is None:
            return result
        old = resolve(call.target)
        return jnp.broadcast_to(
            result if where is None else jnp.where(where, result, old), old.shape
        )


def cast(value: Any, kind: str) -> jax.Array:
    """`value` as the stand-in for a NumPy dtype of this kind."""
    array = jnp.asarray(value).astype(jnp.bool if kind == "b" else jnp.float32)
    return jnp.trunc(array) if kind == "i" else array


class _Owner:
    """An array with memory of its own."""

    def __init__(self, value: jax.Array, kind: str) -> None:
        self._kind = kind
        self.write(value)

    def read(self) -> jax.Array:
        return self._value

    def write(self, value: jax.Array) -> None:
        self._value = cast(value, self._kind)


class _View:
    """Some of another array's elements. Each read and write goes through to that array."""

    def __init__(self, base: "_Owner | _View", call: Call) -> None:
        self._base = base
        self._call = call

    def read(self) -> jax.Array:
        return self._of(self._base.read())

    def write(self, value: jax.Array) -> None:
        base = self._base.read()
        if self._call.operation is INDEX:
            self._base.write(ASSIGN.jax(base, value, self._call.args[1].build()))
        else:
            # Every other view is a permutation, which its transpose undoes.
            undo = jax.linear_transpose(self._of, cast(base, "f"))
            self._base.write(*undo(cast(value, "f")))

    def _of(self, base: jax.Array) -> jax.Array:
        return compute(self._call, lambda _: base)
