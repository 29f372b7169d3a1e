"""How far one model has been trained with one pool."""

from dataclasses import dataclass
from typing import Any

from oarlock.parameters.store import Store
from oarlock.trainer.rules.averaging import Average, AveragedWeights
from oarlock.trainer.rules.base import Update
from oarlock.trainer.step.accumulate import Window
from oarlock.trainer.step.gradient import Step


@dataclass
class Progress:
    """What a later `train()` continues from. The weights themselves stay in the pool.

    Attributes:
        state: The update's arrays. Like the pool, it is current once the pool has been used.
        steps: The number of batches trained on, which also picks the layers' random numbers.
        passes: The number of passes trained on, whole or not, which picks the readers'.
        window, average: For a trainer with `accumulate`, and one with `ema`.
    """

    step: Step
    update: Update
    state: Any
    steps: int = 0
    passes: int = 0
    window: Window | None = None
    average: Average | None = None

    @property
    def updates(self) -> int:
        """The number of updates made."""
        return self.steps if self.window is None else self.window.updates

    def averaged(self, store: Store) -> AveragedWeights | None:
        """The averaged weights, once there are any."""
        return AveragedWeights(store, self.average) if self.average and self.updates else None
