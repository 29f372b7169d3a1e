"""How far a process has come, which tells whether its weights are those that another means."""

from typing import NamedTuple

from oarlock.distributed.side_channel import Answer


class Position(NamedTuple):
    """All processes pass the same positions, in the order in which these compare.

    Attributes:
        exchanges: The all-gathers so far.
        changes: The steps and resumes since the last of those.
        left_out: The exchanges that a quiet process has left out since then.
    """

    exchanges: int = 0
    changes: int = 0
    left_out: int = 0


class Progress:
    """The thread that trains notes it, and that of the side channel answers from it."""

    def __init__(self) -> None:
        self.position = Position()
        # From where this process has come to the latest quiet step.
        self._arrived: Position | None = None

    def note_exchange(self) -> None:
        """After an all-gather."""
        self.position = Position(self.position.exchanges + 1)

    def note_change(self) -> None:
        """Once the results of a step or a resume can be served."""
        self.position = Position(self.position.exchanges, self.position.changes + 1)

    def note_left_out(self) -> None:
        """In place of an all-gather."""
        self.position = self.position._replace(left_out=self.position.left_out + 1)

    def note_arrival(self, is_there: bool = True) -> None:
        """This process's next collective is the quiet step."""
        self._arrived = self.position if is_there else None

    def has_passed(self, theirs: Position) -> Answer:
        """NO if this process has something to say at one of the exchanges that they left out."""
        position, arrived = self.position, self._arrived
        if arrived and arrived[:2] == theirs[:2]:
            return Answer.YES if arrived >= theirs else Answer.NO
        return Answer.YES if position >= theirs else Answer.NOT_YET

    def has_arrived(self, theirs: Position) -> Answer:
        """Whether it has come to the quiet step that follows their position."""
        arrived = self._arrived
        return Answer.YES if arrived and arrived[:2] == theirs[:2] else Answer.NOT_YET
