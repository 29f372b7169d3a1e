"""The learning-rate policies."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from oarlock.base.errors import ConfigError, choices
from oarlock.proto.caffe_pb2 import SolverParameter

_Factor = Callable[[SolverParameter, int], float]

# These set a rate on every iteration.
_SMOOTH: dict[str, _Factor] = {
    "exp": lambda p, t: math.pow(p.gamma, t),
    "inv": lambda p, t: math.pow(1 + p.gamma * t, -p.power),
    "poly": lambda p, t: math.pow(1 - t / p.max_iter, p.power),
    "sigmoid": lambda p, t: 1 / (1 + math.exp(min(-p.gamma * (t - p.stepsize), 700))),
}
_POLICIES = ("fixed", "step", "multistep", "multifixed", *_SMOOTH)


def as_written(value: float) -> float:
    """The shortest number that rounds to the same float32: 0.01, and not 0.009999999776."""
    return float(str(np.float32(value)))


class Policy:
    """The rate of each iteration, by the solver's settings as they are then.

    Attributes:
        current_step: How many steps or stages have been passed.
    """

    def __init__(self, given: SolverParameter, origin: str) -> None:
        self._given, self._origin = given, origin
        self.current_step = 0
        self._stepped_at: int | None = None
        self._latest = as_written(given.base_lr)

    def check(self) -> None:
        """Refuse settings that give no rate."""
        given, name = self._given, self._given.lr_policy
        complaint = None
        if name not in _POLICIES:
            complaint = f"the lr_policy {name!r}" if name else "no lr_policy"
            complaint += f". {choices(name, _POLICIES)}"
        elif name == "step" and given.stepsize < 1:
            complaint = "the lr_policy 'step', which needs a stepsize of at least 1."
        elif name == "multifixed" and not 0 < len(given.stage_iter) <= len(given.stage_lr):
            complaint = "the lr_policy 'multifixed', which needs a stage_lr for each stage_iter."
        if complaint:
            raise ConfigError(f"{self._origin} has {complaint}")

    def sets_every_rate(self, iteration: int) -> bool:
        """Whether a rate that the program assigns would not even last for this iteration."""
        given = self._given
        if given.lr_policy == "multifixed":
            return iteration < max(given.stage_iter, default=0)
        return given.lr_policy in _SMOOTH

    def advance(self, iteration: int) -> tuple[float | None, str | None]:
        """The rate, if the policy sets one now, and the line to log, if it takes a step."""
        given, name, status = self._given, self._given.lr_policy, None
        if name == "step":
            self.current_step = iteration // given.stepsize
        elif name in ("multistep", "multifixed") and iteration != self._stepped_at:
            ends = given.stepvalue if name == "multistep" else given.stage_iter[:-1]
            if self.current_step < len(ends) and iteration >= ends[self.current_step]:
                self.current_step, self._stepped_at = self.current_step + 1, iteration
                title, unit = (
                    ("MultiStep", "step") if name == "multistep" else ("MultiFixed", "stage")
                )
                status = f"{title} Status: Iteration {iteration}, {unit} = {self.current_step}"
        if (rate := self._rate(iteration)) is None:
            raise ConfigError(
                f"The lr_policy {name!r} of {self._origin} gives no finite rate at iteration "
                f"{iteration}. Check its max_iter, gamma and power."
            )
        earlier, self._latest = self._latest, rate
        return rate if rate != earlier or self.sets_every_rate(iteration) else None, status

    def foresee(self, iteration: int) -> float | None:
        """The rate of a later iteration, if that is not likely to be the present one."""
        return self._rate(iteration) if self._given.lr_policy in _SMOOTH else None

    def forget_rate(self) -> None:
        """Start again from `base_lr`, as a new optimizer does."""
        self._latest = as_written(self._given.base_lr)

    def restart(self, current_step: int) -> None:
        """Go on from a snapshot."""
        self.current_step, self._stepped_at = current_step, None

    def go_back(self, iteration: int, stepped: Sequence[int]) -> float | None:
        """Undo what later iterations did, and give the rate if they had changed it.

        `stepped` has the iterations at which it has lately taken a step.
        """
        self.current_step -= sum(at > iteration for at in stepped)
        if self._stepped_at is not None and self._stepped_at > iteration:
            self._stepped_at = iteration
        return self.advance(iteration)[0]

    def _rate(self, iteration: int) -> float | None:
        given, name = self._given, self._given.lr_policy
        if name == "multifixed":
            return as_written(given.stage_lr[min(self.current_step, len(given.stage_iter) - 1)])
        try:
            if name in _SMOOTH:
                factor = _SMOOTH[name](given, iteration)
            else:
                factor = 1 if name == "fixed" else math.pow(given.gamma, self.current_step)
        except (ArithmeticError, ValueError):
            return None
        return rate if math.isfinite(rate := as_written(given.base_lr) * factor) else None
