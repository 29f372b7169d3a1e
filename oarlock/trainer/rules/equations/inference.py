"""Learning what a new call gives, by asking NumPy itself."""

from collections.abc import Container, Sequence
from typing import Any

import jax
import numpy as np

from oarlock.trainer.rules.equations.host import Replay
from oarlock.trainer.rules.equations.lowering import compute, stand_in_dtype
from oarlock.trainer.rules.equations.operations import (
    ASSIGN,
    ASSIGN_WHERE,
    ASTYPE,
    CONSTANT,
    COPY,
    FLATTEN,
    OPERATIONS,
    SELECT,
)
from oarlock.trainer.rules.equations.tape import Call, Info, Node, Outside, Ref, real_dtype

_LONGEST_TAPE = 1000
_WHOLE = (np.bool, np.int32, np.int64)
# The results that a tape may have, by the parameter's dtype. Wider ones are rounded to that.
_DTYPES: dict[Any, tuple[type, ...]] = {
    np.float32: (*_WHOLE, np.float32, np.float64),
    np.float64: (*_WHOLE, np.float64),
    np.complex64: (*_WHOLE, np.float32, np.float64, np.complex64, np.complex128),
    np.complex128: (*_WHOLE, np.float64, np.complex128),
}
_MOVING = {ASSIGN, ASSIGN_WHERE, ASTYPE, CONSTANT, COPY, FLATTEN, SELECT, OPERATIONS[np.copy]}
# Elsewhere JAX orders complex numbers, or cuts their plane, in a way of its own.
_COMPLEX_NAMES = """
    absolute add concatenate conjugate copyto cumsum divide dot einsum equal exp inner isfinite
    isinf isnan matmul mean multiply negative not_equal ones_like outer positive roll square stack
    std subtract sum tensordot trace tril triu var vdot where zeros_like
"""
_ON_COMPLEX = {
    *_MOVING,
    *(OPERATIONS[getattr(np, name)] for name in _COMPLEX_NAMES.split()),
    *(OPERATIONS[each] for each in (np.linalg.norm, np.linalg.vector_norm)),
}
# On integers these wrap around, give 0 for a zero divisor, or depend on the last digit.
_INEXACT_ON_FLOATS = {"floor_divide", "fmod", "power", "prod", "reciprocal", "remainder"}


class CannotCompile(Exception):
    """Raised inside a recording, which goes on on the host. The text says what the equation did."""


def infer(node: Node, call: Call, trial: Replay, live: Container[int]) -> Info:
    """The Info of the result of `call`, which follows `node`.

    `trial` runs the tape on made-up values. That settles shapes and types, and whether a result is
    a view, exactly as NumPy does. `live` has the slots that later calls may use.
    """
    slot, name = len(node.infos), call.operation.name
    if slot > _LONGEST_TAPE:
        raise CannotCompile(f"makes more than {_LONGEST_TAPE} array operations")
    try:
        trial.catch_up([*node.calls(), call], live)
        lowered = _lowered_shape(call, node.infos, real_dtype(node.dtype))
    except Exception as error:
        # If the mistake is the equation's, the host meets it again and NumPy raises its own error.
        raise CannotCompile(f"uses {name} in a way that JAX lacks") from error

    result = trial.slots[slot]
    if call.target is not None:
        _check_kinds(node, call, node.infos[call.target.slot].dtype)
        return Info((), real_dtype(node.dtype), slot)
    is_array = isinstance(result, np.ndarray | np.generic | jax.Array)
    # A narrower array from outside loses nothing, unlike a narrower result.
    widened = call.operation is CONSTANT and result.dtype == np.float32
    if not (is_array and (widened or result.dtype in _DTYPES.get(node.dtype.type, ()))):
        raise CannotCompile(f"gets a result from {name} that is not of {node.dtype} values")
    _check_kinds(node, call, result.dtype)
    if call.mask is None and lowered != result.shape:
        raise CannotCompile(f"uses {name} in a way that JAX lacks")
    root = slot
    for operand in call.refs:
        if isinstance(result, np.ndarray) and np.may_share_memory(
            result, trial.slots[operand.slot]
        ):
            if not call.operation.rearranges:
                raise CannotCompile(f"takes a view with {name}")
            root = node.infos[operand.slot].root
    kind = jax.Array if isinstance(result, jax.Array) else type(result)
    return Info(lowered, result.dtype, root, kind, call.mask)


def _check_kinds(node: Node, call: Call, result: np.dtype[Any]) -> None:
    """Refuse work on complex numbers and on integers that the compiled step would do otherwise."""
    operation, name = call.operation, call.operation.name
    kinds = {node.infos[each.slot].dtype.kind for each in call.refs}
    if "c" in kinds:
        whole_power = operation is OPERATIONS[np.power] and call.args[1] in (2, 3, 4)
        known = operation in _ON_COMPLEX or operation.rearranges or whole_power
        if not known or (operation in _MOVING and result.kind != "c"):
            raise CannotCompile(f"uses {name} on complex numbers")
    if operation in _MOVING or operation.rearranges:
        return
    if result.kind == "i":
        plain_name = name.replace("np.", "").replace("jax's ", "")
        if plain_name in _INEXACT_ON_FLOATS or _has_cast_integers(node):
            raise CannotCompile(f"uses {name} on integers, which the compiled step lacks")
    if "i" in kinds and operation.operands is None:
        raise CannotCompile(f"uses {name} on integers, which the compiled step lacks")


def _has_cast_integers(node: Node) -> bool:
    """Whether floats were turned into integers, which unlike counts may be of any size."""
    first = len(node.infos) - len(calls := node.calls())
    for slot, call in enumerate(calls, first):
        made = node.infos[slot if call.target is None else call.target.slot]
        counts = call.operation is OPERATIONS[np.count_nonzero]
        from_floats = any(node.infos[each.slot].dtype.kind == "f" for each in call.refs)
        if made.dtype.kind == "i" and from_floats and not counts:
            return True
    return False


def check_selections(call: Call, infos: Sequence[Info]) -> None:
    """Allow a selection only in elementwise work with others of its mask and shape, or numbers."""
    refs = call.refs
    if call.operation in (SELECT, ASSIGN_WHERE):
        whole, mask, *rest = (infos[each.slot] for each in refs)
        fits = whole.mask is None and mask.mask is None
    else:
        rest = [infos[each.slot] for each in refs]
        whole = next(info for info in rest if info.mask is not None)
        fits = call.operation.elementwise and (call.out is None or rest[-1].mask is not None)
    selection, number = (whole.shape, call.mask), ((), None)
    if not fits or any((info.shape, info.mask) not in (selection, number) for info in rest):
        raise CannotCompile(f"uses {call.operation.name} on a masked selection, whose size varies")


def _lowered_shape(call: Call, infos: Sequence[Info], real: np.dtype[Any]) -> tuple[int, ...]:
    def stand_in(arg: Ref | Outside) -> Any:
        described: Any = ((), real)
        if isinstance(arg, Ref):
            described = infos[arg.slot].shape, infos[arg.slot].dtype
        elif arg.is_array:
            described = arg.description
        return jax.numpy.zeros(described[0], stand_in_dtype(described[1].kind, real))

    return tuple(jax.eval_shape(lambda: compute(call, stand_in, real)).shape)
