"""The checkpoints of several processes. Only the root needs the folder."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from oarlock.base.ranks import is_root, rank, world_size
from oarlock.distributed.agreement import TEAM
from oarlock.distributed.arrays import packed, unpacked
from oarlock.parameters.checkpoints import Saved
from oarlock.trainer.checkpoints.checkpointer import Checkpointer
from oarlock.trainer.checkpoints.codec import decode, encode
from oarlock.trainer.data.cursor import Position
from oarlock.trainer.data.generators import random_state

_PLACE = "a checkpoint"


class TeamKeeper(Checkpointer):
    """The root writes, and on a resume sends the others what it has read."""

    def open(self) -> None:
        self._rank, self._processes = rank(), world_size()
        if is_root():
            super().open()

    def close(self, *, wait: bool) -> None:
        if is_root():
            super().close(wait=wait)

    def _raise_error(self) -> None:
        if is_root():
            super()._raise_error()

    def _write(self, position: Position, ahead: int, state: Any, others: list[Any]) -> None:
        trace, now = position.trace, random_state(position.generators)
        assert trace is not None
        own = self._random_at_first, trace.random_at_start, now, trace.fingerprint
        arrays: dict[str, Any] = {}
        note = encode(own, arrays, "the reader")
        _, payloads = TEAM.trade(_PLACE, None, packed(arrays, note))
        others = [decode(note, arrays) for arrays, note in map(unpacked, payloads[1:])]
        state = jax.tree.map(self._fetched, state)
        if is_root():
            super()._write(position, ahead, state, others)

    def _fetched(self, array: Any) -> Any:
        """One array at a time, since the devices may not hold the whole state."""
        whole = self._progress.step.placement.readable(array)
        if whole is array:
            return array
        return np.array(whole) if is_root() else None

    def _read(self) -> Saved | None:
        saved = super()._read() if is_root() else None

        def encoded() -> bytes:
            if saved is None:
                return packed({})
            arrays = {f"w{name}": each for name, each in saved.weights.items()}
            arrays |= {f"a{name}": each for name, each in saved.arrays.items()}
            return packed(arrays, [str(saved.path), saved.run])

        arrays, note = unpacked(TEAM.broadcast(_PLACE, 0, encoded))
        if is_root() or note is None:
            return saved
        weights, others = (
            {name[1:]: each.copy() for name, each in arrays.items() if name[0] == kind}
            for kind in "wa"
        )
        return Saved(Path(note[0]), note[1], weights, others, b"")
