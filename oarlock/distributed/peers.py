"""Reading weights in one process alone, by requests on the side channel.

The shards come from a thread of the process that holds them, so a read starts no collective. That
process may have begun the next step, which leaves them as they are until all have joined it.
"""

import os
import re
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock.base.ranks import rank
from oarlock.base.shards import Box, LazyArray, box_of, from_pieces, shape_of
from oarlock.distributed import side_channel
from oarlock.distributed.errors import ProcessError, lost_peer
from oarlock.distributed.progress import Position, Progress
from oarlock.distributed.serving import Holders
from oarlock.distributed.side_channel import Address, Answer, Reply

# A process that takes longer to come to a step may be waiting for the one that waits for it.
_ARRIVAL_SECONDS = 10


class Peers:
    """Both ends of the side channel.

    Attributes:
        addresses: Each process's, once they are known.
    """

    def __init__(self) -> None:
        self.progress, self.holders = Progress(), Holders()
        self.addresses: Sequence[Address] = ()

    def own_address(self) -> Address:
        """This process listens from the first call on."""
        return self.addresses[rank()] if self.addresses else side_channel.listen(self._reply_to)

    def have_passed(self) -> bool:
        """Whether all have left out the exchanges that this one has, and so wrote nothing."""
        return Answer.NO not in [self._wait(other, ["passed"]) for other in self._others()]

    def wait_at_step(self) -> None:
        """Return once all have come to the quiet step. Unlike joining it, this can be given up."""
        self.progress.note_arrival()
        try:
            for other in self._others():
                self._wait(other, ["arrived"], patience=_ARRIVAL_SECONDS)
        except BaseException:
            self.progress.note_arrival(False)
            raise

    def whole(self, number: int, name: str, array: jax.Array) -> LazyArray:
        """All of a spread array, which the holder of that number offers under that name."""
        shape, dtype, sharding = array.shape, array.dtype, array.sharding

        def read_shard(owner: int, shard: Box, box: Box) -> NDArray[Any]:
            wanted = number, name, dtype.name, shard, box
            if owner == rank():
                values = self.holders.part(*wanted)
            else:
                into = np.empty(shape_of(box), dtype)
                values = into if self._wait(owner, ["shard", *wanted], into) == Answer.YES else None
            if values is None:
                raise unreadable(name, f"process {owner} no longer has its pool or its trainer")
            return values

        def read(box: Box) -> NDArray[Any]:
            self.holders.pin(number, name)
            pieces = [
                (shard, LazyArray(shape_of(shard), dtype, partial(read_shard, owner, shard)))
                for shard, owner in _owners(sharding, shape).items()
            ]
            return from_pieces(shape, dtype, pieces).read(box)

        return LazyArray(shape, dtype, read)

    def _others(self) -> list[int]:
        return [each for each in range(len(self.addresses)) if each != rank()]

    def _wait(
        self, other: int, request: list[Any], into: NDArray[Any] | None = None, patience: int = 0
    ) -> Answer:
        """The first answer that is not NOT_YET."""
        start, request = time.monotonic(), [self.progress.position, *request]
        seconds = patience or _patience()
        while True:
            try:
                answer = side_channel.ask(self.addresses[other], request, into, _patience())
            except OSError as error:
                raise lost_peer(error) from None
            if answer != Answer.NOT_YET:
                return answer
            if (waited := time.monotonic() - start) > seconds:
                raise ProcessError(
                    f"Process {rank()} uses the pool, and has waited {seconds} seconds for "
                    f"process {other}, which is busy or in a collective of your own. Call "
                    "multihost_utils.sync_global_devices in every process before that use."
                )
            time.sleep(min(0.0005 + waited / 10, 0.1))

    def _reply_to(self, position: list[int], question: str, *wanted: Any) -> Reply:
        progress, theirs = self.progress, Position(*position)
        if question == "passed":
            return progress.has_passed(theirs), None
        if question == "arrived":
            return progress.has_arrived(theirs), None
        number, name, dtype, *boxes = wanted
        if progress.position[:2] < theirs[:2]:
            return Answer.NOT_YET, None
        values = self.holders.part(number, name, dtype, *(tuple(map(tuple, it)) for it in boxes))
        return Answer.GONE if values is None else Answer.YES, values


def unreadable(name: str, reason: str) -> ProcessError:
    """The error for a read of a spread parameter."""
    return ProcessError(
        f"Parameter {name!r} is sharded across processes, and {reason}. Read it in a handler, or "
        "from the checkpoint with parameters.load(folder)."
    )


def _patience() -> int:
    """The seconds that XLA waits for a busy process in a collective."""
    flags = os.environ.get("XLA_FLAGS", "")
    return int([30 * 60, *re.findall(r"--xla_cpu_collective_timeout_seconds=(\d+)", flags)][-1])


def _owners(sharding: Any, shape: tuple[int, ...]) -> dict[Box, int]:
    """For each shard, this process if it has it, and otherwise the next that does."""
    indices = sharding.devices_indices_map(shape)
    last_first = sorted(indices, key=lambda it: (it.process_index >= rank(), -it.process_index))
    return {box_of(indices[each], shape): each.process_index for each in last_first}
