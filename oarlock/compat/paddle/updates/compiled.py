"""A rule as the update of the one training step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.compat.paddle.updates.clock import Clock
from oarlock.compat.paddle.updates.rules import (
    GRADIENT,
    VALUE,
    Buffers,
    Numbers,
    Rule,
    Traits,
    pruning_mask,
)
from oarlock.proto import ParameterConfig
from oarlock.trainer.rules import base
from oarlock.trainer.rules.base import (
    Arrays,
    ByParameter,
    Fetch,
    Hyper,
    RowRule,
    Update,
    zero_slots,
)
from oarlock.trainer.session import Session

# A divergence is found some batches late, and the run then goes back to before it.
_REMEMBERED_BATCHES = 128


@dataclass(frozen=True)
class _Function(ByParameter):
    rule: Rule
    traits: tuple[Traits, ...]

    def updater(self, hyper: Hyper) -> Callable[..., Sequence[jax.Array]]:
        numbers = Numbers(*hyper.numbers.astype(jnp.float32))

        def update(at: int, value: jax.Array, gradient: jax.Array, *slots: jax.Array) -> Any:
            types = self.rule.state_types(self.traits[at])
            buffers = {VALUE: value, GRADIENT: gradient, **dict(zip(types, slots, strict=True))}
            self.rule.update(jnp, buffers, self.traits[at], numbers)
            return [buffers[each] for each in (VALUE, *types)]

        return update

    def row_rule(self, name: str) -> RowRule:
        return RowRule.BY_ELEMENT


class CompiledRule(base.Rule):
    """Counts on the host, and hands the step each update's numbers.

    Attributes:
        method: The rule itself.
        traits: What it needs to know of each parameter, by name.
        clocks: The clock after each of the latest batches, by the batch's number.
    """

    reads_config = True
    # The next `note_batch` starts from the clock of the last step that was taken.
    plans_purely = True

    def __init__(self, configs: Sequence[ParameterConfig], method: Rule) -> None:
        super().__init__(configs)
        self.method = method
        self.traits = {each.name: method.traits(each) for each in configs}
        self.clocks = {0: Clock.start(method.config)}
        self._function = _Function(self.names, method, tuple(self.traits.values()))
        self._number = self._size = 0
        self._ahead = self.clocks[0]

    @property
    def learning_rate(self) -> float:
        return float(self.method.numbers(self.clocks[self._number]).rate)

    def init(self, params: Arrays) -> Any:
        state = {name: zero_slots(it, len(self._types(name))) for name, it in params.items()}
        for name, value in params.items():
            if share := self.traits[name].pruned:
                state[name][-1] = pruning_mask(jnp, value, share)
        return state

    def masks(self, state: Any) -> Arrays:
        return {name: state[name][-1] for name, each in self.traits.items() if each.pruned}

    def get_buffers(self, session: Session) -> dict[str, Buffers]:
        """Each parameter's state in a session, by type."""
        state = session.get_state().opt_states[0]
        return {name: dict(zip(self._types(name), state[name], strict=True)) for name in self.names}

    def set_buffers(self, session: Session, buffers: Mapping[str, Buffers]) -> None:
        """Have a session go on from a copy of these."""
        state = {n: [jnp.array(buffers[n][it]) for it in self._types(n)] for n in self.names}
        session.set_state(session.get_state().with_opt_state(0, state))

    def _types(self, name: str) -> Sequence[Any]:
        return self.method.state_types(self.traits[name])

    def note_batch(self, step: int, size: int, pass_number: int) -> None:
        clock = self.clocks[step - 1].in_pass_number(pass_number, self.method.config)
        self.clocks[step] = clock.with_batch(size)
        self.clocks.pop(step - _REMEMBERED_BATCHES, None)
        self._number, self._size = step, size

    def plan(self, number: int, fetch: Fetch) -> Update:
        clock = self.clocks[self._number]
        if clock.step < number:
            clock = self.clocks[self._number] = clock.with_update(self.method.config)
        self._ahead = clock
        return Update(self._function, self.method.numbers(clock))

    def predict(self, number: int) -> Update:
        while self._ahead.step < number:
            self._ahead = self._ahead.with_batch(self._size).with_update(self.method.config)
        return Update(self._function, self.method.numbers(self._ahead))

    def state_dict(self) -> dict[str, Any]:
        return {"clocks": [[number, *clock] for number, clock in self.clocks.items()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clocks = {number: Clock(*fields) for number, *fields in state["clocks"]}
        self._number = max(self.clocks)
