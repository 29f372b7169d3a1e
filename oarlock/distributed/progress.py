"""How far a process has come, which tells whether its weights are those that another means."""

from enum import IntEnum
from typing import NamedTuple


class Position(NamedTuple):
    """All processes pass the same positions, in the order in which these compare.

    Attributes:
        exchanges: The all-gathers so far.
        changes: The steps and resumes since the last of those.
        left_out: The events since then that a quiet process has left with no exchange.
    """

    exchanges: int = 0
    changes: int = 0
    left_out: int = 0


class Stage(IntEnum):
    """How far a process has come with one event between two quiet steps."""

    BUSY = 0
    ASKING = 1
    """A handler wants to know whether all are at the same place, as for a test."""
    FINISHED = 2
    """Its handlers are done, and it has something to say."""
    GONE_ON = 3
    AT_STEP = 4
    """It has joined the next step from this event or an earlier one."""


class Progress:
    """The thread that trains notes it, and that of the side channel answers from it.

    Attributes:
        is_quiet: This process has not yet come to the step in which all will meet.
    """

    def __init__(self) -> None:
        self.position, self.is_quiet = Position(), False
        # From where this process has come to the latest quiet step.
        self._arrived: Position | None = None
        self._pause = self.position, Stage.BUSY

    def note_exchange(self) -> None:
        """After an all-gather."""
        self.position = Position(self.position.exchanges + 1)

    def note_change(self) -> None:
        """Once the results of a step or a resume can be served."""
        self.position = Position(self.position.exchanges, self.position.changes + 1)

    def note_left_out(self) -> None:
        """In place of the all-gather after an event."""
        self.position = self.position._replace(left_out=self.position.left_out + 1)

    def note_pause(self, stage: Stage) -> None:
        """This process waits in its event, to hear where the others are."""
        self._pause = self.position, stage

    def note_arrival(self) -> None:
        """This process's next collective is the quiet step."""
        self._arrived, self.is_quiet = self.position, False

    def stage_at(self, event: Position) -> Stage:
        """In the event at that position."""
        position, arrived, (paused, stage) = self.position, self._arrived, self._pause
        if arrived and arrived[:2] == event[:2]:
            return Stage.GONE_ON if arrived > event else Stage.AT_STEP
        if position > event:
            return Stage.GONE_ON
        return stage if paused == event else Stage.BUSY
