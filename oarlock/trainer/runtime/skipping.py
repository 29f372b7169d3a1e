"""The host's part in `skip_nonfinite`. The executor undoes the step itself."""

from copy import deepcopy
from typing import Any

from oarlock.trainer.checkpoints.stateful import statefuls
from oarlock.trainer.runtime.executor import Executor
from oarlock.trainer.session import Session


class Skipping:
    """Rules hear of a batch before it is known to be bad, so they must be told to forget it."""

    def __init__(self, session: Session, executor: Executor) -> None:
        self._session, self._executor = session, executor
        self._equations = statefuls([each.owner for each in session.options.rule_makers]).values()
        self._states: list[Any] = []

    def before_step(self) -> None:
        """Note the states that equations keep themselves."""
        self._states = [deepcopy(each.state_dict()) for each in self._equations]

    def after_step(self, pass_number: int) -> None:
        """Wait for the step, and undo it if it was not finite."""
        self._executor.verify_latest()
        clock = self._session.clock
        if clock.last_skipped == clock.steps:
            for rule in self._session.rules:
                rule.note_batch(clock.steps, 0, pass_number)
            for equation, state in zip(self._equations, self._states, strict=True):
                equation.load_state_dict(state)
