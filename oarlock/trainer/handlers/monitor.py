"""Following one figure from result to result, to tell whether it still improves."""

import math
import re
import warnings
from typing import Any, Literal

from oarlock.base.checks import describe, number, one_of
from oarlock.base.errors import ArgumentError, UnknownNameError, choices
from oarlock.trainer.events import (
    BaseEvent,
    BeginTraining,
    EndPass,
    EndTraining,
    TestResult,
    session_at,
    validation_at,
)
from oarlock.trainer.handlers.filters import Follower
from oarlock.trainer.validation import Validation

Mode = Literal["min", "max"] | None
Source = Literal["test", "train"]

_MODES = {
    "min": {"cost", "error", "loss", "perplexity"},
    "max": {"accuracy", "auc", "f1", "precision", "recall"},
}


class Monitor(Follower):
    """What the handlers that watch a figure share.

    Attributes:
        best: The best value so far, or None.
        best_step: The step at which it was measured.
    """

    best: float | None
    best_step: int | None
    _waited: int
    _step: int | None
    _updates: int | None
    _announcers: list[str]
    _followed: str | None

    def __init__(
        self, monitor: str, mode: Mode, source: Source, min_delta: float, reader: str | None = None
    ) -> None:
        if not isinstance(monitor, str):
            raise ArgumentError(
                f"monitor must be 'cost' or the name of a metric, got {describe(monitor)}."
            )
        self._name = monitor
        self._sign = 1 if one_of("mode", mode or _usual_mode(monitor), _MODES) == "min" else -1
        self._tests = one_of("source", source, ("test", "train")) == "test"
        if reader is not None and not (isinstance(reader, str) and self._tests):
            raise ArgumentError(
                "reader must be a key of the dict that train() has as test_data_reader, and goes "
                f"with source='test', got {describe(reader)} and source={source!r}."
            )
        self._reader = reader
        self._min_delta = number("min_delta", min_delta, least=0)
        self._num_passes = self._first_step = 0
        self._saw_result = self._saw_others = False
        self._forget()

    def __call__(self, event: BaseEvent) -> None:
        super().__call__(event)
        if isinstance(event, TestResult) and self._tests and not self._is_its_reader(event):
            self._saw_others = True
        elif isinstance(event, TestResult | EndPass):
            # Tests between batches can fall on the end of a pass, or within one window of
            # `accumulate`, and the same weights must not count twice.
            updates = session.clock.updates if (session := session_at(event)) else event.step
            repeated = updates is not None and updates == self._updates
            if isinstance(event, TestResult) == self._tests and not repeated:
                self._updates = updates
                self._judge(event)
        elif isinstance(event, BeginTraining):
            self._num_passes, self._first_step = event.num_passes, event.step
            if self._step is not None and event.step < self._step:
                self._begin_another_run()
            if self._tests and (validation := validation_at(event)):
                self._follow(validation)
        elif isinstance(event, EndTraining) and self._went_without(event):
            which = " of the reader that it follows" if self._saw_others else ""
            warnings.warn(
                f"{type(self).__name__} saw no test result{which}, so it did nothing. Give train() "
                "a test_data_reader, or pass source='train' to watch the training figures.",
                stacklevel=1,
            )

    def state_dict(self) -> dict[str, Any]:
        """The best value, and how long ago it came."""
        return {
            "watches": self._watches(),
            "best": self.best,
            "best_step": self.best_step,
            "waited": self._waited,
            "step": self._step,
            "updates": self._updates,
            "settings": self._settings(),
            "announcers": list(self._announcers),
            "followed": self._followed,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave, unless that watched another figure."""
        self._forget()
        if state["watches"] == self._watches():
            self.best, self.best_step = state["best"], state["best_step"]
            self._waited, self._step = state["waited"], state["step"]
            self._updates = state.get("updates", self._step)
            self._announcers = list(state.get("announcers", ()))
            self._followed = state.get("followed")

    def _fit(self, state: Any) -> int:
        if not isinstance(state, dict) or state.get("watches") != self._watches():
            return 0
        stored = state.get("settings", {})
        return 1 + sum(stored.get(name) == value for name, value in self._settings().items())

    def _settings(self) -> dict[str, object]:
        """What tells it from another of its class that watches the same."""
        return {"min_delta": self._min_delta}

    def _follow(self, validation: Validation) -> None:
        """Check that the run has its reader. Scores on two readers must never be compared."""
        own, first = type(self).__name__, next(iter(validation.readers), None)
        if self._reader is not None:
            validation.require(self._reader, f" for {own} to watch")
        elif self._followed is not None and first not in (None, self._followed):
            raise ArgumentError(
                f"{own} has watched the test reader {self._followed!r} so far, but {first!r} now "
                f"comes first, and their scores cannot be compared. Put {self._followed!r} first "
                f"again, or pass reader={first!r} to start afresh on that one."
            )

    def _is_its_reader(self, event: TestResult) -> bool:
        """Unless it is named, that is the run's first, or with none the first to be announced."""
        if self._reader is not None:
            return event.name == self._reader
        if (announcers := event._announcers) is None:
            return True
        if self._announcers and set(announcers).isdisjoint(self._announcers):
            return False
        self._announcers = sorted({*self._announcers, *announcers})
        return bool(announcers)

    def _judged(self, event: TestResult | EndPass, improved: bool) -> None:
        """Act on a result, which has been counted."""

    def _forget(self) -> None:
        self.best, self.best_step, self._waited = None, None, 0
        self._step = self._updates = None
        self._announcers, self._followed = [], None

    def _begin_another_run(self) -> None:
        self._forget()

    def _judge(self, event: TestResult | EndPass) -> None:
        try:
            value = float(event.cost if self._name == "cost" else event.metrics[self._name])
        except KeyError:
            raise UnknownNameError(
                f"There is no metric {self._name!r} for {type(self).__name__} to watch. "
                f"{choices(self._name, ['cost', *event.metrics])}"
            ) from None
        self._saw_result = True
        self._followed = getattr(event, "name", None) or self._followed
        if self._name != "cost" and math.isnan(value) and math.isfinite(event.cost):
            warnings.warn(
                f"{type(self).__name__} watches {self._name!r}, which is undefined for this "
                "result, so that is not counted. An AUC needs samples of both classes, and a "
                "weighted mean some weight.",
                stacklevel=1,
            )
            return
        improved = math.isfinite(value) and (
            self.best is None or self._sign * (self.best - value) > self._min_delta
        )
        self._step, self._waited = event.step, 0 if improved else self._waited + 1
        if improved:
            self.best, self.best_step = value, event.step
        self._judged(event, improved)

    def _watches(self) -> list[object]:
        return [self._name, self._sign, self._tests, *([self._reader] if self._reader else [])]

    def _went_without(self, event: EndTraining) -> bool:
        """A call of one pass may be one of many, with tests still to come."""
        judged_earlier = (self.best is not None or self._waited) and not self._saw_others
        # A resume may have nothing left to do but the last pass's later tests, or nothing at all.
        has_trained = event.step > self._first_step
        unused = self._tests and has_trained and not (self._saw_result or judged_earlier)
        return unused and self._num_passes > 1 and not event.stopped


def _usual_mode(name: str) -> str:
    words = set(re.findall(r"[a-z]+\d?", name.lower()))
    modes = [mode for mode, telling in _MODES.items() if words & telling]
    if len(modes) != 1:
        raise ArgumentError(
            f"The name {name!r} does not say whether lower or higher is better. Pass mode='min' "
            "or mode='max'."
        )
    return modes[0]
