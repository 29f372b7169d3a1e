"""Reading from a tape whether its equation can be run on some of a table's rows alone."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from oarlock.trainer.equations.operations import (
    ASSIGN,
    ASSIGN_WHERE,
    COPY,
    INDEX,
    OPERATIONS,
    SELECT,
)
from oarlock.trainer.equations.tape import Call, Index, Ref, Tape
from oarlock.trainer.update import RowRule


class _Known(Enum):
    """Of an element whose gradient is zero. A number stands for that argument's unchanged value."""

    ZERO = auto()
    NOTHING = auto()


_COPIES = (COPY, OPERATIONS[np.copy])
_ZERO_AT_ZERO = [
    OPERATIONS[each] for each in (np.negative, np.absolute, np.sign, np.square, np.sqrt, np.tanh)
]


def row_rule(tape: Tape, arguments: int, arrays: int) -> RowRule:
    """`arguments` start with `arrays` of the parameter's shape: value, gradient and state."""
    if not all(_is_by_element(step.call) for step in tape.steps):
        return RowRule.NEEDS_WHOLE
    # A view here is a view of the whole, so it shares its base's cell.
    cells: list[list[Any]] = [[_Known.ZERO if slot == 1 else slot] for slot in range(arguments)]
    for call, _, is_view in tape.steps:
        known = [
            cells[arg.slot][0] if isinstance(arg, Ref) else _Known.NOTHING for arg in call.args
        ]
        result = _Known.NOTHING if call.kwargs or call.mask is not None else _result(call, known)
        if call.target is not None:
            cells[call.target.slot][0] = result
        cells.append(cells[call.args[0].slot] if is_view else [result])
    unchanged = all(cells[slot][0] == slot for slot in range(arrays) if slot != 1)
    return RowRule.SKIPS_ZEROS if unchanged else RowRule.BY_ELEMENT


def _is_by_element(call: Call) -> bool:
    if call.operation in (INDEX, ASSIGN):
        index: Index = call.args[-1]
        return all(part in (Ellipsis, (None, None, None)) for part in index.parts)
    return call.operation.elementwise or call.operation in (*_COPIES, SELECT, ASSIGN_WHERE)


def _result(call: Call, known: Sequence[Any]) -> Any:
    operation, zero = call.operation, _Known.ZERO
    if operation is ASSIGN:
        return known[1]
    if operation in _COPIES:
        return known[0]
    if operation in (OPERATIONS[np.add], OPERATIONS[np.subtract]) and known[1] is zero:
        return known[0]
    if operation is OPERATIONS[np.add] and known[0] is zero:
        return known[1]
    if operation is OPERATIONS[np.multiply] and zero in known:
        return zero
    positive_power = operation is OPERATIONS[np.power] and call.args[1] in (0.5, 2, 3, 4)
    keeps_zero = positive_power or operation is OPERATIONS[np.divide] or operation in _ZERO_AT_ZERO
    return zero if keeps_zero and known[0] is zero else _Known.NOTHING
