"""How far one model has been trained with one pool."""

from dataclasses import dataclass
from typing import Any

from oarlock.trainer.step import Step
from oarlock.trainer.update import Update


@dataclass
class Progress:
    """What a later `train()` continues from. The weights themselves stay in the pool.

    Attributes:
        state: The update's arrays. Like the pool, it is current once the pool has been used.
        steps: The number of batches trained on, which also picks the layers' random numbers.
        passes: The number of passes trained on, whole or not, which picks the readers'.
    """

    step: Step
    update: Update
    state: Any
    steps: int = 0
    passes: int = 0
