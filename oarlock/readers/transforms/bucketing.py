"""Batches of samples of similar length."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, TypeVar

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError, DataError
from oarlock.readers.draws import Draw, Draws
from oarlock.readers.protocol import Batch, Reader, ReaderLike, as_reader, reading
from oarlock.readers.transforms.snapshots import snapshot

T = TypeVar("T")

_BATCHES_HELD = 100


def bucket(
    reader: ReaderLike[T],
    batch_size: int,
    key: Callable[[T], float] | str | int | None = None,
    *,
    buf_size: int | None = None,
    seed: int = 0,
) -> Reader[Batch[T]]:
    """Group samples of similar length into batches, so that little work is spent on padding.

    `buf_size` samples at a time (by default 100 batches' worth) are sorted by length and cut into
    batches, which come in random order. Only the very last batch may be short. Each pass, and each
    further reading within one, has an order of its own, which follows from `seed`.

    `key` is a function that gives a sample's length, or the name or position of the field to
    measure. By default it is the field that is longest in each sample, among those whose length
    varies.
    """
    source = as_reader(reader)
    batch_size = whole_number("batch_size", batch_size)
    wanted = _BATCHES_HELD * batch_size if buf_size is None else buf_size
    held = whole_number("buf_size", wanted, least=batch_size) // batch_size * batch_size
    draws = Draws(whole_number("seed", seed, least=0))
    if not (key is None or callable(key) or isinstance(key, str | int)):
        raise ArgumentError(f"key must be a function or a field, got {describe(key)}.")

    def one_round(this: AbstractContextManager[Draw]) -> Iterator[Batch[T]]:
        with this as draw, reading(source) as samples:
            random = draw.generator()
            while window := list(map(snapshot, islice(samples, held))):
                lengths = _lengths(window, key)
                order = random.permutation(len(window)).tolist()
                # The short batch is a random draw, or it would hold the longest samples every time.
                whole = len(window) // batch_size * batch_size
                order[:whole] = sorted(order[:whole], key=lengths.__getitem__)
                starts = (random.permutation(whole // batch_size) * batch_size).tolist()
                for start in starts + [whole] * (whole < len(window)):
                    yield Batch(window[at] for at in order[start : start + batch_size])

    def batches() -> Iterator[Batch[T]]:
        return one_round(draws.next_round())

    return batches


def _lengths(samples: list[Any], key: Any) -> list[Any]:
    if callable(key):
        return list(map(key, samples))
    if key is not None:
        try:
            return [len(sample[key]) for sample in samples]
        except (LookupError, TypeError) as error:
            raise DataError(
                f"bucket cannot measure field {key!r} of every sample: {error!r}."
            ) from error
    sizes = list(map(_field_lengths, samples))
    varying = [name for name in sizes[0] if len({each.get(name) for each in sizes}) > 1]
    return [max((each.get(name, 0) for name in varying), default=0) for each in sizes]


def _field_lengths(sample: Any) -> dict[Any, int]:
    """Text is left out: beside its ids, it is only a note."""
    fields: Any = sample.items() if isinstance(sample, Mapping) else [(None, sample)]
    if isinstance(sample, tuple) or (isinstance(sample, list) and any(map(_is_list, sample[:1]))):
        fields = [*fields, *enumerate(sample)]
    return {name: len(value) for name, value in fields if _is_list(value)}


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or bool(getattr(value, "shape", ()))
