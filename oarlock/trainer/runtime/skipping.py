"""The host's part in `skip_nonfinite`. The executor undoes the step itself."""

from oarlock.trainer.checkpoints.stateful import EquationStates
from oarlock.trainer.runtime.executor import Executor
from oarlock.trainer.session import Session


def forget_if_skipped(
    session: Session, executor: Executor, equations: EquationStates, pass_number: int
) -> None:
    """Wait for the latest step. Rules hear of a batch before it is known to be bad."""
    executor.verify_latest()
    if session.clock.last_skipped == session.clock.steps:
        for rule in session.rules:
            rule.note_batch(session.clock.steps, 0, pass_number)
        equations.restore()
