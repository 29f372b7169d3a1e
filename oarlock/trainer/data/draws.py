"""Who draws from the global random generators during a pass, so that a resume can repeat it.

A resume reads the pass again, but does not run the tests, equations and handlers that drew between
the readings. So wherever the reader drew from a generator that they had moved, a checkpoint holds
that generator's state, which the replay jumps to.
"""

import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oarlock.base import ranks
from oarlock.base.errors import CheckpointError
from oarlock.trainer.data.generators import States, differing, random_state, set_random_state

MOST_JUMPS = 4096
"""Each takes 2.5 kB of every checkpoint in its pass, or 5 kB for torch."""

_THREADS_SETTLE_SECONDS = 0.2
# Those of a torch loader only pass batches on, and a table's only parse.
_HARMLESS_THREADS = ("QueueFeederThread", "(_pin_memory_loop)", "oarlock-table")
_NAMES = {"python": "Python's random", "numpy": "np.random"}
_WAY_OUT = (
    "Give the reader a generator of its own, such as np.random.default_rng(readers.current_pass())."
)


@dataclass
class Draws:
    """The record of one pass. Its attributes are what a checkpoint stores.

    Attributes:
        left: The generators' states as the reader left them when it last drew.
        jumps: The states to set before reading, by the number of batches read so far. None once
            there are too many.
        steady: The generators that the reader has drawn from after its first batch.
        threads: The reader has started threads, which may draw at any moment.
        cut: If a signal or an error ended a reading, how many batches were to be read by its end,
            and the generators' states then.
        rank: The process whose reader this is.
    """

    left: States = field(default_factory=dict)
    jumps: dict[int, States] | None = field(default_factory=dict)
    steady: list[str] = field(default_factory=list)
    threads: bool = False
    cut: tuple[int, States] | None = None
    rank: int = field(default_factory=ranks.rank)

    def takes_turns(self, now: States) -> bool:
        """Whether other code is known to draw between the reader's draws."""
        own = {name: now[name] for name in self.steady if name in now}
        return not self.threads and bool(self.jumps or differing(self.left, own))

    def note(self, position: int, before: States, after: States, *, whole: bool = True) -> None:
        """Count a reading that began after `position` batches."""
        drawn = differing(before, after)
        if not whole:
            # The resume finishes this reading, which may have its draws still to come.
            drawn = sorted({*drawn, *self.steady})
        if position and drawn:
            self.steady = sorted({*self.steady, *drawn})
            moved = differing(self.left, {name: before[name] for name in drawn})
            if moved and not self.threads:
                self._add_jump(position, {name: _compact(name, before[name]) for name in moved})
        self.left = before | self.left | {name: after[name] for name in drawn}

    def note_threads(self, before: Sequence[threading.Thread]) -> None:
        """Count those that have been started since there were these."""
        for thread in set(threading.enumerate()).difference(before):
            self.threads = self.threads or not any(it in thread.name for it in _HARMLESS_THREADS)

    def repeating(self, batches: Iterator[Any], own: Sequence[Any]) -> Iterator[Any]:
        """A pass's batches from its start, each read from the generators that it had then."""
        for position, batch in enumerate(batches, 1):
            if not self.threads and self.jumps and (states := self.jumps.get(position)):
                set_random_state(states, own)
            yield batch

    def require_repeatable(self, origin: str | None) -> None:
        """Refuse to resume from `origin`, if that is checked, where the record has been dropped."""
        if origin and self.jumps is None:
            raise _refusal(origin, self.steady, f"more than {MOST_JUMPS} times in this pass")

    def settled(self, start: States, now: States, own: Sequence[Any]) -> States:
        """What of `now`, a checkpoint's states, to set after a replay from `start`.

        The replay has the last word where the reader was in the middle of a batch.
        """
        if self.threads:
            return self._beside_threads(start, now, own)
        unfinished = set(self.steady) - set(self.moved_since_cut(now)) if self.cut else ()
        self.left |= {name: it for name, it in random_state(own).items() if name in unfinished}
        return {name: state for name, state in now.items() if name not in unfinished}

    def moved_since_cut(self, now: States) -> list[str]:
        """The generators that other code drew from while a reading was unfinished."""
        return differing(self.cut[1], now) if self.cut and not self.threads else []

    def require_in_turn(self, origin: str | None, early: Sequence[str], drawn: list[str]) -> None:
        """Refuse if finishing a reading drew from what other code had used too `early`."""
        if origin and (both := [name for name in drawn if name in early]):
            raise _refusal(origin, both, "and a signal or an error cut a reading short")

    def _beside_threads(self, start: States, now: States, own: Sequence[Any]) -> States:
        """A thread may be further or less far than it was, and must then go on from there."""
        found = random_state(own)
        if doubtful := set(differing(start, found)) & set(differing(found, now)):
            time.sleep(_THREADS_SETTLE_SECONDS)
            found = random_state(own)
            doubtful &= set(differing(self.left, found))
        # Where the reader draws all along, another's draws would have shown in its batches.
        if unsure := doubtful & set(differing(found, now)) - set(self.steady):
            warnings.warn(
                f"A thread of the training reader draws from {_listed(sorted(unsure))}. The "
                f"resume is exact only if nothing else in the run does. {_WAY_OUT}",
                stacklevel=1,
            )
        return {name: state for name, state in now.items() if name not in doubtful}

    def _add_jump(self, position: int, states: States) -> None:
        if self.jumps is not None and len(self.jumps) < MOST_JUMPS:
            self.jumps[position] = states
        elif self.jumps is not None:
            self.jumps = None
            warnings.warn(
                f"The training reader and other code have taken turns at {_listed(self.steady)} "
                f"{MOST_JUMPS} times in this pass, which is all that a checkpoint keeps. From "
                f"here, only the checkpoint at the end of the pass resumes exactly. {_WAY_OUT}",
                stacklevel=1,
            )


def _compact(name: str, state: Any) -> Any:
    """Python's state is a tuple of 625 numbers, which is slow to store."""
    return (state[0], np.array(state[1], np.uint32), state[2]) if name == "python" else state


def _listed(names: Sequence[str]) -> str:
    return " and ".join(dict.fromkeys(_NAMES.get(name, "torch's generator") for name in names))


def _refusal(origin: str, names: Sequence[str], circumstance: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot resume exactly from {origin}: the training reader took turns at "
        f"{_listed(names)} with other code, such as a test reader, an update equation or a "
        f"handler, {circumstance}. Remove that checkpoint to go on from an earlier one, or pass "
        f"Checkpoints(folder, check_data=False) to go on with other random numbers. {_WAY_OUT}"
    )
