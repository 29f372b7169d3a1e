"""Testing between batches."""

from typing import Any

from oarlock.base.checks import whole_number
from oarlock.readers.protocol import ReaderLike, as_reader
from oarlock.trainer.events import BaseEvent, BeginTraining, CompleteTrainOneBatch, validation_at


class EvaluateEvery:
    """Tests after each batch whose step `every` divides, and sends all handlers the `TestResult`.

    `reader` is by default each of the run's test readers, and may be the name of one. Testing does
    not change the training. Beside those, another reader's results do not count for `SaveBest`
    and its like.
    """

    def __init__(self, every: int, reader: ReaderLike[Any] | str | None = None) -> None:
        self._every = whole_number("every", every)
        self._reader = reader if isinstance(reader, str | None) else as_reader(reader)

    def __call__(self, event: BaseEvent) -> None:
        reader, run = self._reader, validation_at(event)
        if isinstance(event, CompleteTrainOneBatch) and event.step % self._every == 0:
            for each in run.readers if reader is None and run and run.readers else [reader]:
                event.test(each, announce=True)
        elif isinstance(event, BeginTraining) and isinstance(reader, str) and run:
            run.require(reader, " for EvaluateEvery")
