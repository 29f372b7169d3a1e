"""The number of the pass that is being read, which the trainer makes known to readers."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from oarlock.base.rounds import Rounds

_PASS: ContextVar[int | None] = ContextVar("oarlock_pass", default=None)


def current_pass() -> int | None:
    """The pass being read, or None outside a trainer.

    It counts from 0 and goes on through later `train()` calls on the same model, so use it to seed
    shuffling or augmentation. Test and inference data are always read as pass 0.
    """
    return _PASS.get()


@contextmanager
def reading_pass(number: int) -> Iterator[None]:
    """Make `current_pass()` give `number` inside the block, and count its rounds from the start."""
    token = _PASS.set(number)
    try:
        with Rounds({}).entered():
            yield
    finally:
        _PASS.reset(token)
