"""Learning what a new call gives, by asking NumPy itself."""

from collections.abc import Container, Sequence
from typing import Any

import jax
import numpy as np

from oarlock.trainer.rules.equations.host import Replay
from oarlock.trainer.rules.equations.lowering import compute
from oarlock.trainer.rules.equations.operations import ASSIGN_WHERE, SELECT
from oarlock.trainer.rules.equations.tape import Call, Info, Node, Outside, Ref

_LONGEST_TAPE = 1000
_DTYPES = tuple(map(np.dtype, (np.float32, np.float64, np.bool, np.int32, np.int64)))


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
        lowered = _lowered_shape(call, node.infos)
    except Exception as error:
        # If the mistake is the equation's, the host meets it again and NumPy raises its own error.
        raise CannotCompile(f"uses {name} in a way that JAX lacks") from error

    result = trial.slots[slot]
    if call.target is not None:
        return Info((), np.dtype(np.float32), slot)
    if not isinstance(result, np.ndarray | np.generic | jax.Array) or result.dtype not in _DTYPES:
        raise CannotCompile(f"gets a result from {name} that is not of float32 values")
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


def _lowered_shape(call: Call, infos: Sequence[Info]) -> tuple[int, ...]:
    def stand_in(arg: Ref | Outside) -> Any:
        described: Any = ((), np.dtype(np.float32))
        if isinstance(arg, Ref):
            described = infos[arg.slot].shape, infos[arg.slot].dtype
        elif arg.is_array:
            described = arg.description
        return jax.numpy.zeros(described[0], bool if described[1].kind == "b" else np.float32)

    return tuple(jax.eval_shape(lambda: compute(call, stand_in)).shape)
