"""Readers that can start in the middle of a pass, and tell whether their data has changed."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray

from oarlock.base.checks import whole_number

T = TypeVar("T")

_BYTES_AT_ONCE = 1 << 22


class SeekingReader(Generic[T]):
    """The reader `start(0)`. It has `starting_at` if it `seeks`, and `fingerprint` if given."""

    # functools.wraps copies a __dict__, and seeking would then bypass the user's wrapper.
    __slots__ = ("_start", "fingerprint", "starting_at")

    def __init__(
        self,
        start: Callable[[int], Iterator[T]],
        fingerprint: Callable[[], str] | None,
        seeks: bool = True,
    ) -> None:
        self._start = start
        if seeks:
            self.starting_at = lambda n: start(whole_number("n", n, least=0))
        if fingerprint is not None:
            self.fingerprint = fingerprint

    def __call__(self) -> Iterator[T]:
        return self._start(0)


def has_method(reader: object, name: str) -> bool:
    """Whether `reader` offers this optional part of the protocol."""
    return callable(getattr(reader, name, None))


def from_item(source: Any, first: int) -> Callable[[], Iterable[Any]]:
    """A reader of `source` from item `first` on. Unless that is 0, `source` must seek."""
    return partial(source.starting_at, first) if first else source


def derived(
    start: Callable[[int], Iterator[T]], sources: Sequence[Any], settings: str = ""
) -> SeekingReader[T]:
    """A decorator's reader, with the methods that all its `sources` have.

    `settings` names whatever else decides its items.
    """

    def fingerprint() -> str:
        inner = ", ".join(str(source.fingerprint()) for source in sources)
        return f"{settings}({inner})" if settings else inner

    known = all(has_method(source, "fingerprint") for source in sources)
    seeks = all(has_method(source, "starting_at") for source in sources)
    return SeekingReader(start, fingerprint if known else None, seeks)


def array_fingerprint(array: NDArray[Any]) -> str:
    """The type, shape and CRC of an array that holds no objects, whatever its layout in memory."""
    if array.dtype.names:
        # The padding between fields is not data.
        fields = (f"{name}: {array_fingerprint(array[name])}" for name in array.dtype.names)
        return f"{{{', '.join(fields)}}}"
    crc, rows = 0, max(1, _BYTES_AT_ONCE // max(1, array[:1].nbytes))
    for start in range(0, len(array), rows):
        crc = zlib.crc32(array[start : start + rows].tobytes(), crc)
    return f"{array.dtype}{list(array.shape)} {crc:08x}"
