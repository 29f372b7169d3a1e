"""The random numbers of readers: other ones in each pass and round, and the same in each run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import NamedTuple

import numpy as np

from oarlock.base.errors import ArgumentError
from oarlock.base.leniency import LENIENT
from oarlock.base.passes import current_pass
from oarlock.base.rounds import Round, current_rounds

# No sample has this position, so no later round shares its numbers with a first one.
_LATER_ROUND = 2**32 - 1


class Draw(NamedTuple):
    """All that the random numbers of one round depend on."""

    seed: int
    pass_number: int
    round: Round

    def generator(self, *position: int) -> np.random.Generator:
        """That of the whole round, or of the sample at a position in it."""
        later = (_LATER_ROUND, *self.round) if self.round else ()
        key = (self.pass_number, *position, *later)
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))


class Draws:
    """What a random reader keeps between its calls.

    Args:
        unseeded: The name of a mapper whose `seed` is only the default.
    """

    def __init__(self, seed: int, unseeded: str | None = None) -> None:
        self._seed, self._unseeded, self._calls = seed, unseeded, count()

    def next_round(self) -> AbstractContextManager[Draw]:
        """Call this when the reader is called, and keep it entered while that call is read.

        Outside a trainer, each call counts as a pass.
        """
        return self._round(next(self._calls))

    @contextmanager
    def _round(self, call: int) -> Iterator[Draw]:
        number = current_pass()
        with self._alone(), current_rounds().one(self) as this:
            yield Draw(self._seed, call if number is None else number, this)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """An image and its mask need the same numbers, and two views of an image need others."""
        rounds = current_rounds()
        if self._unseeded is None or not rounds.counts or LENIENT.get():
            yield
            return
        rounds.unseeded.append(entry := (self, self._unseeded))
        try:
            if others := [name for each, name in tuple(rounds.unseeded) if each is not self]:
                raise ArgumentError(
                    f"The mappers {others[0]} and {self._unseeded} both take rng and have no seed, "
                    "so they would draw the same numbers. Give each a seed=: different ones for "
                    "independent numbers, or the same one to keep an image and its mask together."
                )
            yield
        finally:
            rounds.unseeded.remove(entry)
