"""Reading a field of a ready batch that is a list of torch tensors.

torch collates the samples' Python lists into one tensor for each position in them. A loader that is
passed itself shows that it does so. Behind a generator, the list may as well hold the samples.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.readers.foreign import samples_first
from oarlock.topology.inputs.batching import stack_fields
from oarlock.topology.inputs.fields import Field, Unfit


class Collation:
    """Tells the two apart by what fits, and keeps to that when a later batch fits both."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self._by_position: dict[int, bool] = {}

    def by_sample(self, columns: Sequence[Any]) -> Sequence[Any]:
        """The fields of a batch, each with its samples on the first axis."""
        turned = {}
        for at, column in enumerate(columns):
            if self._by_position.get(at) is False:
                continue
            if (stacked := samples_first(column)) is not column:
                turned[at] = stacked
            elif isinstance(column, list):
                self._by_position.setdefault(at, False)
        if not turned:
            return columns
        known = {length_of(each) for at, each in enumerate(columns) if at not in turned}
        readings = {}
        for at, stacked in turned.items():
            both = {True: stacked}
            if at not in self._by_position:
                both[False] = columns[at]
                both = {way: each for way, each in both.items() if _fits(self._fields[at], each)}
            readings[at] = both or {False: columns[at]}
        counts = set.intersection(*({*map(len, each.values())} for each in readings.values()))
        counts = (counts & known) or counts
        result = list(columns)
        for at, both in readings.items():
            ways = [way for way, each in both.items() if len(each) in counts] or [min(both)]
            if len(ways) == 1:
                self._by_position[at] = ways[0]
            elif turned[at].shape[:2] != (1, 1):
                raise Unfit(
                    f"has field {self._fields[at].name!r} as a list of {len(columns[at])} tensors, "
                    "which fits both as its samples and as their positions, the way torch collates "
                    "Python lists. Pass the DataLoader itself, or make that field one tensor with "
                    "a row for each sample."
                )
            result[at] = both[ways[0]]
        return result


def length_of(column: Any) -> int | None:
    """The number of rows in a field of a ready batch, if it has rows."""
    try:
        return None if isinstance(column, str | Mapping) else len(column)
    except TypeError:
        return None


def _fits(field: Field, column: Any) -> bool:
    """By its shape alone, since a value out of range is an error either way."""
    try:
        stack_fields([field], [field.take_all(_zeroed(column))], short=False)
    except Unfit:
        return False
    return True


def _zeroed(column: Any) -> Any:
    if isinstance(column, list | tuple):
        return [_zeroed(each) for each in column]
    return column.new_zeros(column.shape)
