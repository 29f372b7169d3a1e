"""Signals in a run of several processes: one to any of them stops all, at the same place."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from oarlock.base.ranks import is_root
from oarlock.distributed.agreement import TEAM
from oarlock.trainer.runtime.signals import Interrupted, InterruptGuard

# JAX aborts, noisily, a process that sees the root's coordinator end before itself.
_ROOT_LINGERS_SECONDS = 0.5


class TeamGuard(InterruptGuard):
    """A stop counts once a meeting has made it known."""

    def __init__(self) -> None:
        super().__init__(saves_first=True)
        self._abandonable = False
        TEAM.signal = TEAM.agreed_signal = 0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.check()
        self._abandonable = True
        try:
            yield
        finally:
            self._abandonable = False

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A block with no meeting in it, which this process's own signal may end at once."""
        try:
            self._waiting = self._abandonable
            if self._waiting and self.requested is not None:
                raise Interrupted
            yield
        finally:
            self._waiting = False

    def check(self) -> None:
        if TEAM.agreed_signal:
            raise Interrupted

    def check_if_waiting(self) -> None:
        """After the meeting that follows `reading`."""
        if self._abandonable:
            self.check()

    def pass_on(self) -> None:
        self.requested = self.requested or TEAM.agreed_signal or None
        TEAM.signal = TEAM.agreed_signal = 0
        if self.requested and is_root():
            time.sleep(_ROOT_LINGERS_SECONDS)
        super().pass_on()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        try:
            super()._on_signal(number, frame)
        finally:
            TEAM.signal = self.requested or 0
