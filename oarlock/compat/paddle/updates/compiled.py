"""A rule as the update of the one training step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oarlock.compat.paddle.updates.clock import Clock
from oarlock.compat.paddle.updates.rules import GRADIENT, VALUE, Buffers, Numbers, Rule, Traits
from oarlock.proto import ParameterConfig
from oarlock.trainer.rules.base import Arrays, Compiled, Fetch, RowRule, Update
from oarlock.trainer.rules.equations.update import zero_state

# A divergence is found some batches late, and the run then goes back to before it.
_REMEMBERED_BATCHES = 128


class _Program(NamedTuple):
    rule: Rule
    traits: tuple[Traits, ...]

    def __call__(
        self, values: Arrays, gradients: Arrays, state: Any, numbers: jax.Array, arrays: Any
    ) -> tuple[Arrays, Any]:
        found = self.buffers(values, state)
        for buffers, gradient, traits in zip(found, gradients, self.traits, strict=True):
            buffers[GRADIENT] = gradient
            self.rule.update(jnp, buffers, traits, Numbers(*numbers))
        return self.arrays(found)

    def row_rule(self, at: int) -> RowRule:
        return RowRule.BY_ELEMENT

    def buffers(self, values: Sequence[Any], state: Any) -> list[Buffers]:
        """Each parameter's value and state, by type."""
        return [
            {VALUE: value, **dict(zip(self.rule.state_types(traits), slots, strict=True))}
            for value, slots, traits in zip(values, state, self.traits, strict=True)
        ]

    def arrays(self, buffers: Sequence[Buffers]) -> tuple[Arrays, Any]:
        """The inverse of `buffers`."""
        pairs = zip(buffers, self.traits, strict=True)
        state = [[each[type] for type in self.rule.state_types(traits)] for each, traits in pairs]
        return [each[VALUE] for each in buffers], state


class RuleUpdate(Update):
    """Counts on the host, and hands the step each update's numbers.

    Attributes:
        clocks: The clock after each of the latest batches, by the batch's number.
    """

    reads_config = True

    def __init__(self, configs: Sequence[ParameterConfig], rule: Rule) -> None:
        super().__init__(configs)
        self.program = _Program(rule, tuple(map(rule.traits, configs)))
        self.clocks = {0: Clock.start(rule.config)}
        self._rule = rule
        self._number = self._size = 0
        self._ahead = self.clocks[0]

    @property
    def learning_rate(self) -> float:
        return float(self._rule.numbers(self.clocks[self._number]).rate)

    def initial_state(self, values: Arrays) -> Any:
        pairs = zip(values, self.program.traits, strict=True)
        return [zero_state([v], len(self._rule.state_types(traits)))[0] for v, traits in pairs]

    def note_batch(self, number: int, size: int, pass_number: int) -> None:
        clock = self.clocks[number - 1].in_pass_number(pass_number, self._rule.config)
        self.clocks[number] = clock.with_batch(size)
        self.clocks.pop(number - _REMEMBERED_BATCHES, None)
        self._number, self._size = number, size

    def plan(self, step: int, fetch: Fetch) -> Compiled:
        clock = self.clocks[self._number]
        if clock.step < step:
            clock = self.clocks[self._number] = clock.with_update(self._rule.config)
        self._ahead = clock
        return Compiled(self.program, self._rule.numbers(clock))

    def guess(self, step: int, latest: Compiled) -> Compiled:
        while self._ahead.step < step:
            self._ahead = self._ahead.with_batch(self._size).with_update(self._rule.config)
        return Compiled(self.program, self._rule.numbers(self._ahead))

    def state_dict(self) -> dict[str, Any]:
        return {"clocks": [[number, *clock] for number, clock in self.clocks.items()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clocks = {number: Clock(*fields) for number, *fields in state["clocks"]}
