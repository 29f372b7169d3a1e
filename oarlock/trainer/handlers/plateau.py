"""Lowering the learning rate when a figure stalls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oarlock.base.checks import describe, number, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.trainer.events import EndPass, TestResult
from oarlock.trainer.handlers.monitor import Mode, Monitor, Source


@dataclass(frozen=True)
class _Lowered:
    schedule: Callable[[int], float]
    scale: float
    floor: float

    def __call__(self, step: int) -> float:
        return _lower(self.schedule(step), self.scale, self.floor)


class ReduceOnPlateau(Monitor):
    """Multiplies the learning rate by `factor` after `patience` results without an improvement.

    Args:
        optimizer: A rule from `trainer.optimizer`, or any object whose `learning_rate` the update
            equation reads. A schedule there is scaled as a whole.
        factor: Between 0 and 1.
        cooldown: How many results after a reduction do not count towards the next.
        min_rate: It never lowers the rate below this.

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
    ) -> None:
        super().__init__(monitor, mode, source, min_delta)
        if not hasattr(optimizer, "learning_rate"):
            raise ArgumentError(
                f"ReduceOnPlateau needs an object with a learning_rate to change, got "
                f"{describe(optimizer)}. Pass a rule from trainer.optimizer, or an object whose "
                "learning_rate your update equation reads. An Optax transformation has none."
            )
        self._optimizer = optimizer
        self._factor = number("factor", factor, above=0, below=1)
        self._patience = whole_number("patience", patience)
        self._cooldown = whole_number("cooldown", cooldown, least=0)
        self._min_rate = number("min_rate", min_rate, least=0)
        self._given = self._left = self._rate()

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


def _lower(rate: float, scale: float, floor: float) -> float:
    return min(rate, max(rate * scale, floor))
