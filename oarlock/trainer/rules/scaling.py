"""Shortening the steps of an update whose rate cannot be reached, such as Optax's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from oarlock.trainer.rules.base import (
    Arrays,
    Compiled,
    Computed,
    Fetch,
    Program,
    RowRule,
    Update,
    reads_objective,
)


@dataclass(frozen=True)
class _ScaledProgram:
    """Its last number is the scale."""

    inner: Program

    @property
    def reads_objective(self) -> bool:
        return reads_objective(self.inner)

    def __call__(
        self, values: Arrays, gradients: Arrays, state: Any, numbers: jax.Array, arrays: Any
    ) -> tuple[Arrays, Any]:
        new, state = self.inner(values, gradients, state, numbers[:-1], arrays)
        return [_part_way(*pair, numbers[-1]) for pair in zip(values, new, strict=True)], state

    def row_rule(self, at: int) -> RowRule:
        return self.inner.row_rule(at)


class ScaledUpdate(Update):
    """`inner`, with each change to a weight times `scale()`. At 1 it is `inner` bit for bit.

    It stands in for `inner` within one `train()` call.
    """

    def __init__(self, inner: Update, scale: Callable[[], float]) -> None:
        super().__init__(inner.configs)
        self.reads_config, self.keeps_state_types = inner.reads_config, inner.keeps_state_types
        self._inner = inner
        self._scale = scale

    def note_batch(self, number: int, size: int, pass_number: int) -> None:
        self._inner.note_batch(number, size, pass_number)

    def initial_state(self, values: Arrays) -> Any:
        return self._inner.initial_state(values)

    def plan(self, step: int, fetch: Fetch) -> Compiled | Computed:
        plan, scale = self._inner.plan(step, fetch), self._scale()
        if scale == 1:
            return plan
        if isinstance(plan, Compiled):
            return _scaled(plan, scale)
        pairs = zip(map(np.array, fetch()[0]), map(np.array, plan.values), strict=True)
        return plan._replace(values=[jax.device_put(_part_way(*pair, scale)) for pair in pairs])

    def guess(self, step: int, latest: Compiled) -> Compiled:
        program, numbers, arrays = latest
        if not isinstance(program, _ScaledProgram):
            return self._inner.guess(step, latest)
        guess = self._inner.guess(step, Compiled(program.inner, numbers[:-1], arrays))
        return _scaled(guess, numbers[-1])

    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._inner.load_state_dict(state)


def _scaled(plan: Compiled, scale: float) -> Compiled:
    return Compiled(_ScaledProgram(plan.program), (*plan.numbers, scale), plan.arrays)


def _part_way(old: Any, new: Any, scale: Any) -> Any:
    return old + scale * (new - old)
