"""A run's test readers, and telling apart the results of those and of others."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, UnknownNameError, choices
from oarlock.readers.protocol import ReaderLike, as_reader, is_same_reader
from oarlock.trainer.data.replay import Source

TestReaders = dict[str | None, Source]
"""By name, in the order of testing. A reader that was given alone has the name None."""


def checked_test_readers(given: Any, inputs: Collection[str]) -> TestReaders:
    """What was given as `test_data_reader`, for a model with these data layers."""
    if given is None:
        return {}
    if callable(given) or not isinstance(given, Mapping) or _holds_columns(given, inputs):
        return {None: as_reader(given, "test_data_reader")}
    if not given:
        raise ArgumentError("test_data_reader is an empty dict. For no test, pass None.")
    for name in given:
        is_text = isinstance(name, str) and name.strip() and name.isprintable()
        if not is_text or "," in name or '"' in name:
            raise ArgumentError(
                "The keys of test_data_reader name its readers in logs, so each must be text such "
                f"as 'dev', on one line and with no comma or double quote, got {describe(name)}."
            )
    return {name: as_reader(each, f"test_data_reader[{name!r}]") for name, each in given.items()}


def _holds_columns(given: Mapping[Any, Any], inputs: Collection[str]) -> bool:
    return bool(given) and all(k in inputs and hasattr(it, "shape") for k, it in given.items())


class Validation:
    """The readers that one `train()` call tests on.

    Where the run has none of its own, those that handlers bring have no name, and are new objects
    after a resume or if a handler makes them anew for each test. So they are known by who announces
    them, and by their size.
    """

    def __init__(self, readers: TestReaders, handlers: Sequence[object]) -> None:
        self.readers = readers
        self._handlers = handlers
        self._announced: dict[str, object] = {}
        self._in_this_event: list[object] = []

    def find(self, wanted: ReaderLike[Any] | str | None) -> tuple[str | None, Source]:
        """The name and the reader that a handler means."""
        if isinstance(wanted, str):
            self.require(wanted)
            return wanted, self.readers[wanted]
        if wanted is None:
            if not self.readers:
                raise ArgumentError(
                    "There is no reader to test on. Give one, or a test_data_reader."
                )
            return next(iter(self.readers.items()))
        reader = as_reader(wanted)
        names = (name for name, each in self.readers.items() if is_same_reader(each, reader))
        return next(names, None), reader

    def require(self, name: str, purpose: str = "") -> None:
        """Raise unless one of the run's readers has this name."""
        if name not in self.readers:
            names = [each for each in self.readers if each is not None]
            way_out = f"Give train() a dict, as in test_data_reader={{{name!r}: reader}}."
            raise UnknownNameError(
                f"There is no test reader named {name!r}{purpose}. "
                f"{choices(name, names) if names else way_out}"
            )

    def is_first(self, name: str | None, reader: Source) -> bool:
        """Whether this is the reader that handlers watch unless they are told another."""
        first, its_reader = next(iter(self.readers.items()))
        return name == first and is_same_reader(reader, its_reader)

    def begin_event(self) -> None:
        """The next announcement is an event's first."""
        self._in_this_event.clear()

    def announcers(
        self, name: str | None, reader: Source, handler: object, num_samples: int
    ) -> tuple[str, ...] | None:
        """Note that `handler` announces a test of `reader`, and name all that have announced it.

        The run's first test reader gives None, and any other beside it gives no names.
        """
        if self.readers:
            return None if self.is_first(name, reader) else ()
        self._in_this_event.append(handler)
        turn = sum(each is handler for each in self._in_this_event)
        place = numbered_names(self._handlers)[list(map(id, self._handlers)).index(id(handler))]
        self._announced[f"{place}, test {turn}, {num_samples} samples"] = reader
        return tuple(key for key, each in self._announced.items() if is_same_reader(each, reader))


def numbered_names(handlers: Sequence[object]) -> list[str]:
    """Such as "History #1". Unlike positions, they stay when another handler is taken out."""
    counts, names = Counter[str](), []
    for each in handlers:
        name = str(getattr(each, "__name__", type(each).__name__))
        counts[name] += 1
        names.append(f"{name} #{counts[name]}")
    return names
