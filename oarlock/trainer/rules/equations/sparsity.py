"""Reading from a tape whether its equation can be run on some of a table's rows alone."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from oarlock.trainer.rules.base import RowRule
from oarlock.trainer.rules.equations.operations import (
    ASSIGN,
    ASSIGN_WHERE,
    COPY,
    INDEX,
    OPERATIONS,
    SELECT,
)
from oarlock.trainer.rules.equations.tape import Call, Index, Ref, Tape


class _Known(Enum):
    """Of an element whose gradient is zero. A number stands for that argument's unchanged value."""

    ZERO = auto()
    NOTHING = auto()


class _Form(Enum):
    """What an array is, as far as that shows an update to be linear."""

    NUMBER = auto()
    GRADIENT = auto()
    """A multiple of the gradient."""
    VALUE = auto()
    """The value, plus a multiple of the gradient."""
    OTHER = auto()


_FORMS: dict[tuple[Any, ...], _Form] = {
    (np.multiply, _Form.NUMBER, _Form.NUMBER): _Form.NUMBER,
    (np.multiply, _Form.NUMBER, _Form.GRADIENT): _Form.GRADIENT,
    (np.multiply, _Form.GRADIENT, _Form.NUMBER): _Form.GRADIENT,
    (np.divide, _Form.GRADIENT, _Form.NUMBER): _Form.GRADIENT,
    (np.negative, _Form.GRADIENT): _Form.GRADIENT,
    (np.add, _Form.VALUE, _Form.GRADIENT): _Form.VALUE,
    (np.add, _Form.GRADIENT, _Form.VALUE): _Form.VALUE,
    (np.subtract, _Form.VALUE, _Form.GRADIENT): _Form.VALUE,
}


_COPIES = (COPY, OPERATIONS[np.copy])
_ZERO_AT_ZERO = [
    OPERATIONS[each] for each in (np.negative, np.absolute, np.sign, np.square, np.sqrt, np.tanh)
]


def row_rule(tape: Tape, arguments: int, arrays: int) -> RowRule:
    """`arguments` start with `arrays` of the parameter's shape: value, gradient and state."""
    if not all(_is_by_element(step.call) for step in tape.steps):
        return RowRule.NEEDS_WHOLE
    known = [_Known.ZERO if slot == 1 else slot for slot in range(arguments)]
    after = _follow(tape, known, _Known.NOTHING, _Known.NOTHING, _result)
    if any(after[slot] != slot for slot in range(arrays) if slot != 1):
        return RowRule.BY_ELEMENT
    forms = [_Form.VALUE, _Form.GRADIENT, *range(2, arrays), *[_Form.NUMBER] * (arguments - arrays)]
    after = _follow(tape, forms, _Form.NUMBER, _Form.OTHER, _form)
    linear = after[0] is _Form.VALUE and after[2:arrays] == forms[2:arrays]
    return RowRule.LINEAR if linear else RowRule.SKIPS_ZEROS


def _follow(
    tape: Tape,
    arguments: Sequence[Any],
    number: Any,
    unknown: Any,
    rule: Callable[[Call, Sequence[Any]], Any],
) -> list[Any]:
    """What is known of each slot at the end, by a `rule` for what is known of a call's result."""
    # A view here is a view of the whole, so it shares its base's cell.
    cells = [[each] for each in arguments]
    for call, kind, is_view in tape.steps:
        known = [cells[arg.slot][0] if isinstance(arg, Ref) else number for arg in call.args]
        plain = kind == "f" and not call.kwargs and call.mask is None
        result = rule(call, known) if plain else unknown
        if call.target is not None:
            cells[call.target.slot][0] = result
        cells.append(cells[call.args[0].slot] if is_view else [result])
    return [cell[0] for cell in cells]


def _form(call: Call, known: Sequence[Any]) -> Any:
    if call.operation is ASSIGN:
        return known[1]
    if call.operation in _COPIES:
        return known[0]
    for (ufunc, *operands), result in _FORMS.items():
        if call.operation is OPERATIONS[ufunc] and operands == known:
            return result
    return _Form.OTHER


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
