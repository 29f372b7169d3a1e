"""A batch's sequences of ids, gathered with no Python code run for each id."""

from array import array
from collections.abc import Callable
from typing import Any


class IdColumn:
    """Stands in for the list of what a field's `take` returns: the bytes of int64s.

    Attributes:
        ids: All the sequences, end to end. Their range is not yet checked.
    """

    def __init__(self) -> None:
        self.ids = array("Q")
        self.lengths = array("i")

    def route(self, take: Callable[[Any], bytes]) -> tuple[Callable[[Any], int], Any]:
        """Two functions that, one after the other, do what `append(take(value))` does."""
        from_list, from_bytes, size = self.ids.fromlist, self.ids.frombytes, self.ids.itemsize

        def add_ids(value: Any) -> int:
            if type(value) is list:
                try:
                    from_list(value)
                    return len(value)
                except (TypeError, OverflowError):
                    pass  # Nothing was added. `take` converts it, or says what is wrong.
            from_bytes(taken := take(value))
            return len(taken) // size

        return add_ids, self.lengths.append

    def append(self, taken: bytes) -> None:
        """Add one sequence."""
        self.ids.frombytes(taken)
        self.lengths.append(len(taken) // self.ids.itemsize)

    def copy(self) -> "IdColumn":
        """As `list.copy`."""
        other = IdColumn()
        other.ids, other.lengths = self.ids[:], self.lengths[:]
        return other

    def clear(self) -> None:
        """As `list.clear`."""
        del self.ids[:], self.lengths[:]
