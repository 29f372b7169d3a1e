"""Gathering a batch's fields into arrays of a few shapes, since each new shape is a compile.

The shapes depend on the batch alone and never on earlier ones, so that runs are repeatable.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.topology.compiler.values import Steps
from oarlock.topology.inputs.fields import Field, Unfit
from oarlock.topology.inputs.ragged import Level, Packed
from oarlock.topology.inputs.sequence_fields import ArraySequenceField, SequenceField
from oarlock.topology.kinds.consumer import LengthRule

Lengths = NDArray[np.int32]

# Of the rows that padding every sequence to the longest would take, in eighths.
_FILLS = (3, 5, 8)
_FAR_SHORTER = 16


def stack_fields(fields: Sequence[Field], columns: Sequence[Any], *, short: bool) -> list[Any]:
    """One array, or one pytree of arrays, for each field.

    A column is a list of what the field's `take` returned, the content of its Column, or an array
    that is ready. A `short` batch comes once a pass with other lengths each time, so it gets
    coarser shapes.
    """
    lengths, plain = {}, {}
    field: Any
    for field, column in zip(fields, columns, strict=True):
        if field.depth:
            lengths[field] = field.lengths(column)
        if field.depth == 1:
            plain[field] = lengths[field]
    shapes = _sequence_shapes(plain, short) if plain else {}
    arrays: list[Any] = []
    for field, column in zip(fields, columns, strict=True):
        try:
            if field.depth:
                shape = shapes.get(field, (0, 0))
                arrays.append(_packed(field, column, lengths[field], shape, short))
            else:
                arrays.append(column if isinstance(column, np.ndarray) else field.stack(column))
        except Unfit as problem:
            raise Unfit(str(problem), problem.row, field.name) from None
    return arrays


def _packed(
    field: SequenceField, column: Any, lengths: Lengths, shape: tuple[int, int], short: bool
) -> Packed:
    if field.depth == 1:
        levels = [Level(lengths, *shape)]
    else:
        longest = _rounded_up(lengths.max(), 4, 4)
        outer = Level(lengths, len(column) * longest, longest)
        column = list(chain.from_iterable(column))
        inner = np.zeros(outer.capacity, np.int32)
        inner[: len(column)] = field.lengths(column)
        rows = _rounded_up(inner.sum(), outer.capacity, 4 if short else 2)
        levels = [outer, Level(inner, rows, _rounded_up(inner.max(), 16, 4))]
    return Packed(field.stack_steps(column, levels[-1].capacity), tuple(levels))


def _sequence_shapes(lengths: Mapping[Field, Lengths], short: bool) -> dict[Field, tuple[int, int]]:
    """Plain sequences share one shape, so that further fields do not multiply the shapes.

    An array may be far longer than the other fields, as a recording is than its transcript. Those
    then share a second shape.
    """
    groups = [list(lengths)]
    if len(lengths) > 1 and any(isinstance(each, ArraySequenceField) for each in lengths):
        longest = {field: _rounded_up(int(each.max()), 16, 2) for field, each in lengths.items()}
        limit = max(longest.values()) // _FAR_SHORTER
        groups = [[f for f in lengths if (longest[f] > limit) == long] for long in (True, False)]
    shapes: dict[Field, tuple[int, int]] = {}
    for group in filter(None, groups):
        shape = _sequence_shape([lengths[each] for each in group], short, group[0].fine_lengths)
        shapes |= dict.fromkeys(group, shape)
    return shapes


def _sequence_shape(lengths: Sequence[Lengths], short: bool, fine: bool) -> tuple[int, int]:
    most = max(int(each.max()) for each in lengths)
    longest = _rounded_up(most, 16, 4 if short else 2)
    if fine and not short:
        # Four lengths to each doubling take the place of the fills, which would save it nothing.
        step = max(8, longest // 8)
        longest = max(16, -(-most // step) * step)
    padded = len(lengths[0]) * longest
    if short or fine:
        return padded, longest
    rows = max(int(each.sum()) for each in lengths)
    return next(size for fill in _FILLS if (size := padded * fill // 8) >= rows), longest


def _rounded_up(count: int, least: int, factor: int) -> int:
    while least < count:
        least *= factor
    return least


def check_lengths(rules: Sequence[LengthRule], batch: Mapping[str, Any]) -> None:
    """Raise Unfit for the first sample that breaks a rule. Its text starts with the field."""
    for subject, steps, other, most in rules:
        levels = batch[steps.field].levels
        lengths = levels[steps.level].lengths
        if steps.level:
            lengths = lengths[: levels[0].lengths.sum()]
        what = "a sub-sequence of" if steps.level else "a sequence of"
        if most is not None:
            (bad,) = np.nonzero(lengths > most)
            complaint = (
                f"has {what} {lengths[bad[:1]].sum()} steps, but {subject} takes at most {most}. "
                "Truncate it, or if the model has more positions, pass a higher max_length."
            )
        elif other is None:
            (bad,) = np.nonzero(lengths == 0)
            complaint = f"has {what} no steps, which has no meaning for {subject}."
        else:
            theirs = _lengths(batch, other)[: len(lengths)]
            (bad,) = np.nonzero(lengths[: len(theirs)] != theirs)
            complaint = (
                f"has {what} length {lengths[bad[:1]].sum()} where field {other.field!r} has "
                f"{theirs[bad[:1]].sum()}, but {subject} pairs them step by step."
            )
        if bad.size:
            row = (
                np.searchsorted(levels[0].lengths.cumsum(), bad[0], "right")
                if steps.level
                else bad[0]
            )
            raise Unfit(complaint, int(row), steps.field)


def _lengths(batch: Mapping[str, Any], steps: Steps) -> Any:
    return batch[steps.field].levels[steps.level].lengths
