"""Testing between batches."""

from typing import Any

from oarlock.base.checks import whole_number
from oarlock.readers.protocol import ReaderLike, as_reader
from oarlock.trainer.events import BaseEvent, CompleteTrainOneBatch


class EvaluateEvery:
    """Tests after each batch whose step `every` divides, and sends all handlers the `TestResult`.

    `reader` is by default the run's `test_data_reader`. Testing does not change the training.
    Beside that one, another reader's results do not count for `SaveBest` and its like.
    """

    def __init__(self, every: int, reader: ReaderLike[Any] | None = None) -> None:
        self._every = whole_number("every", every)
        self._reader = None if reader is None else as_reader(reader)

    def __call__(self, event: BaseEvent) -> None:
        if isinstance(event, CompleteTrainOneBatch) and event.step % self._every == 0:
            event.test(self._reader, announce=True)
