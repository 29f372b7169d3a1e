"""Running a tape as pure JAX code, with NumPy's views and in-place writes.

Every array here is bool, or real or complex in the parameter's precision. Integers are whole
floats; `inference` keeps off the tape what they would get wrong.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.trainer.rules.equations.operations import ASSIGN, IMAG, INDEX, REAL
from oarlock.trainer.rules.equations.tape import Call, Outside, Ref, Tape, real_dtype


def run_tape(
    tape: Tape, arguments: Sequence[jax.Array], numbers: Iterator[Any], arrays: Iterator[Any]
) -> list[jax.Array]:
    """The arguments' values at the end of the tape, which takes what it needs of the iterators."""
    if arguments[0].dtype != tape.dtype:
        raise TypeError(f"A tape for {tape.dtype} was given a parameter of {arguments[0].dtype}.")
    real = real_dtype(tape.dtype)
    slots: list[_Owner | _View] = [_Owner(each, each.dtype.kind, real) for each in arguments]

    def resolve(arg: Ref | Outside) -> Any:
        if isinstance(arg, Ref):
            return slots[arg.slot].read()
        return next(arrays) if arg.is_array else cast(next(numbers), "f", real)

    for call, kind, is_view in tape.steps:
        if is_view:
            slots.append(_View(slots[call.args[0].slot], call, real))
            continue
        result = compute(call, resolve, real)
        if call.target is None:
            slots.append(_Owner(result, kind, real))
        else:
            slots.append(slots[call.target.slot])
            slots[-1].write(result)
    return [slot.read() for slot in slots[: len(arguments)]]


def compute(call: Call, resolve: Callable[[Ref | Outside], Any], real: np.dtype[Any]) -> jax.Array:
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
        if real == np.float64 and result.dtype == np.float32:
            # JAX averages and divides booleans in float32, even where it has float64.
            wide = [each.astype(real) if isinstance(each, jax.Array) else each for each in args]
            result = call.operation.jax(*wide, **kwargs)
        if call.target is None:
            return result
        old = resolve(call.target)
        return jnp.broadcast_to(
            result if where is None else jnp.where(where, result, old), old.shape
        )


def stand_in_dtype(kind: str, real: np.dtype[Any]) -> np.dtype[Any]:
    """What holds a NumPy dtype of this kind, for a parameter of precision `real`."""
    if kind == "b":
        return np.dtype(np.bool)
    return np.promote_types(real, np.complex64) if kind == "c" else real


def cast(value: Any, kind: str, real: np.dtype[Any]) -> jax.Array:
    """`value` as the stand-in for a NumPy dtype of this kind."""
    array = jnp.asarray(value).astype(stand_in_dtype(kind, real))
    # An integer has no negative zero.
    return jnp.where(jnp.abs(array) < 1, 0, jnp.trunc(array)) if kind == "i" else array


class _Owner:
    """An array with memory of its own."""

    def __init__(self, value: jax.Array, kind: str, real: np.dtype[Any]) -> None:
        self._kind, self._real = kind, real
        self.write(value)

    def read(self) -> jax.Array:
        return self._value

    def write(self, value: jax.Array) -> None:
        self._value = cast(value, self._kind, self._real)


class _View:
    """Some of another array's elements. Each read and write goes through to that array."""

    def __init__(self, base: "_Owner | _View", call: Call, real: np.dtype[Any]) -> None:
        self._base, self._call, self._real = base, call, real

    def read(self) -> jax.Array:
        return self._of(self._base.read())

    def write(self, value: jax.Array) -> None:
        base, operation = self._base.read(), self._call.operation
        if operation is INDEX:
            self._base.write(ASSIGN.jax(base, value, self._call.args[1].build()))
        elif operation in (REAL, IMAG):
            part = cast(value, "f", self._real)
            parts = (part, base.imag) if operation is REAL else (base.real, part)
            self._base.write(jax.lax.complex(*parts))
        else:
            # Every other view is a permutation, which its transpose undoes.
            kind = "c" if base.dtype.kind == "c" else "f"
            undo = jax.linear_transpose(self._of, cast(base, kind, self._real))
            self._base.write(*undo(cast(value, kind, self._real)))

    def _of(self, base: jax.Array) -> jax.Array:
        return compute(self._call, lambda _: base, self._real)
