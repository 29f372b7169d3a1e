"""Telling apart the readers whose tests handlers announce, in a way that outlasts a resume."""

from collections.abc import Sequence

from oarlock.readers.protocol import is_same_reader


class Announcers:
    """Those of one `train()` call.

    A reader has no name, and is a new object after a resume or if its handler makes it anew for
    each test. So it is known by who announces it, and by its size.
    """

    def __init__(self, handlers: Sequence[object], test_reader: object) -> None:
        self._handlers, self._test_reader = handlers, test_reader
        self._readers: dict[str, object] = {}
        self._in_this_event: list[object] = []

    def begin_event(self) -> None:
        """The next announcement is an event's first."""
        self._in_this_event.clear()

    def of(self, reader: object, handler: object, num_samples: int) -> tuple[str, ...] | None:
        """Note that `handler` announces a test of `reader`, and name all that have announced it.

        The run's own test reader gives None, and any other beside it gives no names.
        """
        if self._test_reader is not None:
            return None if is_same_reader(reader, self._test_reader) else ()
        namesakes = [id(each) for each in self._handlers if _name(each) == _name(handler)]
        self._in_this_event.append(handler)
        turn = sum(each is handler for each in self._in_this_event)
        place = f"{_name(handler)} #{namesakes.index(id(handler)) + 1}"
        self._readers[f"{place}, test {turn}, {num_samples} samples"] = reader
        return tuple(name for name, each in self._readers.items() if is_same_reader(each, reader))


def _name(handler: object) -> str:
    return str(getattr(handler, "__name__", type(handler).__name__))
