"""What a generator gives."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from oarlock.topology.compiler.values import Value
from oarlock.topology.inputs.ragged import Levels, Packed


class Hypothesis(NamedTuple):
    """One generated sequence.

    Attributes:
        tokens: The ids after the start token, with the end token if it was reached.
        score: The sum of the logs of their probabilities.
    """

    tokens: list[int]
    score: float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Beams:
    """The hypotheses of a batch, as a pytree. `unpack` gives each sample's list of them.

    Attributes:
        tokens: [searches, results, longest].
        lengths, scores: [searches, results]. Where a search found fewer, the length is 0.
        levels: For a generator inside a group, which searches belong to each sample.
    """

    tokens: Any
    lengths: Any
    scores: Any
    levels: Levels = ()

    def unpack(self) -> list[Any]:
        """For each sample its hypotheses, best first. Inside a group, such a list for each step."""
        arrays = (np.asarray(each).tolist() for each in (self.tokens, self.lengths, self.scores))
        found = [
            [
                Hypothesis(ids[:count], score)
                for ids, count, score in zip(*one, strict=True)
                if count
            ]
            for one in zip(*arrays, strict=True)
        ]
        if not self.levels:
            return found
        numbers = Packed(np.arange(len(found)), self.levels).unpack()
        return [[found[at] for at in sample] for sample in numbers]


@dataclass(frozen=True)
class Generated(Value):
    """To other layers, the tokens of each best hypothesis. Callers get all of `beams`."""

    beams: Beams = field(kw_only=True)

    def result(self) -> Beams:
        return self.beams
