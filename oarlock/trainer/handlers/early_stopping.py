"""Ending a run that no longer improves."""

from typing import Any

import numpy as np

from oarlock.base.checks import flag, whole_number
from oarlock.trainer.events import (
    BaseEvent,
    BeginPass,
    BeginTraining,
    CompleteTrainOneBatch,
    EndPass,
    EndTraining,
    StopTraining,
    TestResult,
)
from oarlock.trainer.handlers.monitor import Mode, Monitor, Source


class EarlyStopping(Monitor):
    """Stops the run after `patience` results in a row that are no better than the best.

    The run stays ended: started again, it trains nothing, unless `patience` has been raised.

    Args:
        monitor: "cost", or the name of a metric.
        patience: How many results without an improvement end the run.
        min_delta: A result must beat the best by more than this.
        mode: "min" or "max". None goes by the name, and refuses one that does not tell.
        source: "test" watches each `TestResult`, and "train" each `EndPass`.
        reader: The name of the test reader to watch, if `train()` has several. None is the first.
        restore_best: When `train()` returns, put the best result's weights into the pool.
            The run's folder gives them too. A resume, or another call with this handler, goes on
            from the latest weights.

    Example:
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> from oarlock.trainer import SGDTrainer, handlers, optimizer
        >>> x = layer.data("x", data_type.dense_vector(1))
        >>> y = layer.data("y", data_type.dense_vector(1))
        >>> cost = layer.square_error_cost(layer.fc(x, 1, name="line"), y)
        >>> model = topology.parse_network(cost)
        >>> pool = parameters.create(model)
        >>> samples = [{"x": [-1.0], "y": [-2.0]}, {"x": [1.0], "y": [2.0]}]
        >>> stopper = handlers.EarlyStopping("cost", patience=2, min_delta=0.01)
        >>> trainer = SGDTrainer(optimizer.Momentum(0.25))
        >>> trainer.train(samples, model, pool, 100, samples, event_handler=stopper)
        >>> stopper.stopped
        True
    """

    _weights: dict[str, Any]
    _latest: tuple[int, dict[str, Any]] | None
    _lingers: bool

    def __init__(
        self,
        monitor: str = "cost",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Mode = None,
        source: Source = "test",
        reader: str | None = None,
        restore_best: bool = False,
    ) -> None:
        super().__init__(monitor, mode, source, min_delta, reader)
        self._patience = whole_number("patience", patience)
        self._restore_best = flag("restore_best", restore_best)
        self._after_batch = False

    @property
    def stopped(self) -> bool:
        """Whether its patience has run out."""
        return self._waited >= self._patience

    def __call__(self, event: BaseEvent) -> None:
        if not (self.stopped and isinstance(event, TestResult | EndPass)):
            super().__call__(event)
        if not isinstance(event, TestResult):
            self._after_batch = isinstance(event, CompleteTrainOneBatch)
        if isinstance(event, BeginTraining):
            self._undo_restore(event)
        if isinstance(event, EndTraining):
            self._restore(event)
        elif self.stopped and not (
            self._lingers and isinstance(event, TestResult | BeginTraining | BeginPass)
        ):
            self._lingers = False
            raise StopTraining

    def state_dict(self) -> dict[str, Any]:
        """With `restore_best`, it holds one copy of the weights."""
        return {**super().state_dict(), "weights": self._weights, "lingers": self._lingers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        super().load_state_dict(state)
        if state["watches"] == self._watches():
            self._weights, self._lingers = dict(state["weights"]), state["lingers"]

    def _settings(self) -> dict[str, object]:
        own = {"patience": self._patience, "restore_best": self._restore_best}
        return super()._settings() | own

    def _final_weights(self) -> dict[str, Any]:
        return self._weights if self._restore_best else {}

    def _restore(self, event: EndTraining) -> None:
        if not self._final_weights():
            return
        if not self.stopped:
            self._latest = event.step, dict(event.parameters)
        for name, array in self._weights.items():
            event.parameters[name] = array

    def _undo_restore(self, event: BeginTraining) -> None:
        """The optimizer's state goes with the latest weights. A changed pool is left alone."""
        if self._latest is None:
            return
        (step, latest), self._latest, pool = self._latest, None, event.parameters
        if step == event.step and all(
            name in pool and np.asarray(pool[name]).tobytes() == np.asarray(best).tobytes()
            for name, best in self._weights.items()
        ):
            for name in self._weights:
                pool[name] = latest[name]

    def _judged(self, event: TestResult | EndPass, improved: bool) -> None:
        if improved:
            self._weights = dict(event.averaged_parameters) if self._restore_best else {}
        # Nothing is trained before the next EndPass or BeginIteration. Stopping only there lets a
        # pass whose batches are all done have its EndPass, and so its row in the logs.
        self._lingers = self.stopped and self._after_batch

    def _forget(self) -> None:
        super()._forget()
        self._weights, self._latest, self._lingers = {}, None, False
