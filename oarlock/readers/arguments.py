"""Checks of the arguments that several decorators share."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError
from oarlock.readers.protocol import ReaderLike, as_reader

T = TypeVar("T")


def as_readers(readers: Sequence[ReaderLike[T]], user: str) -> list[Callable[[], Iterable[T]]]:
    """Check the readers given to the decorator named `user`."""
    if not readers:
        raise ArgumentError(f"{user} needs at least one reader, got none.")
    for reader in readers:
        if isinstance(reader, list | tuple) and reader and all(map(inspect.isfunction, reader)):
            raise ArgumentError(
                f"{user} takes each reader as an argument of its own, but got a "
                f"{type(reader).__name__} of functions. Unpack it with `*`."
            )
    return [as_reader(each, f"reader {n} of {user}") for n, each in enumerate(readers, 1)]


def check_function(name: str, function: object, samples: int, usage: str) -> None:
    """Refuse a `function` that cannot take that many samples. `usage` shows the right call."""
    if not callable(function):
        raise ArgumentError(
            f"{name} must be a function, got {describe(function)}. The order is {usage}."
        )
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*range(samples))
    except TypeError:
        wanted = "one sample" if samples == 1 else f"{samples} samples, one from each reader"
        raise ArgumentError(
            f"{name} must take {wanted}, but its arguments are {signature}. The order is {usage}."
        ) from None
