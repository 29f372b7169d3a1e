"""Lowering the learning rate when a figure stalls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oarlock.base.checks import describe, number, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.trainer.events import BaseEvent, BeginTraining, EndPass, TestResult, session_at
from oarlock.trainer.handlers.monitor import Mode, Monitor, Source
from oarlock.trainer.optimizer.base import Optimizer
from oarlock.trainer.rules.equations.function import CustomizeUpdateEquation
from oarlock.trainer.rules.optax import Transformation
from oarlock.trainer.session import Session


@dataclass(frozen=True)
class _Lowered:
    schedule: Callable[[int], float]
    scale: float
    floor: float

    def __call__(self, step: int) -> float:
        return _lower(self.schedule(step), self.scale, self.floor)


@dataclass
class _Relative:
    """Stands in for an equation whose rate is out of reach, with that rate as its unit."""

    learning_rate: float = 1.0


class ReduceOnPlateau(Monitor):
    """Multiplies the learning rate by `factor` after `patience` results without an improvement.

    Args:
        optimizer: The trainer's update equation, or an objective's, or any object whose
            `learning_rate` that reads. A schedule there is scaled as a whole. Of an Optax
            transformation or a function, which have none, the changes to the weights are scaled.
        factor: Between 0 and 1.
        cooldown: How many results after a reduction do not count towards the next.
        min_rate: It never lowers the rate below this. It needs a `learning_rate`.

    The other arguments are those of `EarlyStopping`.
    """

    def __init__(
        self,
        optimizer: Any,
        monitor: str = "cost",
        *,
        factor: float = 0.1,
        patience: int = 3,
        cooldown: int = 0,
        min_rate: float = 0.0,
        min_delta: float = 0.0,
        mode: Mode = None,
        source: Source = "test",
        reader: str | None = None,
    ) -> None:
        super().__init__(monitor, mode, source, min_delta, reader)
        self._equation = optimizer
        self._optimizer = _holder_of_rate(optimizer)
        self._factor = number("factor", factor, above=0, below=1)
        self._patience = whole_number("patience", patience)
        self._cooldown = whole_number("cooldown", cooldown, least=0)
        self._min_rate = number("min_rate", min_rate, least=0)
        self._given = self._left = self._rate()
        if self._min_rate and isinstance(self._optimizer, _Relative):
            raise ArgumentError(
                "ReduceOnPlateau cannot see the rate of an Optax transformation or a function, so "
                "it cannot keep to min_rate. Leave that out."
            )

    @property
    def scale(self) -> float | None:
        """What it multiplies the changes by, or None if it lowers a `learning_rate`."""
        return self._optimizer.learning_rate if isinstance(self._optimizer, _Relative) else None

    def __call__(self, event: BaseEvent) -> None:
        super().__call__(event)
        if isinstance(event, BeginTraining) and (session := session_at(event)):
            self._join(event, session)

    def state_dict(self) -> dict[str, Any]:
        """It holds the rate too, since checkpoints save that of a built-in rule alone."""
        rate = self._optimizer.learning_rate
        return {
            **super().state_dict(),
            "cooling": self._cooling,
            "given": self._given,
            "rate": self._rate(),
            "scale": rate.scale if isinstance(rate, _Lowered) else 1.0,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave. A rate that the script has changed is left alone."""
        super().load_state_dict(state)
        self._cooling, saved = state["cooling"], state["rate"]
        if (rate := self._rate()) is None:
            self._scale_schedule(lambda _: state["scale"])
        elif self._given == state["given"] and rate in (self._left, saved) and saved is not None:
            self._optimizer.learning_rate = self._left = saved

    def _settings(self) -> dict[str, object]:
        return {
            **super()._settings(),
            "given": self._given,
            "factor": self._factor,
            "patience": self._patience,
            "cooldown": self._cooldown,
            "min_rate": self._min_rate,
        }

    def _join(self, event: BeginTraining, session: Session) -> None:
        holder, makers = self._optimizer, session.options.rule_makers
        own = [at for at, each in enumerate(makers) if each.is_for(self._equation)]
        if isinstance(holder, _Relative) and (own or len(makers) == 1):
            for at in own or [0]:
                event.at_exit(session.scale_rule(at, lambda: holder.learning_rate))
        elif isinstance(holder, _Relative):
            raise ArgumentError(
                "ReduceOnPlateau has the update equation of none of the trainer's objectives, so "
                "it cannot tell which to slow down. Give the same object to both."
            )
        elif isinstance(holder, Optimizer) and not own and all(it.is_built_in for it in makers):
            raise ArgumentError(
                f"ReduceOnPlateau has another {type(holder).__name__} than the trainer's rule, so "
                "it would change nothing. Give the same object to both."
            )

    def _begin_another_run(self) -> None:
        super()._begin_another_run()
        if isinstance(self._optimizer, _Relative):
            self._optimizer.learning_rate = self._left = 1.0

    def _judged(self, event: TestResult | EndPass, improved: bool) -> None:
        if self._cooling:
            self._cooling, self._waited = self._cooling - 1, 0
        elif self._waited >= self._patience:
            self._cooling, self._waited = self._cooldown, 0
            if (rate := self._rate()) is None:
                self._scale_schedule(lambda scale: scale * self._factor)
            else:
                self._left = _lower(rate, self._factor, self._min_rate)
                self._optimizer.learning_rate = self._left

    def _forget(self) -> None:
        super()._forget()
        self._cooling = 0

    def _rate(self) -> float | None:
        """A schedule stands as None."""
        rate = self._optimizer.learning_rate
        return None if callable(rate) else number("learning_rate", rate, least=0)

    def _scale_schedule(self, change: Callable[[float], float]) -> None:
        now = self._optimizer.learning_rate
        schedule, scale = (now.schedule, now.scale) if isinstance(now, _Lowered) else (now, 1.0)
        scale = change(scale)
        lowered = _Lowered(schedule, scale, self._min_rate)
        self._optimizer.learning_rate = schedule if scale == 1 else lowered


def _holder_of_rate(optimizer: Any) -> Any:
    if hasattr(optimizer, "learning_rate") and not isinstance(optimizer, type):
        return optimizer
    is_function = callable(optimizer) and not isinstance(optimizer, type)
    if is_function or isinstance(optimizer, Transformation | CustomizeUpdateEquation):
        return _Relative()
    raise ArgumentError(
        "ReduceOnPlateau first needs a rule from trainer.optimizer, an Optax transformation, an "
        f"update function or an object with a learning_rate, got {describe(optimizer)}."
    )


def _lower(rate: float, scale: float, floor: float) -> float:
    return min(rate, max(rate * scale, floor))
