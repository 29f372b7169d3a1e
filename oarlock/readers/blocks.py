"""Samples that travel as Arrow record batches, and become dicts only if someone iterates over them.

Such a batch is called a block here, to tell it from the batch of a training step.
"""

import json
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from oarlock.readers.seeking import SeekingReader

if TYPE_CHECKING:
    import pyarrow as pa

Block: TypeAlias = "pa.RecordBatch"
Blocks: TypeAlias = Generator[Block, None, None]
Wanted: TypeAlias = Mapping[str, type]
"""The types in which a model wants some columns, should the reader have no say on them."""

JSON_TEXT = {b"holds": b"json"}
"""The metadata of a column whose values are the JSON text of those that samples have."""

_ROWS_AT_ONCE = 1024


class TableRow(dict[str, Any]):
    """A sample whose columns nobody has chosen, so that a model may take several as one vector."""


@dataclass(frozen=True)
class Origin:
    """What a reader of blocks knows beyond their content.

    Attributes:
        sample_type: `dict` or `TableRow`.
        explain: Gives a sentence on why the field of this name holds text, or "".
    """

    sample_type: type[dict[str, Any]]
    explain: Callable[[str], str]


class Rows(Iterator[dict[str, Any]]):
    """One reading. Whoever can use blocks asks for `blocks` in place of iterating.

    Attributes:
        is_fresh: No sample has been asked for, so `blocks` can be.
    """

    def __init__(self, start: Callable[[Wanted], Blocks], origin: Origin) -> None:
        self.origin, self.is_fresh = origin, True
        self._start = start
        self._open: Generator[Any, None, None] | None = None

    def __next__(self) -> dict[str, Any]:
        if self._open is None:
            self._open, self.is_fresh = _samples(self._start({}), self.origin), False
        sample: dict[str, Any] = next(self._open)
        return sample

    def blocks(self, wanted: Wanted) -> Blocks:
        """All the samples. No block is empty, and all have one schema."""
        self._open, self.is_fresh = self._start(wanted), False
        return self._open

    def close(self) -> None:
        """End the reading, as a generator's method does."""
        (self._open or self.blocks({})).close()


class RowBatches(Iterator[Any]):
    """The `batches` that `readers.batch` makes of `rows`. Only one of the two may be read."""

    def __init__(
        self, batches: Generator[Any, None, None], rows: Rows, size: int, drop_last: bool
    ) -> None:
        self.rows, self.size, self.drop_last = rows, size, drop_last
        self._batches = batches

    def __next__(self) -> Any:
        self.rows.is_fresh = False
        return next(self._batches)

    def close(self) -> None:
        """End the reading, as a generator's method does."""
        self._batches.close()
        self.rows.close()


class BlockReader(SeekingReader[dict[str, Any]]):
    """A reader of `Rows`.

    Attributes:
        rows: Starts a reading at the sample of that number, which is 0 unless the reader seeks.
        source: The frame or the path that was given in place of a reader, if any.
    """

    __slots__ = ("origin", "rows", "source")

    def __init__(
        self,
        start: Callable[[int], Callable[[Wanted], Blocks]],
        origin: Origin,
        fingerprint: Callable[[], str] | None = None,
        seeks: bool = False,
    ) -> None:
        self.rows: Callable[[int], Rows] = lambda first: Rows(start(first), origin)
        self.origin, self.source = origin, None
        super().__init__(self.rows, fingerprint, seeks)


def samples_of(block: Block, origin: Origin) -> Iterator[dict[str, Any]]:
    """Its rows, as dicts of Python's values and of NumPy's vectors."""
    make, names = origin.sample_type, block.schema.names
    for start in range(0, len(block), _ROWS_AT_ONCE):
        part = block[start : start + _ROWS_AT_ONCE]
        rows = zip(*map(values_of, part.schema, part.columns), strict=True)
        for row in rows:
            yield make(zip(names, row, strict=False))


def values_of(field: "pa.Field", cells: "pa.Array") -> list[Any]:
    """Each sample's value in a column. A missing number is NaN."""
    if (array := numbers_of(cells)) is not None:
        return list(array.tolist() if array.ndim == 1 else map(np.array, array))
    values: list[Any] = cells.to_pylist()
    if field.metadata == JSON_TEXT:
        return [each and json.loads(each) for each in values]
    return values


def numbers_of(cells: "pa.Array") -> Any:
    """A column of numbers or of vectors as a read-only NumPy array, or else None."""
    from pyarrow import types

    if types.is_fixed_size_list(cells.type):
        items = None if cells.null_count else numbers_of(cells.flatten())
        return None if items is None else items.reshape(len(cells), -1, *items.shape[1:])
    is_exact = (
        types.is_integer(cells.type) or types.is_boolean(cells.type)
    ) and not cells.null_count
    return np.asarray(cells) if is_exact or types.is_floating(cells.type) else None


def _samples(blocks: Blocks, origin: Origin) -> Generator[dict[str, Any], None, None]:
    with closing(blocks):
        for block in blocks:
            yield from samples_of(block, origin)
