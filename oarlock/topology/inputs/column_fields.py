"""What the fields of data layers that name a table's columns take, and have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from oarlock.base.checks import describe
from oarlock.topology.inputs.fields import ItemField, Unfit


class Row(tuple[Any, ...]):
    """One sample's cells, in the columns of a data layer."""


class Cells:
    """A batch's cells: an Arrow array, or any sequence, for each column of a data layer."""

    def __init__(self, columns: Sequence[Any]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns[0])


class Encoded:
    """A batch's values in the form that their data layer gives, and no longer cells."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)


class ColumnField(ItemField):
    """That of a data layer which names its columns. `take` also takes a Row, and `take_all` Cells.

    Attributes:
        cell_type: What to ask `Table.types_for` to read the columns as, or None for their own type.
    """

    columns: tuple[str, ...]
    cell_type: type | None = None

    @abstractmethod
    def encode(self, columns: Sequence[Any]) -> NDArray[Any]:
        """The batch, from an Arrow array for each column."""

    def take_all(self, column: Any) -> Any:
        if isinstance(column, Encoded):
            return column.array
        if not isinstance(column, Cells):
            return super().take_all(column)
        if all(hasattr(each, "dictionary_encode") for each in column.columns):
            return self.encode([_in_one_piece(each) for each in column.columns])
        if len(set(map(len, column.columns))) > 1:
            raise Unfit(f"has columns of different lengths, among {describe(self.columns)}.")
        return super().take_all(map(Row, zip(*column.columns, strict=True)))


def _in_one_piece(array: Any) -> Any:
    return array.combine_chunks() if hasattr(array, "chunks") else array
