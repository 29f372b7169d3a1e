"""The processes that train together, as the trainer sees them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from oarlock.distributed.errors import ProcessError


class ProcessGroup:
    """A group of one process, whose collectives do nothing. `processes.WORLD` is that of all.

    A `tag` says where the caller is, such as "a checkpoint". All must give the same one.
    """

    @property
    def rank(self) -> int:
        """This process's number in the group."""
        return 0

    @property
    def size(self) -> int:
        """The number of processes."""
        return 1

    def all_gather(self, tag: str, value: Any = None) -> list[Any]:
        """Each process's `value`, which is plain JSON, once all have come here."""
        return self.all_gather_bytes(tag, value, b"")[0]

    def all_gather_bytes(self, tag: str, value: Any, data: bytes) -> tuple[list[Any], list[bytes]]:
        """Each process's `value`, and each one's `data`."""
        return [value], [data]

    def broadcast(self, tag: str, make: Callable[[], bytes], source: int = 0) -> bytes:
        """What `make` gives in process `source`, which alone calls it."""
        return make()

    def all_come_to(self, tag: str) -> bool:
        """Whether every process is at `tag`. If not, the others wait while this one works."""
        return True

    def together(self) -> AbstractContextManager[None]:
        """A block that all processes leave at once, and all with an error if one raises."""
        return nullcontext()

    def require_same(self, tag: str, facts: dict[str, Any]) -> None:
        """Refuse `facts` that differ between processes."""
        first, *others = self.all_gather(tag, facts)
        for other, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise ProcessError(
                        f"At {tag}, {name} is {value!r} in process 0, but {theirs.get(name)!r} "
                        f"in process {other}. Give every process the same."
                    )

    def before_next_exchange(self, callback: Callable[[bool], None] | None) -> None:
        """Have the next collective call this first, with whether this process is failing."""

    def note_change(self) -> None:
        """Say that the pool has the results of a step or a resume, for others to read."""

    def share_signal(self, number: int | None) -> None:
        """Have the next collective tell all of a signal. None forgets every signal."""

    def agreed_signal(self, own: int | None) -> int | None:
        """The signal that all know of, given the one that this process has received."""
        return own


SOLO = ProcessGroup()
