"""Ending a run after some time."""

import time
from datetime import timedelta
from typing import Any

from oarlock.base.checks import flag, number
from oarlock.base.ranks import is_root
from oarlock.trainer.events import (
    BaseEvent,
    BeginIteration,
    BeginTraining,
    CompleteTrainOneBatch,
    StopTraining,
)
from oarlock.trainer.handlers.filters import Follower


class TimeLimit(Follower):
    """Stops the run between two batches, once it has spent `seconds` inside `train()`.

    Args:
        seconds: A number or a timedelta.
        across_resumes: Count the time before a resume too, so that a run that has used its time
            stays ended. With False each start gets the whole time, as a job in a queue needs.

    Example:
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> from oarlock.trainer import SGDTrainer, handlers, optimizer
        >>> x = layer.data("x", data_type.dense_vector(1))
        >>> y = layer.data("y", data_type.dense_vector(1))
        >>> cost = layer.square_error_cost(layer.fc(x, 1, name="line"), y)
        >>> model = topology.parse_network(cost)
        >>> pool = parameters.create(model)
        >>> limit = handlers.TimeLimit(3600, across_resumes=False)
        >>> trainer = SGDTrainer(optimizer.Momentum(0.25))
        >>> trainer.train([{"x": [1.0], "y": [2.0]}], model, pool, event_handler=limit)
    """

    def __init__(self, seconds: float | timedelta, *, across_resumes: bool = True) -> None:
        plain = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        self._limit = number("seconds", plain, least=0)
        self._across_resumes = flag("across_resumes", across_resumes)
        self._before = 0.0
        self._began: float | None = None

    @property
    def elapsed(self) -> float:
        """The seconds that count so far."""
        return self._before + (0.0 if self._began is None else time.monotonic() - self._began)

    def __call__(self, event: BaseEvent) -> None:
        super().__call__(event)
        if isinstance(event, BeginTraining):
            self._began = time.monotonic()
            event.at_exit(self._pause)
        # Behind a filter that hides the batches' ends, BeginIteration is the nearest event.
        between_batches = isinstance(event, BeginTraining | BeginIteration | CompleteTrainOneBatch)
        # The root's time is the one that is saved, and its stop is that of every process.
        if between_batches and self.elapsed >= self._limit and is_root():
            raise StopTraining

    def state_dict(self) -> dict[str, Any]:
        """The time used."""
        return {"elapsed": self.elapsed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave. Time that has been counted here stays counted."""
        if self._across_resumes:
            self._before = max(self._before, state["elapsed"])

    def _pause(self) -> None:
        self._before, self._began = self.elapsed, None
