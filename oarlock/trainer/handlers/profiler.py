"""Where a run's time goes."""

import warnings
from collections import Counter
from typing import Any

from oarlock.base.ranks import is_root
from oarlock.trainer.events import (
    BaseEvent,
    BeginTraining,
    CompleteTrainOneBatch,
    EndPass,
    EndTraining,
)
from oarlock.trainer.handlers.filters import Follower

_BATCHES_BETWEEN_LOOKS = 100
_LEAST_SECONDS = 1.0


class Profiler(Follower):
    """Adds up the time of each part of training, across `train()` calls and resumes.

    `print(profiler)` shows a table. It warns, once, if the reader is the bottleneck.
    """

    def __init__(self) -> None:
        self._before: dict[str, float] = {}
        self._watch: Any = None
        self._warned = False

    @property
    def seconds(self) -> dict[str, float]:
        """The time of "reader", "compile", "step", "handlers", "test" and "checkpoint"."""
        total = Counter(self._before)
        total.update({} if self._watch is None else self._watch.seconds)
        return dict(total)

    def __call__(self, event: BaseEvent) -> None:
        super().__call__(event)
        if isinstance(event, BeginTraining):
            self._watch = event.watch_time()
            event.at_exit(self._pause)
        elif isinstance(event, EndPass | EndTraining) or (
            isinstance(event, CompleteTrainOneBatch) and event.step % _BATCHES_BETWEEN_LOOKS == 0
        ):
            self._look()

    def __repr__(self) -> str:
        if not (total := sum((seconds := self.seconds).values())):
            return "<Profiler that has seen no training>"
        rows = [*seconds.items(), ("total", total)]
        lines = [f"{part:10} {time:9.3f} {time / total:6.1%}" for part, time in rows]
        return "\n".join([f"{'part':10} {'seconds':>9} {'share':>6}", *lines])

    def state_dict(self) -> dict[str, Any]:
        """The times so far."""
        return {"seconds": self.seconds, "warned": self._warned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        self._before, self._warned = dict(state["seconds"]), state["warned"]

    def _pause(self) -> None:
        self._before, self._watch = self.seconds, None

    def _look(self) -> None:
        seconds = self.seconds
        reader = seconds.pop("reader", 0.0)
        seconds.pop("compile", None)
        rest = sum(seconds.values())
        # The device works while the reader does, so a reader that is merely the larger part may
        # still be keeping up.
        slow = reader > max(_LEAST_SECONDS, rest, 2 * seconds.get("step", 0.0))
        if slow and is_root() and not self._warned:
            self._warned = True
            warnings.warn(
                f"The reader is the bottleneck: it has taken {reader / (reader + rest):.0%} of the "
                "time, compiling aside. Try readers.cache, readers.xmap_readers for work on each "
                "sample, or ready batches of arrays.",
                stacklevel=1,
            )
